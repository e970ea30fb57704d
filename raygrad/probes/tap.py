"""Catching a rank's own gradients in the moment between the backward pass and their averaging."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from raygrad import torch_private
from raygrad.stats.measure import measure_records


class Tap:
    """DDP averages copies of the gradients and writes them back when the backward pass ends. The tap's own end-of-pass
    call is queued before DDP's, so it can measure all of `.grad` at once, while the last buckets are still travelling.
    """

    def __init__(self, on_end: Callable[[], None], on_error: Callable[[Exception], None]) -> None:
        self.measures = False
        self.saw_unannounced = False  # a backward pass ran without `open`
        self._on_end, self._on_error = on_end, on_error
        self._handles: dict[int, RemovableHandle] = {}
        self._is_open = self._at_once = False
        self._queued: set[int] = set()
        self._order: list[int] = []
        self._waiting: list[Tensor] = []
        self._records: list[Tensor] = []

    def attach(self, tensors: Iterable[tuple[int, Tensor]]) -> None:
        """Hook those that are new, or no longer frozen."""
        for index, tensor in tensors:
            if index not in self._handles and tensor.requires_grad and not torch.nn.parameter.is_lazy(tensor):
                self._handles[index] = tensor.register_post_accumulate_grad_hook(partial(self._on_gradient, index))

    def detach(self) -> None:
        for handle in self._handles.values():
            handle.remove()
        self._handles.clear()
        # Or a cycle keeps the owner's CUDA events, and a forked loader worker that collects them is aborted.
        self._on_end = lambda: None
        self.close()

    def open(self, at_once: bool) -> None:
        """`at_once` measures each gradient as it appears, for those that are averaged in place."""
        self.close()
        self._is_open, self._at_once = True, at_once

    def close(self) -> tuple[list[int], Tensor | None]:
        """The parameters in the order in which the pass reached them, and a record for each."""
        order, records = self._order, self._records
        self._is_open, self._order, self._records, self._waiting, self._queued = False, [], [], [], set()
        return order, (records[0] if len(records) == 1 else torch.cat(records)) if records else None

    @torch_private.never_compiled
    def _on_gradient(self, index: int, tensor: Tensor) -> None:
        """Every parameter of every step passes here, so the usual case calls no Python function."""
        if not self._is_open:
            self.saw_unannounced = True
        elif (gradient := tensor.grad) is not None:  # or an optimizer that steps inside backward was here first
            self._order.append(index)
            self._waiting.append(gradient)
            is_fleeting = self._at_once or gradient.is_sparse  # DDP averages a sparse gradient in place, always
            if is_fleeting or torch_private.backward_pass_id() not in self._queued:
                self._attend(is_fleeting)

    @torch.compiler.disable
    def _attend(self, is_fleeting: bool) -> None:
        if is_fleeting:
            self._measure()
        if (backward_pass := torch_private.backward_pass_id()) not in self._queued:
            self._queued.add(backward_pass)
            torch_private.after_this_backward_pass(self._end)

    @torch.compiler.disable
    def _end(self) -> None:
        self._measure()
        self._on_end()

    def _measure(self) -> None:
        waiting, self._waiting = self._waiting, []
        try:
            if waiting and self.measures:
                self._records.append(measure_records(waiting))
        except Exception as error:  # it would otherwise end the backward pass, and the run
            self._on_error(error)
