"""However the ranks are started, the figures are right, the weights are unchanged and no process is left."""

import sys

import pytest
import torch

import raygrad
from tests import programs
from tests.callbacks import test_figures
from tests.callbacks.setups import Setup
from tests.hosts import Network

JOB = (sys.executable, "-m", "tests.cluster.job")
SHARDED = {"rtol": 1e-5, "atol": 1e-6}  # its step rounds differently


def fit_unwatched(root):
    return test_figures.fit(Setup(), root, [])


@pytest.fixture(scope="module")
def unwatched(ranks, tmp_path_factory):
    return ranks(2).run(fit_unwatched, tmp_path_factory.mktemp("unwatched"))[0]


def check(folder, unwatched=None, **tolerance):
    references = [torch.load(path) for path in sorted(folder.glob("reference-*.pt"))]
    run = raygrad.Run.open(folder)
    assert run.world_size == len(references)
    test_figures.check_run(run, references, Setup())
    if unwatched:
        torch.testing.assert_close(references[-1][-1]["after"], unwatched, **tolerance or {"rtol": 0, "atol": 0})
    return run


def test_lightnings_own_launcher(unwatched, tmp_path):
    programs.run(*JOB, "popen", tmp_path, cwd=tmp_path)
    check(tmp_path / "ddp", unwatched)
    check(tmp_path / "sharded", unwatched, **SHARDED)


def test_spawned_ranks(unwatched, tmp_path):
    programs.run(*JOB, "spawn", tmp_path, cwd=tmp_path)
    check(tmp_path / "ddp", unwatched)
    check(tmp_path / "sharded", unwatched, **SHARDED)


def test_the_users_own_ray_train(unwatched, tmp_path):
    programs.run(*JOB, "ray-train", tmp_path, cwd=tmp_path)
    check(tmp_path, unwatched)


@programs.needs_namespaces
def test_torchrun_on_two_hosts_with_no_ray_cluster(unwatched, tmp_path):
    with Network() as network:
        hosts = [network.add_host() for _ in range(2)]
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--master-addr={hosts[0].address}"]
        jobs = [
            host.start(*torchrun, f"--node-rank={rank}", *JOB[1:], "two-hosts", tmp_path, cwd=tmp_path)
            for rank, host in enumerate(hosts)
        ]
        assert [job.wait() for job in jobs] == [0, 0]
    check(tmp_path / "sharded", unwatched, **SHARDED)
    assert '"nodes": ["host-1", "host-2"]' in (check(tmp_path / "ddp", unwatched).folder / "raygrad.json").read_text()


@programs.needs_namespaces
def test_a_plain_trainers_ray_stays_on_loopback(tmp_path):
    _, outside = programs.run_traced(*JOB, "plain", tmp_path, cwd=tmp_path, PYTHONPATH=programs.PYTHONPATH)
    assert outside == set()
    check(tmp_path)
