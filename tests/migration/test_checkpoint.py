"""Telling a saved optimizer's kind, and converting checkpoint files."""

import argparse

import pytest
import torch

import raygrad
from raygrad import ConfigurationError
from raygrad.cli.main import main
from raygrad.migration.identify import identify
from tests.migration.toys import KINDS, PARAMETERS, Net, assert_same, build, frozen, train, trained


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_is_told_from_its_state_dict(kind, steps):
    assert identify(trained(kind, steps)[1].state_dict()).name == kind


def test_an_old_adam_with_decay_needs_from_kind():
    saved = frozen(trained("adamw", 2)[1])
    for group in saved["param_groups"]:
        del group["decoupled_weight_decay"]
    with pytest.raises(ConfigurationError, match=r"from_kind=.*adam, adamw"):
        identify(saved)
    assert identify(saved, "AdamW").name == "adamw"
    with pytest.raises(ConfigurationError, match="cannot be right"):
        identify(saved, "sgd")


@pytest.mark.parametrize("other", [torch.optim.Adadelta, torch.optim.ASGD, torch.optim.Rprop, torch.optim.LBFGS])
def test_other_optimizers_pass_for_none(other):
    weight = torch.ones(3, requires_grad=True)
    optimizer = other([weight])
    optimizer.step(lambda: (loss := weight.square().sum(), loss.backward())[0])
    with pytest.raises(ConfigurationError, match="register_kind"):
        identify(optimizer.state_dict())


def saved_run(path, kind, **more):
    model = Net()
    optimizer = build(model, kind)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 0.01, 50, cycle_momentum=kind not in ("adafactor", "adagrad")
    )
    train(model, optimizer, range(6), scheduler)
    model.zero_grad()
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    torch.save({name: part.state_dict() for name, part in parts.items()} | {"step": 6} | more, path)
    return parts


@pytest.mark.parametrize(
    ("source", "target"), [*(("adamw", kind) for kind in KINDS), *((kind, "adamw") for kind in KINDS)]
)
def test_a_converted_file_is_what_a_live_migration_would_have_saved(tmp_path, source, target):
    parts = saved_run(path := tmp_path / "run.pt", source)
    original = path.read_bytes()
    written, report = raygrad.convert(path, target)
    live, live_report = raygrad.migrate(parts["optimizer"], target, step=6)
    converted = torch.load(written)
    assert_same((converted["optimizer"], converted["scheduler"]), (live.state_dict(), parts["scheduler"].state_dict()))
    assert (report.lr_after, report.params_migrated) == (live_report.lr_after, PARAMETERS)
    assert path.read_bytes() == original and written.name == f"run-{target}.pt"


def test_what_the_file_cannot_rescale_is_noted(tmp_path):
    parts = saved_run(path := tmp_path / "run.pt", "adamw", own_schedule={"peak": 1e-3, "last_epoch": 6})
    (note,) = [note for note in raygrad.convert(path, "lion")[1].notes if "scheduler" in note]
    assert "peak is a rate, multiply it by 0.2" in note
    torch.save(parts["optimizer"].state_dict(), path := tmp_path / "optimizer.pt")
    assert "not in this file: multiply its rates by 0.2" in str(raygrad.convert(path, "lion")[1])


def test_a_frozen_parameter_gets_no_state(tmp_path):
    model = Net()
    model.embed.requires_grad_(False)
    train(model, optimizer := build(model, "adamw"), range(2))
    torch.save(optimizer.state_dict(), path := tmp_path / "optimizer.pt")
    assert len(torch.load(raygrad.convert(path, "adagrad")[0])["state"]) == PARAMETERS - 1


def test_the_command_writes_a_new_file_and_never_overwrites(tmp_path, capsys):
    saved_run(path := tmp_path / "my run.pt", "adamw", arguments=argparse.Namespace())
    command = ["convert", str(path), "--to", "Lion", "--lr", "3e-4", "--options.betas=[0.95, 0.98]"]
    with pytest.raises(SystemExit, match="--trust"):
        main(command)
    main([*command, "--trust=true", "--dry_run=true"])
    assert "dry run" in capsys.readouterr().out and list(tmp_path.iterdir()) == [path]
    main([*command, "--trust=true"])
    assert "adamw to lion: committed" in capsys.readouterr().out
    group = torch.load(tmp_path / "my run-lion.pt", weights_only=False)["optimizer"]["param_groups"][0]
    assert (group["lr"], group["betas"]) == (pytest.approx(3e-4), (0.95, 0.98))
    with pytest.raises(SystemExit, match="never overwrites"):
        main([*command, "--trust=true"])


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "no checkpoint"), (b"", "cannot be read"), (b"some text", "cannot be read"), ({}, "holds the state of 0")],
)
def test_a_file_that_is_no_checkpoint_is_refused(tmp_path, content, message):
    path = tmp_path / "file.ckpt"
    if content is not None:
        path.write_bytes(content) if isinstance(content, bytes) else torch.save(content, path)
    with pytest.raises(ConfigurationError, match=message):
        raygrad.convert(path, "lion")
