"""A schedule goes on from the same place, at the new scale."""

import pytest
import torch
from torch.optim import lr_scheduler as lrs
from torch.optim.swa_utils import SWALR

from raygrad import ConfigurationError, migrate
from tests.migration.toys import Net, build, train

pytestmark = pytest.mark.filterwarnings("error")


def from_transformers(name, **options):
    def make(optimizer):
        from transformers.optimization import get_scheduler

        return get_scheduler(name, optimizer, 8, 30, scheduler_specific_kwargs=options)

    return make


class Floored(lrs.LRScheduler):
    def __init__(self, optimizer, floor_name):
        self.floor_name = floor_name
        setattr(self, floor_name, 1e-3)
        super().__init__(optimizer)

    def get_lr(self):
        return [getattr(self, self.floor_name) + base / (1 + self.last_epoch) for base in self.base_lrs]


SCHEDULERS = {
    "lambda": lambda o: lrs.LambdaLR(o, [lambda step: 1 / (1 + step), lambda step: 0.9**step]),
    "multiplicative": lambda o: lrs.MultiplicativeLR(o, lambda _: 0.9),
    "step": lambda o: lrs.StepLR(o, 4),
    "multistep": lambda o: lrs.MultiStepLR(o, [3, 9]),
    "constant": lambda o: lrs.ConstantLR(o, 0.3, 9),
    "linear": lambda o: lrs.LinearLR(o, 0.1, 1, 12),
    "exponential": lambda o: lrs.ExponentialLR(o, 0.9),
    "polynomial": lambda o: lrs.PolynomialLR(o, 20, 2),
    "cosine": lambda o: lrs.CosineAnnealingLR(o, 10, 1e-3),
    "restarts": lambda o: lrs.CosineAnnealingWarmRestarts(o, 4, 2, 1e-3),
    "cyclic": lambda o: lrs.CyclicLR(o, [1e-3, 2e-3], 1e-2, 4),
    "onecycle": lambda o: lrs.OneCycleLR(o, [1e-2, 3e-3], 25),
    "plateau": lambda o: lrs.ReduceLROnPlateau(o, patience=1, factor=0.5, min_lr=1e-4),
    "swa": lambda o: SWALR(o, 1e-3, 12),
    "sequential": lambda o: lrs.SequentialLR(o, [lrs.LinearLR(o, 0.1, 1, 9), lrs.CosineAnnealingLR(o, 9, 1e-3)], [9]),
    "chained": lambda o: lrs.ChainedScheduler([lrs.ConstantLR(o, 0.5, 9), lrs.CosineAnnealingLR(o, 20, 1e-4)]),
    "own": lambda o: Floored(o, "min_lr"),
    "warm-up linear": from_transformers("linear"),
    "warm-up polynomial": from_transformers("polynomial", lr_end=1e-4),
    "warm-up floor": from_transformers("cosine_with_min_lr", min_lr=1e-3),
}


def run(make, switch=None, at=6, **options):
    """Each step's settings of both groups."""
    model = Net()
    optimizer, settings = build(model, "adamw"), []
    scheduler = make(optimizer)
    for step in range(18):
        if switch and step == at:
            optimizer, _ = migrate(optimizer, switch, **options)
        settings.append([dict(group) for group in optimizer.param_groups])
        train(model, optimizer, [step])
        scheduler.step(*[1.0] * isinstance(scheduler, lrs.ReduceLROnPlateau))
    assert scheduler.get_last_lr() == [group["lr"] for group in optimizer.param_groups]
    return settings


@pytest.mark.parametrize("at", [0, 6])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_the_rest_of_the_schedule_is_the_old_one_times_one_factor(name, at):
    unswitched, switched = run(SCHEDULERS[name]), run(SCHEDULERS[name], "lion", at, lr=1e-4)
    first = unswitched[at][0]
    factor = 1e-4 / (first["lr"] or first["initial_lr"])
    rates = [[group["lr"] for groups in each[at:] for group in groups] for each in (unswitched, switched)]
    assert rates[1] == pytest.approx([rate * factor for rate in rates[0]], rel=1e-9)


@pytest.mark.parametrize("name", ["onecycle", "cyclic"])
def test_momentum_goes_on_cycling_where_there_is_one(name):
    cycle = [groups[0]["betas"][0] for groups in run(SCHEDULERS[name])[6:]]
    assert [groups[0]["momentum"] for groups in run(SCHEDULERS[name], "sgd")[6:]] == cycle
    assert [groups[0]["betas"][0] for groups in run(SCHEDULERS[name], "nadam")[6:]] == cycle
    assert {groups[0]["momentum"] for groups in run(SCHEDULERS[name], "rmsprop")[6:]} == {0}
    assert {groups[0]["momentum"] for groups in run(SCHEDULERS[name], "sgd", momentum=0.5)[6:]} == {0.5}
    assert not {"betas", "momentum"} & run(SCHEDULERS[name], "adagrad")[-1][0].keys()


def test_a_scheduler_that_would_override_the_new_rate_is_refused():
    with pytest.raises(ConfigurationError, match="Floored would set a rate"):
        run(lambda optimizer: Floored(optimizer, "floor"), "lion")


def test_a_tensor_rate_stays_a_tensor():
    model = Net()
    old = torch.optim.AdamW(model.parameters(), lr=torch.tensor(1e-2))
    scheduler = lrs.ExponentialLR(old, 0.5)
    train(model, old, [0], scheduler)
    new, _ = migrate(old, "sgd", lr=0.2)
    train(model, new, [1], scheduler)
    assert (new.param_groups[0]["lr"].item(), old.param_groups[0]["lr"].item()) == pytest.approx((0.1, 5e-3))
