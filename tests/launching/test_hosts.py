"""A launch on a Ray cluster of real hosts, which come and go."""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import raygrad
from tests import programs
from tests.hosts import Network
from tests.launching import job
from tests.launching.support import S3_VARIABLES, driver, result_of, s3_server, s3_url

pytestmark = programs.needs_namespaces


class Cluster:
    def __init__(self, network, folder):
        self._network, self._folder, self.head = network, folder, network.add_host()
        self.head.env |= S3_VARIABLES
        self.head.start_ray(self.head, folder)
        self.replace_other()

    def replace_other(self):
        self.other = self._network.add_host()
        self.other.env |= S3_VARIABLES
        self.other.start_ray(self.head, self._folder)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Network() as network:
        yield Cluster(network, tmp_path_factory.mktemp("cluster"))


def test_a_run_that_migrates_and_loses_a_host_ends_as_an_unbroken_one(cluster, ranks, tmp_path):
    for gate in "2", "14":
        (tmp_path / gate).touch()
    options = {"address": f"{cluster.head.address}:6379", "max_failures": 1, "checkpoint_steps": 10, "name": "run"}
    program = cluster.head.start(*driver(tmp_path, num_workers=2, **options), cwd=tmp_path)
    program.until((tmp_path / "reached-2").exists)
    run = raygrad.Run.open(tmp_path)
    with ThreadPoolExecutor() as pool:
        report = pool.submit(run.migrate, "lion", step=11, timeout=100)  # a step after the checkpoint, which lacks it
        program.until(lambda: any(run.folder.glob("requests/*.ordered")))
        time.sleep(1)  # for the order to reach rank 0
        (tmp_path / "2").unlink()
        assert (report.result().status, report.result().step) == ("committed", 11)
    program.until((tmp_path / "reached-14").exists)
    cluster.other.kill()
    (tmp_path / "14").unlink()
    program.until(lambda: "Waiting for nodes to join" in program.output)
    assert "running" in (run.folder / "raygrad.json").read_text()
    cluster.replace_other()

    weights, _, checkpoint = result_of(program)
    assert weights == ranks(2).run(job.weights, devices=2, schedule={11: "lion"}, default_root_dir=tmp_path / "x")[0]
    assert checkpoint == str(run.folder / "checkpoints/step-00000030.ckpt")
    assert "on host-2 went down with the node" in program.output
    assert [(report.to_kind, report.step) for report in run.migrations()] == [("lion", 11)]
    assert run.history()["step"].tolist() == list(range(30))
    assert list(run.gradients().norm_history) == pytest.approx(run.history()["grad_norm"].tolist())
    attempts = json.loads((run.folder / "raygrad.json").read_text())["attempts"]
    assert [(attempt["first_step"], sorted(attempt["nodes"])) for attempt in attempts] == [
        (0, ["host-1", "host-2"]),
        (10, ["host-1", "host-3"]),
    ]


def test_a_request_that_the_cluster_cannot_meet_fails_at_once(cluster, tmp_path):
    program = cluster.head.start(*driver(tmp_path, address=f"{cluster.head.address}:6379", num_workers=3), cwd=tmp_path)
    assert program.wait() == 1
    assert "Asked for 3 workers with 1 CPU each. Ray has 2 CPU on 2 nodes" in program.output
    assert "Waiting" not in program.output


def test_an_elastic_run_on_an_object_store_with_no_shared_directory(cluster, tmp_path):
    head, home = cluster.head, tmp_path / "project é"
    home.mkdir()
    (home / "note.txt").write_text("by a relative path")
    (home / "module.py").touch()
    cluster.other.shell(f"mount -t tmpfs empty '{home}'")
    server = head.start(*s3_server(head.address, 9000), cwd=tmp_path)
    server.until(lambda: "Running on" in server.output)
    bucket = (
        f"import pyarrow.fs; pyarrow.fs.FileSystem.from_uri({s3_url(head.address, 9000)!r})[0].create_dir('bucket')"
    )
    assert head.start(sys.executable, "-c", bucket, cwd=tmp_path).wait() == 0

    (tmp_path / "12").touch()
    options = {"storage_path": s3_url(head.address, 9000), "max_failures": 1, "checkpoint_steps": 10, "name": "run"}
    command = "env", f"RAY_ADDRESS={head.address}:6379", *driver(tmp_path, num_workers=[1, 2], **options)
    program = head.start(*command, cwd=home)
    program.until((tmp_path / "reached-12").exists)
    cluster.other.kill()
    (tmp_path / "12").unlink()

    assert result_of(program)[1:] == ["by a relative path", "s3://bucket/runs/run/checkpoints/step-00000030.ckpt"]
    assert "work in a temporary copy" in program.output
    assert "The global batch has changed: 1 ranks go on from 2" in program.output
    assert raygrad.Run.open(home).history()["ranks"].tolist() == [2] * 10 + [1] * 20
    assert "PUT /bucket/runs/run/raygrad.json" in server.output or "POST /bucket/runs/run/raygrad.json" in server.output
