"""The raygrad command. Each subcommand is a function, whose signature and docstring make its arguments and help."""

import inspect
import sys
from collections.abc import Callable
from pathlib import Path

from jsonargparse import ArgumentParser

from raygrad.cli.convert import convert
from raygrad.cli.demo import demo
from raygrad.cli.fit import fit
from raygrad.cli.migrate import migrate
from raygrad.errors import RaygradError

COMMANDS: dict[str, Callable[..., None]] = {"demo": demo, "fit": fit, "migrate": migrate, "convert": convert}


def _parser() -> ArgumentParser:
    parser = ArgumentParser(prog="raygrad")
    commands = parser.add_subcommands(dest="command")
    for name, function in COMMANDS.items():
        summary = (function.__doc__ or "").partition("\n")[0]
        command = ArgumentParser(description=summary)
        parameters = inspect.signature(function).parameters
        if "run" in parameters:  # jsonargparse makes a positional only of what has no default
            about = "The run's folder, or one above it for the newest run."
            command.add_argument("run", type=Path, nargs="?", default=Path(), help=about)
        skip: set[str | int] = {"run"} if "run" in parameters else set()
        command.add_function_arguments(function, as_group=False, as_positional=True, skip=skip)
        commands.add_subcommand(name, command, help=summary)
    return parser


def main(args: list[str] | None = None) -> None:
    try:
        args = sys.argv[1:] if args is None else args
        if args[:1] == ["fit"]:  # it has LightningCLI's parser
            fit(args[1:])
        else:
            parser = _parser()
            parsed = parser.parse_args(args)
            COMMANDS[parsed.command](**parsed[parsed.command].as_dict())
    except RaygradError as error:
        sys.exit(f"raygrad: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
