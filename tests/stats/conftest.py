import functools
import importlib
from unittest import mock

import numpy as np
import pytest
import torch

from tests.stats.interpreter import Interpreter, pack, unpack


def with_backend(name, function, *arguments):
    backend = importlib.import_module(f"raygrad.stats.{name}")
    # Triton's interpreter computes in NumPy, which warns of what a GPU does silently.
    with mock.patch("raygrad.stats.backends.backend_for", return_value=backend), np.errstate(all="ignore"):
        return function(*arguments)


def on_cuda(function, tensors):
    return function(unpack(pack(tensors), "cuda")).cpu()


@pytest.fixture(scope="session")
def interpreter():
    pytest.importorskip("triton")
    with Interpreter() as interpreter:
        yield interpreter


@pytest.fixture(scope="session", params=["numba", "plain", "triton", "cuda"])
def backend(request):
    """`backend(function, tensors)` calls the function with that backend's kernels."""
    if request.param == "triton":
        return functools.partial(request.getfixturevalue("interpreter").run, with_backend, "gpu")
    if request.param == "cuda":
        return on_cuda if torch.cuda.is_available() else pytest.skip("needs a GPU")
    return functools.partial(with_backend, "cpu" if request.param == "numba" else "plain")
