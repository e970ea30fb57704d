"""Every Python sample in the README and the docs runs, given the objects that it leaves to the reader."""

import re
import threading
from pathlib import Path
from unittest import mock

import lightning as L
import pandas
import pytest
import torch
from torch.utils.data import DataLoader

import raygrad
from raygrad.demo.gpt import GPT
from raygrad.migration import registry
from tests.programs import REPOSITORY, wait_for

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
TEXT = torch.randint(256, (8, 9), generator=torch.Generator().manual_seed(0))


class Model(GPT):
    def __init__(self, steps=4):
        super().__init__(width=8, context=8)
        self.steps = steps

    def train_dataloader(self):
        return DataLoader(TEXT, 2)

    def on_train_batch_end(self, *_):
        self.trainer.should_stop = self.global_step >= self.steps


def trainer(*callbacks):
    return L.Trainer(
        callbacks=list(callbacks), max_epochs=-1, logger=False, enable_checkpointing=False, enable_progress_bar=False
    )


def finished_run():
    trainer(monitor := raygrad.GradientMonitor(), raygrad.WeightMonitor()).fit(Model())
    return {"run": monitor.run}


def stepped_optimizer():
    model = Model()
    optimizer = raygrad.DistributedAdam(model.parameters())
    model.loss(TEXT).backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer, "folder": "shards"}


def live_run():
    saved = trainer()
    saved.fit(Model())
    saved.save_checkpoint("last.ckpt")
    model, migration = Model(steps=10**6), raygrad.OptimizerMigration()
    (thread := threading.Thread(target=trainer(migration).fit, args=(model,))).start()
    wait_for(lambda: model.global_step)
    return stepped_optimizer() | {
        "folder": migration.run.folder,
        "Signum": type("Signum", (torch.optim.Optimizer,), {}),
        "afterwards": lambda: (setattr(model, "steps", 0), thread.join()),
    }


def launchable():
    """The training function runs here, and the call of `launch` is checked against its signature."""
    package = mock.Mock(wraps=raygrad, launch=mock.create_autospec(raygrad.launch))
    package.launch.side_effect = lambda train, **_: train() or mock.Mock()
    return {"raygrad": package, "Model": Model, "Data": Model().train_dataloader, "__name__": "__main__"}


GIVEN = {
    "clusters": launchable,
    "migration": live_run,
    "run-folder": finished_run,
    "sharding": stepped_optimizer,
    "statistics": lambda: {"first_shard": torch.ones(2), "second_shard": torch.zeros(3)},
    "views": finished_run,
}


def run_samples(page, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(registry, "_ADAPTERS", dict(registry._ADAPTERS))
        names = {"L": L, "pandas": pandas, "torch": torch, "raygrad": raygrad, "model": Model()}
        names |= GIVEN.get(page.stem, dict)()
        samples = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
        try:
            for sample in samples:
                exec(compile(sample, str(page), "exec"), names)
        finally:
            names.get("afterwards", bool)()
    return len(samples)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_the_samples_run(page, ranks, tmp_path):
    assert ranks(1).run(run_samples, page, tmp_path) == [page.read_text().count("```python")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for target, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text())
    ):
        path = Path(page.parent, target) if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
