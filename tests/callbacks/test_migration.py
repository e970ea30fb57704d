"""OptimizerMigration in real Trainers: schedules, rules, live requests and probation."""

import copy
import time

import lightning as L
import pytest
import torch

import raygrad
from raygrad import ConfigurationError, MigrationError, OptimizerMigration
from raygrad.migration.registry import kind_name
from tests.callbacks import toy
from tests.callbacks.migrating import (
    Asker,
    Module,
    Unfreezing,
    Validated,
    by_hand,
    fit,
    on_tour,
    partly_frozen,
    slow_cosine,
    tour,
)
from tests.device import scaled_fp16
from tests.migration.toys import KINDS, PARAMETERS, assert_same, batch, build

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")


def test_a_schedule_by_step_and_epoch_matches_a_plain_loop_and_is_recorded(tmp_path):
    module, callback = Module(), OptimizerMigration({3: "Lion", "epoch 2": raygrad.OptimizerKind.MUON})
    fit(tmp_path, module, callback)
    assert module.kinds == ["adamw"] * 3 + ["lion"] * 5 + ["muon"] * 4
    assert_same(toy.weights_of(module.net), by_hand({3: "lion", 8: "muon"}))
    recorded = callback.run.migrations()
    assert recorded == callback.reports
    assert [(each.step, each.status, each.params_migrated) for each in recorded] == [
        (3, "committed", PARAMETERS),
        (8, "committed", PARAMETERS),
    ]


def test_it_waits_for_the_end_of_an_accumulation(tmp_path):
    module = Module()
    fit(tmp_path, module, OptimizerMigration({1: "sgd"}), steps=3, accumulate_grad_batches=3)
    assert module.kinds == ["adamw"] * 3 + ["sgd"] * 4


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ({5: "loin"}, "Did you mean 'lion'.*adam, adamw"),
        ({5: {"to": "lion", "eps": 1e-8}}, "no argument 'eps'. It takes lr, betas"),
        ({5: {"to": "adam", "betas": (2, 3)}}, "Its defaults are"),
        ({5: {"lr": 0.1}}, "names no kind"),
        ({-5: "lion"}, "'epoch 3'"),
        ({5: {"to": "lion", "probation": -1}}, "whole number"),
        ({5: "lion", "step 5": "sgd"}, "two entries"),
    ],
)
def test_a_bad_schedule_is_refused_at_construction(schedule, message):
    with pytest.raises(ConfigurationError, match=message):
        OptimizerMigration(schedule)


def test_a_schedule_for_lbfgs_is_refused_before_the_first_step(tmp_path):
    module = Module(lambda net: torch.optim.LBFGS(net.parameters()), None)
    with pytest.raises(ConfigurationError, match=r"LBFGS cannot be migrated.*adam, adamw"):
        fit(tmp_path, module, OptimizerMigration({5: "lion"}))
    assert not module.kinds


def scheduled_on_ranks(root, sharded, switches):
    module, callback = Module(dtype=torch.float64), OptimizerMigration(switches)
    trainer = fit(root, module, callback, sharded=sharded)
    optimizer = trainer.optimizers[0]
    return toy.weights_of(module.net), type(optimizer).__name__, callback.run.migrations()


@pytest.mark.parametrize("sharded", [False, True])
def test_two_ranks_switch_at_one_step_as_one_process_would(ranks, tmp_path, sharded):
    switches = {2: "lion", 4: "adafactor", 6: "sgd", 9: "adamw"}
    (first, name, reports), (second, *_) = ranks(2).run(scheduled_on_ranks, tmp_path, sharded, switches)
    assert_same(first, second)
    torch.testing.assert_close(first, by_hand(switches, dtype=torch.float64))
    assert name == ("DistributedAdamW" if sharded else "AdamW")
    assert [(each.step, each.ranks, each.params_migrated) for each in reports] == [(s, 2, PARAMETERS) for s in switches]


def test_every_pair_in_one_sharded_run_steps_as_one_process_would(ranks, tmp_path):
    switches = tour(KINDS)
    first, second = ranks(2).run(on_tour, tmp_path, switches, sharded=True)
    assert_same(first, second)
    torch.testing.assert_close(first, by_hand(switches, max(switches) + 1, slow_cosine, torch.float64))


def asked_live(root):
    module, callback = Module(scheduler=None), OptimizerMigration()
    requests = [lambda run: run.migrate("lion", timeout=100), lambda run: run.migrate("sgd", lr=0.01, timeout=100)]
    asker = Asker(callback, *requests)
    fit(root, module, callback, asker, steps=10**6, sharded=True)
    return module.kinds, asker.answers(), toy.weights_of(module.net)


def test_simultaneous_live_requests_queue_and_reach_all_ranks_at_one_step(ranks, tmp_path):
    (kinds, answers, weights), (other_kinds, _, other_weights) = ranks(2).run(asked_live, tmp_path)
    assert kinds == other_kinds
    assert_same(weights, other_weights)
    first, second = sorted(answers, key=lambda report: report.from_kind != "adamw")
    assert (first.status, second.status, first.ranks) == ("committed", "committed", 2)
    assert second.from_kind == first.to_kind and kinds[-1] == second.to_kind
    assert kinds[first.step - 1] == "adamw" != kinds[first.step]
    began = time.monotonic()
    with pytest.raises(MigrationError, match="has ended"):
        raygrad.Run.open(tmp_path).migrate("adam")
    assert time.monotonic() - began < 2


def test_bad_live_requests_and_a_dry_run_leave_the_run_untouched(tmp_path):
    module, callback = Module(), OptimizerMigration()
    requests = [
        {"to": "loin"},
        {"to": "lion", "eps": 1},
        {"to": "sgd", "optimizer": 3},
        {"to": "muon", "dry_run": True},
    ]
    asker = Asker(callback, *(lambda run, each=each: run.migrate(timeout=100, **each) for each in requests))
    trainer = fit(tmp_path, module, callback, asker, steps=10**6)
    misspelt, lacking, absent, dry = asker.answers()
    assert "adam, adamw" in misspelt.report.reason and misspelt.report.status == "aborted"
    assert "It takes lr, betas" in str(lacking) and "the run has 1" in str(absent)
    assert (dry.status, dry.params_migrated) == ("dry run", PARAMETERS)
    assert_same(toy.weights_of(module.net), by_hand({}, trainer.global_step))


def test_a_plateau_and_a_function_each_fire_once(tmp_path):
    rules = [
        raygrad.OnPlateau("score", "sgd", patience=2, lr=0.01),
        lambda trainer, _: "lion" if trainer.global_step >= 2 else None,
        lambda trainer, _: trainer.global_step == 5 and {"lr": 3},
    ]
    callback = OptimizerMigration(rules=rules)
    fit(tmp_path, Validated(), callback, steps=28)
    lion, nonsense, sgd = callback.reports
    assert (lion.to_kind, lion.step, nonsense.status) == ("lion", 2, "aborted")
    assert (sgd.to_kind, sgd.step, sgd.lr_after) == ("sgd", 17, pytest.approx((0.01, 0.005), rel=0.1))


class Exploding(Module):
    def training_step(self, _, batch_idx):
        if self.global_step > 60:
            time.sleep(0.02)
            self.trainer.should_stop = self.kinds[-1] == "lion"
        return super().training_step(_, batch_idx) * (1e6 if self.global_step == 60 else 1)


def test_an_alert_asks_for_a_migration(tmp_path):
    callback = OptimizerMigration(rules=[raygrad.OnAlert("explosion", "lion")])
    fit(tmp_path, Exploding(scheduler=None, lr=1e-4), callback, raygrad.GradientMonitor(), steps=4000)
    (report,) = callback.reports
    assert report.status == "committed" and report.step > 60


def on_probation(root, lr, sharded, dtype):
    request = {"to": "lion", "probation": 6} | ({"lr": lr} if lr else {})
    module, callback, seen = Module(dtype=dtype), OptimizerMigration({8: request}), {}

    class Watcher(L.Callback):
        def on_train_batch_start(self, trainer, *_):
            optimizer = trainer.optimizers[0]
            state = optimizer.state_dict()
            state = {key: value for key, value in state.items() if key != "param_groups"}
            seen[trainer.global_step] = (
                toy.weights_of(module.net),
                copy.deepcopy(state),
                optimizer.param_groups[0]["lr"],
            )

    fit(root, module, callback, Watcher(), steps=16, sharded=sharded)
    switched, module = seen, Module(dtype=dtype)
    seen = {}
    fit(root, module, Watcher(), steps=16, sharded=sharded)
    return switched, seen, callback.run.migrations()


@pytest.mark.parametrize(("sharded", "dtype"), [(False, torch.float32), (True, torch.bfloat16)])
def test_probation_restores_all_ranks_while_the_schedule_goes_on(ranks, tmp_path, sharded, dtype):
    for seen, unswitched, (committed, undone) in ranks(2).run(on_probation, tmp_path, 30.0, sharded, dtype):
        assert (committed.status, undone.status, undone.ranks) == ("committed", "rolled back", 2)
        assert 8 < undone.step <= 14 and "above its band" in undone.reason
        assert_same(seen[undone.step][:2], unswitched[8][:2])
        assert seen[15][2] == pytest.approx(unswitched[15][2])


def test_a_sound_migration_passes_its_probation(tmp_path):
    module, callback = Module(), OptimizerMigration({8: "lion", 10: "sgd"}, probation=5)
    fit(tmp_path, module, callback, steps=20)
    assert [(each.status, each.step) for each in callback.reports] == [("committed", 8), ("committed", 10)]
    assert "ends the probation" in str(callback.reports[1])
    assert_same(toy.weights_of(module.net), by_hand({8: "lion", 10: "sgd"}, 20))


def guarded_on_probation(root, sharded):
    class Spoilt(Module):
        def training_step(self, _, batch_idx):
            is_bad = self.global_step in (10, 14, 15) or (self.global_step, self.global_rank) == (12, 1)
            return super().training_step(_, batch_idx) * (float("nan") if is_bad else 1)

    callback = OptimizerMigration({8: "lion"}, probation=20)
    fit(root, Spoilt(), callback, raygrad.SpikeGuard(), steps=17, sharded=sharded)
    return [(each.status, each.step) for each in callback.reports]


@pytest.mark.parametrize("sharded", [False, True])
def test_a_bad_batch_that_the_guard_keeps_out_fails_a_probation_only_twice_in_a_row(ranks, tmp_path, sharded):
    assert ranks(2).run(guarded_on_probation, tmp_path, sharded) == [[("committed", 8), ("rolled back", 16)]] * 2


class Overflowing(Module):
    def training_step(self, _, batch_idx):
        return super().training_step(_, batch_idx) * (float("inf") if self.global_step in (3, 6) else 1)


def test_the_scaler_carries_over_and_a_stateless_source_waits_for_a_finite_gradient(tmp_path):
    plugin = scaled_fp16(init_scale=64.0)
    scaler = plugin.scaler
    module, callback = Overflowing("sgd", None, momentum=0), OptimizerMigration({4: "adamw"}, probation=4)
    with torch.backends.mkldnn.flags(enabled=False):
        fit(tmp_path, module, callback, plugins=[plugin], steps=6)
    (report,) = callback.reports
    assert (report.step, report.watched_steps, report.params_migrated) == (5, 1, PARAMETERS)
    assert scaler.get_scale() == 32 and report.lr_after[0] < 0.05


class Spiking(Module):
    def training_step(self, _, batch_idx):
        return super().training_step(_, batch_idx) * (self.size if self.global_step == 29 else 1)


@pytest.mark.parametrize("fused", [False, True])
def test_a_spike_that_the_guard_skips_has_no_part_in_the_migration(tmp_path, fused):
    outcomes = []
    for size in (1e3, 1e6):
        module, callback = Spiking("sgd", None, momentum=0, fused=fused), OptimizerMigration({30: "adamw"})
        module.size = size
        fit(tmp_path, module, callback, raygrad.SpikeGuard(), steps=32)
        outcomes.append((callback.reports[0].lr_after, toy.weights_of(module)))
        assert callback.reports[0].watched_steps == 1
    assert_same(*outcomes)


class TwoOptimizers(Module):
    automatic_optimization = False

    def on_train_start(self):
        self.kept = self.optimizers()

    def training_step(self, _, batch_idx):
        self.kinds.append(tuple(kind_name(each.optimizer) for each in self.kept))
        self.manual_backward(self.net(batch(len(self.kinds))))
        for optimizer in self.kept if batch_idx == 3 else self.kept[:1]:
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        parameters = list(self.parameters())
        return [torch.optim.AdamW(parameters[:4]), torch.optim.Adam(parameters[4:])]


def test_manual_optimization_migrates_each_optimizer_at_its_own_boundary(tmp_path):
    module = TwoOptimizers()
    fit(tmp_path, module, OptimizerMigration({2: ["lion", {"to": "sgd", "optimizer": 1}]}), steps=7)
    assert module.kinds == [("adamw", "adam")] * 2 + [("lion", "adam")] * 2 + [("lion", "sgd")] * 2


class Manual(Module):
    automatic_optimization = False

    def training_step(self, _, batch_idx):
        self.manual_backward(self.net(batch(self.global_step)))
        self.optimizers().step()
        self.optimizers().zero_grad()
        self.own_scheduler.step()

    def configure_optimizers(self):
        optimizer = build(self.net, "sgd", momentum=0)
        self.own_scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return optimizer


def test_a_gradient_that_the_module_zeroes_is_watched_and_its_own_scheduler_follows(tmp_path):
    trainer = fit(tmp_path, Manual(), callback := OptimizerMigration({2: "adamw"}), steps=5)
    (report,) = callback.reports
    assert (report.step, report.watched_steps) == (3, 1) and "calibrated" in report.lr_choice
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(report.lr_after[0] / 4)


def test_a_fused_target_that_lightning_could_not_clip_is_refused(tmp_path):
    callback = OptimizerMigration({1: {"to": "sgd", "fused": True}})
    fit(tmp_path, Module(), callback, steps=3, precision="bf16-mixed", gradient_clip_val=1.0)
    assert "Leave `fused` out" in callback.reports[0].reason


@pytest.mark.parametrize("sharded", [False, True])
def test_a_group_that_is_added_on_probation_survives_the_rollback(tmp_path, sharded):
    callback = OptimizerMigration({7: {"to": "lion", "lr": 30.0}}, probation=9)
    trainer = fit(tmp_path, partly_frozen(sharded), callback, Unfreezing(), steps=16)
    assert callback.reports[1].status == "rolled back" and callback.reports[1].step > 8
    assert [group["lr"] for group in trainer.optimizers[0].param_groups] == pytest.approx([1e-3, 1e-4])
