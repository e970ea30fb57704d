import pytest
import torch

import raygrad
from raygrad.callbacks.recording import Recording
from raygrad.probes.tap import Tap
from tests.callbacks import toy

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def forbidding_sync(method):
    def wrapped(*args, **kwargs):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return method(*args, **kwargs)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    return wrapped


class KeepsNorms(toy.Toy):
    def __init__(self, **options):
        super().__init__(**options)
        self.norms = []

    def on_after_backward(self):
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        self.norms.append(toy.norm(one.grad for one in self.parameters()) / (scaler.get_scale() if scaler else 1))


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("clips", [{}, {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"}])
def test_the_monitors_are_right_and_never_wait_for_the_gpu(precision, clips, monkeypatch, tmp_path):
    for owner, names in [
        (Recording, ("start_batch", "start_backward", "end_backward", "start_step", "_take_clipped", "end_batch")),
        (Tap, ("_on_gradient", "_end")),
    ]:
        for name in names:
            monkeypatch.setattr(owner, name, forbidding_sync(getattr(owner, name)))
    module, monitor = KeepsNorms(fused=not clips), raygrad.GradientMonitor(sample_ids=lambda batch: batch["id"])
    trainer = toy.trainer(
        tmp_path, accelerator="gpu", precision=precision, callbacks=[monitor, raygrad.WeightMonitor()], **clips
    )
    with toy.said() as messages:
        trainer.fit(module, toy.batches(10))
    assert messages == []
    assert list(monitor.run.gradients().norm_history) == pytest.approx(module.norms, rel=1e-5)
    toy.assert_describes(monitor.run.weights(), module.parameters())
    assert (monitor.run.history("rank")["compute_seconds"] > 0).all()
