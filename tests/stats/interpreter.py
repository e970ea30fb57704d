"""Runs functions under Triton's interpreter, in a process of its own: Triton picks its mode when it is imported."""

import io
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import torch


def pack(value):
    """torch's own format keeps strides, offsets and shared storage."""
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def unpack(data, device=None):
    return torch.load(io.BytesIO(data), map_location=device, weights_only=False)


def _start():
    os.environ["TRITON_INTERPRET"] = "1"
    torch.set_num_threads(1)


def _call(data):
    function, arguments = unpack(data)
    return pack(function(*arguments))


class Interpreter(ProcessPoolExecutor):
    """`run(function, *arguments)` calls a module-level function there."""

    def __init__(self):
        super().__init__(1, multiprocessing.get_context("spawn"), _start)

    def run(self, function, *arguments):
        return unpack(self.submit(_call, pack((function, arguments))).result())
