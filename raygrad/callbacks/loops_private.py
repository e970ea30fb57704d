"""Every private name of Lightning's fit loop that exact resuming uses. tests/launching/test_resume.py covers them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Protocol

from raygrad.callbacks.either import is_a
from raygrad.cluster.patching import replaced


class Listener(Protocol):
    def on_restored(self, checkpoint: dict[str, Any]) -> None:
        """The loops have loaded their progress."""

    def before_first_pass(self) -> bool:
        """The loaders are about to be iterated for the first time. False keeps Lightning from loading their state."""

    def around_epoch_hooks(self, proceed: Callable[[], None]) -> None:
        """`proceed` sets the samplers' epoch, and calls on_train_epoch_start."""

    def around_pass_start(self, proceed: Callable[[], None]) -> None:
        """`proceed` iterates the loaders anew, in every epoch but the first."""

    def before_batch(self) -> None:
        """All of the last batch is done, its validation too, and the next is not yet drawn. No hook is called here."""


class Loops:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._fit, self._epoch = trainer, trainer.fit_loop, trainer.fit_loop.epoch_loop

    @contextmanager
    def heard_by(self, listener: Listener, is_active: Callable[[], bool]) -> Iterator[None]:
        def restored(proceed: Callable[[], None]) -> None:
            proceed()
            listener.on_restored(self._trainer._checkpoint_connector._loaded_checkpoint)

        def before_batch(proceed: Callable[[], None]) -> None:
            listener.before_batch()
            proceed()

        with ExitStack() as stack:
            for loop, name, function in (
                (self._fit, "load_state_dict", restored),
                (self._fit, "_load_combined_loader_states", lambda proceed: listener.before_first_pass() and proceed()),
                (self._fit, "on_advance_start", listener.around_epoch_hooks),
                (self._epoch, "on_run_start", listener.around_pass_start),
                (self._epoch, "advance", before_batch),
            ):
                stack.enter_context(_around(loop, name, function, is_active))
            yield

    def dump_checkpoint(self) -> dict[str, Any]:
        """Every rank calls this."""
        return dict(self._trainer._checkpoint_connector.dump_checkpoint(weights_only=False))

    def start_afresh_at(self, epoch: int) -> None:
        """As if that epoch came next in an unbroken run: a restarting loop skips hooks and a plateau scheduler."""
        counts = dict.fromkeys(("ready", "started", "processed", "completed"), epoch)
        self._fit.epoch_progress.load_state_dict({"total": counts, "current": counts})
        self._stop_restarting()

    def progress(self) -> dict[str, Any]:
        """Within the epoch."""
        return dict(self._epoch.state_dict())

    def set_progress(self, progress: dict[str, Any], batches: int) -> None:
        self._epoch.load_state_dict(progress)
        self._epoch.batch_progress.current.reset()
        self._epoch.batch_progress.current.increment_by(batches)
        self._stop_restarting()

    def _stop_restarting(self) -> None:
        for loop in (self._fit, self._epoch, self._epoch.val_loop):
            loop.on_iteration_done()

    @property
    def batches(self) -> int:
        """Trained on in this epoch."""
        return int(self._epoch.batch_progress.current.processed)

    @property
    def is_within_batch(self) -> bool:
        return self.batches > self._epoch.batch_progress.current.completed

    def complete_batch(self) -> None:
        """What follows a batch's last hook: its validation, and plateau schedulers."""
        self._epoch.batch_progress.total.completed += 1
        self._epoch.on_advance_end(self._fit._data_fetcher)

    @property
    def epoch_is_over(self) -> bool:
        return bool(self._epoch._num_ready_batches_reached())

    @property
    def metrics(self) -> dict[str, Any]:
        """`trainer.callback_metrics` as it stands; that property would compute the epoch's."""
        return self._trainer._logger_connector._callback_metrics  # type: ignore[no-any-return]

    @property
    def loaders(self) -> list[Any]:
        return list(self._fit._combined_loader.flattened)

    @property
    def iterators(self) -> list[Any]:
        return list(self._fit._combined_loader._iterator.iterators)

    @property
    def prefetched(self) -> list[Any]:
        """The live list of batches that Lightning has read ahead, from a loader with no length."""
        return getattr(self._fit._data_fetcher, "batches", [])

    @property
    def drawn(self) -> int:
        """Batches handed to training in this epoch."""
        return int(self._fit._data_fetcher.fetched) - len(self.prefetched)

    def count_as_drawn(self, batches: int) -> None:
        self._fit._data_fetcher.fetched = batches + len(self.prefetched)

    def draw(self) -> None:
        batch = next(fetcher := self._fit._data_fetcher)
        if is_a(fetcher, "_DataLoaderIterDataFetcher"):
            next(batch)


def _around(loop: Any, name: str, function: Callable[[Any], Any], is_active: Callable[[], bool]) -> Any:
    """On the class, so that the Trainer can still be pickled for a loader's workers."""
    original = getattr(type(loop), name)

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        proceed = partial(original, self, *args, **kwargs)
        return function(proceed) if self is loop and is_active() else proceed()

    return replaced(type(loop), name, method)
