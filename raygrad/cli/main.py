"""The raygrad command. Each subcommand is a function, whose signature and docstring make its arguments and help."""

import sys
from collections.abc import Callable

from jsonargparse import auto_cli

from raygrad.cli.convert import convert
from raygrad.cli.demo import demo
from raygrad.cli.fit import fit
from raygrad.cli.migrate import migrate
from raygrad.errors import RaygradError

COMMANDS: list[Callable[..., None]] = [demo, fit, migrate, convert]


def main(args: list[str] | None = None) -> None:
    try:
        args = sys.argv[1:] if args is None else args
        if args[:1] == ["fit"]:  # it has LightningCLI's parser
            fit(args[1:])
        else:
            auto_cli(COMMANDS, args, prog="raygrad")
    except RaygradError as error:
        sys.exit(f"raygrad: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
