"""The strategy under a launch, and by its name. tests/cluster/test_launchers.py has the other launchers."""

import inspect
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from raygrad import ConfigurationError, ShardedStrategy
from raygrad.cluster import worker
from tests.programs import REPOSITORY
from tests.ranks import free_port
from tests.strategy.support import Model, fit, loader, make_trainer


def under_ddp():
    return dict(fit(Model(), "ddp").lightning_module.named_parameters())


def python(*arguments):
    run = subprocess.run([sys.executable, *map(str, arguments)], cwd=REPOSITORY, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run.stdout


def torchrun():
    return [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]


def place(rank, device_index=None):
    """Each rank on a node of its own, which the Trainer's defaults know nothing of."""
    return mock.Mock(rank=rank, local_rank=0, node_rank=rank, world_size=2, device_index=device_index)


def as_a_worker():
    with mock.patch.object(worker, "current", return_value=place(dist.get_rank())):
        with mock.patch("raygrad.callbacks.entry_point.callbacks", list):
            trainer = make_trainer(ShardedStrategy(), devices="auto")
        # An earlier test may have wrapped `fit` in this process, and the wrapper needs a whole launch.
        inspect.unwrap(type(trainer).fit)(trainer, Model(), loader(), loader())
    return dict(trainer.lightning_module.named_parameters())


def test_a_launched_worker_needs_no_devices_or_nodes(ranks):
    torch.testing.assert_close(ranks(2).run(as_a_worker), ranks(2).run(under_ddp))


def test_a_launch_and_a_trainer_that_disagree_on_gpus_are_refused():
    with (
        mock.patch.object(worker, "current", return_value=place(0, 0)),
        pytest.raises(ConfigurationError, match="use_gpu"),
    ):
        make_trainer(ShardedStrategy())


def test_the_name_is_known_whichever_is_imported_first():
    program = "import lightning, raygrad, pytorch_lightning as old\n"
    program += "for each in lightning, old: assert each.Trainer(strategy='raygrad').strategy.strategy_name == 'raygrad'"
    python("-c", program)


def test_the_example_trains_and_resumes(tmp_path):
    first, second = (python(*torchrun(), "examples/sharded_optimizer.py", tmp_path) for _ in range(2))
    assert "starting at step 0" in first
    assert "starting at step 100" in second
    losses = [float(line.split()[-1]) for line in (first + second).splitlines() if "loss" in line]
    assert losses[-1] < losses[0] / 4
