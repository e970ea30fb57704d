"""raygrad check."""

import sys
from pathlib import Path

_EXIT_CODES = {"failed": 1, "undetermined": 3}  # 2 is that of wrong usage


def check(arguments: list[str]) -> None:
    """Compare the gradients of a config's model, on its first batch, with finite differences.

    Args:
        arguments: Config files and overrides, as for `raygrad fit`.
    """
    sys.path.insert(0, str(Path.cwd()))  # as under `python -m`, so that class_path finds the user's modules
    from raygrad.cli import check_config  # Lightning is slow to import, and other commands need none

    result = check_config.check(arguments)
    print(result)
    if not result.passed:
        sys.exit(_EXIT_CODES[result.status])
