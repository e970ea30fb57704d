"""A user's program: `python -m tests.launching.driver GATES OPTIONS` launches the job, and prints the result.

The ranks wait before step N for as long as the file GATES/N exists, and leave GATES/reached-N as they come to it.
"""

import json
import os
import signal
import sys
import time
from functools import partial
from pathlib import Path

import raygrad


def wait_at_gate(gates, trainer):
    (gates / f"reached-{trainer.global_step}").touch()
    while (gates / str(trainer.global_step)).exists():
        time.sleep(0.05)


def die_in_a_migration(sign):
    """Rank 1, once: the ranks have voted for it, and rank 0 goes on to swap its optimizer."""
    from raygrad.migration.migration import Migration

    def die(migration):
        sign.unlink()
        os.kill(os.getpid(), signal.SIGKILL)

    if sign.exists() and os.environ["RANK"] == "1":
        Migration.commit = die


def train(gates):
    from tests.launching import job

    die_in_a_migration(gates / "die-in-migration")
    note = Path("note.txt")
    return job.weights(partial(wait_at_gate, gates)), note.exists() and note.read_text()


if __name__ == "__main__":
    result = raygrad.launch(partial(train, Path(sys.argv[1])), **json.loads(sys.argv[2]))
    print("result:", json.dumps([*result.value, str(result.checkpoint)]))
