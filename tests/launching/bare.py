"""Training functions with no Lightning, which start sooner. As a program, it launches one that never ends."""

import multiprocessing
import os
import sys
import time
from pathlib import Path

import raygrad


def fail_and_then_halt(folder):
    """Rank 1 is at fault, and rank 0 fails for want of it."""
    import torch.distributed as dist

    with (folder / f"starts-{dist.get_rank()}").open("a") as starts:
        print(os.environ["HOME"], Path.cwd(), os.environ["COLOUR"], sys.argv, file=starts)
    if not (folder / "failed").exists():
        print("a word from", dist.get_rank(), flush=True)
        if dist.get_rank() == 0:  # as a loader's worker would
            child = multiprocessing.Process(target=lambda: print("its child speaks"))  # which no import can find
            child.start()
            child.join()
        dist.barrier()
        if dist.get_rank() == 1:
            (folder / "failed").touch()
            raise ZeroDivisionError("the user's own mistake")
        dist.barrier()
    raise raygrad.TrainingStopped("past saving", "last.ckpt")


def hang():
    print("hanging")
    time.sleep(600)


if __name__ == "__main__":
    raygrad.launch(hang)
