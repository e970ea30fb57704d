"""The fused Triton step: under the interpreter, as machine code for an H100, and on a GPU where there is one."""

import re
from unittest import mock

import numpy as np
import pytest
import torch

from raygrad import DistributedAdam, DistributedAdamW
from raygrad.optim import adam
from raygrad.stats import record
from tests.optim.support import gradient, make_parameters
from tests.stats.interpreter import Interpreter
from tests.stats.reference import assert_records_match

pytest.importorskip("triton")

from raygrad.optim import adam_gpu
from tests.stats.test_gpu import compile_launches, needs_gpu

# Whole blocks, a ragged end, and sizes that leave the next piece unaligned.
SHAPES = [(3, 2048), (2051,), (0,), (), (5, 1000), (7,)]


def convert_bfloat16(values, source, target, rounding):
    """The interpreter's own conversion truncates, where the compiled kernel rounds to nearest."""
    if target.is_bf16():
        return torch.tensor(values).bfloat16().view(torch.uint16).numpy()
    return values.astype(np.uint32) << 16


def with_kernel(function, *arguments):
    with (
        mock.patch.object(adam, "_has_triton", return_value=True),
        mock.patch("triton.runtime.interpreter._convert_float", convert_bfloat16),
        np.errstate(all="ignore"),
    ):
        return function(*arguments)


@pytest.fixture(scope="module", params=["interpreter", pytest.param("cuda", marks=needs_gpu)])
def run(request):
    """Calls `function(device, *arguments)` where the kernel can run."""
    if request.param == "cuda":
        yield lambda function, *arguments: function("cuda", *arguments)
        return
    with Interpreter() as interpreter:
        yield lambda function, *arguments: interpreter.run(with_kernel, function, "cpu", *arguments)


def on(device, dtype=torch.float32):
    return [torch.nn.Parameter(each.detach().to(device)) for each in make_parameters(SHAPES, dtype)]


def against_float64(device, dtype, options):
    parameters = on(device, dtype)
    exact = [torch.nn.Parameter(each.detach().double()) for each in parameters]
    ours, reference = (
        kind([{"params": each[:3]}, {"params": each[3:], "lr": 0.003}], lr=0.01, **options, **more)
        for kind, each, more in ((DistributedAdam, parameters, {"max_grad_norm": 5.0}), (torch.optim.Adam, exact, {}))
    )
    ours.measure_steps = True
    for step in range(4):
        if step == 2:
            parameters[0].data[1] = exact[0].data[1] = 7.0
        for index, (parameter, twin) in enumerate(zip(parameters, exact, strict=True)):
            used = (index, step) not in {(1, 0), (5, 3)}
            parameter.grad = gradient(parameter, index, step, 0) if used else None
            twin.grad = parameter.grad.double() if used else None
        before = [each.detach().float().clone() for each in parameters]
        torch.nn.utils.clip_grad_norm_(exact, 5.0)
        ours.step()
        reference.step()

    for piece, twin in zip(ours.pieces, exact, strict=True):
        torch.testing.assert_close(piece.tensor.double(), piece.of(twin.data), rtol=1e-6, atol=1e-6)
    saved, expected = ours.state_dict()["state"], reference.state_dict()["state"]
    torch.testing.assert_close(saved, expected, rtol=1e-5, atol=1e-7, check_dtype=False, check_device=False)
    assert torch.equal(parameters[0].grad, gradient(parameters[0], 0, 3, 0))

    weights, updates = ours.step_records.cpu()
    assert_records_match(weights[:5], [each.detach().cpu() for each in parameters[:5]])
    assert_records_match(
        updates[:5], [(new.detach() - old).cpu() for new, old in zip(parameters[:5], before, strict=False)]
    )
    assert weights[5].tolist() == updates[5].tolist() == list(record.EMPTY)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {"weight_decay": 0.1, "decoupled_weight_decay": True}),
        (torch.float32, {"weight_decay": 0.1, "amsgrad": True, "maximize": True, "betas": (0.0, 0.5), "eps": 1e-3}),
        (torch.float16, {"betas": (0.95, 0.9999)}),
        (torch.bfloat16, {"amsgrad": True}),
    ],
)
def test_weights_state_and_records_match_float64(run, dtype, options):
    run(against_float64, dtype, options)


def under_a_scaler(device):
    results = []
    for kind in (DistributedAdamW, torch.optim.AdamW):
        parameters, scaler = on(device), torch.amp.GradScaler(device, 1024.0)
        optimizer = kind(parameters, lr=0.01, eps=0.1, fused=True)
        for step in range(3):
            optimizer.zero_grad()
            loss = sum((each * gradient(each, index, step, 0)).sum() for index, each in enumerate(parameters))
            scaler.scale(loss).backward()
            if step == 1:
                parameters[4].grad[2, 2] = torch.inf
            scaler.step(optimizer)
            scaler.update()
        results.append((parameters, optimizer.state_dict()["state"], scaler.get_scale()))
    torch.testing.assert_close(*results, check_device=False)
    assert results[0][2] == 512


def test_it_unscales_and_skips_an_overflow(run):
    run(under_a_scaler)


def measured_or_not(device):
    runs = []
    for measure in (False, True):
        optimizer = DistributedAdamW(parameters := on(device), max_grad_norm=1.0)
        optimizer.measure_steps = measure
        for index, parameter in enumerate(parameters):
            parameter.grad = gradient(parameter, index, 0, 0)
        optimizer.step()
        runs.append(parameters)
        assert (optimizer.step_records is not None) == measure
    torch.testing.assert_close(*runs, rtol=0, atol=0)


def test_measuring_changes_no_weight(run):
    run(measured_or_not)


def masked(device):
    weight = torch.full((3,), -torch.inf, device=device, requires_grad=True)
    weight.grad = torch.zeros_like(weight)
    DistributedAdamW([weight]).step()
    return weight.tolist()


def test_an_infinite_weight_stays_so(run):
    assert run(masked) == [-torch.inf] * 3


def compiled(dtype, measure):
    parameters = make_parameters([(3, 2048), (5,)], dtype)
    optimizer = DistributedAdamW(parameters, fused=True)
    optimizer.measure_steps, optimizer.grad_scale = measure, torch.ones(())
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    return compile_launches(lambda _: with_kernel(optimizer.step), [])


@pytest.mark.parametrize(("dtype", "bytes_read", "bytes_written"), [(torch.float32, 16, 12), (torch.bfloat16, 16, 14)])
def test_whole_blocks_are_read_and_written_once_and_16_bytes_at_a_time(dtype, bytes_read, bytes_written):
    kernel, merge = compiled(dtype, measure=True)
    assert (kernel.name, merge.name) == ("adam_step", "merge_groups")
    assert set(re.findall(r"cvt\.(\w+)\.bf16(?:x2)?\.f32", kernel.asm["ptx"])) == (
        {"rn"} if dtype.itemsize == 2 else set()
    )
    for access, expected in (("ld", bytes_read), ("st", bytes_written)):
        wide = re.findall(access + r"\.global\S*\.(?:v4\.b32|v2\.b64)", kernel.asm["ptx"])
        assert len(wide) * 16 * 32 * adam_gpu.WARPS == adam_gpu.BLOCK * expected


@needs_gpu
def test_the_host_never_waits():
    parameters, scaler = on("cuda"), torch.amp.GradScaler("cuda")
    optimizer = DistributedAdamW(parameters, max_grad_norm=1.0, fused=True)
    optimizer.measure_steps = True
    for step in range(3):
        optimizer.zero_grad()
        scaler.scale(sum(each.sum() for each in parameters[step:])).backward()
        torch.cuda.set_sync_debug_mode("error" if step else "default")
        try:
            scaler.step(optimizer)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        scaler.update()
    assert optimizer.adam_state.step.tolist() == [1, 2, 3, 3, 3, 3]
