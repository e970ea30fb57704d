import functools

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import BaseFinetuning, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.strategies import DDPStrategy

from raygrad import ShardedStrategy
from tests.strategy.support import Model, adamw, fit, outcome


class Stepwise(Model):
    """Makes its own batches, since Lightning restarts a loader when it resumes mid-epoch."""

    def training_step(self, batch, batch_idx):
        generator = torch.Generator().manual_seed(10 * self.global_step + self.global_rank)
        return self.loss(torch.randint(11, (2, 4), generator=generator).to(self.device))


def weights_and_state(trainer):
    parameters = dict(trainer.lightning_module.named_parameters())
    return {"parameters": parameters, "state": outcome(trainer)["state"], "rates": outcome(trainer)["rates"]}


def save_mid_epoch(strategy, folder, precision):
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=2, save_top_k=-1)
    options = {"callbacks": [saver], "enable_checkpointing": True, "precision": precision, "gradient_clip_val": 0.1}
    trainer = fit(Stepwise(), strategy(), **options)
    trainer.save_checkpoint(folder / "after.ckpt")
    return weights_and_state(trainer)


def resume(strategy, path, precision):
    return weights_and_state(fit(Stepwise(), strategy(), ckpt_path=path, precision=precision, gradient_clip_val=0.1))


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_a_checkpoint_from_mid_epoch_resumes_bit_exactly_and_at_another_world_size(ranks, tmp_path, precision):
    end = ranks(3).run(save_mid_epoch, ShardedStrategy, tmp_path, precision)[0]
    resumed = ranks(3).run(resume, ShardedStrategy, tmp_path / "step=4.ckpt", precision)[0]
    torch.testing.assert_close(resumed, end, rtol=0, atol=0)
    elsewhere = ranks(2).run(resume, ShardedStrategy, tmp_path / "after.ckpt", precision)[0]
    torch.testing.assert_close(elsewhere, end, rtol=0, atol=0)


@pytest.mark.parametrize(("saver", "loader"), [(DDPStrategy, ShardedStrategy), (ShardedStrategy, DDPStrategy)])
def test_checkpoints_interchange_with_ddps(ranks, tmp_path, saver, loader):
    end = ranks(2).run(save_mid_epoch, saver, tmp_path, "32-true")[0]
    torch.testing.assert_close(ranks(2).run(resume, loader, tmp_path / "step=2.ckpt", "32-true")[0], end)


class Thaw(BaseFinetuning):
    def freeze_before_training(self, pl_module):
        self.freeze(pl_module.first)

    def finetune_function(self, pl_module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(pl_module.first, optimizer)

    def on_train_start(self, trainer, pl_module):
        pl_module.first.requires_grad_(trainer.global_step > 2)  # Lightning restores the groups, but not this


class Unscheduled(Stepwise):
    def configure_optimizers(self):
        return adamw(parameter for parameter in self.parameters() if parameter.requires_grad)


def finetune(folder):
    run = functools.partial(fit, limit_train_batches=2, val_check_interval=2)
    saver = ModelCheckpoint(folder, "{epoch}", save_top_k=-1, save_on_train_epoch_end=True)
    end = weights_and_state(run(Unscheduled(), "raygrad", callbacks=[Thaw(), saver], enable_checkpointing=True))
    resumed = run(Unscheduled(), "raygrad", callbacks=[Thaw()], ckpt_path=folder / "epoch=1.ckpt")
    torch.testing.assert_close(weights_and_state(resumed), end, rtol=0, atol=0)
    assert [state["step"] for state in end["state"][0].values()][-3:] == [6, 4, 4]
    return end["parameters"]


def test_layers_that_a_callback_unfreezes_are_averaged_and_resume(ranks, tmp_path):
    torch.testing.assert_close(*ranks(2).run(finetune, tmp_path), rtol=0, atol=0)


class Fault(lightning.Callback):
    def on_train_end(self, trainer, pl_module):
        trainer.optimizers[0].timeout = 0.3
        if trainer.global_rank == 1:
            raise ZeroDivisionError("the first fault")


def fail_on_one_rank(folder):
    callbacks = [Fault(), OnExceptionCheckpoint(folder)]
    try:
        fit(Model(), ShardedStrategy(), callbacks=callbacks, enable_checkpointing=True)
    except ZeroDivisionError as error:
        return error.__notes__
    finally:
        dist.barrier()


def test_a_save_on_the_one_rank_that_failed_neither_hangs_nor_hides_the_failure(ranks, tmp_path):
    healthy, (note,) = ranks(2).run(fail_on_one_rank, tmp_path)
    assert healthy is None
    assert note.startswith("No checkpoint was saved")
