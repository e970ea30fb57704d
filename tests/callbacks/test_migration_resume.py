"""Resuming after a migration, and after a change of the optimizer in code."""

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.optim import lr_scheduler as lrs

import raygrad
from raygrad import ConfigurationError, OptimizerMigration
from tests.callbacks import toy
from tests.callbacks.migrating import (
    Module,
    Unfreezing,
    Validated,
    by_hand,
    fit,
    on_tour,
    partly_frozen,
    saving_fit,
    slow_cosine,
    tour,
)
from tests.migration.toys import PARAMETERS, assert_same, batch, build

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SCHEDULE = {2: "muon", 4: "lion", 10: "radam"}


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


@pytest.mark.parametrize("kind", ["adamw", "lion"])
def test_a_group_that_is_added_after_a_resume_gets_the_settings_that_it_would_have_had(tmp_path, kind):
    order = {"to": kind, "lr": 1e-4, "betas": (0.8, 0.9), "weight_decay": 0.25}
    whole = saving_fit(tmp_path, Module(), OptimizerMigration({2: order}), steps=5)
    resumed = fit(tmp_path, Module(), OptimizerMigration(), ckpt_path=tmp_path / "step=4.ckpt", steps=5)
    for name in ("lr", "betas", "weight_decay"):
        assert resumed.optimizers[0].defaults[name] == whole.optimizers[0].defaults[name]
    assert whole.optimizers[0].defaults["lr"] < 1e-4


@pytest.mark.parametrize("callbacks", [list, lambda: [OptimizerMigration()]], ids=["unseen", "seen"])
def test_converting_to_the_same_kind_keeps_the_settings_for_groups_that_are_added(tmp_path, callbacks):
    saving_fit(tmp_path, Module(betas=(0.8, 0.9)), *callbacks(), steps=4)
    path, _ = raygrad.convert(tmp_path / "step=4.ckpt", "adamw", lr=1e-4)
    resumed = fit(tmp_path, Module(betas=(0.8, 0.9)), OptimizerMigration(), ckpt_path=path, steps=5)
    assert resumed.optimizers[0].defaults["betas"] == (0.8, 0.9)


def test_with_no_migration_a_group_that_is_added_after_a_resume_gets_the_codes_settings(tmp_path):
    saving_fit(tmp_path, Module(weight_decay=0.1), OptimizerMigration(), steps=4)
    resumed = fit(tmp_path, Module(weight_decay=0.2), OptimizerMigration(), ckpt_path=tmp_path / "step=4.ckpt", steps=5)
    assert resumed.optimizers[0].defaults["weight_decay"] == 0.2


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


def test_a_scheduler_that_comes_with_the_new_class_keeps_the_codes_scale(tmp_path):
    saving_fit(tmp_path, Module("sgd", None), steps=4)
    module = Module("adamw", lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1), lr=2e-3)
    trainer = fit(tmp_path, module, OptimizerMigration(), ckpt_path=tmp_path / "step=4.ckpt", steps=6)
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(2e-3)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (lambda each: lrs.OneCycleLR(each, 0.01, 20), lambda each: lrs.CosineAnnealingLR(each, 10**6)),
        (lambda each: lrs.LinearLR(each, 1.0, 0.0, 4), None),
    ],
)
def test_a_schedule_that_changes_with_the_class_is_the_codes_own(tmp_path, old, new):
    saving_fit(tmp_path, Module("adamw", old), steps=4)
    trainer = fit(tmp_path, Module("sgd", new, lr=0.01), OptimizerMigration(), ckpt_path=tmp_path / "step=4.ckpt")
    group = trainer.optimizers[0].param_groups[0]
    assert (group["lr"], group["momentum"]) == (pytest.approx(0.01), 0.9) and "max_lr" not in group


class Remembering(Module):
    def on_train_batch_start(self, *_):
        vars(self).setdefault("seen", {})[self.global_step] = toy.weights_of(self)


def failing_probation(root, resume=None):
    module, callback = Remembering(), OptimizerMigration({7: {"to": "lion", "lr": 30.0, "probation": 6}})
    run = fit if resume else saving_fit
    trainer = run(root, module, callback, steps=16, sharded=dist.is_initialized(), ckpt_path=resume)
    undone = callback.reports[-1]
    assert undone.status == "rolled back" and module.kinds[-1] == "adamw" and module.net(batch(99)) < 2.5
    return undone.step, module.seen[undone.step], trainer.optimizers[0].param_groups[0]["lr"]


def test_a_checkpoint_of_spoilt_weights_on_probation_still_goes_back_to_before_the_switch(ranks, tmp_path):
    (step, weights, lr), _ = ranks(2).run(failing_probation, tmp_path)
    path = tmp_path / "step=8.ckpt"
    assert torch.load(path)["state_dict"]["net.head.weight"].abs().max() > 10
    assert_same(failing_probation(tmp_path, path), (step, weights, pytest.approx(lr)))


def test_a_changed_class_keeps_the_cuts_that_a_plateau_has_made(tmp_path):
    class OnPlateau(Validated):
        def configure_optimizers(self):
            optimizer = build(self.net, self.kind, **self.arguments)
            scheduler = lrs.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "score"}

    trainer = fit(tmp_path, OnPlateau(), OptimizerMigration({2: "lion"}), steps=16)
    trainer.save_checkpoint(path := tmp_path / "cut-twice.ckpt")
    fit(tmp_path, OnPlateau("sgd", lr=0.04), callback := OptimizerMigration(), ckpt_path=path, steps=17)
    assert callback.reports[-1].lr_after == pytest.approx((0.01, 0.005))


def test_groups_that_a_finetuning_callback_added_are_resumed(tmp_path):
    saving_fit(tmp_path, whole := partly_frozen(), OptimizerMigration({2: "lion"}), Unfreezing(), steps=16)
    module = partly_frozen()
    fit(tmp_path, module, OptimizerMigration(), Unfreezing(), ckpt_path=tmp_path / "step=12.ckpt", steps=16)
    assert module.kinds == whole.kinds[12:] and len(module.trainer.optimizers[0].param_groups) == 2


class Lion(raygrad.Lion):
    """Somebody else's, of the same name."""

    def step(self, closure=None):
        return super().step(closure)


def test_a_foreign_class_is_not_taken_for_the_kind_of_its_name(tmp_path):
    def foreign():
        return Module(lambda net: Lion(net.parameters()))

    saving_fit(tmp_path / "unseen", foreign(), steps=4)
    saving_fit(tmp_path, foreign(), OptimizerMigration(), ckpt_path=tmp_path / "unseen/step=4.ckpt", steps=8)
    with pytest.raises(ConfigurationError, match=r"test_migration_resume\.Lion, which raygrad does not know"):
        raygrad.convert(tmp_path / "step=8.ckpt", "adamw")
    assert raygrad.convert(tmp_path / "step=8.ckpt", "adamw", from_kind="lion")[1].params_migrated == PARAMETERS


def test_an_epoch_that_max_steps_cut_short_does_not_cost_the_next_its_entry(tmp_path):
    fit(tmp_path, Module(), OptimizerMigration({"epoch 2": "sgd"}), steps=6).save_checkpoint(
        path := tmp_path / "a.ckpt"
    )
    fit(tmp_path, Module(), callback := OptimizerMigration({"epoch 2": "sgd"}), ckpt_path=path)
    assert [each.to_kind for each in callback.reports] == ["sgd"]


def test_an_epochs_entry_is_past_in_the_middle_of_that_epoch(tmp_path):
    fit(
        tmp_path,
        Module(),
        ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=6),
        enable_checkpointing=True,
        steps=7,
    )
    path = tmp_path / "step=6.ckpt"
    fit(tmp_path, Module(), callback := OptimizerMigration({"epoch 1": "lion", "epoch 2": "sgd"}), ckpt_path=path)
    assert [(each.to_kind, each.step) for each in callback.reports] == [("sgd", 8)]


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


def touring_under_fsdp(root, switches):
    return on_tour(root, switches, FullySharded, strategy=ModelParallelStrategy(2, 1))


def test_every_pair_with_second_moments_under_fsdp2_steps_as_one_process_would(ranks, tmp_path):
    switches = tour(["adam", "adamw", "rmsprop", "adagrad", "nadam", "radam", "adamax"])
    weights, _ = ranks(2).run(touring_under_fsdp, tmp_path, switches)
    expected = by_hand(switches, max(switches) + 1, slow_cosine, torch.float64)
    torch.testing.assert_close(weights, expected | {"scale": expected["scale"].view(1)})


def unseen_folder(root):
    saving_fit(root, FullySharded("adamw"), strategy=ModelParallelStrategy(2, 1), steps=4)
    module, callback = FullySharded("lion"), OptimizerMigration()
    trainer = fit(root, module, callback, strategy=ModelParallelStrategy(2, 1), ckpt_path=root / "step=4.ckpt", steps=6)
    return callback.reports, trainer.optimizers[0].param_groups[0]["betas"]


def test_a_folder_of_shards_that_raygrad_never_saw_is_migrated(ranks, tmp_path):
    ((report,), betas), _ = ranks(2).run(unseen_folder, tmp_path)
    assert (report.from_kind, report.to_kind, report.params_migrated) == ("adamw", "lion", PARAMETERS)
    assert betas == (0.9, 0.99)
