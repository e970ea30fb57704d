"""Computing a module's loss again and again from the same state, on copies of its tensors."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from raygrad.checking.config import GradientCheckConfig
from raygrad.checking.draws import SameDraws
from raygrad.checking.precision import Precision
from raygrad.checking.snapshot import Snapshot
from raygrad.checking.tensors import coarsest
from raygrad.checking.torch_private import is_spectral_norm
from raygrad.errors import ConfigurationError

Hooks = Callable[[], contextlib.AbstractContextManager[Any]]

# What a backward pass starts from. At 1, a loss that ignores `grad_output` would be right, until gradients accumulate.
_GRAD_OUTPUT = 0.5


class Trial:
    """The module's own tensors are never written to, differentiated or hooked, so DDP and optimizers see nothing.

    The copies stay in the module until `original.restore()`.

    Attributes:
        parameters: The copies of those that are trained.
        is_quiet: Whether modules that keep no statistics are in eval mode, which turns dropout off,
            and draws are the same in any dtype where they can be.
    """

    def __init__(
        self,
        module: nn.Module,
        loss_fn: Callable[[Any], Tensor],
        original: Snapshot,
        dtype: torch.dtype | None,
        config: GradientCheckConfig,
    ) -> None:
        self.module, self._loss_fn, self._trusts_detach = module, loss_fn, config.trust_detach
        self.is_quiet, self._original = False, original
        self._homes: list[tuple[Tensor, Tensor]] = []
        stand_ins: dict[int, Tensor] = {}
        self._precision = Precision(dtype, stand_ins)
        stand_ins |= {key: self._copy(tensor) for key, tensor in original.tensors.items()}
        original.restore()
        trained = {name: one for name, one in module.named_parameters() if one.requires_grad and one.numel()}
        self.parameters = {name: stand_ins[id(one)] for name, one in trained.items()}
        original.restore(stand_ins)

        # The first pass may fill caches or set weights from the data. All others start from where it ends.
        for part in module.modules():
            if isinstance(part, nn.SyncBatchNorm):
                vars(part)["forward"] = partial(nn.BatchNorm1d.forward, part)  # type: ignore[arg-type]
        with self._running():
            self._compute()
        self._homes = [(one, one.data) for one in self.parameters.values() if one.layout == torch.strided]
        for part in filter(is_spectral_norm, module.modules()):
            part.training = False  # its gradient takes the power iteration's vectors as constants
        self._state = Snapshot(module, devices=[one.device for one in stand_ins.values()])
        # Frozen weights are many, and change only in a teacher that follows its student.
        frozen = {
            key: one for key, one in original.tensors.items() if isinstance(one, nn.Parameter) and not one.requires_grad
        }
        steady = {id(stand_ins[key]) for key, one in frozen.items() if (stand_ins[key] == one).all()}
        changing = [one for key, one in self._state.tensors.items() if not one.requires_grad and key not in steady]
        self._values = [(one, one.clone()) for one in changing if one.layout == torch.strided]
        self.forget_detached()

    def _copy(self, tensor: Tensor) -> Tensor:
        values = tensor.detach().to(self._precision.widen(tensor.dtype), copy=True)
        if isinstance(tensor, nn.Parameter):
            values = nn.Parameter(values, tensor.requires_grad)
            vars(values).update({name: one for name, one in vars(tensor).items() if not isinstance(one, Tensor)})
        return values.requires_grad_(tensor.requires_grad)

    @property
    def dtype(self) -> torch.dtype:
        """The coarsest in which anything was computed."""
        own = (one.dtype for one in self.parameters.values())
        return self._precision.dtype or coarsest([*self._precision.seen, *own])

    def forget_detached(self) -> None:
        self._precision.detached = [] if self._trusts_detach else None

    def has_drawn(self) -> bool:
        """Whether the last pass drew random numbers."""
        return self._state.has_drawn()

    def loss(self, hooks: Hooks = contextlib.nullcontext) -> float:
        self._rewind()
        with hooks(), self._running():
            loss = self._compute()
        return loss.item()

    def gradients(
        self, leaves: Mapping[str, Tensor] | None = None, hooks: Hooks = contextlib.nullcontext
    ) -> dict[str, Tensor]:
        """Of the parameters by default. Dense, and zero where the backward pass does not reach."""
        leaves = self.parameters if leaves is None else leaves
        for scale in (2.0**14, 2.0**7, 1.0) if self.dtype == torch.float16 else (1.0,):  # as a loss scaler would
            self._rewind()
            with hooks(), self._running():
                found = backpropagate(self._compute() * scale, list(leaves.values()))
            if scale == 1 or all(one.isfinite().all() for one in found):
                break
        return {name: one if scale == 1 else one.float() / scale for name, one in zip(leaves, found, strict=True)}

    def _rewind(self) -> None:
        self._state.restore()
        for tensor, values in self._values:
            tensor.data = values.clone()
        for part in self.module.modules() if self.is_quiet else ():
            part.training &= next(part.buffers(recurse=False), None) is not None

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        """Always with gradients: code may differ without them, and a loss may hold a gradient penalty."""
        self._precision.rewind()
        torch.clear_autocast_cache()
        draws = SameDraws(self._state, self._original) if self.is_quiet else contextlib.nullcontext()
        try:
            with torch.enable_grad(), draws, self._precision:
                yield
        finally:
            self._bring_home()

    def _bring_home(self) -> None:
        """The check changes weights where they first lay. A pass may move them, as an RNN's does on cuDNN."""
        for parameter, home in self._homes:
            if parameter.data_ptr() != home.data_ptr() and parameter.shape == home.shape:
                parameter.data = home.copy_(parameter.data)

    def _compute(self) -> Tensor:
        loss = self._loss_fn(self.module)
        if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.is_floating_point()):
            given = f"{loss.dtype} of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise ConfigurationError(f"The loss must be a tensor with one real number in it, not {given}.")
        return loss


def backpropagate(loss: Tensor, leaves: Sequence[Tensor]) -> list[Tensor]:
    """Leaves every `.grad` as it was. It starts from an edge, as a tensor would turn a Precision off for the pass."""
    found: Sequence[Tensor | None] = [None] * len(leaves)
    if loss.requires_grad:
        root, seed = [get_gradient_edge(loss)], [torch.full_like(loss, _GRAD_OUTPUT)]
        nodes = _nodes_behind(root[0].node)
        if any("Checkpoint" in node.name() for node in nodes):  # the reentrant kind refuses `autograd.grad`
            before = {one: one.grad for one in (*leaves, *(n.variable for n in nodes if hasattr(n, "variable")))}
            try:
                for one in before:
                    one.grad = None
                torch.autograd.backward(root, seed)
                found = [one.grad for one in leaves]
            finally:
                for one, gradient in before.items():
                    one.grad = gradient
        else:
            found = torch.autograd.grad(root, [get_gradient_edge(one) for one in leaves], seed, allow_unused=True)
    waiting = list(reversed(found))  # each is freed as soon as it is scaled
    del found
    return [
        torch.zeros_like(leaf) if (last := waiting.pop()) is None else last.detach().to_dense() / _GRAD_OUTPUT
        for leaf in leaves
    ]


def _nodes_behind(root: Any) -> set[Any]:
    nodes, waiting = {root}, [root]
    while waiting:
        new = {node for node, _ in waiting.pop().next_functions if node is not None} - nodes
        nodes |= new
        waiting += new
    return nodes
