import hypothesis
import pytest
import torch

from tests.ranks import Ranks

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
hypothesis.settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def ranks():
    """`ranks(3).run(function)` runs it on a pool of three ranks that lives as long as the tests."""
    pools = {}
    yield lambda world_size: pools.setdefault(world_size, Ranks(world_size))
    for pool in pools.values():
        pool.close()
