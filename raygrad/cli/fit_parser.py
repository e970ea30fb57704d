"""Reading a config file as people save and type it."""

import json
from pathlib import Path
from typing import Any

import jsonargparse
import torch
import yaml  # type: ignore[import-untyped]
from lightning.pytorch.cli import LightningArgumentParser

from raygrad.errors import ConfigurationError

_OPTIMIZERS = {name.lower(): f"torch.optim.{name}" for name, it in vars(torch.optim).items() if isinstance(it, type)}
_OPTIMIZERS |= {name.lower(): f"raygrad.{name}" for name in ("Lion", "Muon", "DistributedAdam", "DistributedAdamW")}


def load(path: str | Path) -> dict[str, Any]:
    try:
        raw = Path(path).read_bytes()
        content = jsonargparse.get_loader("yaml")(raw.decode(json.detect_encoding(raw)))
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise ConfigurationError(f"{path} cannot be read as YAML in Unicode: {error}") from error
    if not isinstance(content, dict):
        raise ConfigurationError(f"{path} holds no config. It needs sections such as `model:` and `trainer:`.")
    section = content.pop("fit", None)  # LightningCLI's layout for a file that serves several subcommands
    if isinstance(section, dict):
        others = ("subcommand", "validate", "test", "predict")
        content = section | {key: value for key, value in content.items() if key not in others}
    if isinstance(optimizer := content.get("optimizer"), str):
        content["optimizer"] = optimizer_path(optimizer)
    elif isinstance(optimizer, dict) and isinstance(optimizer.get("class_path"), str):
        optimizer["class_path"] = optimizer_path(optimizer["class_path"])
    return content


def optimizer_path(name: str) -> str:
    """A class's path from its name in any letter case."""
    is_path = name.startswith("torch.optim.") and not name.islower()
    return name if is_path else _OPTIMIZERS.get(name.removeprefix("torch.optim.").lower(), name)


class _Quoting(yaml.SafeDumper):  # type: ignore[misc]
    """Unquoted, a string such as '1e3' would come back as a number."""


_Quoting.add_representer(str, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", text, style='"'))


class Parser(LightningArgumentParser):
    def parse_path(self, path: Any, **options: Any) -> jsonargparse.Namespace:  # type: ignore[override]
        text = yaml.dump(load(path), Dumper=_Quoting, sort_keys=False)
        with jsonargparse.Path(path).relative_path_context():
            return self.parse_string(text, **options)
