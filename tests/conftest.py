import gc
import os
import signal
import tempfile
from pathlib import Path

import hypothesis
import pytest
import torch

from tests.device import DEVICE
from tests.programs import PYTHONPATH
from tests.ranks import Ranks

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
hypothesis.settings.load_profile("seeded")
torch.set_num_threads(1)
# A shell's background job ignores Ctrl-C, and the programs that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ.update(PYTHONPATH=PYTHONPATH, OMP_NUM_THREADS="1")


@pytest.fixture(scope="session", autouse=True)
def _imports_are_no_garbage():
    gc.freeze()  # or each full collection looks through all of torch and Lightning
    yield
    gc.unfreeze()


@pytest.fixture
def scratch():
    """Where the embedded Rays of this test's programs keep their files. tmp_path is too long for their sockets."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield Path(folder)


@pytest.fixture(scope="session")
def ranks():
    """`ranks(3).run(function)` runs it on a pool of three ranks that lives as long as the tests."""
    pools = {}
    yield lambda world_size: pools.setdefault(world_size, Ranks(world_size, "gloo" if DEVICE == "cpu" else "nccl"))
    for pool in pools.values():
        pool.close()
