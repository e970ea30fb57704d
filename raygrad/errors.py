"""The errors that raygrad raises on purpose."""

from typing import Any


class RaygradError(Exception):
    """The base of all of raygrad's own errors."""


class ConfigurationError(RaygradError, ValueError):
    """An argument or a setup that cannot work. The message says what to do instead."""


class CollectiveError(RaygradError, RuntimeError):
    """A call that needs every rank was not made on every rank."""


class RunFolderError(RaygradError):
    """A run folder is missing, damaged or of a newer format."""


class NotRecordedError(RaygradError, LookupError):
    """The run holds no figures for what was asked."""


class LaunchError(RaygradError, RuntimeError):
    """The workers could not be started, or one of them failed."""


class MigrationError(RaygradError, RuntimeError):
    """A migration did not happen, and the optimizer is as it was. `report` is the aborted MigrationReport, if any."""

    def __init__(self, message: str, report: Any = None) -> None:
        super().__init__(message)
        self.report = report


class UnmeasurableError(RaygradError, TypeError):
    """What was given to be measured is not a tensor whose values can be read here."""


class TrainingStopped(RaygradError, RuntimeError):
    """SpikeGuard could not keep the run healthy. `checkpoint` is the path of the one that it saved first."""

    def __init__(self, message: str, checkpoint: str | None = None) -> None:
        super().__init__(message)
        self.checkpoint = checkpoint


class GradientCheckError(RaygradError, RuntimeError):
    """GradientCheck ended a fit. `result` is the GradientCheckResult that made it."""

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result
