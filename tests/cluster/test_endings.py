"""Ctrl-C or a crash leaves no process and no scratch folder, and a run folder that opens."""

import os
import signal

import pytest

import raygrad
from tests.cluster.test_launchers import JOB
from tests.programs import Program, wait_for


def steps_recorded(folder):
    """Once the first flush is whole: it writes the history, and then the statistics."""
    return len(raygrad.Run.open(folder).history()) if any(folder.rglob("latest/gradients*")) else 0


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
def test_nothing_is_left_running(ending, scratch, tmp_path):
    with Program("env", f"RAY_TMPDIR={scratch}", *JOB, "plain", tmp_path, 20_000, cwd=tmp_path) as program:
        seen = program.until(lambda: steps_recorded(tmp_path))
        assert len(program.survivors()) > 5
        # A terminal signals the whole group; a crash takes one process.
        os.killpg(program.pid, ending) if ending == signal.SIGINT else os.kill(program.pid, ending)
        assert program.wait() != 0
        wait_for(lambda: not program.survivors(), 20)
    assert not any(scratch.glob("raygrad-*"))

    run = raygrad.Run.open(tmp_path)
    history, trained = run.history(), len((tmp_path / "steps-0").read_text())
    assert history["step"].tolist() == list(range(len(history)))
    assert len(history) >= (trained if ending == signal.SIGINT else seen)
    assert run.gradients().average_norm > 0
    with pytest.raises(raygrad.MigrationError, match="has ended"):
        run.migrate("lion")
