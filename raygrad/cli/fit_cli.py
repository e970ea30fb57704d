"""LightningCLI, or the user's subclass of it, in two halves: the driver reads the config, and each worker fits it."""

import inspect
from dataclasses import dataclass
from typing import Any

import lightning as L
from jsonargparse import ArgumentParser, Namespace
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

import raygrad
from raygrad.cli import fit_parser
from raygrad.cluster import worker
from raygrad.lightning_private import IgnoresSavedHyperparameters

_DDP: dict[str, dict[str, Any]] = {"auto": {}, "ddp": {}, "ddp_spawn": {}} | {
    f"{start}_find_unused_parameters_{flag}": {"find_unused_parameters": flag == "true"}
    for start in ("ddp", "ddp_spawn")
    for flag in ("true", "false")
}


@dataclass(frozen=True)
class Script:
    """What the user's script told LightningCLI."""

    cli_class: type[LightningCLI] | None
    arguments: dict[str, Any]

    def read(self, arguments: list[str]) -> LightningCLI:
        """Builds nothing."""
        return self._start(_Reader, {"args": arguments, "run": False})

    def fit(self, config: Namespace) -> None:
        """Builds the model and the Trainer, and fits them."""
        self._start(_Builder, {"args": config.clone(), "run": True})

    def _start(self, half: type[LightningCLI], settings: dict[str, Any]) -> LightningCLI:
        bases = [half, *([self.cli_class] if self.cli_class not in (None, LightningCLI) else []), _Settled]
        return type(half.__name__, tuple(bases), {"settings": settings})(**self.arguments)  # type: ignore[arg-type]


class _Settled(LightningCLI):
    """Comes after the user's subclass, and so has the last word on what its __init__ passes on."""

    settings: dict[str, Any]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(super().__init__).bind(*args, **kwargs).arguments
        theirs = given.get("parser_kwargs") or {}
        options = {name: value for name, value in theirs.items() if name not in LightningCLI.subcommands()}
        options |= theirs.get("fit", {}) | {"prog": "raygrad fit CONFIG", "description": "Train on Ray."}
        ours: dict[str, Any] = {
            "parser_class": fit_parser.Parser,
            "parser_kwargs": options | {"exit_on_error": False},
            "save_config_callback": None,  # the run folder has it
        }
        super().__init__(**given | ours | self.settings)


class _Reader(LightningCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        parser.add_method_arguments(L.Trainer, "fit", skip=set(self.subcommands()["fit"]))
        parser.add_function_arguments(raygrad.launch, "launch", skip={"train", "config", "num_workers"})
        parser.add_argument(
            "--launch.num_workers",
            type=int | tuple[int, int] | None,
            help="A number, or [least, most]. By default trainer.devices times trainer.num_nodes.",
        )
        parser.add_argument("--launch.monitors", type=bool, default=True, help="Add raygrad's three callbacks.")
        add_classes(parser)
        parser.set_defaults({"launch.use_gpu": None})

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = parser.parse_args(args)
        # raygrad's own callbacks check their arguments beyond the types, and are harmless to build.
        builder = ArgumentParser()
        builder.add_argument("--callback", type=L.Callback)
        for callback in _listed(self.config.trainer.callbacks):
            if isinstance(callback, Namespace) and callback.class_path.startswith("raygrad."):
                try:
                    builder.instantiate(Namespace(callback=callback))
                except ValueError as error:
                    parser.error(f"{callback.class_path}: {error}")

    def instantiate_classes(self) -> None:
        pass

    before_instantiate_classes = after_instantiate_classes = instantiate_classes


class _Builder(IgnoresSavedHyperparameters, LightningCLI):
    """A subclass's hooks find the config as under the subcommand `fit`."""

    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        return {"fit": LightningCLI.subcommands()["fit"]}

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.launch = args.pop("launch")
        self.config = Namespace(subcommand="fit", fit=args)

    def instantiate_trainer(self, **kwargs: Any) -> L.Trainer:
        """The launch decides on devices, and Lightning's DDP becomes ShardedStrategy with the same options."""
        written, built, me = self.config.fit.trainer.strategy, self.config_init.fit.trainer, worker.current()
        strategy = built.strategy
        if isinstance(written, str) and written in _DDP:
            strategy = raygrad.ShardedStrategy(**_DDP[written])
        elif type(strategy) is L.pytorch.strategies.DDPStrategy:
            options = {**vars(written.get("init_args") or Namespace()), **(written.get("dict_kwargs") or {})}
            options = {name: value for name, value in options.items() if value is not None and name != "start_method"}
            strategy = raygrad.ShardedStrategy(**options)
        callbacks = _listed(built.callbacks)
        others = [*vars(self.config_init.fit).values(), *_listed(self.trainer_defaults.get("callbacks"))]
        for kind in (raygrad.GradientMonitor, raygrad.WeightMonitor, raygrad.OptimizerMigration):
            if self.launch.monitors and not any(isinstance(callback, kind) for callback in callbacks + others):
                callbacks.append(kind())
        accelerator = "cpu" if me is None or me.device_index is None else "cuda"
        return super().instantiate_trainer(
            strategy=strategy, accelerator=accelerator, devices=1, num_nodes=1, callbacks=callbacks, **kwargs
        )


def _listed(callbacks: Any) -> list[Any]:
    return callbacks if isinstance(callbacks, list) else [callbacks] * bool(callbacks)


def add_classes(parser: ArgumentParser) -> None:
    for name, base, text in (
        ("model", L.LightningModule, "The model's class, if a script passed one to LightningCLI."),
        ("data", L.LightningDataModule, "The data module's class, if a script passed one to LightningCLI."),
        ("cli", LightningCLI, "A script's subclass of LightningCLI, for its arguments, links and hooks."),
    ):
        parser.add_argument(f"--launch.{name}_class", type=type[base] | None, help=text)  # type: ignore[valid-type]
