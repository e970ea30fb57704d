"""The errors that raygrad raises on purpose."""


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
