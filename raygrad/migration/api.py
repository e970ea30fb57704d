"""`raygrad.migrate`, for a plain PyTorch loop."""

from typing import Any

import torch
import torch.distributed as dist

from raygrad.errors import ConfigurationError, MigrationError
from raygrad.log import logger
from raygrad.migration.groups import parameters_of
from raygrad.migration.migration import Migration
from raygrad.migration.pieces import is_sharded
from raygrad.migration.registry import adapter_of
from raygrad.migration.report import MigrationReport
from raygrad.migration.schedulers import schedulers_of
from raygrad.migration.target import Target
from raygrad.migration.voting import Voters
from raygrad.stats.local import is_dtensor


def migrate(
    optimizer: torch.optim.Optimizer,
    to: str,
    *,
    model: torch.nn.Module | None = None,
    scheduler: Any = None,
    step: int | None = None,
    process_group: dist.ProcessGroup | None = None,
    dry_run: bool = False,
    **options: Any,
) -> tuple[torch.optim.Optimizer, MigrationReport]:
    """Returns an optimizer of kind `to` that goes on from this one's state, and the report. Call it between steps.

        optimizer, report = raygrad.migrate(optimizer, "lion")

    Args:
        model: Tells Muon its hidden matrices from the embeddings and the head. Without it they are guessed.
        scheduler: One or a list, to be rescaled and handed over. Subclasses of torch's LRScheduler are found anyway.
        step: The steps done so far, for a source that counts none.
        process_group: Replicas of a plain optimizer that shall switch all or none. Every rank of a sharded or an
            FSDP2 optimizer must make the call in any case.
        dry_run: Convert and report, but change nothing and return `optimizer` itself.
        options: `lr` (calibrated if left out), `transfer_momentum=True`, `reset_step=False`, `momentum_scale=1.0`,
            and any of the target's own arguments.

    Raises:
        ConfigurationError: The request cannot work.
        MigrationError: It was aborted on every rank. `optimizer` and its schedulers are as they were.
    """
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise ConfigurationError(f"migrate takes the optimizer first, then the kind. It got {optimizer!r}.")
    target = Target.parse(to, options)
    adapter_of(optimizer)
    given = [] if scheduler is None else scheduler if isinstance(scheduler, list | tuple) else [scheduler]
    voters = Voters(process_group or _own_group(optimizer))
    schedulers = [*given, *schedulers_of(optimizer)]
    if not schedulers and "initial_lr" in optimizer.param_groups[0]:
        logger.warning("A scheduler has driven this optimizer, and none was found. If it still does, pass scheduler=.")
    migration = Migration(optimizer, target, schedulers, model, step, voters)
    try:
        report = migration.prepare()
    except MigrationError as error:
        if voters.size == 1 and isinstance(error.__cause__, ConfigurationError):
            raise error.__cause__ from None
        raise
    if dry_run:
        return optimizer, report
    return migration.new, migration.commit()


def _own_group(optimizer: Any) -> dist.ProcessGroup | None:
    if is_sharded(optimizer):
        return optimizer.peers.host_group if optimizer.peers else None
    return dist.group.WORLD if any(map(is_dtensor, parameters_of(optimizer))) else None
