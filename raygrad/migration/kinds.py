"""The names of the optimizers that a run can move between."""

import difflib
import enum
from collections.abc import Iterable

from raygrad.errors import ConfigurationError


class OptimizerKind(enum.StrEnum):
    """A built-in kind. A member equals its lower-case name, so kinds that users register are plain strings."""

    ADAM = "adam"
    ADAMW = "adamw"
    SGD = "sgd"
    LION = "lion"
    RMSPROP = "rmsprop"
    ADAGRAD = "adagrad"
    ADAFACTOR = "adafactor"
    MUON = "muon"
    NADAM = "nadam"
    RADAM = "radam"
    ADAMAX = "adamax"

    @classmethod
    def _missing_(cls, value: object) -> "OptimizerKind | None":
        return cls.__members__.get(value.strip().upper()) if isinstance(value, str) else None


def normalize_kind(kind: str) -> str:
    """The member that `kind` names, or else its lower-case name, which only the training process can judge."""
    if not isinstance(kind, str):
        raise ConfigurationError(
            f"An optimizer kind is an OptimizerKind or its name, not {kind!r}. Use one of: {', '.join(OptimizerKind)}."
        )
    name = kind.strip().lower()
    return OptimizerKind(name) if name.upper() in OptimizerKind.__members__ else name


def parse_kind(kind: str, known: Iterable[str] = OptimizerKind) -> str:
    """`kind`, given as a member or as a name in any letter case, if it is one of `known`."""
    name, names = normalize_kind(kind), [str(each) for each in known]
    if name in names:
        return name
    guess = "".join(f" Did you mean {close!r}?" for close in difflib.get_close_matches(name, names, n=1))
    raise ConfigurationError(f"{kind!r} is not an optimizer kind.{guess} Use one of: {', '.join(names)}.")
