"""Any tensor as the kernels want it: one gapless run of real floats."""

from typing import NamedTuple

import torch
from torch import Tensor

from raygrad.errors import UnmeasurableError

# The dtypes that the kernels read. A dtype's position here is its "kind".
DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

_WIDER = {
    **{dtype: dtype for dtype in DTYPES},
    **dict.fromkeys((torch.bool, torch.uint8, torch.int8), torch.bfloat16),
    **dict.fromkeys((torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e8m0fnu), torch.bfloat16),
    **dict.fromkeys((torch.float8_e5m2, torch.float8_e5m2fnuz), torch.bfloat16),
    **dict.fromkeys((torch.int16, torch.uint16), torch.float32),
    **dict.fromkeys((torch.int32, torch.uint32, torch.int64, torch.uint64), torch.float64),
}
_COMPRESSED = (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


class Dense(NamedTuple):
    """A tensor's values, in no particular order: each of `values` `repeats` times, and `zeros` more zeros."""

    values: Tensor
    repeats: int
    zeros: int


def to_dense(tensor: Tensor) -> Dense:
    """Copies only where the values have gaps between them or a dtype outside DTYPES."""
    require_measurable(tensor)
    if tensor.is_nested:
        tensor = tensor.detach().contiguous().values()
    tensor = tensor.detach().as_subclass(Tensor) if tensor.layout == torch.strided else tensor.detach()
    values = _stored_values(tensor)
    zeros = tensor.numel() - values.numel()
    if values.is_complex():
        values, zeros = torch.view_as_real(values.resolve_conj()), 2 * zeros

    stored = values.numel()
    axes = sorted(zip(values.stride(), values.shape, strict=True), reverse=True)
    axes = [(stride, size) for stride, size in axes if stride or not size]
    values = values.as_strided([size for _, size in axes], [stride for stride, _ in axes])
    values = values.resolve_neg().to(_widen(values)).contiguous()
    return Dense(values, stored // max(values.numel(), 1), zeros)


def require_measurable(tensor: object, label: str = "") -> None:
    if reason := _why_unmeasurable(tensor):
        raise UnmeasurableError(f"Cannot measure {label}{reason}") from None


def _why_unmeasurable(tensor: object) -> str | None:
    name = type(tensor).__name__
    if not isinstance(tensor, Tensor):
        advice = "Leave out parameters that have no gradient." if tensor is None else "Use torch.as_tensor() first."
        return f"a value of type {name}: it is not a tensor. {advice}"
    if torch.nn.parameter.is_lazy(tensor):
        return f"an {name}: it has no values yet. Run its module's forward pass first."
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return (
            f"a {name}: this subclass keeps its values elsewhere. Pass a plain tensor, such as a DTensor's "
            "to_local() (this rank's part) or full_tensor(), a quantized tensor's dequantize(), "
            "or a jagged one's values()."
        )
    if tensor.is_meta:
        return "a tensor on the meta device: it has no values. Materialize it first."
    if not (tensor.dtype in _WIDER or tensor.is_complex() or tensor.is_quantized):
        return f"a tensor of {tensor.dtype}: torch cannot convert its values. Unpack it to a float dtype first."
    if tensor.layout == torch.strided and tensor.numel() and (tensor.is_cpu or tensor.is_cuda):
        return _why_unreadable(tensor)
    return None


def _why_unreadable(tensor: Tensor) -> str | None:
    try:
        storage = tensor.untyped_storage()
        allocated = storage.data_ptr() and storage.nbytes()
    except RuntimeError:
        return (
            "a tensor inside a torch.func transform: it has no memory of its own. Measure what the transform returns."
        )
    if not allocated:
        return "a tensor whose memory is not allocated. If FSDP freed it, measure it while it is gathered."
    return None


def _stored_values(tensor: Tensor) -> Tensor:
    if tensor.is_sparse:
        return tensor.coalesce().values()
    if tensor.layout in _COMPRESSED:
        return tensor.values()
    return tensor.dequantize() if tensor.is_quantized else tensor.to_dense()


def _widen(values: Tensor) -> torch.dtype:
    dtype = _WIDER[values.dtype]
    return torch.float32 if dtype == torch.float64 and values.is_mps else dtype
