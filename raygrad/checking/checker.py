"""GradientChecker."""

from collections.abc import Callable
from typing import Any, Self

from torch import Tensor, nn

from raygrad.checking.config import GradientCheckConfig
from raygrad.checking.functions import check_function, gradient_function
from raygrad.checking.modules import check_module
from raygrad.checking.result import GradientCheckResult
from raygrad.checking.wrapped import Function
from raygrad.errors import ConfigurationError


class GradientChecker:
    """Compares analytic gradients with finite differences.

    An `input` is a tensor, an array, numbers (passed on as a float64 tensor), or a tuple of arguments of which the
    floating-point tensors and arrays are checked; if some tensors require a gradient, the other tensors are constants.
    An analytical derivative is its values, a function that takes the same arguments and gives them, or None for
    autograd's. With several inputs it is a tuple, one for each that is checked.
    """

    def __init__(self, config: GradientCheckConfig | None = None) -> None:
        if not isinstance(config, GradientCheckConfig | None):
            raise ConfigurationError(f"config={config!r} cannot work: give a GradientCheckConfig, or None.")
        self.config = config or GradientCheckConfig()

    @classmethod
    def with_config(cls, config: GradientCheckConfig) -> Self:
        return cls(config)

    def check_scalar_function(
        self, function: Callable[..., Any], input: Any, analytical_gradient: Any = None
    ) -> GradientCheckResult:
        """The gradient is shaped like the input."""
        return check_function(Function(function, input), analytical_gradient, self.config, is_scalar=True)

    def check_vector_function(
        self, function: Callable[..., Any], input: Any, analytical_jacobian: Any = None
    ) -> GradientCheckResult:
        """The Jacobian has the output's shape and then the input's."""
        return check_function(Function(function, input), analytical_jacobian, self.config)

    def check_second_order(
        self, function: Callable[..., Any], input: Any, analytical_hessian: Any = None
    ) -> GradientCheckResult:
        """Compares a scalar function's Hessian, or any function's double backward, with how its gradient changes.

        That gradient is autograd's. To check a Hessian against a gradient function, use `check_vector_function`.
        """
        gradient = gradient_function(Function(function, input), self.config, with_weights=analytical_hessian is None)
        return check_function(gradient, analytical_hessian, self.config)

    def check_module(self, module: nn.Module, loss_fn: Callable[[Any], Tensor]) -> GradientCheckResult:
        """Checks the gradient of `loss_fn(module)` for each parameter, and names the module where an error enters.

        Weights, buffers, gradients and random state are left as they were.
        """
        if not callable(loss_fn):
            raise ConfigurationError("loss_fn must be a function that takes the module and returns the loss.")
        return check_module(module, loss_fn, self.config)
