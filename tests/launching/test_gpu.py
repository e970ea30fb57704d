from functools import partial

import pytest
import torch

import raygrad
from tests.launching import job

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_a_gpu_worker_resumes_to_the_weights_of_an_unbroken_run(tmp_path):
    train = partial(job.weights, schedule={8: "lion"}, accelerator="gpu")
    options = {"num_workers": 1, "use_gpu": True, "storage_path": tmp_path, "name": "run", "checkpoint_steps": 5}
    raygrad.launch(partial(train, max_steps=5), **options)
    resumed = raygrad.launch(partial(train, max_steps=12), resume=True, **options)
    assert resumed.value == raygrad.launch(partial(train, max_steps=12), **options | {"name": "unbroken"}).value
    assert resumed.run.history()["attempt"].tolist() == [0] * 5 + [1] * 7
    assert [report.status for report in resumed.run.migrations()] == ["committed"]
