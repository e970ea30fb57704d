"""From the arguments of `raygrad fit` to a launch."""

import itertools
import re
from argparse import ArgumentError
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from jsonargparse import ArgumentParser, Namespace

from raygrad.cli import fit_parser
from raygrad.cli.fit_cli import Script, add_classes
from raygrad.errors import ConfigurationError

_SECRET = re.compile("KEY|TOKEN|SECRET|PASS|CREDENTIAL|AUTH", re.IGNORECASE)
_CLASSES = ("model_class", "data_class", "cli_class")


@dataclass(frozen=True)
class Job:
    script: Script
    config: Namespace
    text: str  # with every default filled in
    launch: dict[str, Any]


def read(arguments: list[str]) -> Job:
    """Raises ConfigurationError for a wrong key or type, with the file that has it."""
    arguments = list(_with_flags(arguments))
    files = [argument.removeprefix("--config=") for argument in arguments if argument.startswith("--config=")]
    script = _script(arguments, files)
    try:
        reader = script.read(arguments)
    except ArgumentError as error:
        raise ConfigurationError(f"{_source(str(error), files, script)}: {error}") from None
    config, trainer = reader.config, reader.config.trainer
    launch = {name: value for name, value in vars(config.launch).items() if name not in (*_CLASSES, "monitors")}
    if launch["num_workers"] is None:
        launch["num_workers"] = _devices_a_node(trainer.devices, trainer.accelerator, launch["use_gpu"])
        launch["num_workers"] *= trainer.num_nodes
    if launch["use_gpu"] is None and trainer.accelerator != "auto":
        launch["use_gpu"] = trainer.accelerator in ("gpu", "cuda")
    shown = config.clone()
    shown.launch.env = config.launch.env and {
        name: "<not saved>" if _SECRET.search(name) else value for name, value in config.launch.env.items()
    }
    return Job(script, config, reader.parser.dump(shown, skip_unset=False), launch)


def _devices_a_node(devices: Any, accelerator: Any, use_gpu: bool | None) -> int:
    """As Lightning would count them."""
    if isinstance(devices, str) and "," in devices:
        devices = [index.strip() for index in devices.split(",") if index.strip()]
    if isinstance(devices, list):
        if sorted(map(str, devices)) != sorted(map(str, range(len(devices)))):
            raise ConfigurationError(
                f"trainer.devices={devices} cannot be kept to, since Ray hands out the GPUs. "
                "Choose them with CUDA_VISIBLE_DEVICES, and give launch.num_workers."
            )
        return len(devices)
    if str(devices).isdigit():
        return int(devices)
    if use_gpu is False or (accelerator == "cpu" and not use_gpu):
        return 1
    if not torch.cuda.device_count() and (use_gpu or accelerator != "auto"):
        raise ConfigurationError(
            f"trainer.devices={devices} means every GPU, and this machine has none to count. Give launch.num_workers."
        )
    return torch.cuda.device_count() or 1


def _with_flags(arguments: list[str]) -> Iterator[str]:
    """Each option as --name=value, the leading files too."""
    files = list(itertools.takewhile(lambda argument: not argument.startswith("-"), arguments))
    yield from (f"--config={file}" for file in files)
    rest = iter(arguments[len(files) :])
    for argument in rest:
        name, equals, value = argument.partition("=")
        if name in ("-c", "--config"):
            yield f"--config={value if equals else next(rest, '')}"
        elif re.fullmatch(r"--optimizer(\.class_path)?", name):
            yield f"{name}={fit_parser.optimizer_path(value if equals else next(rest, ''))}"
        elif re.fullmatch(r"--launch\.\w+_class", name):
            yield f"{name}={value if equals else next(rest, '')}"
        else:
            yield argument


def _script(arguments: list[str], files: list[str]) -> Script:
    """Its classes shape the parser, so they are read first."""
    parser = ArgumentParser(exit_on_error=False)
    add_classes(parser)
    contents = {file: fit_parser.load(file) for file in files}
    given, where = list[str](), "the command line"
    for file, content in contents.items():
        for key in _CLASSES:
            if isinstance(section := content.get("launch"), dict) and section.get(key):
                given, where = [*given, f"--launch.{key}={section[key]}"], file
    given += [argument for argument in arguments if argument.partition("=")[0].removeprefix("--launch.") in _CLASSES]
    try:
        named = parser.parse_args(given).launch
    except ArgumentError as error:
        raise ConfigurationError(f"{where}: {error}") from None
    passed = {}
    for key, argument in (("model", "model_class"), ("data", "datamodule_class")):
        if base := named[f"{key}_class"]:
            passed[argument] = base
            if any(
                "class_path" in part for part in (each.get(key) for each in contents.values()) if isinstance(part, dict)
            ):
                passed[f"subclass_mode_{key}"] = True
    return Script(named.cli_class, passed)


def _source(message: str, files: list[str], script: Script) -> str:
    """The file with which that error first appears: the files are judged only once they are merged."""
    for count, file in enumerate(files, 1):
        try:
            script.read([f"--config={each}" for each in files[:count]])
        except ArgumentError as error:
            if str(error) == message:
                return file
    return "the command line"
