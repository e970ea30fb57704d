"""The monitors as callbacks: arguments, loggers, checkpoints, copies, and setups that they cannot see into."""

import copy
import math
import pickle
import shutil
from functools import partial
from unittest import mock

import lightning as L
import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.strategies import FSDPStrategy, SingleDeviceStrategy
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.distributed.fsdp import fully_shard

import raygrad
from raygrad.callbacks.recording import Recording
from raygrad.callbacks.terrain import shows_tensors
from raygrad.store.manifest import FILE_NAME
from tests.callbacks import setups, toy
from tests.callbacks.test_alerts import STEP, Faulty, scale_loss
from tests.callbacks.toy import Toy
from tests.device import DEVICE


def watched(root, module, batches, ckpt_path=None, extra=(), monitor=None, **options):
    monitor = monitor or raygrad.GradientMonitor()
    trainer = toy.trainer(root, callbacks=[monitor, raygrad.WeightMonitor(), *extra], **options)
    trainer.fit(module, toy.batches(batches), ckpt_path=ckpt_path)
    return monitor.run


@pytest.mark.parametrize(
    ("monitor", "arguments"),
    [
        (raygrad.GradientMonitor, {"explosion_threshold": 0}),
        (raygrad.GradientMonitor, {"explosion_threshold": "10"}),
        (raygrad.GradientMonitor, {"vanishing_threshold": math.nan}),
        (raygrad.GradientMonitor, {"histogram_interval": 0}),
        (raygrad.GradientMonitor, {"sample_ids": "id"}),
        (raygrad.GradientMonitor, {"silence_timeout": -1}),
        (raygrad.GradientMonitor, {"batch_size": 2.5}),
        (raygrad.WeightMonitor, {"update_interval": True}),
        (raygrad.WeightMonitor, {"on_alert": []}),
    ],
)
def test_a_bad_argument_fails_at_construction(monitor, arguments):
    with pytest.raises(raygrad.ConfigurationError, match=f"{next(iter(arguments))}=.* give a"):
        monitor(**arguments)


def test_setups_that_cannot_work_are_refused_before_training(tmp_path):
    with pytest.raises(raygrad.ConfigurationError, match="two of GradientMonitor"):
        watched(tmp_path, Toy(), 1, extra=[raygrad.GradientMonitor()])
    with pytest.raises(raygrad.ConfigurationError, match="manual optimization"):
        watched(tmp_path, setups.Manual(), 1, monitor=raygrad.GradientMonitor(replay_nonfinite=True))
    with pytest.raises(raygrad.NotRecordedError, match="no run yet"):
        _ = raygrad.GradientMonitor().run


class LogsItsLoss(Toy):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss)
        return loss


@pytest.mark.parametrize("log_layers", [False, True])
def test_scalars_reach_the_loggers_at_the_steps_that_lightning_logs(log_layers, tmp_path):
    loggers = [CSVLogger(tmp_path / "csv"), TensorBoardLogger(tmp_path / "board")]
    monitor = raygrad.GradientMonitor(log_layers=log_layers)
    run = watched(
        tmp_path, LogsItsLoss(), 24, monitor=monitor, logger=loggers, log_every_n_steps=4, accumulate_grad_batches=2
    )
    expected = run.history().set_index("step")["grad_norm"][[3, 7, 11]]

    csv = pd.read_csv(f"{loggers[0].log_dir}/metrics.csv").groupby("step").first()
    assert csv["raygrad/grad_norm"].to_dict() == pytest.approx(expected.to_dict())
    assert csv["loss"].notna().all()
    assert ("raygrad/grad_norm/net.head.bias" in csv) == ("raygrad/weight_norm/net.head.bias" in csv) == log_layers
    events = EventAccumulator(loggers[1].log_dir).Reload().Scalars("raygrad/grad_norm")
    assert {event.step: event.value for event in events} == pytest.approx(expected.to_dict())


def each_epoch(root):
    return {"extra": [ModelCheckpoint(root, "{step}", save_top_k=-1)], "enable_checkpointing": True}


def test_a_resumed_run_goes_on_as_if_never_stopped(tmp_path):
    whole = watched(tmp_path, Toy(), 4, max_epochs=3, **each_epoch(tmp_path))
    before = whole.history()
    resumed = watched(tmp_path, Toy(), 4, tmp_path / "step=4.ckpt", max_epochs=3)

    assert resumed.folder != whole.folder == raygrad.Run.open(whole.folder).folder
    pd.testing.assert_frame_equal(whole.history(), before)
    pd.testing.assert_frame_equal(resumed.history().drop(columns="attempt"), before.drop(columns="attempt"))
    assert resumed.history()["attempt"].tolist() == [0] * 4 + [1] * 8
    for name in (None, "net.head.weight"):
        assert resumed.gradients(name, rank=0) == whole.gradients(name, rank=0)
    assert resumed.dropped_steps == 0


def test_a_resume_copies_no_history_and_survives_a_damaged_report(tmp_path):
    whole = watched(tmp_path, Toy(), 4, **each_epoch(tmp_path))
    (whole.folder / "migrations").mkdir()
    (whole.folder / "migrations" / "cut.json").write_text("{")
    resumed = watched(tmp_path, Toy(), 4, tmp_path / "step=4.ckpt", max_epochs=2)
    (part,) = whole.folder.glob("steps/*.parquet")
    assert part.samefile(resumed.folder / "steps" / part.name)
    shutil.rmtree(whole.folder)
    assert resumed.history()["step"].tolist() == list(range(8))


def test_a_damaged_run_folder_costs_the_next_fit_only_its_figures(tmp_path):
    monitor, module = raygrad.GradientMonitor(), Toy()
    trainer = toy.trainer(tmp_path, callbacks=[monitor])
    trainer.fit(module, toy.batches(2))
    (monitor.run.folder / FILE_NAME).write_text("{")
    trainer.fit_loop.max_epochs = 2
    with toy.said() as messages:
        trainer.fit(module, toy.batches(2))
    assert (trainer.global_step, ["records nothing" in message for message in messages]) == (4, [True])


class SpikesOnResuming(Toy):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) * (1000 if self.global_step == 10 else 1)


def test_the_baseline_travels_in_the_checkpoint(tmp_path):
    shutil.rmtree(watched(tmp_path, Toy(), 10, **each_epoch(tmp_path)).folder)
    torch.load(tmp_path / "step=10.ckpt", weights_only=True)
    run = watched(tmp_path, SpikesOnResuming(lr=1e-5), 10, tmp_path / "step=10.ckpt", max_epochs=2)
    assert [(alert.kind, alert.step) for alert in run.alerts()] == [("explosion", 10)]
    assert (len(run.gradients().norm_history), run.history()["step"].min()) == (20, 10)


def test_a_checkpoint_resumes_at_another_world_size(ranks, tmp_path):
    ranks(2).run(watched, tmp_path, Toy(), 4, **each_epoch(tmp_path))
    run = watched(tmp_path, Toy(), 4, tmp_path / "step=4.ckpt", max_epochs=2)
    assert (len(run.gradients().norm_history), len(run.gradients(rank=0).norm_history)) == (8, 4)
    assert run.history()["ranks"].tolist() == [2] * 4 + [1] * 4


def test_a_monitor_used_with_a_new_trainer_starts_a_new_run(tmp_path):
    monitor = raygrad.GradientMonitor()
    first, second = (watched(tmp_path, Toy(), batches, monitor=monitor) for batches in (3, 5))
    assert (len(first.history()), len(second.history())) == (3, 5)
    assert raygrad.Run.open(tmp_path).folder == second.folder


class Copies(L.Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.copies = copy.deepcopy(module), pickle.loads(pickle.dumps(module))
        pickle.dumps([callback for callback in trainer.callbacks if hasattr(type(callback), "run")])


def test_the_model_pickles_and_copies_and_is_left_without_hooks(tmp_path):
    module, copies = Toy(), Copies()
    watched(tmp_path, module, 2, extra=[copies])
    for one in (module, *copies.copies):
        assert not any(parameter._post_accumulate_grad_hooks for parameter in one.parameters())


@pytest.mark.parametrize("module", [Toy, setups.Manual])
def test_compiling_makes_the_same_graphs(module, tmp_path):
    def compile_and_fit(callbacks):
        torch.compiler.reset()
        graphs = []

        def backend(graph, inputs):
            graphs.append(len(graph.graph.nodes))
            return graph

        toy.trainer(tmp_path, callbacks=callbacks).fit(torch.compile(module(), backend=backend), toy.batches(3))
        return graphs

    monitor = raygrad.GradientMonitor()
    assert compile_and_fit([monitor, raygrad.WeightMonitor()]) == compile_and_fit([]) != []
    assert len(monitor.run.gradients("net.head.weight").norm_history) == 3


def test_names_are_free_of_wrappers_and_lazy_modules_are_measured(tmp_path):
    module = Toy()
    module.net.blocks = torch.compile(module.net.blocks, backend="eager")
    module.net.head = nn.LazyLinear(24)
    run = watched(tmp_path, module, 3)
    assert run.parameters == [name for name, _ in Toy().named_parameters()]
    toy.assert_describes(run.weights("net.head"), module.net.head.parameters())


def skip(module, batch):
    return None


def test_a_skipped_batch_records_no_gradient(tmp_path):
    run = watched(tmp_path, Faulty(skip, 0), STEP + 2)
    assert run.history()["grad_norm"].isna().tolist() == [False] * STEP + [True, False]
    assert len(run.gradients().norm_history) == STEP + 1


class SetsGradientsByHand(setups.Manual):
    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        for parameter in self.parameters():
            parameter.grad = torch.ones_like(parameter)
        self.optimizers().step()


def test_gradients_set_by_hand_are_the_ones_recorded(tmp_path):
    run = watched(tmp_path, SetsGradientsByHand(), 2)
    assert list(run.gradients("net.head.bias").norm_history) == pytest.approx([24**0.5] * 2)


def test_a_strategy_that_hides_its_tensors_gives_losses_and_says_so_once(tmp_path):
    stand_in = type("DeepSpeedStrategy", (SingleDeviceStrategy,), {})(
        torch.device(DEVICE, 0) if DEVICE == "cuda" else DEVICE
    )
    with toy.said() as messages:
        history = watched(tmp_path, Toy(), 3, strategy=stand_in).history()
    assert history["loss"].notna().all()
    assert history[["grad_norm", "weight_norm"]].isna().all(axis=None)
    assert len(messages) == 1
    assert "DeepSpeedStrategy hides" in messages[0]
    assert not shows_tensors(FSDPStrategy())  # which cannot train on a CPU


def under_fsdp_strategy(root):
    plain, module = Toy(), Toy()
    toy.trainer(root, strategy=FSDPStrategy()).fit(plain, toy.batches(3))
    with toy.said() as messages:
        history = watched(root, module, 3, strategy=FSDPStrategy()).history()
    assert all(map(torch.equal, module.parameters(), plain.parameters()))
    assert history["loss"].notna().sum() == 3
    assert history[["grad_norm", "weight_norm"]].isna().all(axis=None)
    return messages


@pytest.mark.skipif(DEVICE != "cuda", reason="FSDPStrategy needs a GPU")
def test_the_real_fsdp_strategy_does_so(ranks, tmp_path):
    [message], others = ranks(2).run(under_fsdp_strategy, tmp_path)
    assert ("FSDPStrategy hides" in message, others) == (True, [])


def fit_with_a_fault_in_measuring(root):
    module, plain, start_step = Toy(), Toy(), Recording.start_step

    def fail(recording, optimizer):
        start_step(recording, optimizer)
        assert (module.global_rank, module.global_step) != (1, 3)

    with toy.said() as messages, mock.patch.object(Recording, "start_step", fail):
        run = watched(root, module, 6, monitor=raygrad.GradientMonitor(replay_nonfinite=True))
    toy.trainer(root).fit(plain, toy.batches(6))
    assert all(map(torch.equal, module.parameters(), plain.parameters()))
    return run, messages


def test_a_fault_in_measuring_on_one_rank_costs_figures_and_not_the_run(ranks, tmp_path):
    [(run, first), (_, [second])] = ranks(2).run(fit_with_a_fault_in_measuring, tmp_path)
    assert run.history()["ranks"].tolist() == [2, 2, 2, 1, 1, 1]
    assert ("dropped the figures of 3 steps" in first[-1], "AssertionError" in second) == (True, True)


def test_a_failing_sample_ids_function_costs_only_the_ids(tmp_path):
    with toy.said() as messages:
        run = watched(tmp_path, Toy(), 3, monitor=raygrad.GradientMonitor(sample_ids=lambda batch: batch["name"]))
    assert (len(run.history()), len(messages), "KeyError" in messages[0]) == (3, 1, True)


class ClipsEachPass(setups.ManualAccumulation):
    def on_after_backward(self):
        nn.utils.clip_grad_norm_(self.parameters(), 0.01)


@pytest.mark.parametrize(("module", "accumulate"), [(setups.ClipsInAHook, 2), (ClipsEachPass, 1)])
def test_clipping_between_accumulated_passes_is_not_taken_for_zeroing(module, accumulate, tmp_path):
    run = watched(tmp_path, module(), 4, accumulate_grad_batches=accumulate)
    assert run.history("rank")["samples"].tolist() == [2 * toy.BATCH] * 2


class ClipsANaN(ClipsEachPass):
    def loss(self, batch):
        return super().loss(batch) * (math.nan if self.trainer.fit_loop.epoch_loop.batch_idx == 2 else 1)


def test_a_gradient_that_clipping_has_turned_all_nan_is_not_taken_for_zeroed(tmp_path):
    alert = watched(tmp_path, ClipsANaN(), 4).alerts()[0]
    assert (alert.kind, alert.step, alert.batch_idx) == ("nonfinite", 1, 2)


class BypassesLightning(setups.Manual):
    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        self.optimizers(use_pl_optimizer=False).step()


class HasNoOptimizer(setups.Manual):
    def training_step(self, batch, batch_idx):
        self.optimizers().step()

    def configure_optimizers(self):
        return None


def test_steps_that_lightning_does_not_count_or_that_have_no_optimizer(tmp_path):
    with toy.said() as messages:
        assert watched(tmp_path, BypassesLightning(), 3).history().empty
    assert (len(messages), "bypasses Lightning" in messages[0]) == (1, True)
    with toy.said() as messages:
        assert watched(tmp_path, HasNoOptimizer(), 3).history().empty
    assert "Traceback" not in "".join(messages)


def test_another_model_on_the_same_trainer_starts_a_new_run(tmp_path):
    monitor = raygrad.GradientMonitor()
    trainer = toy.trainer(tmp_path, callbacks=[monitor])
    for trainer.fit_loop.max_epochs, module in enumerate([Toy(), Toy()], 1):
        trainer.fit(module, toy.batches(3))
    assert (len(monitor.run.gradients().norm_history), monitor.run.history()["step"].tolist()) == (3, [3, 4, 5])


def test_a_parameter_that_ddp_ignores_has_no_average_and_does_not_drift(ranks, tmp_path):
    module = Toy()
    module._ddp_params_and_buffers_to_ignore = ["net.head.bias"]
    [run, _] = ranks(2).run(watched, tmp_path, module, 3)
    assert (run.alerts(), run.history()["grad_norm"].isna().all()) == ([], True)
    assert run.weights("net.head.bias", rank=0) != run.weights("net.head.bias", rank=1)


class PartlySharded(setups.Fsdp):
    def configure_model(self):
        for block in self.net.blocks:
            fully_shard(block, mesh=self.mesh())


def partly_sharded(root):
    with toy.said() as messages:
        return watched(root, PartlySharded(), 1, **setups.data_parallel()), messages


def test_parameters_that_fsdp2_does_not_shard_have_no_average(ranks, tmp_path):
    [(run, messages), _] = ranks(2).run(partly_sharded, tmp_path)
    assert run.history()["grad_norm"].isna().all()
    assert "FSDP2 does not average" in messages[0]


class StopsAtNaN(Faulty):
    def configure_gradient_clipping(self, optimizer, **_):
        nn.utils.clip_grad_norm_(self.parameters(), 1, error_if_nonfinite=True)


def test_the_step_that_crashed_is_in_the_run(tmp_path):
    with pytest.raises(RuntimeError, match="non-finite"):
        watched(tmp_path, StopsAtNaN(partial(scale_loss, math.nan), 0), 20)
    run = raygrad.Run.open(tmp_path)
    assert [(alert.kind, alert.step) for alert in run.alerts()] == [("nonfinite", STEP)]


class Mean(L.LightningModule):
    """A sample's gradient is w - x, so with w = 1 and x normal its noise scale is the variance of x."""

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(500))

    def training_step(self, batch):
        x = 8 * torch.randn(len(batch["x"]), 500, generator=torch.Generator().manual_seed(batch["id"][0].item()))
        x = x.to(self.device)
        return (self.w - x).square().sum(dim=1).mean() / 2

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


def test_the_noise_scale_of_a_problem_with_a_known_answer(ranks, tmp_path):
    [run, _] = ranks(2).run(watched, tmp_path, Mean(), 200, accumulate_grad_batches=2)
    assert run.history()["noise_scale"].iloc[-1] == pytest.approx(64, rel=0.05)
