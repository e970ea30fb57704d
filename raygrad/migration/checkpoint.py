"""Migrating the optimizer in a checkpoint, with no model at hand."""

import dataclasses
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from raygrad.errors import ConfigurationError
from raygrad.migration import lineage
from raygrad.migration.code_rates import CodeRates
from raygrad.migration.migration import Migration
from raygrad.migration.report import MigrationReport
from raygrad.migration.schedulers import rescaled_rates, scheduler_changes, with_inner
from raygrad.migration.stand_in import keys_of, stand_in
from raygrad.migration.target import Target

_WEIGHT_KEYS = ("state_dict", "model", "model_state_dict", "model_state")
# The other floats that torch's schedulers keep.
_NO_RATES = {"gamma", "factor", "start_factor", "end_factor", "power", "total_size", "step_ratio"}
_NO_RATES |= {"eps", "threshold", "best", "mode_worse", "T_cur", "T_i", "T_max"}
_STEP_KEYS = ("global_step", "step", "iter_num")
_RESUME = "Change the optimizer in the code and resume with raygrad.OptimizerMigration()."


def convert(
    path: str | Path,
    to: str,
    output: str | Path | None = None,
    *,
    optimizer: int = 0,
    from_kind: str | None = None,
    dry_run: bool = False,
    trust: bool = False,
    **options: Any,
) -> tuple[Path, MigrationReport]:
    """Write a copy of a checkpoint whose optimizer is of kind `to`. Returns the new file's path, and the report.

    It takes Lightning's checkpoints, dicts with an optimizer's state dict among their values, and such a state dict
    by itself. `trust` allows a file that holds arbitrary pickled objects. `options` are `raygrad.migrate`'s.
    """
    target, path = Target.parse(to, options), Path(path)
    output = Path(output) if output else path.with_stem(f"{path.stem}-{target.adapter.name}")
    if output.exists() and not dry_run:
        raise ConfigurationError(f"{output} exists, and convert never overwrites. Name another output.")
    checkpoint = _load(path, trust)
    report = _convert(checkpoint, target, optimizer, from_kind, dry_run)
    if not dry_run:
        output.parent.mkdir(parents=True, exist_ok=True)
        partial = output.with_name(f".{output.name}.partial")
        try:
            torch.save(checkpoint, partial)
            partial.replace(output)
        finally:
            partial.unlink(missing_ok=True)
    return output, report


def _load(path: Path, trust: bool) -> dict[str, Any]:
    if path.is_dir():
        raise ConfigurationError(f"{path} is a folder, and convert takes one file. {_RESUME}")
    if not path.is_file():
        raise ConfigurationError(f"There is no checkpoint at {path}.")
    try:
        checkpoint = torch.load(path, "cpu", weights_only=not trust)
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError) as error:
        hint = "" if trust else " If it holds objects of your own, and you trust it, add trust=True (--trust=true)."
        raise ConfigurationError(f"{path} cannot be read as a checkpoint of tensors and plain values.{hint}") from error
    if not isinstance(checkpoint, dict):
        raise ConfigurationError(f"{path} holds a {type(checkpoint).__name__}, not a checkpoint's dict.")
    return checkpoint


def _convert(
    checkpoint: dict[str, Any], target: Target, index: int, from_kind: str | None, dry_run: bool
) -> MigrationReport:
    candidates = [checkpoint, *checkpoint.values(), *checkpoint.get("optimizer_states", ())]
    states = [each for each in candidates if isinstance(each, dict) and {"state", "param_groups"} <= each.keys()]
    if not 0 <= index < len(states):
        raise ConfigurationError(
            f"optimizer={index} does not exist: the checkpoint holds the state of {len(states)}, counted from 0."
        )
    saved, record = states[index], lineage.read_record(checkpoint)
    entry = dict(enumerate(record["optimizers"])).get(index) or {}
    adapter = lineage.saved_kind(entry, saved, from_kind)
    weights: Mapping[str, Any] = next(
        (checkpoint[key] for key in _WEIGHT_KEYS if isinstance(checkpoint.get(key), Mapping)), {}
    )
    if (adapter.relative or target.adapter.relative) and target.lr is None and not weights:
        raise ConfigurationError("Adafactor's rate is relative to the weights, which this file lacks. Give lr=.")
    old = stand_in(adapter, saved, weights, entry.get("names"))
    # A state dict lacks the settings for groups that are added later.
    old.optimizer.defaults.update(entry.get("defaults") or lineage.defaults_in(adapter, saved["param_groups"][0]))
    if target.adapter.name == "muon" and not old.knows_all_shapes:
        raise ConfigurationError(
            f"Muon needs every parameter's shape, and this checkpoint does not tell them all. {_RESUME}"
        )
    matrices = entry["matrices"] if entry else old.guess_matrices()
    step = next((checkpoint[key] for key in _STEP_KEYS if isinstance(checkpoint.get(key), int)), None)
    migration = Migration(old.optimizer, target, step=step, matrices=matrices)
    schedulers = _schedulers(checkpoint, states, index, entry)
    report = migration.prepare()
    if dry_run:
        return dataclasses.replace(report, optimizer=index)
    report = dataclasses.replace(migration.commit(), optimizer=index)
    for fields in with_inner(schedulers):
        fields.update(scheduler_changes(fields, migration.rates.factors, migration.new.param_groups))
    _write_back(saved, migration.new.state_dict())
    report = dataclasses.replace(
        report, notes=(*report.notes, *_scheduler_notes(saved, schedulers, migration.rates.factors[0]))
    )
    if "optimizer_states" in checkpoint:
        described = lineage.describe(migration.new, entry.get("began_as", str(adapter.name)), None)
        code_rates = CodeRates(**entry.get("code_rates", {}))
        code_rates.note_switch(migration.rates.factors, migration.new.param_groups)
        described |= {"names": old.names, "matrices": sorted(matrices), "code_rates": dataclasses.asdict(code_rates)}
        entries = dict(enumerate(record["optimizers"])) | {index: entry | described}
        optimizers = [entries.get(number) for number in range(len(states))]
        checkpoint[lineage.KEY] = record | {"optimizers": optimizers, "trial": None}  # it ends a probation
    return report


def _schedulers(checkpoint: Mapping[str, Any], states: list[Any], index: int, entry: Mapping[str, Any]) -> list[Any]:
    """The state dicts of this optimizer's schedulers."""
    named = [value for key, value in checkpoint.items() if "sched" in str(key).lower()]
    found = [
        each for value in named for each in (value if isinstance(value, list) else [value]) if isinstance(each, dict)
    ]
    if len(states) == 1 or not found:
        return found
    if "schedulers" in entry:
        return [found[number] for number in entry["schedulers"]]
    raise ConfigurationError(
        f"The checkpoint has several optimizers and does not say which scheduler drives which. {_RESUME}"
    )


def _scheduler_notes(saved: Mapping[str, Any], schedulers: list[Any], factor: float) -> list[str]:
    """Without its class, a scheduler cannot be rehearsed, so say what the rescaling may have missed."""
    if factor == 1:
        return []
    if not schedulers and "initial_lr" in saved["param_groups"][0]:
        return [f"a scheduler drove this optimizer and is not in this file: multiply its rates by {factor:.6g}"]
    numbers = {
        name
        for fields in with_inner(schedulers)
        for name, value in fields.items()
        if isinstance(value, float) and name not in _NO_RATES and not rescaled_rates({name: value}, [factor])
    }
    return [f"if the scheduler's {name} is a rate, multiply it by {factor:.6g}" for name in sorted(numbers)]


def _write_back(saved: dict[str, Any], new: Mapping[str, Any]) -> None:
    """Under the file's own keys, which may be names. What else it keeps there, fp32 masters say, stays."""
    keys = keys_of(saved)
    stepped = {index: state for index, state in new["state"].items() if saved["state"].get(keys[index])}
    saved["state"] = {keys[index]: state for index, state in stepped.items() if state}
    saved["param_groups"] = [
        group | {"params": [keys[index] for index in group["params"]]} for group in new["param_groups"]
    ]
