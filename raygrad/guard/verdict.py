"""The decision on one step: taken on the device, and read on the host once the next step is under way."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from raygrad.guard.baseline import Limits
from raygrad.guard.evidence import BEFORE, DROPPED, LOSS, NOW, OWN, PASSES, PER_RANK, SAMPLES
from raygrad.probes import transfer
from raygrad.stats.record import Floats

_BLAME_SHARE = 1 / 3  # of the largest own norm


@dataclass(frozen=True)
class Outcome:
    """A verdict on the host. It is the same on every rank.

    Attributes:
        own: Each rank's own norm: infinite if not finite, and 0 if unknown.
        is_overflow: A loss scaler is looking for its scale, which is nobody's fault.
    """

    norm: float
    limits: Limits
    samples: float
    has_loss: bool
    own: Floats
    losses: Floats
    dropped: list[int]
    is_bad: bool
    is_skipped: bool
    is_overflow: bool

    @property
    def kinds(self) -> list[str]:
        """Of the actions that were taken."""
        dropped = ["rank_dropped"] if self.dropped and not self.is_skipped else []
        return dropped + (["skipped" if self.is_skipped else "clipped"] if self.is_bad and not self.is_overflow else [])

    @property
    def least_loss(self) -> float:
        """Harm to the weights shows on every rank, and a bad batch on one."""
        return float(np.where(np.isfinite(self.losses), self.losses, np.inf).min())

    @cached_property
    def culprits(self) -> list[int]:
        """Of a bad step, the worst first. All ranks, if none stands out."""
        blame = self.own
        if not np.isfinite(self.losses).all() and not math.isfinite(self.norm):
            blame = np.where(np.isfinite(self.losses), 0.0, 1.0)
        elif (finite := np.where(np.isfinite(blame), blame, 0)).max() >= self.norm / 2:
            blame = finite  # they explain the spike, so the ranks that were left out have no part in it
        worst_first = np.argsort(-blame, kind="stable")
        return worst_first[blame[worst_first] >= _BLAME_SHARE * blame.max()].tolist()

    def sets_level(self, has_lasted: bool) -> bool:
        """Whether a clipped spike is the new normal. One rank's fault never is."""
        return has_lasted and "clipped" in self.kinds and len(self.culprits) == len(self.own)

    @property
    def culprit(self) -> int | None:
        """The first of them, unless they are all alike."""
        return self.culprits[0] if len(self.own) == 1 or len(self.culprits) < len(self.own) else None


class Verdict:
    """Scalars on the device.

    Attributes:
        skip: A float32 flag, as fused optimizers take it.
        factor: What the gradient is to be multiplied by, or None if spikes are skipped.
        norm_after: The gradient's norm once it has been, or NaN if the step is skipped.
        is_spoilt: Whether this rank's forward passes may have harmed its buffers.
    """

    def __init__(
        self, pool: Tensor, rank: int, limits: Limits, clips: bool, clip_limit: Tensor | float, scale: Tensor | None
    ) -> None:
        """`clip_limit` is a norm to which the gradient has been clipped since `pool[NOW]` was measured."""
        norm = pool[:SAMPLES].max().sqrt()
        spike: Tensor | float = limits.spike
        if limits.samples:  # a small batch, as an epoch's last may be, has a larger norm
            spike = (limits.samples / pool[SAMPLES]).nan_to_num(posinf=1).clamp(min=1).sqrt() * spike
        losses = pool[PER_RANK + LOSS :: 3]
        # Garbage in a batch may raise the norm no more than a hard batch does, but it raises the loss far more.
        is_bad = ~(norm <= spike) | ((norm > spike / 2) & (losses.nan_to_num(-math.inf, -math.inf).max() > limits.loss))
        skip = ~norm.isfinite() if clips else is_bad
        self.skip = skip.float()
        self.factor = self.norm_after = None
        if clips:
            now = pool[NOW].sqrt().clamp(max=clip_limit)  # type: ignore[arg-type]
            self.factor = (limits.level / now).clamp(max=1).where(is_bad & ~skip, 1).float()
            self.norm_after = (now * self.factor).masked_fill(skip, math.nan)
        self.is_spoilt = is_bad | (pool[PER_RANK + 3 * rank + DROPPED] > 0)
        is_overflow = torch.zeros_like(is_bad)
        self._scale = None
        if scale is not None:  # down at 1, the scale cannot be the cause
            losses_are_finite = losses.isfinite().all()
            is_overflow = ~norm.isfinite() & losses_are_finite & (scale.reshape(()) > 1)
            self.is_spoilt &= ~is_overflow
            self._scale = losses_are_finite, scale
        self._limits = limits
        self._on_host = transfer.to_host(torch.cat([pool, torch.stack([is_bad, skip, is_overflow])]))
        self._arrival = transfer.mark(pool.device)
        self._outcome: Outcome | None = None

    def spare(self, scale: Tensor | None) -> None:
        """After a scaler's update. A loss that is not finite says nothing of the scale, which would sink to nothing."""
        if scale is not None and self._scale is not None:
            losses_are_finite, before = self._scale
            scale.copy_(scale.where(losses_are_finite, before))

    def outcome(self) -> Outcome:
        """Waits until the device has passed this step's backward pass."""
        self._outcome = self._outcome or self._read()
        return self._outcome

    def _read(self) -> Outcome:
        transfer.wait_for(self._arrival)
        values = self._on_host.numpy()
        ranks, flags = values[PER_RANK:-3].reshape(-1, 3), map(bool, values[-3:].tolist())
        norm = math.sqrt(np.maximum(values[BEFORE], values[NOW]))
        own, dropped = np.sqrt(ranks[:, OWN]), ranks[:, DROPPED].nonzero()[0].tolist()
        return Outcome(
            norm, self._limits, float(values[SAMPLES]), bool(values[PASSES]), own, ranks[:, LOSS], dropped, *flags
        )
