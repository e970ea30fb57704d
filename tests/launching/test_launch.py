"""launch on an embedded Ray: its endings, and what it refuses."""

import os
import re
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch

import raygrad
from raygrad.cluster import work
from raygrad.cluster.interrupts import Interrupts
from raygrad.cluster.room import Survey
from raygrad.cluster.worker import Plan
from raygrad.store.claim import claimed
from raygrad.store.manifest import Manifest
from raygrad.store.storage import Storage
from tests.callbacks import toy
from tests.launching import bare, job
from tests.launching.support import driver
from tests.launching.test_resume import inside
from tests.programs import Program, wait_for

SPIKE_ALERT = f"step {job.SPIKE}: exploding"


def test_a_run_resumes_is_killed_twice_and_stops_with_the_weights_of_an_unbroken_one(ranks, scratch, tmp_path):
    run = raygrad.Run(tmp_path / "raygrad_runs/run")
    ranks(2).run(inside, run.folder, max_steps=3, plan={"id": "earlier"})
    with pytest.raises(raygrad.ConfigurationError, match="never overwrites"):
        raygrad.launch(print, storage_path=run.folder.parent, name="run")

    for name in "20", "22", "24", "die-in-migration":
        (tmp_path / name).touch()
    options = {"num_workers": 2, "name": "run", "resume": True, "checkpoint_steps": 20, "max_failures": 2}
    command = "env", f"RAY_TMPDIR={scratch}", *driver(tmp_path, **options)
    with Program(*command, cwd=tmp_path) as program, ThreadPoolExecutor() as pool:
        program.until((tmp_path / "reached-20").exists)  # just after a save
        next(each for each in program.survivors() if "RayTrainWorker" in each.cmdline()[0]).kill()
        (tmp_path / "20").unlink()
        report = pool.submit(run.migrate, "lion", step=23, timeout=200)  # before a second attempt; answered by a third
        program.until(lambda: SPIKE_ALERT in program.output)
        (tmp_path / "22").unlink()
        assert (report.result().status, report.result().step) == ("committed", 23)
        os.killpg(program.pid, signal.SIGTERM)
        program.until(lambda: "Stopping with a checkpoint" in program.output)
        time.sleep(1)  # for the wish to reach rank 0
        (tmp_path / "24").unlink()
        assert program.wait() == 128 + signal.SIGTERM
        wait_for(lambda: not program.survivors(), 5)
        output = program.output
    assert not any(scratch.glob("raygrad-*"))
    assert (output.count("died without a traceback"), output.count(SPIKE_ALERT)) == (2, 1)
    assert [alert.step for alert in run.alerts() if alert.kind == "explosion"] == [job.SPIKE]
    manifest = Manifest.read(run.folder)
    assert (manifest.state, manifest.attempts[-1].pid) == ("stopped", program.pid)

    end, path = re.search(r"Stopped at step (\d+), and saved (.+)", output).groups()
    whole = {"devices": 2, "schedule": {23: "lion"}, "max_steps": int(end), "default_root_dir": tmp_path / "whole"}
    saved = [weight for name, weight in torch.load(path)["state_dict"].items() if name.startswith("net.")]
    assert torch.nn.utils.parameters_to_vector(saved).tolist() == ranks(2).run(job.weights, **whole)[0]
    for by in "step", "rank":
        expected = raygrad.Run.open(tmp_path / "whole").history(by).query("step >= 3")[["step", "loss", "grad_norm"]]
        assert run.history(by)[expected.columns].to_numpy() == pytest.approx(expected.to_numpy())


def test_a_failure_is_shown_by_its_own_traceback_and_retried_but_a_halt_is_not(capfd, tmp_path):
    options = {"num_workers": 2, "max_failures": 3, "env": {"COLOUR": "red"}, "storage_path": tmp_path}
    with toy.said() as said, pytest.raises(raygrad.TrainingStopped, match="past saving") as halt:
        raygrad.launch(partial(bare.fail_and_then_halt, tmp_path), **options)
    assert halt.value.checkpoint == "last.ckpt"
    [failure] = said
    assert failure.startswith("Rank 1 on ")
    assert failure.endswith("ZeroDivisionError: the user's own mistake\nRestart 1 of 3.")
    assert (tmp_path / "starts-0").read_text() == f"{Path.home()} {Path.cwd()} red {sys.argv}\n" * 2

    output = capfd.readouterr().out
    lines = set(re.sub(r" pid=\d+", "", output).splitlines())
    assert lines >= {"a word from 0", "(rank 1) a word from 1", "(rank 0) its child speaks"}
    assert "\x1b" not in output


def test_a_killed_driver_leaves_nothing_running(scratch, tmp_path):
    with Program("env", f"RAY_TMPDIR={scratch}", sys.executable, "-m", bare.__name__, cwd=tmp_path) as program:
        program.until(lambda: "hanging" in program.output)
        assert len(program.survivors()) > 5
        os.kill(program.pid, signal.SIGKILL)
        wait_for(lambda: not program.survivors(), 20)
    assert not any(scratch.glob("raygrad-*"))


def test_each_further_ctrl_c_waits_less_and_a_repeated_sigterm_changes_nothing(monkeypatch):
    handlers = {}
    monkeypatch.setattr(signal, "signal", handlers.__setitem__)
    interrupts = Interrupts(60)
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGTERM:
        handlers[number](number, None)
        assert interrupts.deadline - time.monotonic() == pytest.approx(60, abs=10)
    handlers[signal.SIGINT](signal.SIGINT, None)
    assert interrupts.deadline <= time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        handlers[signal.SIGINT](signal.SIGINT, None)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"num_workers": (3, 2)}, "num_workers"),
        ({"keep_checkpoints": 0}, "keep_checkpoints=0"),
        ({"checkpoint_minutes": float("nan")}, "checkpoint_minutes"),
        ({"resume": True}, "needs the name"),
        ({"storage_path": "s3://key:secret@bucket"}, "holds a password"),
        ({"address": "ray://127.0.0.1:10001"}, "ray job submit"),
    ],
)
def test_bad_arguments_are_named_before_ray_starts(options, words, tmp_path):
    with pytest.raises(raygrad.ConfigurationError, match=words):
        raygrad.launch(print, **{"storage_path": tmp_path} | options)


def test_a_function_that_cannot_be_sent_is_refused(tmp_path):
    with pytest.raises(raygrad.ConfigurationError, match="inside the function"):
        raygrad.launch(partial(print, threading.Lock()), storage_path=tmp_path)


def test_a_worker_that_sees_only_a_folder_of_the_same_name_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(work, "_SIGHTING_SECONDS", 0)
    with pytest.raises(raygrad.ConfigurationError, match="storage_path that all nodes share"):
        work._check_storage(Plan("id", "host", 1, Storage(tmp_path), None, None, 1))


def test_two_launches_cannot_share_a_folder(tmp_path):
    with claimed(Storage(tmp_path / "run"), "id", False, None), pytest.raises(raygrad.ConfigurationError, match="Anot"):
        raygrad.launch(print, storage_path=tmp_path, name="run", resume=True)


def test_room_is_counted_node_by_node():
    nodes = [{"CPU": 6, "GPU": 4}, {"CPU": 16, "GPU": 1}]
    fixed = Survey({"CPU": 4, "GPU": 1}, nodes, [nodes[0], {"CPU": 16}], False, [])
    assert (fixed.room, fixed.capacity) == (1, 2)
    assert "Asked for 3 workers with 4 CPU and 1 GPU each. Ray has 22 CPU and 5 GPU on 2 nodes" in fixed.describe(3)
