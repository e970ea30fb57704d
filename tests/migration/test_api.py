"""raygrad.migrate's options, its choice of rate and decay, and what it refuses."""

import json
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import raygrad
from raygrad import ConfigurationError, MigrationError, MigrationReport, OptimizerKind, migrate
from raygrad.migration import pieces, registry
from raygrad.migration.adapter import jitter
from raygrad.migration.factors import Factors
from raygrad.migration.order import MigrationOrder
from raygrad.optim.muon import takes_muon
from tests.migration.toys import PARAMETERS, Net, assert_same, batch, build, frozen, train, trained


def test_it_imports_neither_ray_nor_lightning_and_its_values_not_even_torch():
    code = """if True:
        import sys, raygrad, raygrad.migration.order
        raygrad.MigrationReport, raygrad.OptimizerKind
        assert "torch" not in sys.modules
        import torch
        raygrad.migrate(raygrad.DistributedAdam([torch.ones(2, requires_grad=True)]), "lion")
        assert not {"ray", "lightning", "pytorch_lightning"} & sys.modules.keys()
    """
    subprocess.run([sys.executable, "-c", code], check=True)


def test_reports_and_orders_survive_json_and_reports_combine():
    _, report = migrate(trained("adamw")[1], OptimizerKind.LION)
    fields = json.loads(report.to_json())
    assert (fields["from"], fields["to"], fields["status"], fields["step"]) == ("adamw", "lion", "committed", 12)
    assert MigrationReport.from_dict(fields) == report and report.to_kind is OptimizerKind("LiOn")
    combined = MigrationReport.combine([report] * 3)
    assert (combined.ranks, combined.params_migrated) == (3, PARAMETERS)
    assert "adamw to lion: committed at step 12" in str(report) and "calibrated" in str(report)
    order = MigrationOrder("a", "Lion", {"lr": 0.1}, step=4)
    assert MigrationOrder.from_dict(json.loads(order.to_json())) == order


def test_a_given_rate_is_the_first_groups_and_a_bold_one_is_remarked_on():
    new, report = migrate(trained("adamw")[1], "lion", lr="1e-2")
    assert [group["lr"] for group in new.param_groups] == pytest.approx([0.01, 0.005])
    assert report.lr_choice == "given" and "times the calibrated one" in report.notes[0]
    assert migrate(new, "sgd", lr=[0.3, 0.7])[1].lr_after == pytest.approx((0.3, 0.7))


def test_new_betas_keep_the_unbiased_moments_and_the_rate():
    model, old = trained("adamw")
    new, report = migrate(old, "adamw", betas=[0.9, 0.95])
    was, now = (each.state[model.hidden.weight] for each in (old, new))
    torch.testing.assert_close(now["exp_avg_sq"] / (1 - 0.95**12), was["exp_avg_sq"] / (1 - 0.999**12))
    assert new.param_groups[1]["betas"] == (0.9, 0.95) and report.lr_after == report.lr_before


def test_momentum_can_be_scaled_or_dropped():
    model, old = trained("adam")
    momentum = old.state[model.hidden.weight]["exp_avg"]
    halved, _ = migrate(old, "adamw", momentum_scale=0.5)
    torch.testing.assert_close(halved.state[model.hidden.weight]["exp_avg"], momentum / 2)
    dropped, report = migrate(old, "adam", transfer_momentum=False)
    assert not dropped.state[model.hidden.weight]["exp_avg"].any()
    assert (report.params_with_transferred_momentum, report.params_with_reset_momentum) == (0, PARAMETERS)
    assert migrate(old, "sgd", momentum=0)[1].params_with_reset_momentum == PARAMETERS


def step_size(model, optimizer, step):
    before = torch.nn.utils.parameters_to_vector([each.contiguous() for each in model.parameters()])
    train(model, optimizer, [step])
    return (torch.nn.utils.parameters_to_vector([each.contiguous() for each in model.parameters()]) - before).norm()


@pytest.mark.parametrize("target", ["adam", "nadam", "adamax", "adagrad", "adafactor", "rmsprop"])
def test_a_reset_count_does_not_inflate_the_next_steps(target):
    model, old = trained("adamw", 30, betas=(0.9, 0.95))
    usual = step_size(model, old, 30)
    new, report = migrate(old, target, reset_step=True)
    assert (report.steps_reset, new.state[model.scale]["step"]) == (PARAMETERS, 0)
    assert migrate(new, "sgd", dry_run=True)[1].params_migrated == PARAMETERS
    assert max(step_size(model, new, step) for step in range(31, 36)) < 2 * usual


@pytest.mark.parametrize("target", ["adamw", "lion", "sgd", "rmsprop"])
@pytest.mark.parametrize(
    ("source", "arguments"),
    [
        ("rmsprop", {"eps": 1.0, "momentum": 0.9}),
        ("rmsprop", {"eps": 0.1}),
        ("adam", {"eps": 0.1}),
        ("adamax", {"eps": 0.3}),
        ("adagrad", {"initial_accumulator_value": 1.0}),
    ],
)
def test_a_source_that_its_eps_holds_back_is_not_let_loose(source, arguments, target):
    model, old = trained(source, 60, **arguments)
    usual = max(step_size(model, old, step) for step in range(60, 65))
    new, _ = migrate(old, target)
    assert 0.05 * usual < max(step_size(model, new, step) for step in range(65, 70)) < 2 * usual


def test_amsgrads_peak_carries_over_or_else_lowers_the_rate():
    model, old = trained("adam", amsgrad=True)
    for state in old.state.values():
        state["max_exp_avg_sq"] = 16 * state["exp_avg_sq"]
    new, report = migrate(old, "adamw")
    torch.testing.assert_close(*(each.state[model.scale]["max_exp_avg_sq"] for each in (new, old)))
    assert report.lr_after == report.lr_before
    assert migrate(old, "adamw", amsgrad=False)[1].lr_after[0] == pytest.approx(report.lr_before[0] / 4)


@pytest.mark.parametrize(("target", "peak"), [("adam", 3e-4), ("lion", 8.82e-5), ("sgd", 1e-3)])
def test_before_the_first_step_of_a_warm_up_it_is_the_peak_that_counts(target, peak):
    old = torch.optim.AdamW(Net().parameters(), lr=3e-4)
    scheduler = torch.optim.lr_scheduler.LambdaLR(old, lambda step: min(1, (step + 1) / 2000))
    migrate(old, target)
    assert scheduler.base_lrs == pytest.approx([peak])


@pytest.mark.parametrize("source", ["sgd", "lion", "muon"])
@pytest.mark.parametrize("factor", [100.0, float("nan")])
def test_a_spike_that_was_not_stepped_on_is_no_evidence(source, factor):
    model, old = trained(source)
    for parameter in model.parameters():
        parameter.grad *= factor
    new, report = migrate(old, "adamw")
    model.zero_grad()
    expected, expected_report = migrate(old, "adamw")
    assert_same((frozen(new), report.lr_after), (frozen(expected), expected_report.lr_after))


def test_nesterovs_foreach_step_which_writes_into_the_gradient_does_not_raise_the_rate():
    one, other = (migrate(trained("sgd", nesterov=True, foreach=each)[1], "adamw")[1] for each in (False, True))
    assert one.lr_after == pytest.approx(other.lr_after, rel=0.01)


def test_the_report_tells_of_adafactors_cap_and_of_muons_share():
    model, old = trained("adamw")
    assert "caps the rate at 0.277" in str(migrate(old, "adafactor", lr=0.5)[1])
    assert "Muon takes 1 of 9 parameters" in str(migrate(old, "muon", model=model)[1])
    with pytest.raises(ConfigurationError, match="has none"):
        migrate(torch.optim.AdamW(model.mix.parameters()), "muon")


def test_a_kind_with_no_count_has_none_to_reset():
    assert migrate(trained("sgd")[1], "lion", reset_step=True)[1].steps_preserved == PARAMETERS


def test_a_row_that_the_last_batch_missed_takes_no_huge_step():
    model, old = trained("sgd")
    model.hidden.weight.grad[3] = 0
    new, report = migrate(old, "adamw")
    model.zero_grad(set_to_none=False)
    before = model.hidden.weight.clone()
    new.step()
    assert (model.hidden.weight - before).abs().max() < report.lr_after[0]


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        ("adamw", "lion", lambda ratio: 0.1 / ratio),
        ("adamw", "radam", lambda ratio: 0.1 / ratio),
        ("adamw", "sgd", lambda ratio: 0.1 / ratio * (1 - 0.9)),
        ("sgd", "adamw", lambda ratio: 0.1 / ratio / (1 - 0.9)),
        ("sgd", "adam", lambda ratio: 0.1),
        ("adamw", "rmsprop", lambda ratio: 0.0),
    ],
)
def test_weight_decay_keeps_its_effect(source, target, expected):
    new, report = migrate(trained(source, weight_decay=0.1)[1], target)
    decays = [group["weight_decay"] for group in new.param_groups]
    assert decays == pytest.approx([expected(report.lr_after[0] / report.lr_before[0]), 0])


def test_groups_keep_their_names_their_own_keys_and_their_exemption_from_decay():
    model = Net()
    named = list(model.named_parameters())
    groups = [{"params": named[:4], "tag": "early", "betas": (0.8, 0.9)}, {"params": named[4:], "weight_decay": 0.0}]
    old, calls = torch.optim.AdamW(groups, maximize=True), []
    old.register_step_post_hook(lambda optimizer, *_: calls.append(optimizer))
    train(model, old, range(2))
    new, _ = migrate(old, "nadam", weight_decay=0.3)
    first, second = new.param_groups
    assert (first["tag"], first["betas"], first["maximize"]) == ("early", (0.8, 0.9), True) and "amsgrad" not in first
    assert (first["weight_decay"], second["weight_decay"], second["param_names"][-1]) == (0.3, 0, "head.bias")
    new.step()
    assert calls[-1] is new
    new.add_param_group({"params": [("late", torch.ones(2))]})
    assert (new.param_groups[2]["lr"], new.param_groups[2]["weight_decay"]) == (first["lr"], 0.3)


@pytest.mark.parametrize("knows", ["model", "names", "nothing"])
def test_muon_leaves_the_embedding_the_head_and_vectors_to_adamw(knows):
    model = Net()
    old = torch.optim.AdamW(model.named_parameters() if knows == "names" else list(model.parameters())[1:])
    train(model, old, range(3))
    new, _ = migrate(old, "muon", lr=0.02, model=model if knows == "model" else None)
    (group,) = new.param_groups
    assert [each.shape for each, muon in zip(group["params"], takes_muon(group), strict=True) if muon] == [(21, 10)]
    assert group["lr"] * group["adamw_lr_ratio"] == pytest.approx(1e-3)


def test_torchs_muon_is_a_source():
    model = Net()
    old = torch.optim.Muon([model.hidden.weight])
    train(model, old, range(3))
    assert migrate(old, "muon")[0] is old
    assert migrate(old, "muon", momentum=0.9)[1].params_with_transferred_momentum == 1
    assert migrate(old, "adamw")[1].params_migrated == 1


@pytest.mark.parametrize("source", ["adagrad", "adamw"])
def test_parameters_that_never_stepped_get_no_state(source):
    model = Net()
    model.embed.requires_grad_(False)
    old = build(model, source)
    assert migrate(old, "lion")[1].params_migrated == 0
    train(model, old, range(3))
    new, report = migrate(old, "adam")
    assert report.params_migrated == PARAMETERS - 1 and model.embed.weight not in new.state


def test_a_stateless_source_goes_by_its_gradient_or_else_takes_a_cautious_rate():
    _, old = trained("sgd", momentum=0)
    assert "calibrated" in migrate(old, "adamw")[1].lr_choice
    old.zero_grad(set_to_none=False)
    new, report = migrate(old, "adamw")
    assert "cautious" in report.lr_choice and report.lr_after[0] == pytest.approx(1e-4) and not new.state
    assert report.params_migrated == PARAMETERS


@pytest.mark.parametrize("arguments", [{"momentum": 0.9, "centered": True}, {"momentum": 0.5}])
def test_rmsprops_momentum_survives_a_round_trip(arguments):
    model, old = trained("adam")
    back, _ = migrate(
        migrate(old, "rmsprop", **arguments)[0], "adam", betas=(arguments["momentum"], 0.999), amsgrad=True
    )
    was, now = (each.state[model.hidden.weight] for each in (old, back))
    torch.testing.assert_close(now["exp_avg"] / (1 - arguments["momentum"] ** 12), was["exp_avg"] / (1 - 0.9**12))
    train(model, back, [12])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("source", "target"), [("sgd", "adafactor"), ("adafactor", "nadam"), ("adamw", "muon")])
def test_the_chunk_size_does_not_matter(monkeypatch, source, target, dtype):
    _, old = trained(source, dtype=dtype)
    whole, _ = migrate(old, target)
    monkeypatch.setattr(pieces, "CPU_CHUNK", 7)
    chunked, _ = migrate(old, target)
    torch.testing.assert_close(chunked.state_dict()["state"], whole.state_dict()["state"])


@given(st.lists(st.integers(1, 5), min_size=2, max_size=4), st.data())
def test_factors_from_any_cuts_are_the_row_and_column_means(shape, data):
    values = torch.rand(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, values.numel()), max_size=4))), values.numel()]
    factors, ranges = Factors.zeros(shape, values), list(zip(cuts, cuts[1:], strict=False))  # noqa: RUF007
    for start, stop in ranges:
        factors.add(values.view(-1)[start:stop], start)
    expected = values.mean(-1, keepdim=True) * values.mean(-2, keepdim=True) / values.mean((-2, -1), keepdim=True)
    spread = torch.cat([factors.spread(start, stop - start) for start, stop in ranges])
    torch.testing.assert_close(spread.view(shape), expected)


def test_a_dry_run_reports_the_same_and_changes_nothing():
    _, old = trained("adamw")
    scheduler = torch.optim.lr_scheduler.StepLR(old, 5)
    before = (frozen(old), scheduler.state_dict())
    for kind, options in (("adamw", {"lr": 0.5}), ("lion", {})):
        same, dry = migrate(old, kind, dry_run=True, **options)
        assert same is old is scheduler.optimizer and dry.status == "dry run"
        assert_same((old.state_dict(), scheduler.state_dict()), before)
    assert migrate(old, "lion")[1].lr_after == dry.lr_after


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("loin", {}, "Did you mean 'lion'.*adam, adamw, sgd"),
        (torch.optim.SGD, {}, "or its name"),
        ("sgd", {"betas": (0.9, 0.99)}, "It takes lr, momentum"),
        ("sgd", {"lr": -1}, "above 0"),
        ("sgd", {"lr": float("nan")}, "above 0"),
        ("sgd", {"lr": [0.1, 0.2, 0.3]}, "does not fit the groups"),
        ("sgd", {"nesterov": True, "momentum": 0}, "Its defaults are"),
        ("sgd", {"reset_step": "no"}, "True or False"),
        ("sgd", {"momentum_scale": -1}, "0 or more"),
        ("muon", {"ns_steps": 200}, "less than 100"),
    ],
)
def test_bad_requests_say_what_would_work(kind, options, message):
    with pytest.raises(ConfigurationError, match=message):
        migrate(trained("adamw", 2)[1], kind, **options)


def test_unknown_algorithms_are_refused_but_a_mere_subclass_is_not():
    class Renamed(torch.optim.AdamW):
        pass

    class Other(torch.optim.AdamW):
        def step(self, closure=None):
            return super().step(closure)

    assert migrate(Renamed(Net().parameters()), "lion")[1].from_kind == "adamw"
    for unknown in (Other, torch.optim.LBFGS):
        with pytest.raises(ConfigurationError, match=r"cannot be migrated.*adam, adamw"):
            migrate(unknown(Net().parameters()), "lion")


def test_sparse_gradients_may_go_only_where_they_work():
    table = torch.nn.Embedding(9, 4, sparse=True)
    old = torch.optim.SGD(table.parameters(), lr=0.1, momentum=0.9)
    table(torch.tensor([1, 2])).square().sum().backward()
    old.step()
    with pytest.raises(ConfigurationError, match="sgd or adagrad"):
        migrate(old, "adam")
    with torch.sparse.check_sparse_tensor_invariants(enable=False):
        migrate(old, "adagrad")[0].step()
    assert table.weight.isfinite().all()


@pytest.mark.parametrize("key", ["exp_avg", "exp_avg_sq"])
def test_state_that_is_not_finite_aborts(key):
    model, old = trained("adamw")
    old.state[model.hidden.weight][key][2, 3] = torch.nan
    with pytest.raises(MigrationError, match=r"not finite.*\[21, 10\]") as caught:
        migrate(old, "lion")
    assert caught.value.report.status == "aborted"


class Signum(torch.optim.Optimizer):
    def __init__(self, params, lr=1e-3, beta=0.9):
        super().__init__(params, {"lr": lr, "beta": beta})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for each in group["params"]:
                mean = self.state[each].setdefault("mean", torch.zeros_like(each))
                each.sub_(mean.lerp_(each.grad, 1 - group["beta"]).sign(), alpha=group["lr"])


class SignumAdapter(raygrad.Adapter):
    name, optimizer_class = "Signum", Signum

    def read(self, state, group, place):
        return raygrad.NeutralState(momentum=state["mean"])

    def write(self, neutral, group, place):
        return {"mean": neutral.momentum}

    def memory(self, group):
        return group["beta"]

    def response(self, group, step, shape, weight_rms):
        gain = 0.8 / jitter(group["beta"])
        return raygrad.Response(gain, jitter=1 / gain)


@pytest.mark.parametrize("source", [torch.optim.AdamW, raygrad.DistributedAdamW])
def test_a_users_own_kind_needs_one_adapter(monkeypatch, source):
    monkeypatch.setattr(registry, "_ADAPTERS", dict(registry._ADAPTERS))
    raygrad.register_kind(SignumAdapter())
    model = Net()
    optimizer = source(model.parameters(), lr=5e-3)
    for round_, kind in enumerate(("SIGNUM", "muon", "signum", "sgd")):
        loss = model(batch(99))
        train(model, optimizer, range(10 * round_, 10 * round_ + 10))
        assert model(batch(99)) < loss
        optimizer, report = migrate(optimizer, kind)
        assert (report.to_kind, report.params_with_transferred_momentum) == (kind.lower(), PARAMETERS)


def test_channels_last_weights_migrate_in_deterministic_mode():
    model, optimizer = trained("adamw")
    expected, _ = migrate(optimizer, "lion", model=model)
    torch.use_deterministic_algorithms(True)
    try:
        actual, _ = migrate(optimizer, "lion", model=model)
    finally:
        torch.use_deterministic_algorithms(False)
    assert_same(actual.state_dict(), expected.state_dict())
