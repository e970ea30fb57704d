"""raygrad check."""

import os
import sys

import pytest

from raygrad.cli.main import main
from tests.callbacks.toy import Toy, batches
from tests.checking.planted import Custom, Model
from tests.programs import REPOSITORY


class Planted(Toy):
    def __init__(self, fault: str | None = None, manual: bool = False):
        super().__init__(net=lambda: Model(Custom(fault, "weight")))
        self.automatic_optimization = not manual

    def train_dataloader(self):
        return batches(2)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", ["raygrad"])
    monkeypatch.setattr("os.environ", dict(os.environ))  # seed_everything writes there


def test_the_gpt_config_passes_and_nothing_is_written(tmp_path, capsys):
    main(["check", str(REPOSITORY / "configs/gpt.yaml"), "--model.layers=1", "--model.width=8", "--data.batch_size=2"])
    assert capsys.readouterr().out.startswith("Gradient check passed: 17 checked in float64")
    assert list(tmp_path.iterdir()) == []


CONFIG = """\
seed_everything: 0
model: {class_path: tests.cli.test_check.Planted}
trainer: {devices: 4, strategy: ddp, max_epochs: 1}
"""


@pytest.mark.parametrize(
    ("override", "code", "words"),
    [("--model.fault=factor", 1, "net.blocks.1.middle (Custom)"), ("--model.manual=true", 3, "UNDETERMINED")],
)
def test_it_exits_non_zero_unless_it_passes(override, code, words, tmp_path, capsys):
    (tmp_path / "config.yaml").write_text(CONFIG)
    with pytest.raises(SystemExit) as exit_:
        main(["check", "config.yaml", override])
    assert (exit_.value.code, words in capsys.readouterr().out) == (code, True)


def test_the_configs_callback_gives_the_options(tmp_path, capsys):
    callback = "{class_path: raygrad.GradientCheck, init_args: {config: {ignore: ['*.1.middle.*']}}}"
    (tmp_path / "config.yaml").write_text(CONFIG.replace("max_epochs: 1", f"callbacks: [{callback}]"))
    main(["check", "config.yaml", "--model.fault=factor"])
    assert "passed: 17 checked" in capsys.readouterr().out


def test_its_help_is_its_own(capsys):
    main(["check", "--help"])
    assert capsys.readouterr().out.startswith("usage: raygrad check CONFIG")
