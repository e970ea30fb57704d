"""The Numba backend's threads, cache and portability."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

import raygrad
from raygrad.stats import cpu_kernels, record
from raygrad.stats.dense import DTYPES
from raygrad.stats.histogram import histogram
from raygrad.stats.measure import measure_records
from tests.stats.reference import huge_zeros, normal

ROOT = Path(raygrad.__file__).parents[1]


def run(code, cwd=ROOT, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"} | variables
    command = [sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    yield lambda: torch.set_num_threads(3)
    torch.set_num_threads(before)


def test_the_kernels_agree_on_the_kinds():
    kinds = [cpu_kernels.FLOAT32, cpu_kernels.BFLOAT16, cpu_kernels.FLOAT16, cpu_kernels.FLOAT64]
    assert [DTYPES[kind] for kind in kinds] == [torch.float32, torch.bfloat16, torch.float16, torch.float64]
    assert tuple(dtype.itemsize for dtype in DTYPES) == cpu_kernels.ITEMSIZES


def test_threads_and_alignment_change_no_bit(three_threads):
    tensors = [normal(size).float() for size in (3_000_001, 7, 500_000)]
    records, counts = measure_records(tensors), histogram(tensors)
    three_threads()
    moved = [torch.cat([tensor[:1], tensor])[1:] for tensor in tensors]
    assert torch.equal(measure_records(moved), records)
    assert torch.equal(histogram(moved), counts)
    assert torch.get_num_threads() == 3


def test_more_than_2_to_the_31_values(three_threads):
    three_threads()
    values = huge_zeros(2**31 + 100)
    values[-1] = 8
    (row,) = measure_records([values]).tolist()
    assert (row[record.COUNT], row[record.ZEROS], row[record.MAX]) == (2**31 + 100, 2**31 + 99, 8)


def test_a_forked_child_measures_and_nothing_heavy_is_imported():
    run("""
        import os, sys, threading
        import numpy as np, torch, raygrad

        torch.set_num_threads(2)
        values = torch.from_numpy(np.arange(4e6))
        before = raygrad.WeightStats.of(values)
        assert any(thread.name.startswith("raygrad") for thread in threading.enumerate())
        assert not {"ray", "lightning", "triton", "torch._dynamo"} & set(sys.modules)
        if not os.fork():
            os._exit(raygrad.WeightStats.of(values) != before or threading.active_count() != 2)
        assert os.wait()[1] == 0
    """)


def test_a_processor_without_vector_or_half_instructions(tmp_path):
    code = """
        import torch
        from raygrad.stats.measure import measure_records
        from tests.stats.reference import assert_records_match, hard_values

        every_half = torch.arange(-2**15, 2**15).to(torch.int16).view(torch.float16)
        tensors = [*every_half.split(256), *hard_values(torch.float32).values()]
        assert_records_match(measure_records(tensors), tensors)
    """
    run(code, NUMBA_CPU_NAME="generic", NUMBA_CACHE_DIR=str(tmp_path))


def test_a_read_only_install(tmp_path):
    # Files stand where the folders would go, because permissions do not stop root.
    shutil.copytree(ROOT / "raygrad", tmp_path / "raygrad", ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "raygrad/stats/__pycache__").touch()
    (tmp_path / "blocked").touch()
    code = """
        import numpy as np
        from raygrad.stats.cpu_kernels import cut

        assert cut(np.array([[64, 5, 0]]), np.empty((1, 4), np.int64)) == 1
        print(len(cut.stats.cache_hits))
    """

    def with_home(name):
        return run(code, tmp_path, HOME=str(tmp_path / name), XDG_CACHE_HOME=str(tmp_path / name))

    assert [with_home("home").stdout for _ in range(2)] == ["0\n", "1\n"]
    assert "NUMBA_CACHE_DIR" in with_home("blocked").stderr
