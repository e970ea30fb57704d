"""What this rank holds of a tensor that may be spread over the ranks."""

from torch import Tensor


def is_dtensor(tensor: object) -> bool:
    return hasattr(tensor, "device_mesh")  # importing DTensor for an isinstance would take half a second


def local(tensor: Tensor) -> Tensor:
    """A DTensor's shard, detached and sharing its memory. Any other tensor as it is."""
    return tensor.detach().to_local() if is_dtensor(tensor) else tensor  # type: ignore[attr-defined]
