"""The neutral state, and what a kind must say to be converted to and from it."""

import abc
import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from raygrad.arguments import taken_by
from raygrad.migration.factors import Factors

Group = Mapping[str, Any]
State = dict[str, Any]
Shape = tuple[int, ...]


@dataclasses.dataclass
class NeutralState:
    """What any optimizer may know of a flat range of one parameter. The moments are free of start-up bias."""

    momentum: torch.Tensor | None = None
    """The recent mean of the gradient."""
    second_moment: torch.Tensor | None = None
    """The recent mean of its square. `write` always gets one: it is estimated where the source has none."""
    step: int | None = None
    """Steps taken. `write` always gets a number."""
    factors: Factors | None = None
    """For `write` of a factored kind: the row and column means of the whole parameter's second moment."""
    peak: torch.Tensor | None = None
    """The largest second moment so far, if the rule divides by that, as amsgrad does."""


@dataclasses.dataclass(frozen=True)
class Place:
    """Where a flat range lies in its parameter."""

    shape: Shape
    start: int = 0
    count: int = 0


@dataclasses.dataclass(frozen=True)
class Response:
    """How an update rule at rate 1 answers noisy gradients. Rates are calibrated from it."""

    gain: float = 1.0
    """The update for each unit of a small gradient that persists."""
    jitter: float = 1.0
    """The update's RMS for each unit of noise's RMS, over `gain`: 1 with no momentum, less with it."""
    normalized: bool = True
    """Whether gradients count in units of their own RMS, as in Adam, or as they are, as in SGD."""
    eps: float = 0.0
    """What a rule that normalizes adds to the gradient's RMS before it divides."""
    by_peak: bool = False
    """Whether it divides by the root of `NeutralState.peak`."""
    intake: float = 1.0
    """The gradient noise that the weights take up in a sharp direction, over that in a flat one."""


class Adapter(abc.ABC):
    """One optimizer kind. Subclass it, and pass an instance to `raygrad.register_kind`.

    `read` and `write` are called on flat ranges of a parameter, in float32 or float64, empty ones too, and must not
    alter their arguments. That is all it takes for a kind to be migrated whole or sharded.
    """

    name: str
    optimizer_class: type[torch.optim.Optimizer]
    defaults: ClassVar[Mapping[str, Any]] = {}
    """Arguments for which a migration's default differs from the class's."""
    shared: ClassVar[Mapping[str, str]] = {}
    """Arguments that mean the same in other kinds and carry over, each with the name that they have in common."""
    summary_keys: tuple[str, ...] = ("step",)
    """The keys of the state that do not hold one value an element."""
    cautious_lr: float = 1e-4
    """The rate to take when there is nothing to calibrate on."""
    estimate_worth: int | None = None
    """For a kind with bias correction: the count to restart at beside an estimated second moment."""
    elementwise = True
    """False if the rule needs each parameter whole."""
    keeps_second_moment = True
    factored = False
    relative = False
    """Whether `response` needs the weights' RMS."""
    takes_sparse_gradients = False

    @abc.abstractmethod
    def read(self, state: State, group: Group, place: Place) -> NeutralState:
        """The neutral form of the optimizer's own state."""

    @abc.abstractmethod
    def write(self, neutral: NeutralState, group: Group, place: Place) -> State:
        """The optimizer's own state. `neutral.momentum` is zero where there is none to carry."""

    @abc.abstractmethod
    def memory(self, group: Group) -> float | None:
        """The factor by which the momentum decays in a step, or None if the group keeps no momentum."""

    @abc.abstractmethod
    def response(self, group: Group, step: int, shape: Shape, weight_rms: float) -> Response:
        """The rule's answer to gradients, for a parameter that has taken `step` steps."""

    def decoupled(self, group: Group) -> bool:
        """Whether `weight_decay` shrinks the weights directly, and is not added to the gradient."""
        return bool(group.get("decoupled_weight_decay", False))

    def spoils_gradients(self, group: Group) -> bool:
        """Whether a step may write into `.grad`, so that no second moment can be estimated from it afterwards."""
        return False

    def routes(self, group: Group) -> list[tuple["Adapter", Group]]:
        """For each parameter of the group, the adapter and the settings of the rule that updates it."""
        return [(self, group)] * len(group["params"])

    def arguments(self) -> dict[str, Any]:
        """The constructor's arguments, with a migration's defaults."""
        parameters = list(taken_by(self.optimizer_class).values())[1:]
        return {each.name: each.default for each in parameters if each.default is not each.empty} | dict(self.defaults)


def filled(beta: float, step: int) -> float:
    """The share of a moving average that `step` values have filled. A count that was reset stands beside a full one."""
    return 1 - float(beta) ** step if step else 1.0


def complete(neutral: NeutralState) -> tuple[torch.Tensor, torch.Tensor, int]:
    """The momentum, the second moment and the count, all of which `write` is sure to get."""
    assert neutral.momentum is not None and neutral.second_moment is not None and neutral.step is not None
    return neutral.momentum, neutral.second_moment, neutral.step


def jitter(memory: float, fresh: float | None = None) -> float:
    """The RMS of `fresh * gradient + (1 - fresh) * the last step's moving average`, for noise of RMS 1."""
    fresh = 1 - memory if fresh is None else fresh
    return math.sqrt(fresh**2 + (1 - fresh) ** 2 * (1 - memory) / (1 + memory))


def intake(memory: float, fresh: float | None = None) -> float:
    """For the same blend: a quadratic's stationary variance where rate times curvature is 1, over plain momentum's.

    The part of the gradient that bypasses the average, as in Nesterov's rule, damps the weights' swinging.
    """
    direct = 0.0 if fresh is None or not memory else 1 - (1 - fresh) / memory
    return (1 - memory + direct**2) / (1 - memory + direct)
