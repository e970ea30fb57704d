"""The Triton backend: its launches under the interpreter, its machine code, and its manners on a real GPU."""

import logging
import re
from unittest import mock

import numpy as np
import pytest
import torch

from raygrad.stats import backends, plain, record
from raygrad.stats.histogram import histogram
from raygrad.stats.measure import measure_records
from tests.stats.conftest import with_backend
from tests.stats.reference import DTYPES, assert_records_match, huge_zeros, normal

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402

from raygrad.stats import gpu, gpu_kernels  # noqa: E402

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def compile_launches(function, tensors):
    """Compile for an H100 each kernel that the call launches, with the very arguments it passes, and run none."""
    driver = mock.Mock()
    driver.get_current_target.return_value = GPUTarget("cuda", 90, 32)
    driver.get_current_device.return_value = "an absent H100"
    compiled, run = [], triton.JITFunction.run

    def compile_only(kernel, *arguments, **options):
        compiled.append(run(kernel, *arguments, **options | {"warmup": True}))

    with (
        mock.patch.object(type(triton.runtime.driver), "active", driver),
        mock.patch.object(triton.JITFunction, "run", compile_only),
    ):
        with_backend("gpu", function, tensors)
    return compiled


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_whole_blocks_are_read_16_bytes_at_a_time(dtype):
    kernel, _ = compile_launches(measure_records, [torch.ones(20_000, dtype=dtype)[1:]])
    wide_loads = re.findall(r"ld\.global\S*\.(?:v4\.b32|v2\.b64)", kernel.asm["ptx"])
    assert len(wide_loads) * 16 * 32 * kernel.metadata.num_warps == gpu.BLOCK * dtype.itemsize
    assert ".ftz" not in kernel.asm["ptx"]  # which would lose subnormal values


def test_the_histogram_kernel_compiles():
    kernels = compile_launches(histogram, [torch.ones(9, dtype=dtype) for dtype in DTYPES])
    assert [kernel.name for kernel in kernels] == ["count_blocks"] * 4


def test_the_launches_do_not_grow_with_the_tensors():
    tensors = [torch.ones(size, dtype=DTYPES[size % 2]) for size in range(3000)] + [huge_zeros(2**32)]
    names = [kernel.name for kernel in compile_launches(measure_records, tensors)]
    assert names == ["measure_blocks"] * 3 + ["merge_groups"] * 2


def merge_in_groups_of_four(partials, starts, stops):
    with mock.patch.object(gpu, "GROUP", 4), np.errstate(all="ignore"):
        return gpu.Merge(starts, stops, partials.device)(partials)


def test_merging_in_several_levels(interpreter):
    values = normal(60, 5) + 100
    starts, stops = np.array([23, 0, 4, 4, 9]), np.array([60, 4, 4, 9, 10])
    merged = interpreter.run(merge_in_groups_of_four, measure_records(list(values)), starts, stops)
    assert_records_match(merged, [values[start:stop] for start, stop in zip(starts, stops, strict=True)])


def measure_a_far_block():
    values = huge_zeros(2**32 + 3)
    values[-3:] = torch.tensor([1.0, 2.0, 6.0])
    last = 2**32 // gpu.BLOCK
    table = torch.tensor([0, values.data_ptr(), len(values), 0])
    partials = torch.empty(last + 1, record.WIDTH, dtype=torch.float64)
    gpu_kernels.measure_blocks[(1,)](table, 1, last, partials, triton.language.float16, gpu.BLOCK)
    return partials[last].tolist()


def test_offsets_beyond_32_bits(interpreter):
    assert interpreter.run(measure_a_far_block) == [3, 3, 14, 1, 6, 0, 0]


def measure_while_changing(values):
    first = measure_records([values])
    values += 1
    return torch.cat([first, measure_records([values]), measure_records([values.view(torch.bfloat16)[:50]])])


def test_a_cached_table_sees_new_values_and_dtypes(interpreter):
    values = normal(50).half()
    records = interpreter.run(with_backend, "gpu", measure_while_changing, values)
    assert_records_match(records, [values, values + 1, (values + 1).view(torch.bfloat16)])


def test_a_gpu_that_triton_cannot_use_gets_plain_torch(caplog):
    logger = logging.getLogger("raygrad")
    with (
        mock.patch.object(gpu, "check", side_effect=RuntimeError("no compiler")),
        mock.patch.object(logger, "handlers", [caplog.handler]),
    ):
        assert backends._fastest.__wrapped__(torch.device("cuda", 0)) is plain
    assert "no compiler" in caplog.text


@needs_gpu
def test_a_gpu_gets_triton():
    assert backends.backend_for(torch.device("cuda", 0)) is gpu


@needs_gpu
def test_the_host_never_waits():
    x = normal(300, 400).float().cuda()
    tensors = [x, x.half(), x[:, ::2], x[0].expand(9, 400), x.long()]
    measure_records(tensors), histogram(tensors)
    torch.cuda.set_sync_debug_mode("error")
    try:
        records, counts = measure_records(tensors[::-1]), histogram(tensors[::-1])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_records_match(records, tensors[::-1])
    assert counts.sum(1).tolist() == [tensor.numel() for tensor in tensors[::-1]]


@needs_gpu
def test_tables_survive_a_host_that_runs_far_ahead():
    values, busy = normal(10_000).float().cuda(), torch.ones(8192, 8192, device="cuda")
    views = [values[start : 9000 + 2 * start] for start in range(200)]
    measure_records(views[:1])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(20):
            busy @ busy
        records = torch.cat([measure_records([view]) for view in views]).cpu()
    assert_records_match(records, views)


@needs_gpu
def test_mixed_devices():
    tensors = [normal(100, seed=seed).to(device) for seed, device in enumerate(["cuda", "cpu", "cuda", "cpu"])]
    for ordered in (tensors, tensors[::-1]):
        records = measure_records(ordered)
        assert records.device == ordered[0].device
        assert_records_match(records, ordered)


@needs_gpu
def test_inside_a_cuda_graph():
    values, graph = normal(1000).float().cuda(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        records = measure_records([values])
    values += 1
    graph.replay()
    assert_records_match(records, [values])
