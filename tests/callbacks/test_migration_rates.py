"""Rates that the user's code or another callback sets, after a migration."""

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import StochasticWeightAveraging

import raygrad
from raygrad import OptimizerMigration
from raygrad.migration.code_rates import CodeRates
from tests.callbacks import toy
from tests.callbacks.migrating import Module, cosine, fit, saving_fit

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

WAYS = {
    "constant": lambda lr, step: 5e-3,
    "warm-up": lambda lr, step: 5e-3 * (step + 1) / 20,
    "staircase": lambda lr, step: 5e-3 * 0.1 ** (step // 9),
    "decay": lambda lr, step: lr * 0.9,
    "one cut": lambda lr, step: lr * 0.1 if step == 9 else lr,
}


class ByHand(Module):
    def __init__(self, way="one cut", kind="adamw", scheduler=None):
        super().__init__(kind, scheduler)
        self.way, self.rates = way, {}

    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        step, group = self.global_step, optimizer.param_groups[0]
        if self.way:
            group["lr"] = WAYS[self.way](group["lr"], step)
        optimizer.step(closure)
        self.rates[step] = group["lr"]


def assert_rescaled(module, unswitched, report):
    factor = report.lr_after[0] / report.lr_before[0]
    assert abs(factor - 1) > 0.5
    expected = {step: unswitched.rates[step] * (factor if step >= report.step else 1) for step in module.rates}
    assert module.rates == pytest.approx(expected)


@pytest.mark.parametrize("way", WAYS)
def test_a_schedule_by_hand_goes_on_rescaled_also_after_a_resume(tmp_path, way):
    saving_fit(tmp_path, module := ByHand(way), callback := OptimizerMigration({6: "lion"}))
    fit(tmp_path, unswitched := ByHand(way))
    assert_rescaled(module, unswitched, callback.reports[0])
    fit(tmp_path, resumed := ByHand(way), OptimizerMigration(), ckpt_path=tmp_path / "step=8.ckpt")
    assert resumed.rates == {step: module.rates[step] for step in range(8, 12)}


def test_it_is_rescaled_after_convert_and_not_after_a_rollback_or_a_change_of_code(tmp_path):
    saving_fit(tmp_path, unswitched := ByHand("constant"))
    path, report = raygrad.convert(tmp_path / "step=4.ckpt", "lion")
    fit(tmp_path, module := ByHand("constant"), OptimizerMigration(), ckpt_path=path)
    assert_rescaled(module, unswitched, report)
    for kind in ("lion", "sgd"):
        fit(tmp_path, module := ByHand("constant", kind), OptimizerMigration(), ckpt_path=path, steps=6)
        assert module.rates == {4: 5e-3, 5: 5e-3}
    fit(tmp_path, module := ByHand("constant"), OptimizerMigration({4: {"to": "lion", "lr": 30.0}}, probation=6))
    assert (module.rates[5], module.rates[11]) == pytest.approx((30, 5e-3))


def test_a_rate_whose_meaning_is_in_doubt_is_taken_at_the_lower_and_warned_of(tmp_path):
    with toy.said() as messages:
        fit(tmp_path, module := ByHand("one cut"), OptimizerMigration({6: {"to": "sgd", "lr": 0.1}}))
    assert module.rates[11] == pytest.approx(0.01)
    assert sum("must be multiplied by 20 " in message for message in messages) == 1


@given(st.floats(0.01, 100), st.floats(0.8, 1.2), st.booleans())
def test_any_steady_schedule_is_told_for_what_it_is(factor, pace, anew):
    assume(factor != pytest.approx(pace))  # or the code writes the very rate that is there
    groups, rates = [{"lr": 1.0}], CodeRates()
    rates.accept(groups)
    for step in range(1, 9):
        if step == 4:
            groups[0]["lr"] *= factor
            rates.note_switch([factor], groups)
        groups[0]["lr"] = pace**step if anew else groups[0]["lr"] * pace
        rates.follow(groups)
    assert groups[0]["lr"] == pytest.approx(factor * pace**8)


def followed(factor, write):
    """The last rate of 30 steps with a switch at step 4, and whether each was sure."""
    groups, rates, is_sure = [{"lr": 1.0}], CodeRates(), True
    rates.accept(groups)
    for step in range(1, 31):
        if step == 4:
            groups[0]["lr"] *= factor
            rates.note_switch([factor], groups)
        groups[0]["lr"] = write(groups[0]["lr"], step)
        is_sure &= rates.follow(groups)
    return groups[0]["lr"], is_sure


@pytest.mark.parametrize(("factor", "cut"), [(10, 0.1), (2, 0.5), (0.294, 0.3), (9.87, 0.1)])
def test_cuts_by_hand_are_not_undone_by_a_factor_that_looks_like_them(factor, cut):
    rate, _ = followed(factor, lambda lr, step: lr * cut if step % 10 == 0 else lr)
    assert rate == pytest.approx(factor * cut**3)


@pytest.mark.parametrize(("factor", "decay"), [(0.294, 0.999), (10, 0.999), (0.294, 0.5)])
def test_a_warm_up_that_is_computed_anew_may_give_way_to_a_decay(factor, decay):
    rate, is_sure = followed(factor, lambda lr, step: 1 + step / 70 if step <= 7 else lr * decay)
    assert (rate, is_sure) == (pytest.approx(factor * 1.1 * decay**23), True)


@pytest.mark.parametrize("step", [2, 10])
def test_weight_averaging_anneals_to_a_rescaled_rate_also_after_a_resume(tmp_path, step):
    def run(how, *callbacks, **options):
        averaging = StochasticWeightAveraging(2e-3, swa_epoch_start=3, annealing_epochs=2)
        how(tmp_path, module := ByHand(None, scheduler=cosine), averaging, *callbacks, steps=20, **options)
        return module

    module = run(saving_fit, callback := OptimizerMigration({step: "lion"}))
    resumed = run(fit, OptimizerMigration(), ckpt_path=tmp_path / "step=12.ckpt")
    assert_rescaled(module, run(saving_fit), callback.reports[0])
    assert_rescaled(resumed, run(fit, ckpt_path=tmp_path / "step=12-v1.ckpt"), callback.reports[0])
