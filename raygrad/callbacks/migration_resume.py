"""Resuming with an optimizer of another kind than the code builds.

The state is always loaded into its own kind. If the code has changed, it is migrated from there, as on a live run.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer

from raygrad.callbacks.either import is_a
from raygrad.callbacks.migration_runner import Runner, replace_optimizer, schedulers_of
from raygrad.errors import MigrationError
from raygrad.migration import lineage
from raygrad.migration.order import MigrationOrder
from raygrad.migration.registry import kind_name
from raygrad.migration.report import MigrationStatus
from raygrad.migration.schedulers import hand_over


class Resumer:
    def __init__(self, from_kind: str | Sequence[str] | None) -> None:
        self._from_kind = from_kind
        self._checkpoint: Mapping[str, Any] | None = None
        self._built_kinds: list[str] = []
        self._changed: dict[int, lineage.Resumption] = {}

    def note_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        self._checkpoint = checkpoint

    def before_state_is_loaded(self, trainer: Trainer) -> None:
        self._built_kinds = [kind_name(optimizer) for optimizer in trainer.optimizers]
        if self._checkpoint is not None:
            self._install_loaders(trainer, self._checkpoint)
        elif is_a(trainer.strategy, "ModelParallelStrategy"):
            self._look_ahead(trainer)

    def after_state_is_loaded(self, trainer: Trainer, runner: Runner) -> None:
        changed, self._changed, self._checkpoint = self._changed, {}, None
        if is_a(trainer.strategy, "ModelParallelStrategy"):
            vars(trainer.strategy).pop("load_checkpoint", None)
        for index, resumption in changed.items():
            configs = [each for each in trainer.lr_scheduler_configs if each.scheduler.optimizer is resumption.loader]
            target = resumption.target(on_plateau=any(config.reduce_on_plateau for config in configs))
            order = MigrationOrder(f"resume-{index}-step-{trainer.global_step}", target.adapter.name, optimizer=index)
            report = runner.carry_out(order, target)
            assert report is not None
            runner.finish(order, report)
            if report.status == MigrationStatus.ABORTED:
                message = f"The checkpoint's {report.from_kind} could not become the code's {report.to_kind}"
                raise MigrationError(f"{message}: {report.reason}", report)

    def describe(self, trainer: Trainer) -> list[dict[str, Any]]:
        entries = []
        for index, (optimizer, built) in enumerate(zip(trainer.optimizers, self._built_kinds, strict=False)):
            # A change of code that is still to be applied must be seen again by whoever resumes from here.
            entry = lineage.describe(
                optimizer, kind_name(optimizer) if index in self._changed else built, trainer.lightning_module
            )
            driving = [config.scheduler.optimizer is optimizer for config in trainer.lr_scheduler_configs]
            entries.append(entry | {"schedulers": [number for number, drives in enumerate(driving) if drives]})
        return entries

    def _install_loaders(self, trainer: Trainer, checkpoint: Mapping[str, Any]) -> None:
        entries = dict(enumerate(lineage.read_record(checkpoint)["optimizers"]))
        states = {
            index: state for index, state in enumerate(checkpoint.get("optimizer_states", ())) if "state" in state
        }
        kinds = [self._from_kind] * len(trainer.optimizers) if isinstance(self._from_kind, str) else self._from_kind
        for index, built in enumerate(list(trainer.optimizers)):
            from_kind = dict(enumerate(kinds or ())).get(index)
            resumption = lineage.resume(built, entries.get(index), states.get(index), from_kind)
            if resumption.loader is not built:
                hand_over(schedulers_of(trainer, built), resumption.loader)
                replace_optimizer(trainer, built, resumption.loader)
            if resumption.wanted is not None:
                self._changed[index] = resumption

    def _look_ahead(self, trainer: Trainer) -> None:
        """This strategy loads the optimizers' state before any callback is shown the checkpoint."""
        load = trainer.strategy.load_checkpoint

        def load_into_the_right_kinds(path: Any, *args: Any, **kwargs: Any) -> Any:
            file = Path(path, "meta.pt") if Path(path).is_dir() else path
            weights_only = kwargs.get("weights_only")
            self._install_loaders(trainer, torch.load(file, "cpu", mmap=True, weights_only=weights_only))
            return load(path, *args, **kwargs)

        vars(trainer.strategy)["load_checkpoint"] = load_into_the_right_kinds
