"""What the callbacks leave in a Trainer: during a fit nothing that stops a copy, and after it nothing of the device."""

import gc

import lightning as L
import pytest
import torch

import raygrad
from raygrad.guard.verdict import Verdict
from raygrad.probes.stopwatch import Stopwatch
from raygrad.probes.transfer import Measurement
from tests.callbacks import toy
from tests.ranks import forkserver


def every_callback():
    monitors = raygrad.GradientMonitor(replay_nonfinite=True), raygrad.WeightMonitor(update_interval=1)
    migration = raygrad.OptimizerMigration({2: "lion"}, probation=3)
    return [*monitors, raygrad.SpikeGuard(rollback=2), migration, raygrad.GradientCheck()]


class SendsTheTrainer(L.Callback):
    """As a loader does to each worker that is not forked, if its `collate_fn` is a method of the DataModule."""

    sent = 0

    def on_train_epoch_start(self, trainer, _):
        worker = forkserver().Process(target=id, args=[trainer])
        worker.start()
        worker.join()
        self.sent += worker.exitcode == 0


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, raygrad.DistributedAdamW])
def test_the_trainer_pickles_during_a_fit_and_training_is_unchanged(optimizer, tmp_path):
    sender, sent, kept = SendsTheTrainer(), toy.Toy(optimizer), toy.Toy(optimizer)
    for module, more in (sent, [sender]), (kept, []):
        with toy.said() as messages:
            toy.trainer(tmp_path, callbacks=every_callback() + more, max_epochs=3).fit(module, toy.batches(3))
        assert not any("stops measuring" in message for message in messages)
    assert sender.sent == 3
    assert all(map(torch.equal, sent.parameters(), kept.parameters()))


def test_no_event_or_pinned_memory_waits_for_the_garbage_collector(tmp_path):
    """A forked loader worker that collected them would be aborted by CUDA."""

    def holders():
        return sum(type(each) in (Stopwatch, Measurement, Verdict) for each in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = holders()
        toy.trainer(tmp_path, callbacks=every_callback()).fit(toy.Toy(), toy.batches(4))
        assert holders() == before
    finally:
        gc.enable()
