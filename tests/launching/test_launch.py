"""launch on an embedded Ray: its endings, and what it refuses."""

import json
import os
import signal

import pytest

import raygrad
from raygrad.cluster.room import Survey
from raygrad.store.claim import claimed
from raygrad.store.storage import Storage
from tests.launching import job
from tests.launching.support import driver, result_of
from tests.programs import Program, wait_for


def state_of(folder):
    return json.loads((folder / "raygrad_runs/run/raygrad.json").read_text())["state"]


def test_a_run_is_stopped_fails_is_killed_and_still_ends_as_an_unbroken_one(ranks, tmp_path):
    options = {"num_workers": 2, "name": "run", "checkpoint_steps": 20}
    (tmp_path / "slow").touch()
    with Program(*driver(tmp_path, **options), cwd=tmp_path) as program:
        program.until((tmp_path / "reached-1").exists)
        os.kill(program.pid, signal.SIGTERM)
        assert program.wait() == 128 + signal.SIGTERM
        wait_for(lambda: not program.survivors(), 5)
        run = raygrad.Run.open(tmp_path)
        assert f"Stopped at step {len(run.history())}, and saved" in program.output
    assert state_of(tmp_path) == "stopped"
    with pytest.raises(raygrad.ConfigurationError, match="never overwrites"):
        raygrad.launch(print, storage_path=tmp_path / "raygrad_runs", name="run")

    (tmp_path / "slow").unlink()
    for name in "fail-18", "20", "die-in-migration":
        (tmp_path / name).touch()
    with Program(*driver(tmp_path, resume=True, max_failures=3, **options), cwd=tmp_path) as program:
        program.until(lambda: "Restart 1 of 3" in program.output)
        (tmp_path / "fail-18").unlink()
        first_traceback = program.output.partition("Traceback")[2].partition("Restart")[0]
        assert first_traceback.endswith("ZeroDivisionError: the user's own mistake\n")
        program.until((tmp_path / "reached-20").exists)  # just after a save
        next(each for each in program.survivors() if "RayTrainWorker" in each.cmdline()[0]).kill()
        (tmp_path / "20").unlink()
        report = run.migrate("lion", step=22, timeout=200)  # asked between two attempts, and answered after a third
        assert (report.status, report.step) == ("committed", 22)
        weights = result_of(program)[0]
        assert program.output.count("died without a traceback") == 2
    assert weights == ranks(2).run(job.weights, devices=2, schedule={22: "lion"}, default_root_dir=tmp_path / "x")[0]
    assert run.history()["step"].tolist() == list(range(30))
    assert state_of(tmp_path) == "finished"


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


def test_two_launches_cannot_share_a_folder(tmp_path):
    with claimed(Storage(tmp_path / "run"), "id", False, None), pytest.raises(raygrad.ConfigurationError, match="Anot"):
        raygrad.launch(print, storage_path=tmp_path, name="run", resume=True)


def test_room_is_counted_node_by_node():
    nodes = [{"CPU": 6, "GPU": 4}, {"CPU": 16, "GPU": 1}]
    fixed = Survey({"CPU": 4, "GPU": 1}, nodes, [nodes[0], {"CPU": 16}], {"CPU": 22, "GPU": 5}, [])
    assert (fixed.room, fixed.capacity, fixed.ceiling, fixed.can_grow) == (1, 2, 2, False)
    assert "Asked for 3 workers with 4 CPU and 1 GPU each. Ray has 22 CPU and 5 GPU on 2 nodes" in fixed.describe(3)
    growing = Survey(fixed.needs, nodes, nodes, {"CPU": 64, "GPU": 8}, [])
    assert growing.ceiling == 8
    assert "may grow it to 64 CPU and 8 GPU" in growing.describe(3)
