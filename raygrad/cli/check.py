"""raygrad check."""

import sys

_EXIT_CODES = {"failed": 1, "undetermined": 3}  # 2 is that of wrong usage
_HELP = """\
usage: raygrad check CONFIG [CONFIG ...] [--section.key=value ...]

Compare the gradients of a config's model, on its first batch, with finite differences.

It takes the configs and overrides that `raygrad fit --help` lists, runs in one process, and writes nothing.
A raygrad.GradientCheck among the config's callbacks gives the options.

exit status: 0 passed, 1 failed or a wrong config, 3 undetermined"""


def check(arguments: list[str]) -> None:
    """Compare the gradients of a config's model, on its first batch, with finite differences.

    Args:
        arguments: Config files and overrides, as for `raygrad fit`.
    """
    if {"-h", "--help"} & set(arguments):
        return print(_HELP)
    from raygrad.cli import check_config  # Lightning is slow to import, and other commands need none

    result = check_config.check(arguments)
    print(result)
    if not result.passed:
        sys.exit(_EXIT_CODES[result.status])
