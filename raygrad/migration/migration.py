"""One migration: the new optimizer is built beside the old one, the ranks vote, and only then is anything changed."""

import dataclasses
import functools
import time
from collections.abc import Collection, Sequence
from typing import Any

import torch

from raygrad.errors import MigrationError
from raygrad.migration import schedulers as schedules
from raygrad.migration.account import describe
from raygrad.migration.calibration import Sums
from raygrad.migration.evidence import Evidence, gather_evidence
from raygrad.migration.groups import find_matrices, parameters_of, target_groups
from raygrad.migration.pieces import check_supported, is_sharded, successor
from raygrad.migration.rates import choose_rates
from raygrad.migration.registry import adapter_of, kind_name
from raygrad.migration.report import MigrationReport, MigrationStatus
from raygrad.migration.source import Source, Survey, merge_surveys
from raygrad.migration.target import Target
from raygrad.migration.transfer import Ranges, Transfer
from raygrad.migration.voting import Voters
from raygrad.optim import handover
from raygrad.optim.sharded import ShardedOptimizer
from raygrad.stats.local import is_dtensor

_NOT_IN_THE_STATE = ("lr", "weight_decay")


@dataclasses.dataclass
class Migration:
    """Every rank of `voters` calls `prepare`, then `commit`, between two optimizer steps.

    `prepare` sets `new`, which is `old` itself if the rule stays, and `rates`.
    """

    old: torch.optim.Optimizer
    target: Target
    schedulers: Sequence[Any] = ()
    model: torch.nn.Module | None = None
    step: int | None = None
    voters: Voters = dataclasses.field(default_factory=Voters)
    matrices: Collection[int] | None = None
    """The indices of the parameters that Muon takes, if they are known already."""
    skipped: bool = False
    """Whether the last step was skipped, so that its gradient says nothing of the next ones."""

    @property
    def lacks_gradients(self) -> bool:
        """After `prepare`: whether the source keeps no state, and there was no gradient to go by either."""
        return self.new is not self.old and not self._known

    def prepare(self) -> MigrationReport:
        """Returns a dry run's report, or raises MigrationError on every rank. Either way nothing has changed."""
        self._began = time.perf_counter()
        self._transfer: Transfer | None = None
        try:
            with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
                self._convert()
                self.voters.vote("choosing the rate", self._plan)
        except MigrationError as error:
            error.report = aborted(self.old, self.target.adapter.name, str(error), self.step, self.voters.size)
            self.new, self._transfer = self.old, None
            raise
        self._transfer = None
        return self._timed(MigrationStatus.DRY_RUN)

    def commit(self) -> MigrationReport:
        """Sets the rates and hands the schedulers to `self.new`. It only assigns, so it cannot fail on one rank."""
        for fields, changes in self._changes:
            fields.update(changes)
        if self.new is not self.old:
            schedules.hand_over(self.schedulers, self.new)
        return self._timed(MigrationStatus.COMMITTED)

    def _convert(self) -> None:
        answers = self.voters.vote("checking the request", self._survey)
        surveys, old_ranges, new_ranges = map(list, zip(*answers, strict=True))
        self._known = known = merge_surveys(surveys)
        self._sums: dict[int, Sums] = {}
        if (transfer := self._transfer) is None:
            return
        self.voters.vote("allocating the new state", lambda: transfer.allocate(known))
        shares = self.voters.vote("converting the state", lambda: transfer.fill(old_ranges, new_ranges))
        for index, parameter in enumerate(parameters_of(self.old)):
            held = [share[index] for share in shares if index in share]
            if held:  # plain replicas all hold the same
                self._sums[index] = Sums.total(held if is_sharded(self.old) or is_dtensor(parameter) else held[:1])
        if isinstance(self.old, ShardedOptimizer):
            move = functools.partial(handover.move_masters, self.old, transfer.new)
            self.voters.vote("moving the master weights", move)

    def _survey(self) -> tuple[Survey, Ranges, Ranges]:
        self._source_adapter, adapter = adapter_of(self.old), self.target.adapter
        matrices = find_matrices(self.old, self.model) if self.matrices is None else self.matrices
        groups = target_groups(self.old, self._source_adapter, self.target, matrices)
        self._source = Source(self.old, self._source_adapter, self.skipped)
        if self._same_rule(groups):  # the optimizer itself stays, so that its state is kept to the bit
            self.new = self.old
            return self._source.survey(), {}, {}
        layers = () if self.model is None else self.model.modules()
        sparse = {layer.weight for layer in layers if getattr(layer, "sparse", False) is True}
        for parameter in parameters_of(self.old):
            check_supported(parameter, adapter, sparse=parameter in sparse)
        self.target.try_a_step({name: groups[0][name] for name in adapter.arguments()}, self._source.devices[0])
        self.new = successor(self.old, adapter, groups)
        self._transfer = Transfer(self._source, self.new, self.target, self.step)
        old_ranges, new_ranges = [
            {index: (piece.start, piece.stop) for index, piece in pieces.items()} if is_sharded(self.old) else {}
            for pieces in (self._source.pieces, self._transfer.pieces)
        ]
        return self._source.survey(), old_ranges, new_ranges

    def _same_rule(self, groups: list[dict[str, Any]]) -> bool:
        if self._source_adapter is not self.target.adapter or not self.target.keeps_state:
            return False
        names = [name for name in self.target.arguments if name not in _NOT_IN_THE_STATE]
        pairs = zip(self.old.param_groups, groups, strict=True)
        return all(name in old and old[name] == new[name] for old, new in pairs for name in names)

    def _plan(self) -> None:
        old, new = self.old.param_groups, self.new.param_groups
        evidence = Evidence() if self._transfer is None else gather_evidence(old, self._transfer, self._sums)
        self.rates = choose_rates(old, new, self._source_adapter, self.target, evidence)
        planned = [group | settings for group, settings in zip(new, self.rates.settings, strict=True)]
        self._changes = list(zip(new, self.rates.settings, strict=True))
        # For the groups that are added later.
        defaults = self.new.defaults | {
            name: value for name, value in self.rates.settings[0].items() if name in self.new.defaults
        }
        defaults["lr"] = self.old.defaults["lr"] * self.rates.factors[0]
        self._changes.append((self.new.defaults, defaults))
        for scheduler in schedules.with_inner(self.schedulers):
            changes = schedules.scheduler_changes(vars(scheduler), self.rates.factors, planned)
            schedules.check_rescales(scheduler, changes, old, planned)
            self._changes.append((vars(scheduler), changes))
        self._report = describe(self._source, self._known, self._transfer, old, planned, self.rates, self.step)

    def _timed(self, status: MigrationStatus) -> MigrationReport:
        return dataclasses.replace(
            self._report, status=status, ranks=self.voters.size, seconds=time.perf_counter() - self._began
        )


def aborted(
    optimizer: torch.optim.Optimizer | None, to: str, reason: str, step: int | None, ranks: int
) -> MigrationReport:
    report = MigrationReport(to_kind=to, status=MigrationStatus.ABORTED, reason=reason, step=step, ranks=ranks)
    if optimizer is None:
        return report
    rates = tuple(float(group.get("lr") or 0.0) for group in optimizer.param_groups)
    return dataclasses.replace(report, from_kind=kind_name(optimizer), lr_before=rates, lr_after=rates)
