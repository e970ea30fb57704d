"""raygrad migrate."""

from pathlib import Path
from typing import Any

from raygrad.run import Run


def migrate(
    run: Path,
    *,
    to: str,
    lr: float | None = None,
    options: dict[str, Any] | None = None,
    step: int | None = None,
    optimizer: int = 0,
    dry_run: bool = False,
    timeout: float = 600.0,
) -> None:
    """Change the optimizer of a live run, and print the report.

    Args:
        to: The new kind of optimizer, such as lion or muon.
        lr: The rate at the switch. By default it is calibrated.
        options: Further options, as in --options.betas='[0.9, 0.95]' or --options.transfer_momentum=false.
        step: Wait until this many optimizer steps are done.
        optimizer: Which optimizer, by index.
        dry_run: Only report what would happen.
        timeout: Seconds to wait for the report.
    """
    options = (options or {}) | ({} if lr is None else {"lr": lr})
    print(Run.open(run).migrate(to, step=step, optimizer=optimizer, dry_run=dry_run, timeout=timeout, **options))
