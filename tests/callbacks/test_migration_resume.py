"""Resuming after a migration, and after a change of the optimizer in code."""

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

import raygrad
from raygrad import ConfigurationError, OptimizerMigration
from tests.callbacks import toy
from tests.callbacks.test_migration import Module, Validated, fit
from tests.migration.toys import PARAMETERS, assert_same, build

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SCHEDULE = {2: "muon", 4: "lion", 10: "radam"}


def saver(root):
    return ModelCheckpoint(root, "{step}", every_n_train_steps=4, save_top_k=-1)


def saving_fit(root, module, *callbacks, **options):
    return fit(root, module, *callbacks, saver(root), enable_checkpointing=True, **options)


def test_a_resumed_run_is_bit_exact_and_no_entry_fires_twice(tmp_path):
    whole = Module()
    saving_fit(tmp_path, whole, OptimizerMigration(SCHEDULE))
    for step in (4, 8):
        module, callback = Module(), OptimizerMigration(SCHEDULE | {3: "sgd"})
        fit(tmp_path, module, callback, ckpt_path=tmp_path / f"step={step}.ckpt")
        assert module.kinds == whole.kinds[step:]
        assert_same(toy.weights_of(module), toy.weights_of(whole))
        assert (
            [each.step for each in callback.reports] == [each.step for each in callback.run.migrations()] == [2, 4, 10]
        )


def on_ranks(root, resume, dtype):
    module = Module(dtype=dtype)
    run = fit if resume else saving_fit
    run(root, module, OptimizerMigration(SCHEDULE), sharded=dist.is_initialized(), ckpt_path=resume)
    return toy.weights_of(module)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_sharded_run_resumes_bit_exactly_and_at_another_world_size(ranks, tmp_path, dtype):
    whole, _ = ranks(2).run(on_ranks, tmp_path, None, dtype)
    assert_same(ranks(2).run(on_ranks, tmp_path, tmp_path / "step=4.ckpt", dtype)[1], whole)
    if dtype == torch.float64:
        torch.testing.assert_close(on_ranks(tmp_path, tmp_path / "step=4.ckpt", dtype), whole)


@pytest.mark.parametrize(("old", "new"), [("sgd", "adamw"), ("radam", "adam"), ("adamw", "muon"), ("adam", "adamw")])
def test_a_changed_class_takes_up_a_checkpoint_that_raygrad_never_saw(tmp_path, old, new):
    saving_fit(tmp_path, Module(old, lr=0.01), steps=8)
    module, callback = Module(new, lr=0.002, weight_decay=0.03), OptimizerMigration()
    trainer = saving_fit(tmp_path, module, callback, ckpt_path=tmp_path / "step=8.ckpt", steps=16)
    (report,) = callback.run.migrations()
    assert (report.from_kind, report.to_kind, report.step, report.params_migrated) == (old, new, 8, PARAMETERS)
    assert module.kinds == [new] * 8 and trainer.lr_scheduler_configs[0].scheduler.last_epoch == 16
    assert report.lr_after[0] == pytest.approx(report.lr_before[0] * 0.2)
    assert [group["weight_decay"] for group in trainer.optimizers[0].param_groups] == [0.03, 0]

    again, callback = Module(new, lr=0.002, weight_decay=0.03), OptimizerMigration()
    fit(tmp_path, again, callback, ckpt_path=tmp_path / "step=12.ckpt", steps=16)
    assert_same(toy.weights_of(again), toy.weights_of(module))
    assert callback.reports == [report]


@pytest.mark.parametrize(("code", "runs", "migrations"), [("adamw", "lion", 1), ("lion", "lion", 1), ("sgd", "sgd", 2)])
def test_the_checkpoints_kind_wins_unless_the_code_has_changed(tmp_path, code, runs, migrations):
    saving_fit(tmp_path, Module(), OptimizerMigration({2: "lion"}), steps=4)
    module, callback = Module(code), OptimizerMigration({2: "lion"})
    fit(tmp_path, module, callback, ckpt_path=tmp_path / "step=4.ckpt", steps=6)
    assert (module.kinds, len(callback.reports)) == ([runs] * 2, migrations)


def test_a_checkpoint_whose_kind_cannot_be_told_needs_from_kind(tmp_path):
    saving_fit(tmp_path, Module(), steps=4)
    checkpoint = torch.load(path := tmp_path / "step=4.ckpt")
    for group in checkpoint["optimizer_states"][0]["param_groups"]:
        del group["decoupled_weight_decay"]
    torch.save(checkpoint, path)
    with pytest.raises(ConfigurationError, match="from_kind="):
        fit(tmp_path, Module("lion"), OptimizerMigration(), ckpt_path=path)
    fit(tmp_path, Module("lion"), callback := OptimizerMigration(from_kind="adamw"), ckpt_path=path, steps=5)
    assert callback.reports[0].from_kind == "adamw"


def test_a_class_that_raygrad_does_not_know_loads_only_its_own_state(tmp_path):
    def adadelta():
        return Module(lambda net: torch.optim.Adadelta(build(net, "sgd").param_groups[0]["params"]))

    saving_fit(tmp_path / "own", adadelta(), steps=4)
    assert fit(tmp_path, adadelta(), OptimizerMigration(), ckpt_path=tmp_path / "own/step=4.ckpt").global_step == 12
    saving_fit(tmp_path / "other", Module("rmsprop"), steps=4)
    with pytest.raises(ConfigurationError, match="holds the state of rmsprop"):
        fit(tmp_path, adadelta(), OptimizerMigration(), ckpt_path=tmp_path / "other/step=4.ckpt")
    with pytest.raises(ConfigurationError, match="cannot be told"):
        fit(tmp_path, Module(), OptimizerMigration(), ckpt_path=tmp_path / "own/step=4.ckpt")


@pytest.mark.parametrize("seen", [False, True])
def test_a_converted_checkpoint_resumes_as_if_the_run_had_migrated_there(tmp_path, seen):
    saving_fit(tmp_path, Module(), *[OptimizerMigration()] * seen, steps=4)
    converted, _ = raygrad.convert(tmp_path / "step=4.ckpt", "adafactor")
    module, live = Module(), Module()
    fit(tmp_path, module, OptimizerMigration(), ckpt_path=converted)
    fit(tmp_path, live, OptimizerMigration({4: "adafactor"}))
    assert_same(toy.weights_of(module), toy.weights_of(live))


def with_a_plateau(root, resume):
    module, callback = Validated(), OptimizerMigration(rules=[raygrad.OnPlateau("score", "lion", patience=2)])
    each_epoch = ModelCheckpoint(root, "{step}", save_top_k=-1)
    fit(root, module, callback, each_epoch, enable_checkpointing=True, steps=20, ckpt_path=resume)
    return [each.step for each in callback.reports], toy.weights_of(module)


def test_a_rule_fires_at_the_same_step_after_a_resume(ranks, tmp_path):
    whole, _ = ranks(2).run(with_a_plateau, tmp_path, None)
    assert whole[0] == [18]
    for step in (12, 16):
        assert_same(ranks(2).run(with_a_plateau, tmp_path, tmp_path / f"step={step}.ckpt")[0], whole)


class FullySharded(Module):
    def configure_model(self):
        self.net.scale.data = self.net.scale.data.view(1)
        fully_shard(self.net.to(memory_format=torch.contiguous_format))


def under_fsdp(root, kind, resume, distributed):
    module, callback = FullySharded(kind), OptimizerMigration({2: "lion", 6: "rmsprop"})
    strategy = ModelParallelStrategy(2, 1, save_distributed_checkpoint=distributed)
    (fit if resume else saving_fit)(root, module, callback, strategy=strategy, steps=8, ckpt_path=resume)
    return module.kinds, toy.weights_of(module)


@pytest.mark.parametrize("distributed", [False, True])
def test_fsdp2_migrates_and_resumes(ranks, tmp_path, distributed):
    (kinds, whole), _ = ranks(2).run(under_fsdp, tmp_path, "adamw", None, distributed)
    assert kinds == ["adamw"] * 2 + ["lion"] * 4 + ["rmsprop"] * 2
    assert_same(
        ranks(2).run(under_fsdp, tmp_path, "adamw", tmp_path / "step=4.ckpt", distributed)[0], (kinds[4:], whole)
    )
    changed, _ = ranks(2).run(under_fsdp, tmp_path, "sgd", tmp_path / "step=4.ckpt", distributed)[0]
    assert changed == ["sgd"] * 2 + ["rmsprop"] * 2
