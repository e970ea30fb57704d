"""Every pair's conversion, against moments that are worked out from the gradients themselves."""

import itertools
import math

import pytest
import torch

import raygrad
from raygrad.migration.registry import adapter_named, kind_name
from tests.migration.toys import KINDS, PARAMETERS, Net, assert_same, batch, build, frozen, train, trained

STEPS = 12
MEMORIES = dict.fromkeys(("adam", "adamw", "nadam", "radam", "adamax", "sgd"), 0.9) | {"lion": 0.99, "muon": 0.95}
PEAK = math.sqrt(1 + 1.1 * math.log(STEPS))


def average(values, beta):
    return sum((1 - beta) * beta**age * value for age, value in enumerate(reversed(values)))


def rank_one(squares):
    return squares.mean(1, keepdim=True) * squares.mean(0, keepdim=True) / squares.mean()


def expected_moments(kind, gradients):
    """The momentum and the second moment that a kind knows of a matrix, or None."""
    squares, momentum = [each**2 for each in gradients], None
    if kind == "sgd":
        momentum = average(gradients, 0.9)
    elif kind in ("lion", "muon"):
        momentum = average(gradients, MEMORIES[kind])
    elif kind in MEMORIES:
        momentum = average(gradients, 0.9) / (1 - 0.9**STEPS)
    if kind in ("sgd", "lion", "muon"):
        return momentum, None
    if kind == "adagrad":
        return None, sum(squares) / STEPS
    if kind == "adamax":
        peaks = [0.999**age * (each.abs() + 1e-8) for age, each in enumerate(reversed(gradients))]
        return momentum, ((torch.stack(peaks).amax(0) - 1e-8) / PEAK) ** 2
    if kind == "adafactor":
        level = torch.zeros_like(squares[0])
        for step, square in enumerate(squares, 1):
            level = level.lerp(square, step**-0.8)
        return None, rank_one(level)
    beta = 0.99 if kind == "rmsprop" else 0.999
    return momentum, average(squares, beta) / (1 - beta**STEPS)


def expected_state(kind, momentum, second, step):
    adam = {"exp_avg": momentum * (1 - 0.9**step), "exp_avg_sq": second * (1 - 0.999**step)}
    return {
        "sgd": {"momentum_buffer": momentum * 10},
        "lion": {"exp_avg": momentum},
        "muon": {"momentum_buffer": momentum},
        "rmsprop": {"square_avg": second},
        "adagrad": {"sum": second * step},
        "adamax": {"exp_avg": adam["exp_avg"], "exp_inf": second.sqrt() * PEAK + 1e-8},
        "adafactor": {"row_var": second.mean(1, keepdim=True), "col_var": second.mean(0, keepdim=True)},
    }.get(kind, adam)


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(KINDS, 2)))
def test_every_pair(source, target):
    model = Net(torch.float64)
    optimizer, matrix, gradients = build(model, source, weight_decay=0.0), model.hidden.weight, []
    for step in range(STEPS):
        train(model, optimizer, [step])
        gradients.append(matrix.grad.clone())
    before, loss = frozen(optimizer), model(batch(99))
    new, report = raygrad.migrate(optimizer, target, model=model, step=STEPS)
    assert_same(optimizer.state_dict(), before)
    assert kind_name(new) == target and (report.from_kind, report.to_kind) == (source, target)

    momentum, second = expected_moments(source, gradients)
    restarts = second is None and target in ("adam", "adamw", "nadam")
    carries = source in MEMORIES and target in MEMORIES
    shrink = min(1, (1 - MEMORIES[target]) / (1 - MEMORIES[source])) if carries else 0
    if second is None:
        last = gradients[-1] ** 2
        second = (0.75 * rank_one(last) + 0.25 * last).clamp(min=0.01 * last.mean())
        second = second.maximum(momentum**2 * (1 + MEMORIES[source]) / (1 - MEMORIES[source]) / 4)
    carried = momentum * shrink if carries else torch.zeros_like(matrix)
    for key, value in expected_state(target, carried, second, 8 if restarts else STEPS).items():
        torch.testing.assert_close(new.state[matrix][key], value, rtol=1e-6, atol=1e-12)
    assert new.state[matrix].get("step", STEPS) == (8 if restarts else STEPS)
    assert report.params_migrated == report.steps_preserved + report.steps_reset == PARAMETERS
    assert report.params_with_transferred_momentum == PARAMETERS * carries
    assert report.params_with_reset_momentum == PARAMETERS * (source in MEMORIES and not carries)
    assert report.lr_after == tuple(group["lr"] for group in new.param_groups)
    assert report.lr_after[0] == pytest.approx(2 * report.lr_after[1])

    # torch's own class has this very layout, takes the state, and goes on to the bit as the new optimizer does.
    twin, native = trained(target, 1, torch.float64)
    for index, theirs in native.state_dict()["state"].items():
        ours = new.state_dict()["state"][index]
        assert {key: value.shape for key, value in ours.items()} == {key: value.shape for key, value in theirs.items()}
    twin.load_state_dict(model.state_dict())
    native.load_state_dict(frozen(new))
    for pair in ((model, new), (twin, native)):
        train(*pair, range(STEPS, STEPS + 10))
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-6, atol=1e-8)
    assert model(batch(99)) < loss


@pytest.mark.parametrize("kind", KINDS)
def test_the_same_kind_with_nothing_changed_is_bit_exact(kind):
    (model, optimizer), (twin, untouched) = trained(kind), trained(kind)
    optimizer, report = raygrad.migrate(optimizer, kind.upper())
    train(model, optimizer, range(12, 16))
    train(twin, untouched, range(12, 16))
    assert_same((model.state_dict(), optimizer.state_dict()), (twin.state_dict(), untouched.state_dict()))
    assert (report.params_migrated, report.steps_preserved, report.lr_choice) == (PARAMETERS, PARAMETERS, "kept")


@pytest.mark.parametrize("kind", KINDS)
def test_each_response_is_what_the_rule_does_to_noise(kind):
    """Calibration rests on these models, so they are held against the rules themselves."""
    torch.manual_seed(0)
    adapter, steps, scale = adapter_named(kind), 300, 0.01
    weight = torch.full((16, 64), 2.0)
    decay = {"weight_decay": 0.0}
    optimizer = adapter.optimizer_class([weight], lr=1e-3, **dict(adapter.defaults) | decay)
    for _ in range(steps):
        before, weight.grad = weight.clone(), scale * torch.randn_like(weight)
        optimizer.step()
    response = adapter.response(optimizer.param_groups[0], steps, (16, 64), 2.0)
    predicted = response.gain * response.jitter * (1 if response.normalized else scale)
    assert (weight - before).square().mean().sqrt().item() / 1e-3 == pytest.approx(predicted, rel=0.15)
