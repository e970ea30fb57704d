"""Seeded parameters and gradients that any rank can recompute for any other, and torch's optimizers as references."""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist

from raygrad.optim import collective, exchange, layout, paired
from tests.device import DEVICE

SHAPES = [(13, 7), (5,), (), (2, 3, 4), (1,), (64, 9), (0, 3)]
TRANSPORT = exchange.transport_for(torch.device(DEVICE))


def rank_and_size():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def run_on(ranks, world_size, function, *args, **kwargs):
    """A world size of 0 is this process, with no process group."""
    return ranks(world_size).run(function, *args, **kwargs) if world_size else [function(*args, **kwargs)]


def make_parameters(shapes=SHAPES, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    dtypes = dtype if isinstance(dtype, list) else [dtype] * len(shapes)
    return [
        torch.nn.Parameter(torch.randn(shape, generator=generator, dtype=each).to(DEVICE))
        for shape, each in zip(shapes, dtypes, strict=True)
    ]


def gradient(parameter, index, step, rank):
    generator = torch.Generator().manual_seed(1 + index + 1000 * step + 1_000_000 * rank)
    return torch.randn(parameter.shape, generator=generator, dtype=parameter.dtype).to(parameter.device)


def always(index, step, rank):
    return True


def set_own_gradients(parameters, step, uses=always):
    rank, _ = rank_and_size()
    for index, parameter in enumerate(parameters):
        used = parameter.requires_grad and uses(index, step, rank)
        parameter.grad = gradient(parameter, index, step, rank) if used else None


def set_mean_gradients(parameters, step, uses=always, drawn_for=None):
    """DDP's average: a rank that did not use a parameter counts as zero."""
    _, size = rank_and_size()
    for index, (parameter, model) in enumerate(zip(parameters, drawn_for or parameters, strict=True)):
        users = [rank for rank in range(size) if parameter.requires_grad and uses(index, step, rank)]
        own = [gradient(model, index, step, rank).to(parameter.dtype) for rank in users]
        parameter.grad = sum(own) / size if own else None


def step_both(ours, reference, steps, uses=always, max_grad_norm=None):
    """`ours` gets this rank's gradients and `reference` their mean."""
    for step in steps:
        set_own_gradients(parameters_of(ours), step, uses)
        set_mean_gradients(parameters_of(reference), step, uses)
        if max_grad_norm:
            torch.nn.utils.clip_grad_norm_(parameters_of(reference), max_grad_norm)
        ours.step()
        reference.step()


def step_alone(optimizer, steps, uses=always):
    for step in steps:
        set_own_gradients(parameters_of(optimizer), step, uses)
        optimizer.step()


def parameters_of(optimizer):
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def assert_same(ours, reference, **tolerances):
    """Weights, state and options."""
    tolerances = tolerances or {"rtol": 2e-5, "atol": 2e-6}
    torch.testing.assert_close(parameters_of(ours), parameters_of(reference), **tolerances)
    saved, expected = ours.state_dict(), reference.state_dict()
    torch.testing.assert_close(saved["state"], expected["state"], check_device=False, **tolerances)
    assert saved["param_groups"] == expected["param_groups"]


@contextlib.contextmanager
def small_buckets(transport="paired", bucket_bytes=600):
    """Many buckets and both kinds of message from small tensors. "collective" is the path that NCCL always takes."""
    chosen = {"paired": TRANSPORT, "collective": collective}[transport]
    with (
        mock.patch.object(layout, "BUCKET_BYTES", bucket_bytes),
        mock.patch.object(paired, "DIRECT_ELEMENTS", 30),
        mock.patch.object(exchange, "transport_for", lambda device: chosen),
    ):
        yield
