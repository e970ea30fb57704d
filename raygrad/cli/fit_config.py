"""LightningCLI, taken in two halves: the driver reads the config, and each worker builds and fits it."""

import itertools
import re
from argparse import ArgumentError
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import lightning as L
import torch
from jsonargparse import ArgumentParser, Namespace
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

import raygrad
from raygrad.cli import fit_parser
from raygrad.cluster import worker
from raygrad.errors import ConfigurationError

_SECRET = re.compile("KEY|TOKEN|SECRET|PASS|CREDENTIAL|AUTH", re.IGNORECASE)
_OWN_KEYS = ("model_class", "data_class", "monitors")
_DDP: dict[str, dict[str, Any]] = {"auto": {}, "ddp": {}, "ddp_spawn": {}} | {
    f"{start}_find_unused_parameters_{flag}": {"find_unused_parameters": flag == "true"}
    for start in ("ddp", "ddp_spawn")
    for flag in ("true", "false")
}


@dataclass(frozen=True)
class Job:
    config: Namespace
    text: str  # with every default filled in
    launch: dict[str, Any]


class _Reader(LightningCLI):
    """Builds nothing."""

    def __init__(self, args: Any, model_class: Any, data_class: Any) -> None:
        options = {"prog": "raygrad fit CONFIG", "description": "Train on Ray.", "exit_on_error": False}
        super().__init__(
            model_class,
            data_class,
            save_config_callback=None,  # the run folder has it
            parser_class=fit_parser.Parser,
            parser_kwargs=options,
            args=args,
            run=False,
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_method_arguments(L.Trainer, "fit", skip=set(self.subcommands()["fit"]))
        parser.add_function_arguments(raygrad.launch, "launch", skip={"train", "config", "num_workers"})
        parser.add_argument(
            "--launch.num_workers",
            type=int | tuple[int, int] | None,
            help="A number, or [least, most]. By default trainer.devices times trainer.num_nodes.",
        )
        parser.add_argument("--launch.monitors", type=bool, default=True, help="Add raygrad's three callbacks.")
        _add_classes(parser)
        parser.set_defaults({"launch.use_gpu": None})

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = args if isinstance(args, Namespace) else parser.parse_args(args)

    def instantiate_classes(self) -> None:
        pass


class _Builder(_Reader):
    def instantiate_classes(self) -> None:
        LightningCLI.instantiate_classes(self)

    def instantiate_trainer(self, **kwargs: Any) -> L.Trainer:
        """The launch decides on devices, and Lightning's DDP becomes ShardedStrategy with the same options."""
        written, built, me = self.config.trainer.strategy, self.config_init.trainer, worker.current()
        strategy = built.strategy
        if isinstance(written, str) and written in _DDP:
            strategy = raygrad.ShardedStrategy(**_DDP[written])
        elif type(strategy) is L.pytorch.strategies.DDPStrategy:
            options = {**vars(written.get("init_args") or Namespace()), **(written.get("dict_kwargs") or {})}
            options = {name: value for name, value in options.items() if value is not None and name != "start_method"}
            strategy = raygrad.ShardedStrategy(**options)
        callbacks = built.callbacks if isinstance(built.callbacks, list) else [built.callbacks] * bool(built.callbacks)
        for kind in (raygrad.GradientMonitor, raygrad.WeightMonitor, raygrad.OptimizerMigration):
            if self.config.launch.monitors and not any(isinstance(callback, kind) for callback in callbacks):
                callbacks.append(kind())
        accelerator = "cpu" if me is None or me.device_index is None else "cuda"
        return super().instantiate_trainer(
            strategy=strategy, accelerator=accelerator, devices=1, num_nodes=1, callbacks=callbacks, **kwargs
        )


def _add_classes(parser: ArgumentParser) -> None:
    for name, base in (("model", L.LightningModule), ("data", L.LightningDataModule)):
        text = f"The class that a script passed to LightningCLI, for a `{name}:` section with no class_path."
        parser.add_argument(f"--launch.{name}_class", type=type[base] | None, help=text)  # type: ignore[valid-type]


def read(arguments: list[str]) -> Job:
    """Raises ConfigurationError for a wrong key or type, with the file that has it."""
    arguments = list(_with_flags(arguments))
    files = [argument.removeprefix("--config=") for argument in arguments if argument.startswith("--config=")]
    classes = _classes(arguments, files)
    try:
        reader = _Reader(arguments, *classes)
    except ArgumentError as error:
        raise ConfigurationError(f"{_source(str(error), files, classes)}: {error}") from None
    config, trainer = reader.config, reader.config.trainer
    launch = {name: value for name, value in vars(config.launch).items() if name not in _OWN_KEYS}
    if launch["num_workers"] is None:
        launch["num_workers"] = _devices_a_node(trainer.devices, trainer.accelerator, launch["use_gpu"])
        launch["num_workers"] *= trainer.num_nodes
    if launch["use_gpu"] is None and trainer.accelerator != "auto":
        launch["use_gpu"] = trainer.accelerator in ("gpu", "cuda")
    shown = config.clone()
    shown.launch.env = config.launch.env and {
        name: "<not saved>" if _SECRET.search(name) else value for name, value in config.launch.env.items()
    }
    return Job(config, reader.parser.dump(shown, skip_unset=False), launch)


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


def train(config: Namespace) -> None:
    cli = _Builder(config.clone(), config.launch.model_class, config.launch.data_class)
    cli.trainer.fit(cli.model, datamodule=cli.datamodule, ckpt_path=config.ckpt_path, weights_only=config.weights_only)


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


def _classes(arguments: list[str], files: list[str]) -> list[Any]:
    """These shape the parser, so they are read first."""
    parser = ArgumentParser(exit_on_error=False)
    _add_classes(parser)
    given, where = list[str](), "the command line"
    for file in files:
        section = fit_parser.load(file).get("launch")
        for key in _OWN_KEYS[:2]:
            if isinstance(section, dict) and section.get(key):
                given, where = [*given, f"--launch.{key}={section[key]}"], file
    given += [argument for argument in arguments if re.match(r"--launch\.(model|data)_class=", argument)]
    try:
        section = parser.parse_args(given).launch
    except ArgumentError as error:
        raise ConfigurationError(f"{where}: {error}") from None
    return [section.model_class, section.data_class]


def _source(message: str, files: list[str], classes: list[Any]) -> str:
    """The file with which that error first appears: the files are judged only once they are merged."""
    for count, file in enumerate(files, 1):
        try:
            _Reader([f"--config={each}" for each in files[:count]], *classes)
        except ArgumentError as error:
            if str(error) == message:
                return file
    return "the command line"
