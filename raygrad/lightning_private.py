"""Lightning's private names. tests/test_lightning_private.py fails when one moves.

Those that only exact resuming needs are in callbacks/loops_private.py.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

SPAWNING_LAUNCHER = "_MultiProcessingLauncher"  # the class behind ddp_spawn and ddp_fork
WRAPPED_SAMPLER = "_sampler"  # the attribute of a DistributedSamplerWrapper's dataset


class IgnoresSavedHyperparameters:
    """For a subclass of LightningCLI, which would let those of `ckpt_path` replace the config's."""

    def _parse_ckpt_path(self) -> None:
        pass


class Detour(partial[Any]):
    """`Detour(function, method)` stands in for the method during a fit."""

    def __reduce__(self) -> Any:
        """A loader's worker may be sent a copy of the Trainer, which gets the method itself."""
        return partial, self.args


def logger_step(trainer: Any) -> int:
    """The step under which `self.log` files this batch. With several optimizers it is not `global_step`."""
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)


def is_accumulating(trainer: Any) -> bool:
    """Whether another batch is to be added to the gradients before the optimizer steps."""
    return bool(trainer.fit_loop._should_accumulate())


class DDPOptions(NamedTuple):
    has_comm_hook: bool
    replicas_are_equal: bool  # no local SGD, and no process group of DDP's own
    timeout: Any


def ddp_options(strategy: Any) -> DDPOptions:
    """What a DDPStrategy was built with."""
    equal = strategy._model_averaging_period is None and strategy._ddp_kwargs.get("process_group") is None
    return DDPOptions(strategy._ddp_comm_hook is not None or not equal, equal, strategy._timeout)


def around_batch_broadcast(trainer: Any, before: Callable[[], None], after: Callable[[], None]) -> Callable[[], None]:
    """On several ranks Lightning broadcasts before it fetches each batch. Returns a function that undoes this."""
    loop = trainer.fit_loop.epoch_loop

    def timed(broadcast: Callable[[], None]) -> None:
        before()
        broadcast()
        after()

    loop._broadcast_sigterm_tensor = Detour(timed, loop._broadcast_sigterm_tensor)
    return lambda: delattr(loop, "_broadcast_sigterm_tensor")
