"""The raygrad command. Each subcommand is a function, whose signature and docstring make its arguments and help."""

import importlib
import inspect
import os
import sys
from collections.abc import Callable
from pathlib import Path

import docstring_parser
from jsonargparse import ArgumentParser

from raygrad.errors import RaygradError
from raygrad.values import printable

# Each is the function NAME in the module raygrad.cli.NAME, which is imported only if it is needed.
COMMANDS = ("demo", "fit", "status", "report", "migrate", "convert", "check")


def _function(name: str) -> Callable[..., None]:
    function: Callable[..., None] = getattr(importlib.import_module(f"raygrad.cli.{name}"), name)
    return function


def _command_parser(function: Callable[..., None]) -> ArgumentParser:
    # add_function_arguments would look the function's name up in the package, where `migrate` imports torch.
    docstring = docstring_parser.parse(function.__doc__ or "", docstring_parser.Style.GOOGLE)
    helps = {parameter.arg_name: parameter.description for parameter in docstring.params}
    parser = ArgumentParser(description=docstring.short_description)
    for name, parameter in inspect.signature(function).parameters.items():
        required = parameter.default is parameter.empty
        options = {"type": parameter.annotation, "help": helps.get(name)}
        if name == "run":
            options["help"] = "The run's folder, or one above it for the newest run."
            parser.add_argument(name, nargs="?", default=Path(), **options)
        elif required and parameter.kind != parameter.KEYWORD_ONLY:
            parser.add_argument(name, **options)
        else:
            parser.add_argument(
                f"--{name}", **options, **{"required": True} if required else {"default": parameter.default}
            )
    return parser


def _with_flags_set(args: list[str], function: Callable[..., None]) -> list[str]:
    """A bare --json is --json=true."""
    flags = {f"--{name}" for name, one in inspect.signature(function).parameters.items() if one.annotation is bool}
    return [
        f"{arg}=true" if arg in flags and following.lower() not in ("true", "false") else arg
        for arg, following in zip(args, [*args[1:], ""], strict=True)
    ]


def _dispatch(args: list[str]) -> None:
    if args[:1] in (["fit"], ["check"]):  # these have LightningCLI's parser
        sys.path.insert(0, str(Path.cwd()))  # as under `python -m`, so that class_path finds the user's modules
        return _function(args[0])(args[1:])
    chosen = args[0] if args and args[0] in COMMANDS else None
    parser = ArgumentParser(prog="raygrad", description="Watch and steer a PyTorch Lightning run.")
    commands = parser.add_subcommands(dest="command")
    for name in [chosen] if chosen else COMMANDS:
        command = _command_parser(_function(name))
        commands.add_subcommand(name, command, help=command.description)
    parsed = parser.parse_args(_with_flags_set(args, _function(chosen)) if chosen else args or ["--help"])
    return _function(parsed.command)(**parsed[parsed.command].as_dict())


def main(args: list[str] | None = None) -> None:
    try:
        _dispatch(sys.argv[1:] if args is None else args)
        sys.stdout.flush()
    except RaygradError as error:
        sys.exit("\n".join(map(printable, f"raygrad: {error}".split("\n"))))
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # as after `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
