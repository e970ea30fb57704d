"""Faults planted on a named rank and step of real training, and what the monitors say of them."""

import math
import socket
import threading
import time
from functools import partial

import pytest
import torch
from torch import nn

import raygrad
from tests.callbacks import setups, toy
from tests.callbacks.toy import Toy

STEP = 12
LAYER = "net.blocks.1.0"


class Faulty(Toy):
    """Calls `fault(self, batch)` on one rank, from batch STEP on, for so many batches. It returns the loss."""

    def __init__(self, fault, rank, batches=1, **options):
        super().__init__(**options)
        self.fault, self.rank, self.batches = fault, rank, batches

    def training_step(self, batch, batch_idx):
        struck = self.rank in (None, self.global_rank) and STEP <= batch_idx < STEP + self.batches
        return self.fault(self, batch) if struck else self.loss(batch)


def scale_gradient(factor, module, batch):
    """Of the middle block's output, and so of every layer before it."""

    def hook(layer, inputs, output):
        output.register_hook(lambda gradient: gradient * factor)

    with module.get_submodule(LAYER).register_forward_hook(hook):
        return module.loss(batch)


def nan_activation(module, batch):
    with module.get_submodule(LAYER).register_forward_hook(lambda layer, inputs, output: output * math.nan):
        return module.loss(batch)


def scale_loss(factor, module, batch):
    return module.loss(batch) * factor


def nudge_weight(module, batch):
    module.get_submodule(LAYER).weight.data[0, 0] += 0.5
    return module.loss(batch)


def sleep(seconds, module, batch):
    time.sleep(seconds)
    return module.loss(batch)


def ids_of(batch):
    return batch["id"]


def train(root, module, batches=20, options=dict, **monitor_options):
    heard = []
    monitor = raygrad.GradientMonitor(on_alert=heard.append, sample_ids=ids_of, **monitor_options)
    trainer = toy.trainer(root, callbacks=[monitor, raygrad.WeightMonitor()], **options())
    with toy.said() as messages:
        trainer.fit(module, toy.batches(batches))
    return monitor.run, heard, messages


def alerts_on(ranks, *args, **kwargs):
    """Each must be stored, logged and handed to `on_alert` once, on rank 0 alone."""
    [(run, heard, messages), *others] = ranks.run(train, *args, **kwargs) if ranks else [train(*args, **kwargs)]
    assert run.alerts() == heard
    assert [message for message in messages if message.startswith("step")] == [alert.message for alert in heard]
    assert not any(heard or messages for _, heard, messages in others)
    return run, heard


def only(alerts, kind):
    # The ranks of a busy machine may truly differ in speed.
    [alert] = [alert for alert in alerts if alert.kind != "straggler" or kind == "straggler"]
    assert alert.kind == kind
    return alert


@pytest.mark.parametrize("options", [dict, setups.sharded])
def test_a_nonfinite_gradient_names_rank_layer_batch_and_samples(options, ranks, tmp_path):
    run, alerts = alerts_on(ranks(3), tmp_path, Faulty(partial(scale_gradient, math.inf), rank=2), options=options)
    alert = only(alerts, "nonfinite")
    assert (alert.step, alert.rank, alert.epoch, alert.batch_idx) == (STEP, 2, 0, STEP)
    assert alert.parameter.startswith(LAYER)
    assert alert.sample_ids == list(range(20_000 + STEP * toy.BATCH, 20_000 + (STEP + 1) * toy.BATCH))
    where = f"on rank 2 (node {socket.gethostname()}), batch {STEP}, in {alert.parameter}"
    assert alert.message.startswith(f"step {STEP}: first non-finite gradient {where}")

    flight = run.flight_record(alert)
    assert set(flight["step"]) == set(range(STEP + 1))
    assert set(flight[flight["grad_norm"] == math.inf]["rank"].dropna()) == {2}
    statistics = run.gradients()
    assert (len(statistics.norm_history), statistics.nonfinite_count, statistics.explosion_count) == (STEP, 8, 8)


def test_a_failed_forward_pass_blames_no_layer(ranks, tmp_path):
    alert = only(alerts_on(ranks(2), tmp_path, Faulty(nan_activation, rank=1))[1], "nonfinite")
    assert (alert.step, alert.rank, alert.parameter) == (STEP, 1, None)
    assert "forward pass" in alert.message


class SometimesNaN(nn.Module):
    """Fails by chance, so that only a replay with the same random numbers finds it."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, hidden):
        self.calls += 1
        return hidden * (math.nan if torch.rand(()) < 0.1 * toy.my_rank() else 1)


class LogsAcrossRanks(Toy):
    def __init__(self):
        super().__init__()
        self.net.blocks.insert(2, SometimesNaN())

    def on_train_start(self):
        torch.manual_seed(1)

    def training_step(self, batch):
        loss = self.loss(batch)
        self.all_gather(loss.detach())
        self.log("loss", loss, sync_dist=True)
        return loss

    def on_train_end(self):
        assert self.net.blocks[2].calls == 20
        assert torch.rand(()) == torch.rand(21, generator=torch.Generator().manual_seed(1))[-1]


def test_a_replay_names_the_module_and_leaves_no_trace(ranks, tmp_path):
    alert = only(alerts_on(ranks(2), tmp_path, LogsAcrossRanks(), replay_nonfinite=True)[1], "nonfinite")
    assert alert.rank == 1
    assert "first in the output of net.blocks.2." in alert.message


class Mask(nn.Module):
    def forward(self, hidden):
        return torch.full_like(hidden, -math.inf)


class MaskedAndPenalised(Faulty):
    def __init__(self):
        super().__init__(nan_activation, 0)
        self.mask, self.constant = Mask(), nn.Parameter(torch.tensor([-math.inf, 0]), requires_grad=False)

    def loss(self, batch):
        self.mask(self.constant)
        loss = super().loss(batch)
        return loss + torch.autograd.grad(loss, self.net.head.bias, create_graph=True)[0].square().sum()


def test_masks_of_minus_infinity_and_a_gradient_penalty_mislead_neither_alert_nor_replay(tmp_path):
    alert = only(alerts_on(None, tmp_path, MaskedAndPenalised(), replay_nonfinite=True)[1], "nonfinite")
    assert alert.step == STEP
    assert "first in the output of net.blocks.1" in alert.message


def accumulating():
    return {"accumulate_grad_batches": 5}


@pytest.mark.parametrize("fault", [nan_activation, partial(scale_gradient, math.nan)])
def test_the_batch_is_named_within_an_accumulation(fault, ranks, tmp_path):
    alert = only(alerts_on(ranks(2), tmp_path, Faulty(fault, rank=1), options=accumulating)[1], "nonfinite")
    assert (alert.step, alert.rank, alert.batch_idx) == (STEP // 5, 1, STEP)
    assert alert.sample_ids[0] == 10_000 + STEP * toy.BATCH


def sharded_fp16():
    return setups.sharded(**setups.fp16())


@pytest.mark.parametrize(("options", "fused"), [(setups.fp16, False), (setups.fp16, True), (sharded_fp16, False)])
def test_a_scalers_overflow_is_counted_and_not_alerted(options, fused, ranks, tmp_path):
    module = Faulty(partial(scale_gradient, 1e9), rank=1, fused=fused)
    run, alerts = alerts_on(ranks(2), tmp_path, module, options=options)
    assert [alert for alert in alerts if alert.kind != "straggler"] == []
    for rank, overflows in ((None, 1), (0, 0), (1, 1)):
        statistics = run.gradients(rank=rank)
        assert (statistics.nonfinite_count, statistics.explosion_count) == (overflows, 0)
        assert len(statistics.norm_history) == 20 - overflows
    assert run.history()["loss_scale"].tolist() == [1024] * (STEP + 1) + [512] * (19 - STEP)


def test_a_scaler_that_has_run_out_of_scale_is_alerted(tmp_path):
    module = Faulty(partial(scale_gradient, math.nan), rank=0, batches=100)
    assert only(alerts_on(None, tmp_path, module, 30, setups.fp16)[1], "nonfinite").step == STEP + 10


def test_an_explosion_names_where_it_entered(ranks, tmp_path):
    run, alerts = alerts_on(ranks(2), tmp_path, Faulty(partial(scale_gradient, 1000), rank=1, lr=1e-4))
    alert = only(alerts, "explosion")
    assert (alert.step, alert.rank, alert.parameter.rpartition(".")[0]) == (STEP, 1, LAYER)
    assert [run.gradients(rank=rank).explosion_count for rank in (None, 0, 1)] == [1, 0, 1]
    assert run.gradients("net.head").explosion_count == 0


def test_an_absolute_threshold_needs_no_history(tmp_path):
    run, alerts = alerts_on(None, tmp_path, Toy(), 3, explosion_threshold=1e-3)
    assert (only(alerts, "explosion").step, run.gradients().explosion_count) == (0, 3)


def test_vanishing_names_the_first_dead_layer(ranks, tmp_path):
    run, alerts = alerts_on(ranks(2), tmp_path, Faulty(partial(scale_gradient, 1e-12), rank=None, batches=100))
    alert = only(alerts, "vanishing")
    assert (alert.step, alert.rank, alert.parameter.rpartition(".")[0]) == (STEP + 2, None, LAYER)
    assert (run.gradients(LAYER).vanishing_count, run.gradients().vanishing_count) == (8, 0)


@pytest.mark.parametrize(("world_size", "rank", "factor"), [(2, 0, 3), (2, 1, 0.3), (3, 1, 3)])
def test_an_outlier_rank(world_size, rank, factor, ranks, tmp_path):
    module = Faulty(partial(scale_loss, factor), rank, batches=100, lr=1e-4)
    alert = only(alerts_on(ranks(world_size), tmp_path, module, 50)[1], "outlier_rank")
    assert (alert.rank, alert.parameter) == (rank, None)
    assert STEP < alert.step < STEP + 20


@pytest.mark.parametrize(("world_size", "rank"), [(2, 0), (3, 1)])
def test_replica_drift(world_size, rank, ranks, tmp_path):
    run, alerts = alerts_on(ranks(world_size), tmp_path, Faulty(nudge_weight, rank, lr=1e-4))
    alert = only(alerts, "replica_drift")
    assert (alert.step, alert.rank, alert.parameter) == (STEP, rank, f"{LAYER}.weight")
    difference = run.weights(alert.parameter, rank=rank).mean - run.weights(alert.parameter, rank=1 - rank).mean
    assert difference == pytest.approx(0.5 / 144, rel=1e-3)


def test_a_parameter_unfrozen_under_ddp_has_no_average_and_drifts(ranks, tmp_path):
    [(run, alerts, messages), _] = ranks(2).run(train, tmp_path, setups.UnfrozenLater(), 6)
    assert only(alerts, "replica_drift").step == 3
    assert run.history()["grad_norm"].notna().tolist() == [True] * 3 + [False] * 3
    assert len(run.gradients("net.blocks.0", rank=1).norm_history) == 3
    assert sum("frozen when fit began" in message for message in messages) == 1


def test_a_straggler_and_where_the_time_went(ranks, tmp_path):
    run, alerts = alerts_on(ranks(2), tmp_path, Faulty(partial(sleep, 0.15), rank=1, batches=100), STEP + 20)
    assert 1 in [alert.rank for alert in alerts if alert.kind == "straggler"]
    slow = run.history("rank").query(f"step >= {STEP}").groupby("rank").median()
    assert slow.loc[1, "compute_seconds"] >= 0.15
    assert slow.loc[0, "wait_seconds"] > slow.loc[0, "compute_seconds"]


class SlowAfterBackward(Toy):
    def on_before_optimizer_step(self, optimizer):
        time.sleep(0.15 * (self.global_rank == 0))


def test_a_rank_that_is_slow_in_a_hook_is_blamed_and_not_those_that_wait_for_it(ranks, tmp_path):
    run, alerts = alerts_on(ranks(2), tmp_path, SlowAfterBackward())
    alert = only(alerts, "straggler")
    assert (alert.rank, "callbacks" in alert.message) == (0, True)
    waiting = run.history("rank").query("rank == 1").median()
    assert waiting["wait_seconds"] > waiting["data_seconds"]


def hang_until_noticed(module, batch):
    [monitor] = [one for one in module.trainer.callbacks if isinstance(one, raygrad.GradientMonitor)]
    while not any(alert.kind == "silent_rank" for alert in monitor.run.alerts()):
        time.sleep(0.1)
    return module.loss(batch)


def test_a_hung_rank_is_named_while_it_hangs(ranks, tmp_path):
    _, alerts = alerts_on(ranks(2), tmp_path, Faulty(hang_until_noticed, rank=1), silence_timeout=3)
    alert = only(alerts, "silent_rank")
    assert (alert.step, alert.rank, alert.batch_idx) == (STEP, 1, STEP)
    assert f"rank 0 in gradient exchange, step {STEP}; rank 1 in forward, step {STEP}" in alert.message


class HangsInValidation(Toy):
    def val_dataloader(self):
        return toy.batches(3)

    def validation_step(self, batch, batch_idx):
        if (self.global_rank, batch_idx, self.trainer.sanity_checking) == (1, 1, False):
            hang_until_noticed(self, batch)


def test_a_rank_that_hangs_in_validation_is_named(ranks, tmp_path):
    alert = only(alerts_on(ranks(2), tmp_path, HangsInValidation(), 3, silence_timeout=3)[1], "silent_rank")
    assert (alert.rank, "rank 1 in validation" in alert.message) == (1, True)


def test_a_failing_on_alert_function_is_reported_and_harmless(tmp_path):
    def fail(alert):
        raise RuntimeError(f"on {threading.current_thread().name}")

    monitor = raygrad.GradientMonitor(on_alert=fail)
    with toy.said() as messages:
        toy.trainer(tmp_path, callbacks=[monitor]).fit(Faulty(nan_activation, 0), toy.batches(20))
    assert len(monitor.run.history()) == 20
    assert "RuntimeError: on raygrad-alerts" in messages[1]


def test_the_weight_monitor_alone_notices_nonfinite_weights(tmp_path):
    monitor = raygrad.WeightMonitor()
    toy.trainer(tmp_path, callbacks=[monitor]).fit(Faulty(partial(scale_gradient, math.nan), 0), toy.batches(20))
    alert = only(monitor.run.alerts(), "nonfinite")
    assert (alert.step, "weights" in alert.message) == (STEP, True)
    with pytest.raises(raygrad.NotRecordedError, match="GradientMonitor"):
        monitor.run.gradients()
