"""One rank's Adam moments."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from raygrad.values import Value

if TYPE_CHECKING:
    import torch


@dataclass(eq=False)
class AdamState(Value):
    """Flat buffers, so that they serve any shape. A step updates them in place.

    Attributes:
        m: The first moment of each element that this rank owns.
        v: The second moment.
        step: The steps taken, for each of the optimizer's parameters.
    """

    m: "torch.Tensor"
    v: "torch.Tensor"
    step: "torch.Tensor"

    @classmethod
    def new(
        cls, n: int, parameters: int = 1, dtype: "torch.dtype | None" = None, device: "torch.device | None" = None
    ) -> "AdamState":
        """Zeros for `n` elements, float32 by default."""
        import torch

        m = torch.zeros(n, dtype=dtype or torch.float32, device=device)
        return cls(m, torch.zeros_like(m), torch.zeros(parameters, dtype=torch.float32, device=device))

    def to_dict(self) -> dict[str, Any]:
        """As lists of numbers, with None for one that is not finite."""
        lists = {name: tensor.tolist() for name, tensor in vars(self).items()}
        return Value.to_dict(AdamState(**lists))
