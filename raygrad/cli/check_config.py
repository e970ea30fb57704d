"""A config's fit, in this process and up to the moment before its first step."""

import contextlib
from typing import Any

import lightning as L
from lightning.pytorch.cli import LightningCLI

from raygrad.callbacks.gradient_check import GradientCheck
from raygrad.checking.result import GradientCheckResult
from raygrad.cli import fit_config


class _Checked(Exception):
    """Ends the fit."""


class _CheckAndStop(GradientCheck):
    def _conclude(self, trainer: L.Trainer, subject: str, result: GradientCheckResult) -> None:
        raise _Checked


class _Builder(fit_config.Builder):
    def instantiate_trainer(self, **kwargs: Any) -> L.Trainer:
        """One device, and nothing that writes. A GradientCheck among the config's callbacks gives the options."""
        listed = self.config_init.trainer.callbacks
        given = (one for one in (listed if isinstance(listed, list) else [listed]) if isinstance(one, GradientCheck))
        options = next(given, GradientCheck())
        self.check = _CheckAndStop(options.config, loss_fn=options.loss_fn)
        on_cpu = self.config.launch.use_gpu is False or self.config.trainer.accelerator == "cpu"
        place = {"accelerator": "cpu" if on_cpu else "auto", "strategy": "auto", "devices": 1, "num_nodes": 1}
        off = dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "enable_model_summary", "logger"), False)
        return LightningCLI.instantiate_trainer(
            self, callbacks=[self.check], profiler=None, sync_batchnorm=False, num_sanity_val_steps=0, **place | off
        )


def check(arguments: list[str]) -> GradientCheckResult:
    config = fit_config.read([*arguments, "--launch.num_workers=1"]).config
    cli = _Builder(config, config.launch.model_class, config.launch.data_class)
    if config.ckpt_path:  # which may be that of a finished run
        cli.trainer.fit_loop.max_epochs = cli.trainer.fit_loop.epoch_loop.max_steps = -1
    with contextlib.suppress(_Checked):
        cli.trainer.fit(
            cli.model, datamodule=cli.datamodule, ckpt_path=config.ckpt_path, weights_only=config.weights_only
        )
    if cli.check.result is None:
        return GradientCheckResult.unknown("the module", "the config's fit has no training batch")
    return cli.check.result
