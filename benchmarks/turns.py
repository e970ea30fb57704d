"""What a feature adds to a training step, from two fits that take turns a few steps at a time.

A machine's speed wanders by more than most features cost, so fits that run one after the other cannot be compared.
"""

import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import lightning as L
import psutil
from torch.utils.data import DataLoader

from benchmarks.common import settled_clock

WARM_UP = 3


class Cost(NamedTuple):
    """Seconds a step. `error` is the standard error of `added`."""

    bare: float
    added: float
    error: float

    def in_ms(self):
        return f"{1000 * self.added:+.2f} ± {1000 * self.error:.2f} ({self.added / self.bare:+.1%})"


class Turns(L.Callback):
    """Trains only while it holds the baton, and hands that on every `length` steps."""

    def __init__(self, length):
        self.length = length
        self.baton, self.handed_back = threading.Semaphore(0), threading.Semaphore(0)

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step >= WARM_UP and (trainer.global_step - WARM_UP) % self.length == 0:
            self.handed_back.release()
            self.baton.acquire()

    def take_one(self):
        """Its seconds, and the CPU seconds of raygrad's threads meanwhile."""
        start, background = settled_clock(), _background_seconds()
        self.baton.release()
        self.handed_back.acquire()
        return settled_clock() - start, _background_seconds() - background


def _background_seconds():
    threads = [each for each in threading.enumerate() if each.name == "raygrad-channel"]
    return sum(time.clock_gettime(time.pthread_getcpuclockid(each.ident)) for each in threads)


def _wait_for_quiet():
    """Ray starts beside the first steps, which is timed apart."""
    for _ in range(30):
        if psutil.cpu_percent(interval=1) * psutil.cpu_count() < 30:
            return


def fit(module, batch, steps, callbacks, **options):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    with tempfile.TemporaryDirectory() as root:
        trainer = L.Trainer(callbacks=callbacks, max_epochs=1, devices=1, default_root_dir=root, **quiet, **options)
        trainer.fit(module, DataLoader([batch] * steps, batch_size=None))


def cost_of(callbacks, module, bare_module, batch, turns, length, **options):
    """Means, so that what happens only now and then is counted."""
    bare, featured = Turns(length), Turns(length)

    def train(module, callbacks, turn):
        try:
            fit(module, batch, WARM_UP + turns * length, [*callbacks, turn], **options)
        finally:
            turn.handed_back.release(turns + 1)  # so that a failure is raised, and not waited for

    with ThreadPoolExecutor(2) as pool:
        fits = []
        for arguments in (bare_module, [], bare), (module, callbacks, featured):
            fits.append(pool.submit(train, *arguments))
            arguments[-1].handed_back.acquire()
        _wait_for_quiet()
        pairs = []
        for _ in range(turns):
            (without, spilt), (with_it, _) = bare.take_one(), featured.take_one()
            # raygrad's threads do not keep to the turns. Their time counts as if it had stopped training.
            pairs.append(((without - spilt) / length, (with_it + spilt) / length))
        bare.baton.release()
        featured.baton.release()
        for each in fits:
            each.result()
    added = [with_it - without for without, with_it in pairs]
    bare_seconds = statistics.fmean(without for without, _ in pairs)
    return Cost(bare_seconds, statistics.fmean(added), statistics.stdev(added) / turns**0.5)
