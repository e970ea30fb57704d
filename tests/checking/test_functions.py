"""Functions, against calculus and against torch.autograd.gradcheck."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.autograd import gradcheck, gradgradcheck

from raygrad import ConfigurationError, GradientCheckConfig, GradientChecker
from tests.checking.planted import FAULTS, SquaredError, mix
from tests.device import DEVICE

CHECKER = GradientChecker()


def checker(**options):
    return GradientChecker.with_config(GradientCheckConfig(**options))


def doubles(*shapes):
    generator = torch.Generator().manual_seed(0)
    return tuple(torch.randn(shape, generator=generator, dtype=torch.float64).requires_grad_() for shape in shapes)


def rosenbrock(x):
    return (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2


def rosenbrock_gradient(x):
    return [-2 * (1 - x[0]) - 400 * x[0] * (x[1] - x[0] ** 2), 200 * (x[1] - x[0] ** 2)]


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor, partial(np.array, dtype=np.float32)])
@pytest.mark.parametrize("point", [[-1.2, 1.0], [1.0, 1.0], [0, 0.0]])
def test_numbers_arrays_and_tensors_with_values_or_a_function(kind, point):
    for gradient in (rosenbrock_gradient, rosenbrock_gradient(point)):
        assert CHECKER.check_scalar_function(rosenbrock, kind(point), gradient).passed
    wrong = np.array(rosenbrock_gradient(point)) + np.array([0, 1])
    result = CHECKER.check_scalar_function(rosenbrock, kind(point), wrong)
    assert (result.failures, result.max_absolute_error) == (["input[1]"], pytest.approx(1, rel=1e-2))


FUNCTIONS = [
    (torch.sin, torch.cos),
    (torch.log, torch.reciprocal),
    (torch.sqrt, lambda x: 0.5 / x.sqrt()),
    (lambda x: x**3, lambda x: 3 * x**2),
]


@given(st.sampled_from(FUNCTIONS), st.floats(-8, 3), st.floats(-10, 10), st.sampled_from([0.99, 1.01, -1, 0, 1e6]))
def test_at_any_scale_calculus_passes_and_a_wrong_factor_fails(pair, log_point, log_scale, factor):
    (function, derivative), scale = pair, 10**log_scale
    check = partial(CHECKER.check_scalar_function, lambda x: scale * function(x), 10**log_point)
    assert check(lambda x: scale * derivative(x)).status == "passed"
    assert check(lambda x: factor * scale * derivative(x)).status == "failed"


@pytest.mark.parametrize(
    ("scheme", "error"), [("forward", 5e-3), ("backward", 5e-3), ("central", 1e-4 / 6), ("five-point", 1e-8 / 30)]
)
def test_each_scheme_has_its_textbook_error_at_a_given_step(scheme, error):
    result = checker(scheme=scheme, step=0.01, relative_tolerance=0.01).check_scalar_function(math.exp, 0.0, 1.0)
    assert result.max_absolute_error == pytest.approx(error, rel=0.01)
    assert checker(scheme=scheme).check_scalar_function(math.exp, 0.0, 1.0).passed


def test_a_one_sided_scheme_stays_on_its_side():
    def on_the_right(x):
        assert x >= 0
        return x + x * x

    assert checker(scheme="forward").check_scalar_function(on_the_right, 0.0, 1.0).passed
    assert checker(scheme="backward").check_scalar_function(lambda x: on_the_right(-x), 0.0, -1.0).passed


def test_given_tolerances_are_kept_to():
    def status(**options):
        return checker(**options).check_scalar_function(lambda x: x * x, 1.0, 2.002).status

    assert [status(relative_tolerance=one) for one in (2e-3, 5e-4)] == ["passed", "failed"]
    assert [status(relative_tolerance=0, absolute_tolerance=one) for one in (3e-3, 1e-3)] == ["passed", "failed"]
    assert checker(relative_tolerance=1e-15).check_scalar_function(torch.sin, 1.0).status == "undetermined"


@pytest.mark.parametrize(
    ("function", "point", "gradient"),
    [(torch.relu, 0.0, 0.0), (torch.sqrt, 0.0, 1.0), (torch.log, -1.0, -1.0), (lambda x: 1e15 + x, 1.0, 1.0)],
    ids=["kink", "edge", "outside", "drowned"],
)
def test_where_there_is_no_slope_to_be_had_it_says_so(function, point, gradient):
    result = CHECKER.check_scalar_function(function, point, gradient)
    assert (result.status, result.passed, result.failures) == ("undetermined", False, [])


def test_a_kink_or_a_ripple_close_by_is_no_failure():
    assert CHECKER.check_scalar_function(lambda x: (x - 1).relu(), 1 + 1e-8).passed
    assert CHECKER.check_scalar_function(lambda x: (1e6 * x).sin(), 1.0).passed


def test_only_the_wrong_element_is_named_however_small_or_spoilt():
    for wrong in (2e-3, math.nan):
        result = CHECKER.check_scalar_function(lambda x: 1e6 * x[0] + 1e-3 * x[1], [1.0, 1.0], [1e6, wrong])
        assert result.failures == ["input[1]"]


def test_further_points_find_what_one_hides():
    arguments = (lambda x: x**3, 1.0, lambda x: 3 * x)
    assert [checker(points=points).check_scalar_function(*arguments).status for points in (1, 2)] == [
        "passed",
        "failed",
    ]


def test_a_jacobian_and_its_transpose():
    matrix, point = np.arange(9.0).reshape(3, 3), np.ones(3)
    assert CHECKER.check_vector_function(lambda x: matrix @ x, point, matrix).passed
    assert CHECKER.check_vector_function(lambda x: matrix @ x, point, matrix.T).status == "failed"
    with pytest.raises(ConfigurationError, match=r"shape \(3, 2\).*need \(2, 3\)"):
        CHECKER.check_vector_function(lambda x: matrix[:2] @ x, point, matrix[:2].T)


def test_the_wrong_element_of_a_large_input_is_found_in_few_calls():
    [point] = doubles((100, 100))
    gradient = point.detach().cos()
    assert CHECKER.check_scalar_function(lambda x: x.sin().sum(), point, gradient).passed
    gradient[17, 42] += 0.1
    result = CHECKER.check_scalar_function(lambda x: x.sin().sum(), point, gradient)
    assert sorted(result.failures) == ["input", "input[17, 42]"]
    assert result.evaluations < 500


@pytest.mark.parametrize("fault", [None, *FAULTS])
@pytest.mark.parametrize("target", ["input", "weight"])
def test_it_agrees_with_gradcheck_on_planted_faults(fault, target):
    function, inputs = partial(mix, fault=fault, target=target), doubles((2, 3), (3, 3))
    result = CHECKER.check_vector_function(function, inputs)
    assert result.passed == gradcheck(function, inputs, raise_exception=False) == (fault is None)
    assert {name[:6] for name in result.failures} == ({"input0" if target == "input" else "input1"} if fault else set())


@pytest.mark.parametrize(
    "function",
    [torch.linalg.solve, torch.atan2, lambda a, b: (a.sort().values, b.softmax(0)), lambda a, b: torch.fft.fft(a) * b],
)
def test_it_agrees_with_gradcheck_on_torchs_functions(function):
    inputs = doubles((2, 2), (2, 2))
    assert CHECKER.check_vector_function(function, inputs).passed and gradcheck(function, inputs)
    assert CHECKER.check_second_order(function, inputs).passed and gradgradcheck(function, inputs)
    assert all(one.grad is None for one in inputs)


def test_second_order():
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(ctx, grad):
            [x] = ctx.saved_tensors
            return 3 * grad * x * x.detach()

    inputs = doubles(3)
    assert CHECKER.check_vector_function(Cube.apply, inputs).passed
    assert not gradgradcheck(Cube.apply, inputs, raise_exception=False)
    assert sorted(CHECKER.check_second_order(Cube.apply, inputs).failures) == ["input[0]", "input[1]", "input[2]"]
    assert CHECKER.check_second_order(rosenbrock, [1.0, 1.0], [[802, -400], [-400, 200]]).passed
    assert CHECKER.check_second_order(rosenbrock, [1.0, 1.0], [[802, -400], [-400, 202]]).failures == ["input[1]"]


@pytest.mark.parametrize("is_deaf", [False, True])
def test_a_loss_may_leave_out_its_target_but_not_its_grad_output(is_deaf):
    inputs = (*doubles(3), torch.ones(3, dtype=torch.float64), is_deaf)
    result = CHECKER.check_scalar_function(SquaredError.apply, inputs)
    assert result.passed == gradcheck(SquaredError.apply, inputs, raise_exception=False) != is_deaf
    assert "no gradient: input1." in str(result)


def test_a_kernel_gets_the_strides_that_were_given():
    def misreading(x):
        return x.as_strided(x.shape, (x.shape[1], 1)).cos()

    [point] = doubles((3, 4))
    statuses = [CHECKER.check_scalar_function(lambda x: x.sin().sum(), x, misreading).status for x in (point, point.T)]
    assert statuses == ["passed", "failed"]


@pytest.mark.parametrize(
    ("dtype", "count", "factor"), [(torch.float32, 10**6, 1.01), (torch.float16, 200, 1.03), (torch.bfloat16, 200, 1.1)]
)
def test_the_tolerance_does_not_grow_with_the_input(dtype, count, factor):
    check = partial(CHECKER.check_scalar_function, lambda x: x.square().sum(), torch.linspace(1, 1.1, count).to(dtype))
    assert [check(lambda x, by=by: 2 * by * x).status for by in (1, factor)] == ["passed", "failed"]


def test_rounding_in_the_gradient_itself_is_no_failure():
    check = partial(CHECKER.check_scalar_function, lambda x: x.softmax(1).sum(), doubles((4, 7))[0].float())
    assert (check().status, "rounding in float32" in str(check())) == ("undetermined", True)
    assert check(torch.ones_like).status == "failed"
    assert CHECKER.check_vector_function(lambda x: (x @ x.T).sin(), doubles((6, 8))[0].bfloat16()).failures == []


def test_an_array_of_indices_and_a_list_of_outputs():
    assert CHECKER.check_vector_function(lambda x, at: [x[at], x.sum()], (torch.ones(3), np.array([0, 2]))).passed


@pytest.mark.parametrize("check", [CHECKER.check_vector_function, CHECKER.check_second_order])
def test_running_statistics_are_put_back(check):
    layer, [point] = nn.BatchNorm1d(2).double(), doubles((3, 2))
    for function in (layer, layer.forward, lambda x: layer(x), partial(nn.BatchNorm1d.forward, layer)):
        assert check(function, point).passed
    assert check(nn.functional.batch_norm, (point, layer.running_mean, layer.running_var, None, None, True)).passed
    assert (layer.num_batches_tracked, layer.running_mean.tolist()) == (0, [0, 0])


def test_a_random_function_that_changes_its_input_leaves_no_trace():
    point, state = torch.ones(6), torch.get_rng_state()
    assert CHECKER.check_vector_function(lambda x, p: torch.dropout(x.mul_(2), p, True), (point, 0.5)).passed
    assert point.tolist() == [1] * 6 and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: CHECKER.check_scalar_function(torch.sin, [1.0, 2.0]), "returns 2 numbers"),
        (lambda: CHECKER.check_scalar_function(torch.sum, [1.0, 2.0], [1.0]), r"need \(2,\)"),
        (lambda: CHECKER.check_scalar_function(np.sum, np.ones(2)), "Give the gradient"),
        (lambda: CHECKER.check_scalar_function(torch.sum, []), "no floating-point"),
        (lambda: CHECKER.check_scalar_function(torch.sum, [math.nan]), "not finite"),
        (lambda: CHECKER.check_scalar_function(torch.sum, "one"), "must be numbers"),
        (lambda: CHECKER.check_vector_function(lambda x: x[:0], [1.0]), "returns no number"),
        (lambda: CHECKER.check_vector_function(nn.LazyLinear(2), torch.ones(2)), "Run it once"),
        (lambda: checker(points=2).check_scalar_function(torch.sum, [1.0], [1.0]), "as a function"),
        (lambda: checker(scheme="centre"), "forward, backward, central, five-point"),
        (lambda: checker(step=0), "step=0"),
        (lambda: checker(relative_tolerance=math.nan), "relative_tolerance=nan"),
        (lambda: checker(points=10**9), "1 to 1000"),
        (lambda: checker(ignore="head.*"), "list of patterns"),
    ],
)
def test_bad_input_is_refused(call, words):
    with pytest.raises(ConfigurationError, match=words):
        call()


def test_a_function_is_checked_without_tf32_and_the_setting_comes_back():
    kernel, seen = torch.randn(16, 16, 3, 3, device=DEVICE), set()
    before = torch.backends.cudnn.conv.fp32_precision

    def convolved(x):
        seen.add(torch.backends.cudnn.conv.fp32_precision)
        return torch.conv2d(x, kernel).tanh().sum()

    assert GradientChecker().check_scalar_function(convolved, 0.1 * torch.randn(2, 16, 4, 4, device=DEVICE)).passed
    assert (seen, torch.backends.cudnn.conv.fp32_precision) == ({"ieee"}, before)
