"""A config's fit, in this process and up to the moment before its first step."""

import dataclasses
from typing import Any

import lightning as L
from lightning.pytorch.cli import LightningCLI

from raygrad.callbacks.gradient_check import GradientCheck
from raygrad.checking.result import GradientCheckResult
from raygrad.cli import fit_config
from raygrad.errors import GradientCheckError


class _CheckAndStop(GradientCheck):
    def _conclude(self, trainer: L.Trainer, subject: str, result: GradientCheckResult) -> None:
        raise GradientCheckError(subject, result)


class _Checking(LightningCLI):
    def instantiate_trainer(self, **kwargs: Any) -> L.Trainer:
        """One device, and nothing that writes. A GradientCheck among the callbacks gives the options."""
        given = self.config.fit
        alone = {"accelerator": given.trainer.accelerator, "strategy": "auto", "sync_batchnorm": False}
        plain = {"logger": False, "profiler": None, "num_sanity_val_steps": 0, "max_time": None}
        endless = {"max_steps": -1, "max_epochs": -1} if given.ckpt_path else {}  # it may be a finished run's
        trainer: Any = super().instantiate_trainer(**kwargs | alone | plain | endless)
        own = self.model.configure_callbacks()
        callbacks = [*trainer.callbacks, *(own if isinstance(own, list | tuple) else [own])]
        options = next((one for one in callbacks if isinstance(one, GradientCheck)), GradientCheck())
        trainer.callbacks = [_CheckAndStop(options.config, loss_fn=options.loss_fn)]
        self.model.configure_callbacks = list
        return trainer


def check(arguments: list[str]) -> GradientCheckResult:
    job = fit_config.read([*arguments, "--launch.num_workers=1", "--launch.monitors=false"])
    if job.launch["use_gpu"] is False:
        job.config.trainer.accelerator = "cpu"
    cli_class = type("Checking", (_Checking, job.script.cli_class or LightningCLI), {})
    try:
        dataclasses.replace(job.script, cli_class=cli_class).fit(job.config)
    except GradientCheckError as stop:
        result: GradientCheckResult = stop.result
        return result
    return GradientCheckResult.unknown("the module", "the config's fit has no training batch")
