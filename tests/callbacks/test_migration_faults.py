"""Whatever fails, all ranks switch or none does, and whoever asked learns which."""

import contextlib
import gc
import weakref
from unittest import mock

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LearningRateMonitor
from lightning.pytorch.loggers import CSVLogger

import raygrad
from raygrad import OptimizerMigration
from raygrad.callbacks import migration_runner
from raygrad.callbacks.session import Session
from raygrad.cluster.relay import Relay
from raygrad.migration import transfer
from raygrad.migration.migration import Migration
from raygrad.migration.order import MigrationOrder
from tests.callbacks import toy
from tests.callbacks.migrating import Asker, Module, by_hand, fit, saving_fit
from tests.cluster.test_faults import find
from tests.migration.toys import assert_same, failing
from tests.programs import wait_for

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def aborted_live(root, fault):
    owner, name = {"state": (transfer.Transfer, "_write"), "snapshot": (migration_runner, "Probation")}[fault]
    module, callback, untouched = Module(), OptimizerMigration(), Module()
    asker = Asker(callback, lambda run: run.migrate("muon", probation=5, timeout=100))
    with failing(owner, name, 0) if dist.get_rank() == 1 else contextlib.nullcontext():
        steps = fit(root, module, callback, asker, steps=10**6, sharded=True).global_step
    fit(root, untouched, steps=steps, sharded=True)
    assert_same(toy.weights_of(module), toy.weights_of(untouched))
    return [(str(error), error.report) for error in asker.answers()]


@pytest.mark.parametrize(("fault", "phase"), [("state", "converting the state"), ("snapshot", "taking a snapshot")])
def test_a_rank_that_runs_out_of_memory_is_named_to_the_caller_and_the_run_goes_on(ranks, tmp_path, fault, phase):
    [(message, report)], _ = ranks(2).run(aborted_live, tmp_path, fault)
    assert f"on rank 1, while {phase}: OutOfMemoryError" in message
    assert (report.status, report.ranks, report.from_kind) == ("aborted", 2, "adamw")


def with_a_dying_actor(root, moment):
    def after_a_kill(function):
        def call(*args):
            wait_for(find_actor).kill()
            return function(*args)

        return call

    def ask(run):
        return run.migrate("lion", timeout=100)

    module, callback = Module(dtype=torch.float64), OptimizerMigration()
    asker = Asker(callback, after_a_kill(ask) if moment == "asking" else ask)
    with contextlib.ExitStack() as stack:
        if moment != "asking" and dist.get_rank() == 0:
            stack.enter_context(mock.patch.object(Migration, moment, after_a_kill(getattr(Migration, moment))))
        steps = fit(root, module, callback, asker, steps=10**6, sharded=True).global_step
    return steps, toy.weights_of(module.net), asker.answers(), callback.run.migrations()


@pytest.mark.parametrize("moment", ["asking", "prepare", "commit"])
def test_an_actor_that_dies_costs_neither_the_migration_nor_the_answer(ranks, tmp_path, moment):
    (steps, weights, (report,), recorded), (_, other, *_) = ranks(2).run(with_a_dying_actor, tmp_path, moment)
    assert recorded == [report] and (report.status, report.ranks) == ("committed", 2)
    assert_same(weights, other)
    torch.testing.assert_close(weights, by_hand({report.step: "lion"}, steps, dtype=torch.float64))


def find_actor():
    with contextlib.suppress(StopIteration):
        return find("ray::MigrationActor")


def test_a_schedule_is_kept_with_no_ray_at_all(tmp_path):
    module, callback = Module(), OptimizerMigration({3: "lion"})
    with mock.patch.object(Relay, "acquire", side_effect=OSError("no Ray")):
        fit(tmp_path, module, callback)
    assert callback.reports[0].status == "committed"
    assert_same(toy.weights_of(module.net), by_hand({3: "lion"}))


def test_an_order_for_a_step_that_never_comes_is_answered(tmp_path):
    callback, order = OptimizerMigration(), MigrationOrder("late", "lion", step=100)
    with mock.patch.object(Session, "take_orders", return_value=[order]):
        fit(tmp_path, Module(), callback)
    assert [(each.status, each.reason) for each in callback.run.migrations()] == [("aborted", "training ended first")]


def test_an_order_that_is_replayed_after_a_restart_does_not_migrate_twice(tmp_path):
    order = MigrationOrder("live", "adamw", {"momentum_scale": 0.5}, step=2)
    whole, resumed, callback = Module(), Module(), OptimizerMigration()
    with mock.patch.object(Session, "take_orders", return_value=[order]):
        saving_fit(tmp_path, whole, OptimizerMigration())
        fit(tmp_path, resumed, callback, ckpt_path=tmp_path / "step=4.ckpt")
    assert [each.step for each in callback.run.migrations()] == [2]
    assert_same(toy.weights_of(resumed), toy.weights_of(whole))


def old_state_is_let_go(root):
    seen = []

    class Watcher(L.Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 2:
                self.moments = weakref.ref(trainer.optimizers[0].adam_state.m)
            if trainer.global_step == 4:
                seen.append(self.moments() is None)

    callbacks = [OptimizerMigration({3: "lion"}, probation=3), raygrad.GradientMonitor(), raygrad.WeightMonitor()]
    gc.disable()
    try:
        monitor = LearningRateMonitor(log_momentum=True)
        fit(root, Module(), *callbacks, Watcher(), monitor, sharded=True, logger=CSVLogger(root), log_every_n_steps=1)
    finally:
        gc.enable()
    return seen, len(callbacks[1].run.history())


def test_the_old_state_is_freed_at_once_and_other_callbacks_follow(ranks, tmp_path):
    assert ranks(2).run(old_state_is_let_go, tmp_path) == [([True], 12)] * 2
