from datetime import timedelta

import lightning as L
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import RandomSampler

from raygrad import lightning_private
from tests.callbacks import toy


def test_the_loggers_step_and_accumulation_are_found(tmp_path):
    seen = []

    class Looks(toy.Toy):
        def on_after_backward(self):
            seen.append((lightning_private.logger_step(self.trainer), lightning_private.is_accumulating(self.trainer)))

    toy.trainer(tmp_path, accumulate_grad_batches=2).fit(Looks(), toy.batches(3))
    assert seen == [(0, True), (0, False), (1, False)]


def test_the_broadcast_before_each_batch_is_found(tmp_path):
    trainer, calls = toy.trainer(tmp_path), []
    undo = lightning_private.around_batch_broadcast(
        trainer, lambda: calls.append("before"), lambda: calls.append("after")
    )
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor()
    undo()
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor()
    assert calls == ["before", "after"]


def test_ddps_options_are_found():
    strategy = DDPStrategy(ddp_comm_hook=print, timeout=timedelta(seconds=7))
    assert lightning_private.ddp_options(strategy) == (True, True, timedelta(seconds=7))


def test_the_spawning_launcher_has_that_name():
    launcher = L.Trainer(accelerator="cpu", devices=2, strategy="ddp_spawn", logger=False).strategy.launcher
    assert type(launcher).__name__ == lightning_private.SPAWNING_LAUNCHER


def test_a_wrapped_sampler_is_found():
    wrapper = DistributedSamplerWrapper(sampler := RandomSampler(range(4)), num_replicas=2, rank=0)
    assert getattr(wrapper.dataset, lightning_private.WRAPPED_SAMPLER) is sampler


def test_the_method_that_reads_saved_hyperparameters_has_that_name():
    [name] = (name for name, one in vars(lightning_private.IgnoresSavedHyperparameters).items() if callable(one))
    assert name in vars(LightningCLI)
