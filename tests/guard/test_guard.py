"""Clipping, rolling back, stopping, resuming, and what is said and saved."""

import copy
import math
import pickle
import statistics
from functools import partial

import lightning as L
import pytest
import torch

import raygrad
from raygrad import SpikeGuard
from tests.callbacks import setups, toy
from tests.device import scaled_fp16
from tests.guard import faults

SGD = partial(toy.Toy, torch.optim.SGD, lr=0.05)


def done_by(guard):
    kinds = ("skipped", "clipped", "rank_dropped", "rollback", "stopped")
    return [alert for alert in guard.run.alerts() if alert.kind in kinds]


class Trace(L.Callback):
    """The weights before each batch, and after the last."""

    def __init__(self):
        self.weights = []

    def on_train_batch_start(self, trainer, module, *_):
        self.weights.append(toy.weights_of(module))

    on_train_end = on_train_batch_start

    def moved(self, step):
        return toy.norm(self.weights[step + 1][name] - value for name, value in self.weights[step].items())


CLIPPING = {
    "plain": (SGD, dict),
    "fused under a scaler": (partial(SGD, fused=True), setups.fp16),
    "after Lightning's clipping": (SGD, lambda: {"gradient_clip_val": 2.0}),
    "after clipping by value": (SGD, lambda: {"gradient_clip_val": 0.5, "gradient_clip_algorithm": "value"}),
    "sparse": (partial(SGD, net=partial(toy.Net, sparse=True)), dict),
    "sharded": (SGD, lambda: setups.sharded(gradient_clip_val=2.0)),
    "fsdp2": (partial(setups.Fsdp, torch.optim.SGD, lr=0.05), setups.data_parallel),
}


def clipping(name, root):
    module, options = CLIPPING[name]
    guard, trace = SpikeGuard("clip"), Trace()
    faults.fit(module(), root, faults.loader(18, {(15, 1): 80.0, 16: math.nan}), guard, trace, **options())
    # Plain SGD moves the weights by the rate times the norm that it was given.
    level = statistics.median(trace.moved(step) for step in range(15))
    assert trace.moved(15) == pytest.approx(level, rel=1e-4)
    assert trace.moved(16) == 0 < trace.moved(17)
    assert [(each.kind, each.step, each.rank) for each in done_by(guard)] == [("clipped", 15, 1), ("skipped", 16, None)]
    assert guard.run.history()["clipped_grad_norm"][15] == pytest.approx(level / 0.05, rel=1e-4)
    assert math.isnan(guard.run.history()["clipped_grad_norm"][16])


@pytest.mark.parametrize("name", CLIPPING)
def test_a_spike_is_clipped_to_the_recent_level(name, ranks, tmp_path):
    ranks(2).run(clipping, name, tmp_path)


def test_a_lasting_rise_becomes_the_level_when_clipping(tmp_path):
    guard = SpikeGuard("clip", max_skips=4)
    faults.fit(SGD(lr=1e-4), tmp_path, faults.loader(40, dict.fromkeys(range(15, 40), 50.0)), guard)
    assert guard.counts == {"clipped": 4}


def test_an_alert_names_the_rank_the_batch_and_the_layer_and_the_batch_is_saved(ranks, tmp_path):
    (alerts, folder), _ = ranks(2).run(spike_on_one_rank, tmp_path)
    assert [(each.kind, each.step, each.rank, each.batch_idx) for each in alerts] == [("skipped", 10, 1, 21)]
    assert alerts[0].parameter
    assert [path.name for path in (folder / "batches").iterdir()] == ["step-10-rank-1.pt"]
    saved = torch.load(folder / "batches/step-10-rank-1.pt")
    assert [(each["batch_idx"], each["batch"]["factor"]) for each in saved] == [(20, 1), (21, 1000)]
    assert torch.equal(saved[1]["batch"]["x"], toy.batches(22, 1).dataset[21]["x"])
    assert saved[0]["random_state"]["torch"].dtype == torch.uint8


def spike_on_one_rank(root):
    guard = SpikeGuard(save_batches=True)
    faults.fit(toy.Toy(), root, faults.loader(22, {(21, 1): 1000.0}), guard, accumulate_grad_batches=2)
    return done_by(guard), guard.run.folder


def test_spikes_never_enter_the_baseline_which_a_checkpoint_keeps(tmp_path):
    factors = dict.fromkeys(range(20, 30), 1e3) | {25: math.nan}
    clean, spiked = SpikeGuard(), SpikeGuard()
    faults.fit(toy.Toy(), tmp_path, faults.loader(31, without=factors), clean)
    trainer = toy.trainer(tmp_path, callbacks=[spiked])
    trainer.fit(faults.faulty(toy.Toy()), faults.loader(31, factors))
    assert spiked.state_dict()["accounts"] == clean.state_dict()["accounts"]

    trainer.save_checkpoint(path := tmp_path / "saved.ckpt")
    resumed = SpikeGuard()
    weights = faults.fit(toy.Toy(), tmp_path, faults.loader(1, {0: 1e3}), resumed, ckpt_path=path, max_epochs=2)[0]
    faults.assert_identical(weights, {name: torch.load(path)["state_dict"][name] for name in weights})
    assert resumed.counts == {"skipped": 11}


def test_a_scalers_routine_overflow_is_no_action(tmp_path):
    def options():
        return {"plugins": scaled_fp16(init_scale=2.0**26)}

    guard = SpikeGuard(max_skips=2)
    expected = faults.fit(toy.Toy(), tmp_path, faults.loader(12), **options())
    assert 0 < expected[2][0][0]["step"] < 10
    faults.assert_identical(faults.fit(toy.Toy(), tmp_path, faults.loader(12), guard, **options()), expected)
    assert guard.counts == {}


class Harm(L.Callback):
    """Ruins the weights after some batches, as a burst of high rate would."""

    def __init__(self, *batches):
        self.batches = batches

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if batch_idx in self.batches:
            module.net.head.weight.data.mul_(60)


def rolling_back(options, root):
    guard = SpikeGuard(rollback=10)
    actual = faults.fit(toy.Toy(), root, faults.loader(45), guard, Harm(32), **options())
    (alert,) = [each for each in done_by(guard) if each.kind == "rollback"]
    # The snapshot of step 31 had yet to prove good. The loss is high from step 33, and is read a step late.
    assert (alert.step, "weights of step 21," in alert.message) == (41, True)
    expected = faults.fit(toy.Toy(), root, faults.loader(45, without=range(21, 42)), **options())
    faults.assert_identical(actual, expected)


@pytest.mark.parametrize("options", [dict, setups.sharded])
def test_a_loss_that_stays_high_is_rolled_back_and_the_data_goes_on(options, ranks, tmp_path):
    ranks(2).run(rolling_back, options, tmp_path)


@pytest.mark.parametrize("step", [5, 24, 30])
def test_a_rollback_across_a_migration_keeps_the_new_optimizer(step, tmp_path):
    guard, migration = SpikeGuard(rollback=True), raygrad.OptimizerMigration({step: {"to": "lion", "lr": 1e-3}})
    state = faults.fit(toy.Toy(), tmp_path, faults.loader(32), migration, guard, Harm(20))
    assert guard.counts["rollback"] == 1
    assert state[0]["net.head.weight"].abs().max() < 1
    assert list(state[2][0][0]) == ["exp_avg"]


def test_steps_with_no_backward_pass_say_nothing_of_the_loss(tmp_path):
    module, guard = toy.Toy(), SpikeGuard(rollback=5)
    module.training_step = lambda batch, batch_idx: None if 15 <= batch_idx < 25 else module.loss(batch)
    faults.fit(module, tmp_path, faults.loader(40), guard)
    assert guard.counts == {}


class OneBackwardTwoSteps(setups.TwoOptimizers):
    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.manual_backward(self.loss(batch))
        for optimizer in self.optimizers():
            optimizer.step()


@pytest.mark.parametrize("harmed_after", [20, 22, 24])
def test_optimizers_that_share_a_loss_go_back_to_good_weights(harmed_after, tmp_path):
    guard = SpikeGuard(rollback=2)
    weights = faults.fit(OneBackwardTwoSteps(), tmp_path, faults.loader(40), guard, Harm(harmed_after))[0]
    assert guard.counts["rollback"] == 1
    assert weights["net.head.weight"].abs().max() < 1


@pytest.mark.parametrize("fused", [False, True])
def test_a_burst_of_nan_losses_leaves_the_scale_alone(fused, tmp_path):
    bad = dict.fromkeys(range(2, 14), math.nan)
    expected = faults.fit(toy.Toy(fused=fused), tmp_path, faults.loader(16, without=bad), **setups.fp16())
    actual = faults.fit(toy.Toy(fused=fused), tmp_path, faults.loader(16, bad), SpikeGuard(), **setups.fp16())
    faults.assert_identical(actual, expected)


def test_a_scaler_that_is_turned_off_is_no_scaler(tmp_path):
    guard, plugin = SpikeGuard(), scaled_fp16(enabled=False)
    faults.fit(toy.Toy(), tmp_path, faults.loader(3, {1: math.nan}), guard, plugins=plugin)
    assert guard.counts == {"skipped": 1}


def test_a_spike_is_seen_through_clipping_and_toggled_layers_with_no_help_from_the_monitor(tmp_path, monkeypatch):
    monkeypatch.setattr("raygrad.callbacks.recorder.Recorder.draft", None)
    module, guard = toy.Toy(), SpikeGuard()
    module.on_train_batch_start = lambda _, index: module.net.embed.requires_grad_(index % 2 == 0) and None
    faults.fit(module, tmp_path, faults.loader(24, {22: 1e6}), guard, gradient_clip_val=0.1)
    assert guard.counts == {"skipped": 1}


def lasting(factor, action, root):
    guard = SpikeGuard(action, max_skips=3)
    faults.fit(SGD(), root, faults.loader(24, {(i, 1): factor for i in range(8, 24)} | {(23, 0): 1e6}), guard)
    return guard.counts


def test_a_rank_that_stays_broken_neither_becomes_the_level_nor_blinds_the_guard(ranks, tmp_path):
    assert ranks(2).run(lasting, 1e3, "clip", tmp_path)[0] == {"clipped": 16}
    assert ranks(2).run(lasting, math.nan, "skip", tmp_path)[0] == {"rank_dropped": 15, "skipped": 1}


def stopping(root):
    guard = SpikeGuard(max_skips=3)
    with pytest.raises(raygrad.TrainingStopped, match=r"3 steps in a row .* spike.* on rank 1") as stop:
        faults.fit(toy.Toy(), root, faults.loader(30, {(i, 1): 1e3 for i in range(15, 30)}), guard, **setups.sharded())
    expected = faults.fit(toy.Toy(), root, faults.loader(15))[0]
    torch.testing.assert_close(dict(torch.load(stop.value.checkpoint)["state_dict"]), expected)
    return [(each.kind, each.step, each.rank) for each in done_by(guard)]


def test_skipping_for_ever_stops_all_ranks_with_a_checkpoint(ranks, tmp_path):
    alerts = ranks(2).run(stopping, tmp_path)[0]
    assert alerts == [*(("skipped", step, 1) for step in range(15, 19)), ("stopped", 18, 1)]


def test_a_run_that_stopped_for_a_new_level_can_resume(tmp_path):
    data = faults.loader(40, dict.fromkeys(range(15, 40), 50.0))
    with pytest.raises(raygrad.TrainingStopped, match="resume") as stop:
        faults.fit(toy.Toy(), tmp_path, data, SpikeGuard(max_skips=3))
    guard, data = SpikeGuard(max_skips=3), faults.loader(40, dict.fromkeys(range(40), 50.0))
    faults.fit(toy.Toy(), tmp_path, data, guard, ckpt_path=stop.value.checkpoint)
    assert guard.counts == {"skipped": 4, "stopped": 1}


def test_rolling_back_for_ever_stops_with_the_good_weights(tmp_path):
    guard = SpikeGuard(rollback=True, max_rollbacks=2)
    with pytest.raises(raygrad.TrainingStopped, match="2 times in a row") as stop:
        faults.fit(toy.Toy(), tmp_path, faults.loader(90), guard, Harm(20, 40, 60))
    assert guard.counts["rollback"] == 2
    expected = faults.fit(toy.Toy(), tmp_path, faults.loader(1))[0]
    faults.assert_identical(dict(torch.load(stop.value.checkpoint)["state_dict"]), expected)


def test_it_acts_and_says_so_with_no_run_folder(tmp_path):
    (tmp_path / "raygrad_runs").touch()
    with toy.said() as messages:
        weights = faults.fit(toy.Toy(), tmp_path, faults.loader(3, {1: math.nan}), SpikeGuard())[0]
    assert all(each.isfinite().all() for each in weights.values())
    assert "step 1: skipped a non-finite gradient on rank 0." in messages[-1]


@pytest.mark.parametrize("optimizer", [raygrad.DistributedAdam, partial(torch.optim.AdamW, fused=True)])
def test_the_flag_is_left_to_the_optimizers_kernel(optimizer, tmp_path):
    module, finished = toy.Toy(optimizer), []
    module.on_train_start = lambda: module.trainer.optimizers[0].register_step_post_hook(lambda *_: finished.append(1))
    guard = SpikeGuard()
    faults.fit(module, tmp_path, faults.loader(3, {1: math.nan}), guard)
    assert (len(finished), guard.counts) == (3, {"skipped": 1})


def test_it_shares_the_monitors_pass(tmp_path, monkeypatch):
    monkeypatch.setattr("raygrad.guard.evidence.measure_records", None)
    guard, monitor = SpikeGuard(), raygrad.GradientMonitor()
    faults.fit(toy.Toy(), tmp_path, faults.loader(16, {15: 1e3}), guard, monitor, gradient_clip_val=0.1)
    assert guard.counts == {"skipped": 1}
    assert [each.kind for each in monitor.run.alerts()] == ["explosion", "skipped"]


def test_nothing_of_it_stays_on_the_trainer_or_hinders_a_copy(tmp_path):
    module, guard = toy.Toy(), SpikeGuard()
    trainer = toy.trainer(tmp_path, callbacks=[guard])
    trainer.fit(module, toy.batches(2))
    assert "optimizer_step" not in vars(trainer.strategy)
    assert not {"step", "found_inf"} & set(vars(trainer.optimizers[0]))
    assert copy.deepcopy(guard).state_dict() == pickle.loads(pickle.dumps(guard)).state_dict() == guard.state_dict()


@pytest.mark.parametrize(
    "arguments", [{"action": "drop"}, {"threshold": 1}, {"rollback": 0}, {"max_skips": None}, {"max_rollbacks": 1.5}]
)
def test_a_bad_argument_fails_at_construction(arguments):
    with pytest.raises(raygrad.ConfigurationError, match=f"{next(iter(arguments))}=.*give"):
        SpikeGuard(**arguments)
