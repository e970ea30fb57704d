"""Checking a whole module."""

import contextlib
import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from raygrad.checking.boundaries import Boundary, Taps, locate
from raygrad.checking.config import GradientCheckConfig
from raygrad.checking.result import Finding, GradientCheckResult, worst
from raygrad.checking.snapshot import Snapshot
from raygrad.checking.survey import Subject, Survey
from raygrad.checking.tensors import Dice, name_of, norm, real, rms
from raygrad.checking.trial import Trial
from raygrad.checking.twins import Twins
from raygrad.errors import ConfigurationError
from raygrad.torch_private import is_fsdp_flattened

_RETRIES = 2  # further points, for what one leaves undetermined
_NUDGE, _NUDGE_OF_ZERO = 1e-2, 1e-3

LastWrong = Callable[[dict[str, Boundary]], str | None]


def check_module(
    module: nn.Module, loss_fn: Callable[[Any], Tensor], config: GradientCheckConfig
) -> GradientCheckResult:
    names = _names_to_check(module, config)
    original = Snapshot(module, devices=[one.device for one in module.parameters()])
    try:
        with torch.inference_mode(False), torch.compiler.set_stance("force_eager"):
            return _Examination(module, loss_fn, original, config, names).run()
    finally:
        original.restore()
        torch.clear_autocast_cache()


def _names_to_check(module: nn.Module, config: GradientCheckConfig) -> list[str]:
    if not isinstance(module, nn.Module):
        raise ConfigurationError(f"check_module needs a torch.nn.Module, not {type(module).__name__}.")
    if any(isinstance(part, nn.parallel.DistributedDataParallel) for part in module.modules()):
        raise ConfigurationError("DistributedDataParallel cannot be checked as a whole. Give its `.module`.")
    for name, one in module.named_parameters():
        if nn.parameter.is_lazy(one) or one.is_meta:
            raise ConfigurationError(f"{name} has no values yet. Load the weights, or run the module once, first.")
        if hasattr(one, "placements") or is_fsdp_flattened(one):
            raise ConfigurationError(f"{name} is sharded over the ranks. Check the module before it is sharded.")
    trained = [name for name, one in module.named_parameters() if one.requires_grad and one.numel()]
    if not (names := [name for name in trained if not config.ignores(name)]):
        raise ConfigurationError("The module has no parameter to check: none requires a gradient, or all are ignored.")
    return names


class _Examination:
    def __init__(
        self,
        module: nn.Module,
        loss_fn: Callable[[Any], Tensor],
        original: Snapshot,
        config: GradientCheckConfig,
        names: list[str],
    ) -> None:
        self._config, self._names, self._dice = config, names, Dice(config.seed)
        self._evaluations, self._notes = 0, list[str]()
        self._findings: dict[str, Finding] = {}
        # The backward pass leaves out an embedding's padding row on purpose.
        embeddings = (one for one in module.modules() if isinstance(one, nn.Embedding | nn.EmbeddingBag))
        rows = {id(one.weight): one.padding_idx for one in embeddings}
        self._fixed_rows = {name: rows.get(id(one)) for name, one in module.named_parameters()}

        def counted(module: nn.Module) -> Tensor:
            self._evaluations += 1
            return loss_fn(module)

        self._new_trial = partial(Trial, module, counted, original, config=config)
        self._native = self._trial = self._new_trial(None)

    def run(self) -> GradientCheckResult:
        if not math.isfinite(loss := self._native.loss()):
            return GradientCheckResult.unknown("the loss", f"it is {loss}, so it has no gradient to check")
        gradients = self._native.gradients()
        if spoilt := [name for name in self._names if not gradients[name].isfinite().all()]:
            reason = "the loss is finite, but this gradient is not"
            self._findings = {name: Finding(name, "failed", math.inf, math.inf, reason=reason) for name in spoilt}
            return self._result(self._last_not_finite)
        change = math.hypot(*(norm(one) * rms(self._native.parameters[name]) for name, one in gradients.items()))
        del gradients
        self._widen(change)

        for point in range(self._config.points + _RETRIES):
            is_retry = point >= self._config.points
            if not (names := self._with_status("undetermined") if is_retry else self._names):
                break
            self._nudge()
            survey = self._survey(names, is_retry)
            if self._with_status("failed"):
                return self._result(partial(self._last_wrong, survey))
            if survey.largest == 0:
                return GradientCheckResult.unknown("the loss", "it does not depend on the module's parameters")
            del survey
        return self._result(self._compare_twins())

    def _widen(self, change: float) -> None:
        """Go over to the widest dtype that the module runs in."""
        for dtype in (torch.float64, torch.float32):
            if torch.finfo(dtype).eps >= torch.finfo(self._native.dtype).eps:
                return
            try:
                wide = self._new_trial(dtype)
                wide.gradients()
                if not Twins(self._native, wide, self._config, self._dice).losses_differ(change):
                    self._trial = wide
                    return
                why = "it gives another loss"
            except Exception as error:  # whatever a kernel raises for a dtype that it lacks, or a lack of memory
                why = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
            wide = None  # type: ignore[assignment]
            self._notes.append(f"The module does not run in {name_of(dtype)} ({why}).")

    def _nudge(self) -> None:
        """Fresh weights are special: zeros sit on kinks, and hide whatever is wrong in the layers before them."""
        weights = {name: real(one.detach()) for name, one in self._native.parameters.items()}
        origins = {name: one.clone() for name, one in weights.items()}
        for one in weights.values():
            one.add_(self._dice.normal(one).mul_((_NUDGE * one).masked_fill_(one == 0, _NUDGE_OF_ZERO)))
        is_in_domain = False
        with contextlib.suppress(ArithmeticError, RuntimeError, ValueError):
            is_in_domain = math.isfinite(self._native.loss())
        for name, one in weights.items():
            real(self._trial.parameters[name].detach()).copy_(one if is_in_domain else one.copy_(origins[name]))
        self._trial.forget_detached()

    def _survey(self, names: list[str], is_retry: bool) -> Survey:
        trial = self._trial
        subjects = {
            name: Subject.of(trial.parameters[name], gradient, fixed_row=self._fixed_rows[name])
            for name, gradient in trial.gradients().items()
        }
        survey = Survey(trial.loss, subjects, self._config, self._dice)
        survey.gradients, survey.gradient_dtype = trial.gradients, trial.dtype
        for name, finding in survey.check(names).items():
            if finding.status != "passed" and survey.is_overwritten(name):
                finding = Finding(name, "undetermined", reason="the forward pass overwrites it")
            self._findings[name] = finding if is_retry else worst([finding, self._findings.get(name, finding)])
        if self._with_status("undetermined") and abs(trial.loss() - survey.at_zero) > 1e-5 * abs(survey.at_zero):
            self._notes.append("The loss differs from call to call. Give it the same data each time.")
        return survey

    def _compare_twins(self) -> LastWrong | None:
        if self._trial is self._native:
            return None
        twins, dtype = Twins(self._native, self._trial, self._config, self._dice), name_of(self._native.dtype)
        findings = None
        with contextlib.suppress(RuntimeError):  # some kernels have no backward pass in eval mode
            findings = twins.compare()
        if findings is None:
            self._notes.append(f"The gradients in {dtype} were not compared, as it draws other random numbers.")
            return None
        if failed := {name: findings[name] for name in self._names if findings[name].status == "failed"}:
            self._findings |= failed
        else:
            tolerances = [findings[name].tolerance for name in self._names]
            within = f"median tolerance {statistics.median(tolerances):.2g}, loosest {max(tolerances):.2g}"
            self._notes.append(f"The gradients in {dtype} agree with these ({within}).")
        return twins.last_wrong

    def _last_not_finite(self, boundaries: dict[str, Boundary]) -> str | None:
        gradients = Taps(self._trial, boundaries).gradients()
        return next((key for key in reversed(gradients) if not gradients[key].isfinite().all()), None)

    def _last_wrong(self, whole: Survey, boundaries: Mapping[str, Boundary]) -> str | None:
        taps = Taps(self._trial, boundaries)
        subjects = {
            key: Subject.of(taps.tensors[key], one, boundaries[key].scale) for key, one in taps.gradients().items()
        }
        survey = Survey(taps.loss, subjects, self._config, self._dice)
        survey.noise, survey.largest = whole.noise, max(survey.largest, whole.largest)
        survey.gradients, survey.gradient_dtype = taps.gradients, whole.gradient_dtype
        if survey.check_together(list(subjects)):
            return None
        return next((key for key in reversed(subjects) if survey.check_alone(key).status == "failed"), None)

    def _with_status(self, status: str) -> list[str]:
        return [name for name in self._names if name in self._findings and self._findings[name].status == status]

    def _result(self, last_wrong: LastWrong | None) -> GradientCheckResult:
        result, order = GradientCheckResult((), name_of(self._trial.dtype)), self._with_status("failed")
        if order and last_wrong:
            try:
                place, explanation, order = locate(self._trial, order, last_wrong)
                result = replace(result, place=place, explanation=explanation)
            except Exception as error:  # the verdict stands without the place
                self._notes.append(f"The place could not be found ({type(error).__name__}: {error}).")
        order += [name for status in ("undetermined", "passed") for name in self._with_status(status)]
        findings = tuple(self._findings[name] for name in order)
        return replace(
            result, findings=findings, notes=tuple(dict.fromkeys(self._notes)), evaluations=self._evaluations
        )
