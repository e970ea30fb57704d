"""check_module: what it catches, what it lets pass, and what it leaves behind."""

import copy
import json
import random
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from raygrad import ConfigurationError, GradientCheckConfig, GradientChecker
from tests.checking import layers
from tests.checking.planted import (
    FAULTS,
    Apply,
    CoarseInside,
    Custom,
    Model,
    OnlyIn,
    SquaredError,
    kinky,
    loss_on_a_batch,
)
from tests.device import DEVICE

MIDDLE = "blocks.1.middle"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def check(module, loss=None, **options):
    return GradientChecker.with_config(GradientCheckConfig(**options)).check_module(module, loss or loss_on_a_batch())


def check_between(middle, dtype=torch.float32, **options):
    """The middle layer is called "1"."""
    module, data = nn.Sequential(nn.Linear(8, 8), middle, nn.Linear(8, 2)).to(dtype), torch.randn(8, 8, dtype=dtype)
    return check(module, lambda module: module(data.clone()).square().mean(), **options)


def with_gradient_times(factor):
    return lambda x: x * factor + (x * (1 - factor)).detach()


def test_a_right_model_passes_in_a_few_passes_a_tensor():
    result = check(model := Model())
    assert (result.passed, result.failures, result.dtype, result.tolerance) == (
        True,
        [],
        "float64",
        pytest.approx(1e-5),
    )
    assert {one.name for one in result.findings} == set(dict(model.named_parameters()))
    assert result.evaluations < 3 * len(result.findings)
    assert json.loads(result.to_json())["passed"] is True


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("target", ["input", "weight"])
def test_a_planted_fault_is_caught_and_placed(fault, target):
    result = check_between(Custom(fault, target))
    assert (result.status, bool(result), result.place) == ("failed", False, "1")
    assert set(result.failures) == ({"0.weight", "0.bias"} if target == "input" else {"1.weight"})
    assert "1 (Custom)" in str(result)


def test_the_place_is_found_past_tied_weights_and_residual_paths():
    result = check(Model(Custom("factor")))
    assert (result.place, result.failures[0].rpartition(".")[0]) == (MIDDLE, "blocks.1.norm")
    assert result.failures[-1] == "embed.weight"
    assert not any(name.startswith(("blocks.2", "blocks.1.out", "head")) for name in result.failures)


def test_a_fault_between_modules_is_placed_in_their_caller():
    class Caller(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

        def forward(self, x):
            return self.second(self.first(x).detach()) + x

    result = check_between(Caller())
    assert (result.place, result.failures[0].rpartition(".")[0]) == ("1", "1.first")
    data = torch.randn(4, 3)
    result = check(nn.Linear(3, 2), lambda module: module(data).detach().square().sum())
    assert (result.status, result.place, "the loss function" in result.explanation) == ("failed", None, True)


def test_a_fault_behind_a_layer_of_zeros_is_caught():
    zeros = nn.Linear(8, 8)
    nn.init.zeros_(zeros.weight)
    assert check_between(nn.Sequential(Custom("factor", "weight"), zeros)).failures == ["1.0.weight"]


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_the_scale_of_the_loss_changes_no_verdict(scale):
    data = torch.randn(4, 8)
    verdicts = [check(Custom(one, "weight"), lambda m: scale * m(data).sum()).status for one in (None, "factor")]
    assert verdicts == ["passed", "failed"]


def test_a_gradient_that_is_not_finite_fails_at_its_place():
    result = check_between(Apply(lambda x: torch.where(x > 0, x.sqrt(), x)))
    assert (result.status, result.place, result.max_relative_error) == ("failed", "1", float("inf"))


@pytest.mark.parametrize("name", layers.LAYERS)
def test_torchs_layers_pass(name):
    result = check(*layers.case(name, seed=len(name)))
    assert (result.status, result.dtype) == ("passed", "float64"), result
    assert result.tolerance < 1e-4


@pytest.mark.parametrize("scheme", ["forward", "backward", "five-point"])
def test_each_scheme_tells_right_from_wrong(scheme):
    assert [check_between(Custom(one), scheme=scheme).status for one in (None, "factor")] == ["passed", "failed"]


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputed_activations(reentrant):
    for fault, failures in ((None, []), ("factor", ["1.inner.weight"])):
        middle = Apply(None)
        middle.inner = Custom(fault, "weight")
        middle.function = lambda x, inner=middle.inner: checkpoint(
            lambda x: inner(x.float()), x, use_reentrant=reentrant
        )
        result = check_between(middle)
        assert (result.passed, result.failures, result.dtype) == (not failures, failures, "float64")


def test_a_gradient_penalty_an_unused_layer_and_complex_weights():
    module = nn.ModuleDict(
        {"used": nn.Linear(3, 3), "unused": nn.Linear(1, 1), "turn": nn.Linear(3, 1, dtype=torch.cfloat)}
    )
    data = torch.randn(4, 3, requires_grad=True)

    def loss(module):
        output = module["turn"](module["used"](data).tanh().to(torch.cfloat)).abs().sum()
        return torch.autograd.grad(output, data, create_graph=True)[0].square().sum()

    result = check(module, loss)
    assert (result.status, result.dtype, data.grad) == ("passed", "float64", None)


def test_a_kernel_that_takes_only_float32_is_checked_there():
    right, wrong = (check_between(OnlyIn(torch.float32, Custom(fault))) for fault in (None, "factor"))
    assert (right.status, right.dtype, wrong.status, wrong.place) == ("passed", "float32", "failed", "1.inner")
    assert 1e-3 <= right.tolerance <= 0.05
    assert "unsupported dtype" in right.notes[0]


def test_many_kinks_in_float32_are_no_failure():
    assert check(*kinky(OnlyIn(torch.float32, nn.Identity())), ignore=["[5-9].*", "1?.*"]).failures == []


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_scripted_layer():
    scripted = torch.jit.script(nn.BatchNorm1d(8))
    weight = scripted.weight
    assert check_between(nn.Sequential(scripted, nn.Dropout())).passed
    assert (scripted.weight is weight, scripted.training, scripted.num_batches_tracked) == (True, True, 0)


class Moving(nn.Linear):
    """As an RNN that calls flatten_parameters() on cuDNN."""

    def forward(self, x):
        self.weight.data = self.weight.data.clone()
        return super().forward(x)


def test_weights_that_each_pass_moves_are_still_checked():
    assert check_between(Moving(8, 8)).passed
    assert "1.0.weight" in check_between(nn.Sequential(Moving(8, 8), Apply(with_gradient_times(1.01)))).failures


def test_an_lstm_may_flatten_its_weights_in_each_pass():
    lstm, data = nn.LSTM(6, 4).to(DEVICE), torch.randn(4, 2, 6, device=DEVICE)
    assert check(lstm, lambda lstm: lstm.flatten_parameters() or lstm(data)[0].square().mean()).passed


def test_a_kernel_that_is_coarser_inside_than_its_dtype():
    right, wrong = (check_between(Apply(lambda x, by=by: CoarseInside.apply(x, by))) for by in (1, 1.01))
    assert (right.status, wrong.status, wrong.place) == ("passed", "failed", "1")


@pytest.mark.parametrize(("dtype", "factor"), [(torch.float32, 1.01), (torch.bfloat16, 1.5), (torch.float16, 1.1)])
def test_a_fault_in_the_models_own_dtype_alone_is_caught(dtype, factor):
    for by, status, place in ((1, "passed", None), (factor, "failed", "1.0")):
        kernel = Apply(lambda x, by=by: with_gradient_times(by)(x) if x.dtype == dtype else x)
        result = check_between(nn.Sequential(kernel, nn.Dropout(0.1)), dtype)
        assert (result.status, result.place) == (status, place)


@pytest.mark.parametrize(("dtype", "factor"), [(torch.float32, 1.01), (torch.bfloat16, 1.5)])
def test_noise_in_the_model_hides_no_fault_in_its_own_dtype(dtype, factor):
    def noisy(x):
        return torch.distributions.Normal(x[torch.randperm(8)], 1).rsample() + torch.randn_like(x)

    for by, status in ((1, "passed"), (factor, "failed")):
        kernel = Apply(lambda x, by=by: with_gradient_times(by)(x) if x.dtype == dtype else x)
        assert check_between(nn.Sequential(kernel, Apply(noisy)), dtype).status == status
    result = check_between(Apply(lambda x: x * torch.rand_like(x) + torch.randn_like(x)), dtype)
    assert (result.status, "not compared" in str(result)) == ("passed", True)


def test_a_loss_that_ignores_its_grad_output_fails():
    module, data = nn.Linear(3, 2), torch.randn(4, 3)
    right, wrong = (check(module, lambda m, d=is_deaf: SquaredError.apply(m(data), 1, d)) for is_deaf in (False, True))
    assert (right.status, wrong.status, "the loss function" in wrong.explanation) == ("passed", "failed", True)


def test_what_cannot_be_determined_says_so_and_does_not_pass():
    batches, module = iter(torch.randn(2000, 4, 3)), nn.Linear(3, 1)
    results = {
        "differs from call to call": check(module, lambda module: module(next(batches)).square().sum()),
        "it is nan": check(module, lambda module: module.weight.sum() * torch.nan),
        "does not depend": check(module, lambda module: torch.ones(())),
        "overwrites": check(module, lambda module: module.weight.data.sign_().sum() + module.weight.sum()),
        "noise": check_between(OnlyIn(torch.bfloat16, nn.Tanh()), torch.bfloat16, relative_tolerance=1e-4),
    }
    for words, result in results.items():
        assert (result.status, result.passed, result.failures) == ("undetermined", False, []), result
        assert "UNDETERMINED" in str(result) and words in str(result)


def test_a_detach_that_is_meant_can_be_trusted_or_ignored():
    rounding = Apply(lambda x: x + (x.round() - x).detach())
    assert check_between(rounding).place == "1"
    assert check_between(rounding, trust_detach=True).passed
    assert [one.name for one in check_between(rounding, ignore=["0.*"]).findings] == ["2.weight", "2.bias"]
    assert check_between(nn.Sequential(rounding, Custom("factor")), trust_detach=True).place == "1.1"


class Restless(Model):
    """Changes all that it can in each pass."""

    def __init__(self, middle):
        super().__init__(middle)
        self.calls, self.seen, self.total, self.array = 0, [], torch.zeros(()), np.zeros(2)
        self.generator, self.helper = torch.Generator(), types.SimpleNamespace(rng=np.random.default_rng(0), calls=0)

    def forward(self, batch):
        self.calls, self.helper.calls, self.last = self.calls + 1, self.helper.calls + 1, batch
        self.seen.append(self.calls)
        self.total += 1
        self.array += 1
        luck = random.random() + np.random.rand() + self.helper.rng.random() + torch.rand((), generator=self.generator)
        return super().forward(batch) * (luck + self.total + self.calls)


def everything_of(model):
    tensors = [*model.parameters(), *model.buffers(), model.total]
    return {
        "objects": [(id(one), one.data_ptr(), one._version, id(one.grad)) for one in tensors],
        "values": [(one.tolist(), one.grad is not None and one.grad.tolist()) for one in tensors],
        "modules": [(one.training, set(vars(one)), len(one._forward_hooks)) for one in model.modules()],
        "attributes": (model.calls, list(model.seen), model.array.tolist(), model.helper.calls),
        "random": (random.getstate(), str(np.random.get_state()), torch.get_rng_state().tolist()),
        "generators": (model.generator.get_state().tolist(), copy.deepcopy(model.helper.rng.bit_generator.state)),
    }


@pytest.mark.parametrize("ending", ["passed", "failed", "interrupted"])
def test_nothing_is_left_changed(ending):
    model, loss, calls = Restless(Custom("sign" if ending == "failed" else None, "weight")), loss_on_a_batch(), []
    loss(model).backward()
    model.head.weight.register_hook(lambda _: pytest.fail("a hook on a real weight ran"))
    before = everything_of(model)

    def interrupted(model):
        calls.append(None)
        if len(calls) == 20:
            raise KeyboardInterrupt
        return loss(model)

    if ending == "interrupted":
        with pytest.raises(KeyboardInterrupt):
            check(model, interrupted)
    else:
        with torch.no_grad():
            assert check(model, loss).status == ending
    assert everything_of(model) == before


def test_a_weight_that_the_loss_has_captured_is_followed():
    weight = (module := nn.Linear(3, 1)).weight
    assert check(module, lambda _: weight.sin().sum()).passed
    assert check(module, lambda _: (weight * weight.detach()).sum()).failures == ["weight"]


def test_the_same_seed_gives_the_same_result_and_more_points_cost_more():
    module, data = Custom(), torch.randn(4, 8)
    one, again, other, more = (
        check(module, lambda m: m(data).sum(), **o) for o in ({}, {}, {"seed": 1}, {"points": 3})
    )
    assert one == again != other
    assert more.passed and more.evaluations > one.evaluations


@pytest.mark.parametrize(
    ("module", "loss", "words"),
    [
        (nn.Linear(2, 2), lambda module: module.weight, r"one real number.*\(2, 2\)"),
        (nn.Linear(2, 2), torch.ones(()), "must be a function"),
        (nn.ReLU(), sum, "no parameter to check"),
        (nn.LazyLinear(2), sum, "no values yet"),
        ("model", sum, "not str"),
    ],
)
def test_bad_input_is_refused(module, loss, words):
    with pytest.raises(ConfigurationError, match=words):
        GradientChecker().check_module(module, loss)
