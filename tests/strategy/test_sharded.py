"""ShardedStrategy against Lightning's DDPStrategy, on the same model and data."""

import copy
import datetime
import functools
import pickle
from unittest import mock

import lightning
import pytest
import pytorch_lightning
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.checkpoint import checkpoint

import raygrad
from raygrad import ShardedStrategy
from raygrad.optim.sharded import ShardedOptimizer
from raygrad.stats import record
from tests.callbacks.toy import said
from tests.device import scaled_fp16
from tests.optim.support import TRANSPORT
from tests.strategy.support import Layers, Model, adamw, compare_with_ddp, fit, outcome


def scatters_like_ddp(make_model=Model, options=dict, **more):
    trainer, lines = compare_with_ddp(make_model, options, **more)
    assert not trainer.strategy.averages_in_grad
    assert isinstance(trainer.optimizers[0], ShardedOptimizer)
    assert trainer.optimizers[0] is trainer.lightning_module.optimizer
    assert lines == []


SETUPS = {
    "plain": {},
    "clip by norm": {"gradient_clip_val": 0.1},
    "clip by value": {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"},
    "accumulation that does not divide the epoch": {"accumulate_grad_batches": 4, "gradient_clip_val": 0.1},
}


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize(("world_size", "transport"), [(1, "paired"), (2, "paired"), (3, "collective")])
def test_it_gives_what_ddp_gives(ranks, world_size, transport, setup):
    ranks(world_size).run(scatters_like_ddp, options=SETUPS[setup].copy, transport=transport)


def test_bf16_mixed_can_be_clipped(ranks):
    ranks(2).run(scatters_like_ddp, options={"precision": "bf16-mixed", "gradient_clip_val": 0.1}.copy, tolerance=1e-3)


class Overflowing(Model):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) * (
            1e30 if (self.global_step, self.global_rank) == (2, self.trainer.world_size - 1) else 1
        )


def fp16(**options):
    return {"plugins": [scaled_fp16(64.0)], **options}


@pytest.mark.parametrize("setup", ["plain", "clip by norm", "clip by value"])
@pytest.mark.parametrize("world_size", [1, 2])
def test_an_fp16_overflow_on_one_rank_skips_the_step_and_lowers_the_scale_on_all(ranks, world_size, setup):
    ranks(world_size).run(scatters_like_ddp, Overflowing, functools.partial(fp16, **SETUPS[setup]), tolerance=1e-3)


def distributed_adamw(parameters):
    return raygrad.DistributedAdamW(parameters, lr=0.02, eps=1e-3)


def under_plain_ddp():
    for options in ({"precision": "bf16-mixed"}.copy, fp16):
        with mock.patch.object(TRANSPORT, "Reduction", side_effect=AssertionError("averaged twice")):
            kind = Overflowing if options is fp16 else Model
            fits = [fit(kind(each), "ddp", gradient_clip_val=0.1, **options()) for each in (distributed_adamw, adamw)]
        torch.testing.assert_close(*map(outcome, fits), rtol=1e-2, atol=1e-3)


def test_distributed_adam_drops_into_lightnings_own_ddp(ranks):
    ranks(2).run(under_plain_ddp)


def clips_itself():
    expected = outcome(fit(Model(), "ddp", gradient_clip_val=0.05, **fp16()))
    model = Model(functools.partial(raygrad.DistributedAdamW, lr=0.02, eps=1e-3, max_grad_norm=0.05))
    trainer = fit(model, ShardedStrategy(), gradient_clip_val=0.1, **fp16())
    torch.testing.assert_close(outcome(trainer), expected, rtol=1e-2, atol=1e-3)


def test_max_grad_norm_clips_after_the_trainer(ranks):
    ranks(2).run(clips_itself)


def sent_as_bf16():
    expected = outcome(fit(Model(), "ddp"))
    with mock.patch.object(TRANSPORT, "Reduction", wraps=TRANSPORT.Reduction) as reduction:
        trainer = fit(Model(), ShardedStrategy(gradient_dtype=torch.bfloat16))
    assert {call.args[2] for call in reduction.call_args_list} == {torch.bfloat16}
    torch.testing.assert_close(outcome(trainer), expected, rtol=0.05, atol=0.02)


def test_gradients_can_travel_as_bfloat16(ranks):
    ranks(2).run(sent_as_bf16)


def builtin_callbacks():
    callbacks = lightning.pytorch.callbacks
    schedule, averaging = callbacks.GradientAccumulationScheduler({0: 2}), callbacks.WeightAveraging()
    return {"callbacks": [schedule, averaging, callbacks.Timer(), callbacks.LambdaCallback(on_fit_end=lambda *_: None)]}


def test_lightnings_own_callbacks_do_not_force_the_all_reduce(ranks):
    ranks(2).run(scatters_like_ddp, Model, builtin_callbacks)


def bf16_weights():
    expected = outcome(fit(Model(distributed_adamw), "ddp", precision="bf16-true", max_steps=1))
    trainer = fit(Model(), ShardedStrategy(), precision="bf16-true", max_steps=1)
    torch.testing.assert_close(outcome(trainer), expected, rtol=2e-2, atol=1e-3)
    assert {piece.tensor.dtype for piece in trainer.optimizers[0].pieces} == {torch.float32}


def test_bf16_weights_get_masters(ranks):
    ranks(2).run(bf16_weights)


class Shuffled(Model):
    """Ranks run the layers in opposite orders, and on some steps one rank, or every rank, leaves one out."""

    def body(self, hidden):
        layers = [self.first, self.second][:: -1 if self.global_rank else 1]
        for layer in layers:
            if layer is self.first or (self.global_step, self.global_rank) not in {(1, 0), (3, 0), (3, 1), (4, 1)}:
                hidden = layer(hidden).tanh()
        return hidden


@pytest.mark.parametrize("transport", ["paired", "collective"])
def test_ranks_may_run_layers_in_any_order_or_not_at_all(ranks, transport):
    ranks(2).run(scatters_like_ddp, Shuffled, transport=transport, ddp={"find_unused_parameters": True})


class Twice(Model):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant

    def body(self, hidden):
        for _ in range(2):
            hidden = checkpoint(super().body, hidden, use_reentrant=self.reentrant)
        return hidden


def accumulated_twice(transport):
    expected = outcome(fit(Twice(False), "ddp", precision="64-true"))  # this model magnifies rounding
    actual = outcome(fit(Twice(True), ShardedStrategy(), transport, precision="64-true"))
    torch.testing.assert_close(actual, expected, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("transport", ["paired", "collective"])
def test_a_gradient_that_grows_after_it_was_sent_is_sent_again(ranks, transport):
    ranks(2).run(accumulated_twice, transport)


def compiled():
    return torch.compile(Model(), backend="aot_eager")


def test_a_compiled_model(ranks):
    ranks(2).run(scatters_like_ddp, compiled)


def overlap():
    events, start = [], TRANSPORT.Reduction
    model = Model()
    model.table.weight.register_post_accumulate_grad_hook(lambda _: events.append("backward ends"))
    with mock.patch.object(TRANSPORT, "Reduction", lambda *args: events.append("sent") or start(*args)):
        trainer = fit(model, ShardedStrategy(timeout=datetime.timedelta(hours=2)), max_steps=2)
    assert trainer.optimizers[0].timeout == 7200
    buckets = len(trainer.optimizers[0].shard.segments)
    assert buckets > 2
    assert events[-buckets - 1 :] == ["sent"] * (buckets - 1) + ["backward ends", "sent"]


def test_buckets_leave_during_backward(ranks):
    ranks(2).run(overlap)


class Witness(lightning.Callback):
    leaves_gradients_alone = True

    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        records = optimizer.gradient_records()
        everyone = [torch.empty_like(records) for _ in range(trainer.world_size)]
        dist.all_gather(everyone, records)
        figures = record.figures(record.merge(torch.stack(everyone).cpu().numpy()))
        for index, (parameter, piece) in enumerate(
            zip(pl_module.parameters(), optimizer.gradient_pieces(), strict=True)
        ):
            mean = parameter.grad / (trainer.world_size * trainer.precision_plugin.scaler.get_scale())
            dist.all_reduce(mean)
            assert figures["count"][index] == parameter.numel()
            assert figures["norm"][index] == pytest.approx(mean.norm().item(), rel=1e-5)
            if piece is not None:
                torch.testing.assert_close(piece, optimizer.shard.pieces[index].of(mean))

    def on_train_batch_end(self, trainer, *_):
        assert trainer.optimizers[0].clipped_norm.item() == pytest.approx(0.1, rel=1e-4)


def witnessed():
    fits = [fit(Model(), "raygrad", gradient_clip_val=0.1, callbacks=each, **fp16()) for each in ([Witness()], [])]
    torch.testing.assert_close(*map(outcome, fits), rtol=0, atol=0)


@pytest.mark.parametrize("world_size", [1, 3])
def test_records_are_of_the_true_gradient_and_reading_them_changes_nothing(ranks, world_size):
    ranks(world_size).run(witnessed)


class OwnClipping(Model):
    def on_before_optimizer_step(self, optimizer):
        torch.nn.utils.clip_grad_norm_(self.parameters(), 0.1)


class Manual(Model):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def configure_optimizers(self):
        rest = [parameter for name, parameter in self.named_parameters() if "first" not in name]
        return adamw(rest), torch.optim.SGD(self.first.parameters(), lr=0.1, momentum=0.9)

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        torch.nn.utils.clip_grad_norm_(self.parameters(), 0.1)
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()


class Signs(lightning.Callback):
    def on_after_backward(self, trainer, pl_module):
        pl_module.first.bias.grad.clamp_(min=0)


def with_signs():
    return {"callbacks": [Signs()]}


def all_but_one(parameters):
    return adamw(list(parameters)[:-1])


class Vouched(lightning.Callback):
    leaves_gradients_alone = True


class Heir(Vouched):
    on_after_backward = Signs.on_after_backward


def with_heir():
    return {"callbacks": [Heir()]}


class LateHook(Model):
    def on_train_start(self):
        self.optimizer.register_step_pre_hook(lambda *_: None)


def hooked(parameters):
    (optimizer := adamw(parameters)).register_step_post_hook(lambda *_: None)
    return optimizer


def keeps_all_reduce(make_model, options):
    with mock.patch.object(TRANSPORT, "Reduction", side_effect=AssertionError("averaged twice")):
        trainer, lines = compare_with_ddp(make_model, options)
    assert trainer.strategy.averages_in_grad
    assert all(isinstance(optimizer, ShardedOptimizer) for optimizer in trainer.optimizers)
    return lines


@pytest.mark.parametrize(
    ("make_model", "options", "reason"),
    [
        (OwnClipping, dict, "OwnClipping overrides on_before_optimizer_step"),
        (Manual, dict, "optimization is manual"),
        (Model, with_signs, "Signs overrides on_after_backward"),
        (Model, with_heir, "Heir overrides on_after_backward"),
        (LateHook, dict, "the optimizer has step hooks"),
        (functools.partial(Model, all_but_one), dict, "'head.bias' requires a gradient but is in no optimizer"),
        (functools.partial(Model, hooked), dict, "the optimizer has step hooks"),
    ],
)
def test_code_that_may_touch_grad_gets_the_whole_average_and_one_line(ranks, make_model, options, reason):
    (line,), others = ranks(2).run(keeps_all_reduce, make_model, options)
    assert reason in line
    assert others == []


class OnlyMatrices(Model):
    def __init__(self):
        super().__init__(lambda parameters: torch.optim.Muon([each for each in parameters if each.ndim == 2], lr=0.01))
        for parameter in self.parameters():
            parameter.requires_grad_(parameter.ndim == 2)


def test_torchs_muon_is_sharded(ranks):
    ranks(2).run(scatters_like_ddp, OnlyMatrices)


KINDS = {
    "adam": functools.partial(torch.optim.Adam, eps=1e-3, weight_decay=0.1),
    "sgd": functools.partial(torch.optim.SGD, lr=0.05, momentum=0.9, nesterov=True),
    "rmsprop": functools.partial(torch.optim.RMSprop, lr=1e-3, eps=1e-3, momentum=0.5, centered=True),
    "adagrad": functools.partial(torch.optim.Adagrad, initial_accumulator_value=0.1),
    "nadam": functools.partial(torch.optim.NAdam, eps=1e-3),
    "radam": functools.partial(torch.optim.RAdam, eps=1e-3),
    "adamax": functools.partial(torch.optim.Adamax, eps=1e-3),
    "adafactor": torch.optim.Adafactor,
    "lion": raygrad.Lion,
    "muon": raygrad.Muon,
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_plain_optimizer_is_sharded(ranks, kind):
    ranks(2).run(scatters_like_ddp, functools.partial(Model, KINDS[kind]))


class MyAdam(torch.optim.Adam):
    pass


class SparseTable(Model):
    def __init__(self, optimizer):
        super().__init__(optimizer)
        self.table = torch.nn.Embedding(11, 8, sparse=True)


def stays_unsharded(make_model):
    trainer, lines = compare_with_ddp(make_model)
    assert not isinstance(trainer.optimizers[0], ShardedOptimizer)
    return lines


@pytest.mark.parametrize(
    ("make_model", "expected"),
    [
        (functools.partial(Model, MyAdam), "MyAdam runs unsharded: raygrad does not know this class"),
        (functools.partial(SparseTable, torch.optim.SGD), "SGD runs unsharded: 'table.weight' has sparse gradients"),
    ],
)
def test_an_optimizer_that_cannot_be_sharded_runs_as_under_ddp_with_one_line(ranks, make_model, expected):
    (line,), _ = ranks(2).run(stays_unsharded, make_model)
    assert expected in line


def sparse_adam():
    with pytest.raises(raygrad.ConfigurationError, match=r"sparse gradients of 'table\.weight'"):
        fit(SparseTable(distributed_adamw), ShardedStrategy())


def test_sparse_gradients_for_adam_are_refused_before_training(ranks):
    ranks(2).run(sparse_adam)


class Swap(lightning.Callback):
    def __init__(self, make_optimizer):
        self.make_optimizer = make_optimizer

    def on_train_batch_start(self, trainer, pl_module, *_):
        if trainer.global_step == 2:
            trainer.strategy.optimizers = [self.make_optimizer(pl_module.parameters())]


def swapped(make_optimizer):
    trainer, _ = compare_with_ddp(Model, lambda: {"callbacks": [Swap(make_optimizer)], "gradient_clip_val": 0.1})
    return trainer.strategy.averages_in_grad


@pytest.mark.parametrize(("make_optimizer", "all_reduce"), [(KINDS["sgd"], False), (MyAdam, True)])
def test_it_follows_an_optimizer_that_is_assigned_mid_run(ranks, make_optimizer, all_reduce):
    assert ranks(2).run(swapped, make_optimizer) == [all_reduce] * 2


class OtherPackage(Layers, pytorch_lightning.LightningModule):
    pass


def other_package():
    expected = outcome(fit(Model(), DDPStrategy(), gradient_clip_val=0.1))
    for strategy in (ShardedStrategy(), "raygrad"):
        with said() as lines:
            trainer = fit(OtherPackage(), strategy, package=pytorch_lightning, gradient_clip_val=0.1)
        torch.testing.assert_close(outcome(trainer), expected, rtol=2e-4, atol=2e-5)
        assert isinstance(trainer.strategy, ShardedStrategy)
        assert lines == []


def test_it_serves_pytorch_lightning_too(ranks):
    ranks(2).run(other_package)


def fit_twice():
    outcomes = []
    for strategy in (DDPStrategy(), ShardedStrategy()):
        trainer = fit(model := Model(), strategy)
        pickle.loads(pickle.dumps(copy.deepcopy(model.first)))
        trainer.fit_loop.epoch_loop.max_steps = 9
        trainer.fit(model, trainer.train_dataloader, trainer.val_dataloaders)
        trainer.validate(model, trainer.val_dataloaders, verbose=False)
        outcomes.append(outcome(trainer))
    torch.testing.assert_close(*outcomes, rtol=2e-4, atol=2e-5)


def test_a_trainer_can_fit_again_and_validate(ranks):
    ranks(2).run(fit_twice)
