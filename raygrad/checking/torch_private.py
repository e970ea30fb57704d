"""The private names of torch that only the checker uses. tests/checking/test_torch_private.py fails when one moves."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_unflatten


def map_tensors(function: Callable[[Tensor], Tensor], nest: Any) -> Any:
    """Returns `nest` itself if no tensor changes, since its holder may rely on changes in place."""
    leaves, layout = tree_flatten(nest)
    mapped = [function(one) if isinstance(one, Tensor) else one for one in leaves]
    return nest if all(new is old for new, old in zip(mapped, leaves, strict=True)) else tree_unflatten(mapped, layout)


def is_spectral_norm(module: nn.Module) -> bool:
    hooks = module._forward_pre_hooks.values()
    return isinstance(module, _SpectralNorm) or any(isinstance(hook, SpectralNorm) for hook in hooks)
