"""Resuming with an optimizer of another kind than the code builds.

The state is always loaded into its own kind. If the code has changed, it is migrated from there, as on a live run.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer

from raygrad.callbacks.either import is_a
from raygrad.callbacks.migration_runner import Runner
from raygrad.callbacks.migration_trainer import replace_optimizer, schedulers_of
from raygrad.errors import MigrationError
from raygrad.lightning_private import Detour
from raygrad.migration import lineage
from raygrad.migration.code_rates import CodeRates, rates_of
from raygrad.migration.folders import outline_optimizers
from raygrad.migration.order import MigrationOrder
from raygrad.migration.registry import kind_name
from raygrad.migration.report import MigrationStatus
from raygrad.migration.schedulers import hand_over


class Resumer:
    """One fit's. It also describes the optimizers for each checkpoint, for a later fit to resume by."""

    def __init__(self, from_kind: str | Sequence[str] | None) -> None:
        self._from_kind = from_kind
        self._checkpoint: Mapping[str, Any] | None = None
        self._built_kinds: list[str] = []
        self._code_rates: list[CodeRates] = []
        self._restarted: dict[int, dict[int, Any]] = {}
        """For each optimizer whose schedule has changed with it: its schedulers' own states, by their number."""
        self._changed: dict[int, lineage.Resumption] = {}

    def note_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        self._checkpoint = checkpoint
        self._keep_own_schedules(checkpoint)

    def before_state_is_loaded(self, trainer: Trainer) -> None:
        self._built_kinds = [kind_name(optimizer) for optimizer in trainer.optimizers]
        self._code_rates = [CodeRates(rates_of(optimizer.param_groups)) for optimizer in trainer.optimizers]
        if self._checkpoint is not None:
            for callback in trainer.callbacks:  # type: ignore[attr-defined]
                # It restores the groups that it had added, the first time that it is called.
                if is_a(callback, "BaseFinetuning"):
                    callback.on_fit_start(trainer, trainer.lightning_module)
            self._install_loaders(trainer, self._checkpoint)
            self._keep_own_schedules(self._checkpoint)
        elif is_a(trainer.strategy, "ModelParallelStrategy"):
            self._look_ahead(trainer)

    def code_rates(self) -> list[CodeRates]:
        """The checkpoint's go on, unless the code has changed: its rates are then meant for its new class."""
        entries = lineage.read_record(self._checkpoint or {})["optimizers"]
        for index, (entry, built) in enumerate(zip(entries, self._built_kinds, strict=False)):
            if entry and entry["began_as"] == built:
                self._code_rates[index] = CodeRates(**entry["code_rates"])
        return self._code_rates

    def after_state_is_loaded(self, trainer: Trainer, runner: Runner) -> None:
        trial = lineage.read_record(self._checkpoint or {}).get("trial")
        changed, self._changed, self._checkpoint = self._changed, {}, None
        if is_a(trainer.strategy, "ModelParallelStrategy"):
            vars(trainer.strategy).pop("load_checkpoint", None)
        for index, resumption in changed.items():
            self._migrate(trainer, runner, index, resumption)
            self._code_rates[index].factors = [1.0]
        if trial and not changed:
            runner.resume_trial(trial)

    def _migrate(self, trainer: Trainer, runner: Runner, index: int, resumption: lineage.Resumption) -> None:
        schedulers, restarts = schedulers_of(trainer, resumption.loader), index in self._restarted
        on_plateau = any(is_a(scheduler, "ReduceLROnPlateau") for scheduler in schedulers)
        target = resumption.restarted() if restarts else resumption.continued(on_plateau)
        order = MigrationOrder(f"resume-{index}-step-{trainer.global_step}", target.adapter.name, optimizer=index)
        report = runner.carry_out(order, target, [] if restarts else schedulers)
        assert report is not None
        notes = []
        if target.lr is None:
            notes.append("the code's rate was not used: the checkpoint does not say how far ReduceLROnPlateau has cut")
        if restarts and report.status != MigrationStatus.ABORTED:
            for group, schedule in zip(trainer.optimizers[index].param_groups, resumption.schedule, strict=True):
                group.update(schedule)
            hand_over(schedulers, trainer.optimizers[index])
            if schedulers:
                notes.append("the code's schedule is not the checkpoint's, and starts at its beginning")
        runner.finish(order, dataclasses.replace(report, notes=(*report.notes, *notes)))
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
            entry["schedulers"] = [number for number, drives in enumerate(driving) if drives]
            entries.append(entry | {"code_rates": dataclasses.asdict(self._code_rates[index])})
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
                self._compare_schedules(trainer, checkpoint, index)

    def _compare_schedules(self, trainer: Trainer, checkpoint: Mapping[str, Any], index: int) -> None:
        """A schedule goes on only in schedulers of the sort that saved it."""
        saved = dict(enumerate(checkpoint.get("lr_schedulers", ())))
        configs = enumerate(trainer.lr_scheduler_configs)
        own = {
            n: each.scheduler.state_dict()
            for n, each in configs
            if each.scheduler.optimizer is trainer.optimizers[index]
        }
        if not own or not all(_public(state) == _public(saved.get(number, {})) for number, state in own.items()):
            self._restarted[index] = own

    def _keep_own_schedules(self, checkpoint: Mapping[str, Any]) -> None:
        saved = checkpoint.get("lr_schedulers", [])
        for own in self._restarted.values():
            saved[:] = [own.get(number, state) for number, state in enumerate(saved)]

    def _look_ahead(self, trainer: Trainer) -> None:
        """This strategy loads the optimizers' state before any callback is shown the checkpoint."""

        def load_into_the_right_kinds(load: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
            is_folder = Path(path).is_dir()
            file, weights_only = Path(path, "meta.pt") if is_folder else path, kwargs.get("weights_only")
            checkpoint = torch.load(file, "cpu", mmap=True, weights_only=weights_only)
            outlines = {"optimizer_states": outline_optimizers(Path(path))} if is_folder else {}
            self._install_loaders(trainer, checkpoint | outlines)
            return load(path, *args, **kwargs)

        vars(trainer.strategy)["load_checkpoint"] = Detour(load_into_the_right_kinds, trainer.strategy.load_checkpoint)


def _public(state: Mapping[str, Any]) -> set[str]:
    """The keys that tell a scheduler's class. The others change with torch's version."""
    return {name for name in state if not name.startswith("_")} - {"verbose", "default_min_lr"}
