"""Writing the report of a migration that has been prepared."""

import math
from collections.abc import Iterator, Mapping, Sequence

from raygrad.migration.adapter import Group
from raygrad.migration.groups import CYCLE_KEYS
from raygrad.migration.rates import Rates
from raygrad.migration.report import MigrationReport
from raygrad.migration.source import Known, Source
from raygrad.migration.transfer import Transfer


def describe(
    source: Source,
    known: Mapping[int, Known],
    transfer: Transfer | None,
    old: Sequence[Group],
    new: Sequence[Group],
    rates: Rates,
    step: int | None,
) -> MigrationReport:
    """`transfer` is None where the optimizer itself stays."""
    migrated = len(known)
    if not known and step != 0 and all(map(source.is_stateless, range(len(source.routes)))):
        migrated = sum(parameter.requires_grad for group in old for parameter in group["params"])
    with_momentum = transferred = sum(facts.momentum for facts in known.values())
    reset, notes = 0, list(rates.notes)
    if transfer is not None:
        transferred = sum(bool(each.momentum_factor) for each in transfer.treatments.values())
        reset = sum(each.step_reset and transfer.counts_steps(index) for index, each in transfer.treatments.items())
        notes += _notes(transfer, old, new)
    counts = [facts.step for facts in known.values() if facts.step is not None]
    return MigrationReport(
        params_migrated=migrated,
        params_with_transferred_momentum=transferred,
        params_with_reset_momentum=with_momentum - transferred,
        steps_preserved=migrated - reset,
        steps_reset=reset,
        from_kind=source.adapter.name,
        to_kind=(source if transfer is None else transfer.target).adapter.name,
        step=max(counts, default=None) if step is None else step,
        lr_before=tuple(float(group["lr"]) for group in old),
        lr_after=tuple(float(group["lr"]) for group in new),
        lr_choice=rates.choice,
        notes=tuple(notes),
    )


def _notes(transfer: Transfer, old: Sequence[Group], new: Sequence[Group]) -> Iterator[str]:
    adapter, rate = transfer.target.adapter, max(float(group["lr"]) for group in new)
    if CYCLE_KEYS[0] in old[0] and CYCLE_KEYS[0] not in new[0]:
        yield "the scheduler no longer cycles the momentum"
    if (own := sum(rule is adapter for rule, _ in transfer.routes)) < len(transfer.routes):
        side_rate = float(new[0]["lr"]) * new[0]["adamw_lr_ratio"]
        yield f"Muon takes {own} of {len(transfer.routes)} parameters, and AdamW the rest at a rate of {side_rate:.3g}"
    step = max((each.new_step for each in transfer.treatments.values()), default=0)
    if adapter.name == "adafactor" and rate > (cap := 1 / math.sqrt(step + 1)):
        yield f"Adafactor caps the rate at {cap:.3g} at this step, and ignores a schedule above that"
