from datetime import timedelta

from lightning.pytorch.strategies import DDPStrategy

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
