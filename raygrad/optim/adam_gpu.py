"""Launches the fused Adam kernel: once for each bucket and group. The host never waits."""

import functools
import math
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from raygrad.optim import adam_kernels
from raygrad.optim.gradients import Gradients
from raygrad.optim.moments import Moments
from raygrad.optim.piece import Piece
from raygrad.stats import gpu, record

BLOCK, WARPS = 2048, 4

_TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


class FusedStep:
    """One optimizer step on one GPU. Call `update` for the pieces of each bucket and group, then `records`."""

    def __init__(self, gradients: Gradients, moments: Moments, measure: bool) -> None:
        self._gradients, self._moments, self._device = gradients, moments, gradients.device
        self._stream = torch.cuda.current_stream(self._device).cuda_stream if self._device.type == "cuda" else 0
        # [start, stop] of each parameter's block records.
        self._ranges = np.zeros((2, len(gradients.used)), np.int64)
        self._recorded = 0
        self._partials = None
        if measure:
            blocks = sum(part.segment.length // BLOCK + len(part.pieces) for part in gradients.parts)
            self._partials = torch.empty(2, blocks + 1, record.WIDTH, dtype=torch.float64, device=self._device)

    def takes(self, dtype: torch.dtype, device: torch.device, group: dict[str, Any]) -> bool:
        """A rate on the device would have to be read back, so torch's kernel gets those."""
        lr = group["lr"]
        return dtype in _TYPES and device == self._device and (not isinstance(lr, Tensor) or lr.is_cpu)

    def update(
        self,
        pieces: list[Piece],
        gradients: list[Tensor],
        peaks: list[Tensor],
        group: dict[str, Any],
        cache: dict[Any, Any],
    ) -> None:
        """`cache` is the segment's, and keeps the last table of each group."""
        views = self._moments.views
        columns: list[int] = []
        for place, (piece, gradient) in enumerate(zip(pieces, gradients, strict=True)):
            _, m, v = views[piece.index]
            columns += (
                piece.stop - piece.start,
                piece.index,
                piece.weights.data_ptr(),
                gradient.data_ptr(),
                m.data_ptr(),
                v.data_ptr(),
                0 if piece.master is None else piece.master.data_ptr(),
                peaks[place].data_ptr() if peaks else 0,
            )
        # A table holds addresses but no tensors, so it is right for whatever lies there. It stays on its stream.
        key, slot = (columns, self._recorded, self._stream), (FusedStep, pieces[0].group)
        if slot not in cache or cache[slot][0] != key:
            cache[slot] = key, _table(columns, self._recorded, self._device)
        table, indices, ranges = cache[slot][1]
        self._ranges[:, indices] = ranges
        blocks, self._recorded = int(ranges[1, -1]) - self._recorded, int(ranges[1, -1])
        if not blocks:
            return

        lr, decay, (beta1, beta2) = float(group["lr"]), float(group["weight_decay"]), map(float, group["betas"])
        decoupled, partials = group["decoupled_weight_decay"], self._partials
        with torch.cuda.device_of(table):
            adam_kernels.adam_step[(blocks,)](
                table,
                len(pieces),
                self._moments.states[self._device, torch.float32].step,
                self._gradients.divisor,
                self._gradients.skip,
                partials,
                0 if partials is None else partials.stride(0),
                lr,
                beta2,
                1 - beta1,
                1 - beta2,
                math.log(max(beta1, 1e-30)),
                math.log(max(beta2, 1e-30)),
                float(group["eps"]),
                -1.0 if group["maximize"] else 1.0,
                0.0 if decoupled else decay,
                1 - lr * decay if decoupled else 1.0,
                _TYPES[pieces[0].weights.dtype],
                _TYPES[gradients[0].dtype],
                bool(peaks),
                BLOCK,
                num_warps=WARPS,
                # Else the compiler may round otherwise with records than without, or in aligned blocks than in others.
                enable_fp_fusion=False,
            )

    def forgo_records(self) -> None:
        """For when some pieces are stepped by other means."""
        self._partials = None

    def records(self) -> Tensor | None:
        if self._partials is None:
            return None
        with torch.cuda.device_of(self._partials):
            merge = _merge(self._ranges.tobytes(), self._partials.shape[1], self._device, self._stream)
            return merge(self._partials.view(-1, record.WIDTH)).view(2, -1, record.WIDTH)


def _table(columns: list[int], first_record: int, device: torch.device) -> tuple[Tensor, Any, Any]:
    sizes, indices, *addresses = np.fromiter(columns, np.int64, len(columns)).reshape(-1, 8).T
    blocks = -(-sizes // BLOCK)
    stops = blocks.cumsum()
    starts = stops - blocks
    table = gpu.upload(np.array([starts, sizes, indices, first_record + starts, *addresses]), device)
    return table, indices.copy(), first_record + np.array([starts, stops])


@functools.lru_cache(maxsize=64)
def _merge(ranges: bytes, update_row: int, device: torch.device, stream: int) -> gpu.Merge:
    starts, stops = (np.concatenate([row, row + update_row]) for row in np.frombuffer(ranges, np.int64).reshape(2, -1))
    return gpu.Merge(starts, stops, device)
