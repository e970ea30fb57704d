"""GradientMonitor and WeightMonitor."""

from collections.abc import Callable
from typing import Any, override

from lightning.pytorch import LightningModule, Trainer

from raygrad import arguments
from raygrad.callbacks.base import RunCallback
from raygrad.callbacks.recorder import Recorder
from raygrad.callbacks.recording import GradientOptions, WeightOptions
from raygrad.callbacks.replay import Replay
from raygrad.errors import ConfigurationError
from raygrad.health.alert import Alert


class Monitor(RunCallback):
    def __init__(self, on_alert: Callable[[Alert], object] | None, log_layers: bool) -> None:
        super().__init__()
        self._on_alert = arguments.function("on_alert", on_alert, "an Alert")
        self._log_layers = log_layers

    def _join(self, trainer: Trainer, pl_module: LightningModule) -> Recorder:
        if sum(isinstance(callback, type(self)) for callback in trainer.callbacks) > 1:  # type: ignore[attr-defined]
            raise ConfigurationError(f"The Trainer has two of {type(self).__name__}. One sees everything: remove one.")
        super().setup(trainer, pl_module, "fit")
        self.session.configure(monitored=True, **({"log_layers": True} if self._log_layers else {}))
        if self._on_alert and self._on_alert not in self.session.announcer.handlers:
            self.session.announcer.handlers.append(self._on_alert)
        return Recorder.added_to(trainer)


class GradientMonitor(Monitor):
    """Measures every gradient on every step, on each rank before averaging and after, and raises alerts.

        monitor = raygrad.GradientMonitor()
        L.Trainer(callbacks=[monitor]).fit(model)
        print(monitor.run.gradients("blocks.3", rank=1))

    Args:
        explosion_threshold: A norm above this is an explosion. By default each series is judged by its recent level.
        vanishing_threshold: A norm below this has vanished.
        on_alert: Called on rank 0 with each of the run's alerts, on a background thread.
        sample_ids: Takes a batch and returns its samples' ids, which alerts then carry.
        replay_nonfinite: Run a batch whose loss is not finite again, to name the first module that failed. This costs
            a host sync and a collective on every batch, and needs automatic optimization.
        histogram_interval: Steps between histograms, or None for none.
        batch_size: Samples in one rank's batch, for the noise scale. By default the first dimension of its tensors.
        silence_timeout: Seconds without progress before a `silent_rank` alert.
        log_layers: Also send each parameter's norms to the Trainer's loggers.
    """

    def __init__(
        self,
        *,
        explosion_threshold: float | None = None,
        vanishing_threshold: float = 1e-7,
        on_alert: Callable[[Alert], object] | None = None,
        sample_ids: Callable[[Any], Any] | None = None,
        replay_nonfinite: bool = False,
        histogram_interval: int | None = 500,
        batch_size: int | None = None,
        silence_timeout: float = 120.0,
        log_layers: bool = False,
    ) -> None:
        super().__init__(on_alert, log_layers)
        vanishing = arguments.number("vanishing_threshold", vanishing_threshold, least=0)
        explosion = explosion_threshold
        self._settings = {
            "vanishing_threshold": vanishing,
            "explosion_threshold": None
            if explosion is None
            else arguments.number("explosion_threshold", explosion, above=vanishing),
            "silence_timeout": arguments.number("silence_timeout", silence_timeout, least=1),
        }
        self._options = GradientOptions(
            arguments.count("histogram_interval", histogram_interval),
            arguments.function("sample_ids", sample_ids, "a batch"),
            arguments.count("batch_size", batch_size),
        )
        self._replay_nonfinite = replay_nonfinite

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        if self._replay_nonfinite and not pl_module.automatic_optimization:
            raise ConfigurationError(
                "replay_nonfinite=True cannot work under manual optimization, where running training_step again "
                "would step the optimizer again. Leave it out."
            )
        recorder = self._join(trainer, pl_module)
        recorder.gradients = self._options
        if self._replay_nonfinite:
            recorder.replay = Replay.added_to(trainer)
            recorder.replay.enabled = True
        self.session.configure(**self._settings)


class WeightMonitor(Monitor):
    """Measures every parameter after every step, on each rank, and alerts when replicas differ.

    Args:
        update_interval: Steps between measurements of the update-to-weight ratio, or None for none. For the length of
            such a step each rank holds a copy of its 1/W share of the weights.
        histogram_interval: Steps between histograms, or None for none.
        on_alert: Called on rank 0 with each of the run's alerts, on a background thread.
        log_layers: Also send each parameter's norms to the Trainer's loggers.
    """

    def __init__(
        self,
        *,
        update_interval: int | None = 50,
        histogram_interval: int | None = 500,
        on_alert: Callable[[Alert], object] | None = None,
        log_layers: bool = False,
    ) -> None:
        super().__init__(on_alert, log_layers)
        self._options = WeightOptions(
            arguments.count("update_interval", update_interval),
            arguments.count("histogram_interval", histogram_interval),
        )

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._join(trainer, pl_module).weights = self._options
