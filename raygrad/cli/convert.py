"""raygrad convert."""

from pathlib import Path
from typing import Any


def convert(
    checkpoint: Path,
    *,
    to: str,
    output: Path | None = None,
    lr: float | None = None,
    options: dict[str, Any] | None = None,
    from_kind: str | None = None,
    optimizer: int = 0,
    dry_run: bool = False,
    trust: bool = False,
) -> None:
    """Write a copy of a checkpoint with another optimizer, and print the report.

    Args:
        checkpoint: The file, which is left as it is.
        to: The new kind of optimizer, such as lion or muon.
        output: The new file. By default last.ckpt gives last-lion.ckpt.
        lr: The rate at the switch. By default it is calibrated.
        options: Further options, as in --options.betas='[0.9, 0.95]' or --options.transfer_momentum=false.
        from_kind: The checkpoint's kind, where it cannot be told.
        optimizer: Which optimizer, by index.
        dry_run: Only report what would happen.
        trust: Load a file that holds pickled objects, which can run any code.
    """
    from raygrad.migration import checkpoint as checkpoints  # torch is slow to import, and other commands need none

    options = (options or {}) | ({} if lr is None else {"lr": lr})
    written, report = checkpoints.convert(
        checkpoint, to, output, optimizer=optimizer, from_kind=from_kind, dry_run=dry_run, trust=trust, **options
    )
    print(report if dry_run else f"{report}\nWrote {written}")
