"""What a feature adds to a training step, from two fits that take turns a few steps at a time.

A machine's speed wanders by more than most features cost, so fits that run one after the other cannot be compared.
"""

import statistics
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple
from unittest import mock

import lightning as L
import psutil
from torch.utils.data import DataLoader

from benchmarks.common import settled_clock
from raygrad.cluster import couriers
from raygrad.cluster.channel import Channel

WARM_UP = 3


class Cost(NamedTuple):
    """Seconds a step. `error` is the standard error of `added`."""

    bare: float
    added: float
    error: float

    @classmethod
    def of(cls, bare, added):
        """Means, so that what happens only now and then is counted."""
        return cls(statistics.fmean(bare), statistics.fmean(added), statistics.stdev(added) / len(added) ** 0.5)

    def in_ms(self):
        return f"{1000 * self.added:+.2f} ± {1000 * self.error:.2f} ({self.added / self.bare:+.1%})"


class Turns(L.Callback):
    """Trains only while it holds the baton, and hands that back every `length` steps."""

    def __init__(self, length):
        self.length = length
        self.baton, self.handed_back = threading.Semaphore(0), threading.Semaphore(0)

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step >= WARM_UP and (trainer.global_step - WARM_UP) % self.length == 0:
            self.handed_back.release()
            self.baton.acquire()

    def seconds_a_step(self):
        start = settled_clock()
        self.baton.release()
        self.handed_back.acquire()
        return (settled_clock() - start) / self.length


def fit(module, batch, steps, callbacks, **options):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    with tempfile.TemporaryDirectory() as root:
        trainer = L.Trainer(callbacks=callbacks, max_epochs=1, devices=1, default_root_dir=root, **quiet, **options)
        trainer.fit(module, DataLoader([batch] * steps, batch_size=None))


def cost_of(callbacks, module, bare_module, batch, turns, length, **options):
    bare, featured, may_send = Turns(length), Turns(length), threading.Event()

    def train(module, callbacks, turn):
        try:
            fit(module, batch, WARM_UP + turns * length, [*callbacks, turn], **options)
        finally:
            turn.handed_back.release(turns + 1)  # so that a failure is raised, and not waited for

    def channel_in_turn(exchange, interval, on_trouble):
        """The actors work only when they are sent something. That must slow the fit that sends, and not the other."""
        return Channel(lambda: may_send.wait() and exchange(), 2 * interval, on_trouble)  # it trains half of the time

    may_send.set()
    with mock.patch.object(couriers, "Channel", channel_in_turn), ThreadPoolExecutor(2) as pool:
        fits, without, added = [], [], []
        for arguments in (bare_module, [], bare), (module, callbacks, featured):
            fits.append(pool.submit(train, *arguments))
            arguments[-1].handed_back.acquire()
        _wait_for_quiet()
        for _ in range(turns):
            may_send.clear()
            without.append(bare.seconds_a_step())
            may_send.set()
            added.append(featured.seconds_a_step() - without[-1])
        bare.baton.release()
        featured.baton.release()
        for each in fits:
            each.result()
    return Cost.of(without, added)


def _wait_for_quiet():
    """Ray starts beside the first steps, which is timed apart."""
    for _ in range(30):
        if psutil.cpu_percent(interval=1) * psutil.cpu_count() < 30:
            return
