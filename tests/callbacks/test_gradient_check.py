"""GradientCheck in real fits."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.utils.data import DataLoader

import raygrad
from raygrad import GradientCheck, GradientCheckError
from tests.callbacks import setups
from tests.callbacks.setups import SETUPS, Setup
from tests.callbacks.toy import Net, Toy, batches, my_rank, said, trainer
from tests.checking.planted import Custom
from tests.device import scaled_fp16


def small(middle=None):
    """With dropout and batch norm."""
    net = Net()
    net.blocks = nn.Sequential(nn.BatchNorm1d(12), middle or nn.ReLU(), nn.Dropout(0.2))
    return net


class Busy(Toy):
    """Its step logs across the ranks, counts, changes its batch and its rate, and needs the module's own hook."""

    def __init__(self):
        super().__init__(net=small)
        self.seen = []

    def on_train_batch_start(self, batch, batch_idx):
        self.weighting = 1 + batch_idx

    def training_step(self, batch, batch_idx):
        self.seen.append(batch.pop("id").tolist())
        self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.9
        loss = self.net(batch) * self.weighting
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        return {"loss": loss}


def traces(root, setup, callbacks):
    module = setup.module()
    torch.manual_seed(my_rank())
    data = DataLoader(batches(4).dataset, batch_size=None, shuffle=True)
    fitted = trainer(root, setup.package, callbacks=callbacks, **setup.options())
    fitted.fit(module, data)
    tensors = [*module.state_dict().values(), *(one.grad for one in module.parameters()), torch.get_rng_state()]
    metrics = {name: value.item() for name, value in fitted.callback_metrics.items()}
    return [one is not None and one.to_dense().tolist() for one in tensors], metrics, getattr(module, "seen", None)


CASES = {
    "busy": Setup(Busy),
    "busy, bf16-mixed": Setup(Busy, lambda: {"precision": "bf16-mixed", "accumulate_grad_batches": 2}),
    "busy, sharded": Setup(Busy, lambda: setups.sharded(accumulate_grad_batches=2, gradient_clip_val=0.1)),
    "fp16 that overflows": Setup(
        partial(Toy, net=small),
        lambda: {"plugins": scaled_fp16(2.0**24, 2, 2**-7)},
    ),
    "sharded in bf16": Setup(
        partial(Toy, net=small), lambda: {"strategy": raygrad.ShardedStrategy(gradient_dtype=torch.bfloat16)}
    ),
} | {
    name: SETUPS[name]
    for name in (
        *("pytorch_lightning", "bf16-true", "sharded fp16", "clipping in a hook", "manual accumulation without sync"),
        *("unused", "sparse", "recomputed reentrantly", "bucket views", "static graph"),
    )
}


def fit_with_and_without(root, name):
    setup = CASES[name]
    check = GradientCheck(loss_fn=None if setup.module().automatic_optimization else Toy.loss)
    assert traces(root, setup, [check]) == traces(root, setup, [])
    return check.result, check.reduction


@pytest.mark.parametrize("name", CASES)
def test_training_is_bit_identical_and_all_ranks_pass(name, ranks, tmp_path):
    (result, reduction), other = ranks(2).run(fit_with_and_without, tmp_path, name)
    assert (result.status, result.dtype, reduction.status) == ("passed", "float64", "passed"), (result, reduction)
    assert [one.to_json() for one in other] == [result.to_json(), reduction.to_json()]


@pytest.mark.parametrize("name", ["busy", "pytorch_lightning"])
def test_training_is_bit_identical_in_one_process(name, tmp_path):
    result, reduction = fit_with_and_without(tmp_path, name)
    assert (result.passed, reduction) == (True, None)


def outcome(root, module, options=dict, **arguments):
    """The two statuses, the error that ended the fit, and the steps that it took."""
    check, error = GradientCheck(**arguments), None
    fitted = trainer(root, callbacks=[check], **options())
    try:
        fitted.fit(module(), batches(2))
    except GradientCheckError as caught:
        error = str(caught)
    return check.result, check.reduction, error, fitted.global_step


def wrong_on_the_last_rank():
    is_last = not dist.is_initialized() or my_rank() == dist.get_world_size() - 1
    return Toy(net=lambda: small(Custom("factor" if is_last else None, width=12)))


def test_a_fault_on_one_rank_stops_all_before_the_first_step(ranks, tmp_path):
    outcomes = ranks(2).run(outcome, tmp_path, wrong_on_the_last_rank)
    assert {(result.place, steps) for result, _, _, steps in outcomes} == {("net.blocks.1", 0)}
    [error] = {error for _, _, error, _ in outcomes}
    assert "net.blocks.1 (Custom)" in error and "1 of the 2 ranks: 1" in error


def test_a_failure_can_be_left_at_a_warning(tmp_path):
    with said() as messages:
        result, _, error, steps = outcome(tmp_path, wrong_on_the_last_rank, stop_on="never")
    assert (result.status, error, steps, "FAILED" in messages[0]) == ("failed", None, 2, True)


def scaled(factor, state, bucket):
    return default_hooks.allreduce_hook(None, bucket).then(lambda done: done.value() * factor)


def own_only(state, bucket):
    (future := torch.futures.Future()).set_result(bucket.buffer())
    return future


HOOKS = {
    "fp16": (default_hooks.fp16_compress_hook, "passed"),
    "sum": (partial(scaled, 2), "failed"),
    "1.001": (partial(scaled, 1.001), "failed"),
    "wrong on one rank": (lambda *given: scaled(1 + my_rank(), *given), "failed"),
    "no exchange": (own_only, "failed"),
}


class Hooked(Toy):
    def __init__(self, hook):
        super().__init__(net=small)
        self.hook = hook

    def on_fit_start(self):
        self.trainer.strategy.model.register_comm_hook(None, lambda state, bucket: HOOKS[self.hook][0](state, bucket))


@pytest.mark.parametrize("hook", HOOKS)
def test_a_wrong_comm_hook_is_caught_and_a_compressing_one_is_not(hook, ranks, tmp_path):
    status = HOOKS[hook][1]
    for result, reduction, error, steps in ranks(2).run(outcome, tmp_path, partial(Hooked, hook)):
        assert (result.status, reduction.status, steps) == ("passed", status, 2 if status == "passed" else 0)
        assert error is None if status == "passed" else "not the mean of the ranks' own" in error


def with_a_wrong_exchange(root):
    from raygrad.optim import paired

    wait = paired.Reduction.wait
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(paired.Reduction, "wait", lambda self: (wait(self), self._segment.buffer.mul_(1.01)))
        return outcome(root, partial(Toy, net=small), setups.sharded)


def test_a_wrong_sharded_exchange_is_caught(ranks, tmp_path):
    for _, reduction, _, steps in ranks(2).run(with_a_wrong_exchange, tmp_path):
        assert (reduction.status, reduction.max_relative_error, steps) == ("failed", pytest.approx(0.01, rel=0.01), 0)


class Talks(Toy):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) / self.all_gather(torch.ones(())).sum()


class BreaksOnOneRank(Toy):
    def training_step(self, batch, batch_idx):
        if my_rank() == 1 and not any(one is self.net.head.bias for one in self.optimizers().param_groups[0]["params"]):
            raise MemoryError("only in the check")
        return self.loss(batch)


@pytest.mark.parametrize(
    ("module", "options", "words", "reduced"),
    [
        (Talks, dict, "needs the other ranks", "passed"),
        (BreaksOnOneRank, dict, "only in the check", "passed"),
        (setups.Manual, dict, "Give GradientCheck a loss_fn", "passed"),
        (setups.Fsdp, setups.data_parallel, "spreads it over the ranks", "undetermined"),
    ],
    ids=["collective", "error", "manual", "fsdp"],
)
def test_what_cannot_be_checked_is_undetermined_on_all_ranks(module, options, words, reduced, ranks, tmp_path):
    for result, reduction, error, steps in ranks(2).run(outcome, tmp_path, module, options):
        assert (result.status, reduction.status, error, steps) == ("undetermined", reduced, None, 2)
        assert words in str(result)


def test_an_undetermined_check_can_stop_the_fit(tmp_path):
    _, _, error, steps = outcome(tmp_path, setups.Manual, stop_on="undetermined")
    assert ("UNDETERMINED" in error, steps) == (True, 0)
    with pytest.raises(raygrad.ConfigurationError, match="failed, undetermined, never"):
        GradientCheck(stop_on="always")


def test_nothing_more_is_logged(tmp_path):
    class Logs(Toy):
        def training_step(self, batch, batch_idx):
            self.logger.log_metrics({"own": batch_idx}, batch_idx)
            return self.loss(batch)

    logger, check = CSVLogger(tmp_path), GradientCheck()
    trainer(tmp_path, callbacks=[check], logger=logger).fit(Logs(net=small), batches(2))
    assert check.result.passed
    assert (tmp_path / "lightning_logs/version_0/metrics.csv").read_text().split() == ["own,step", "0,0", "1,1"]
