"""raygrad fit, and the configs that come with it."""

import sys
from types import SimpleNamespace
from unittest import mock

import lightning as L
import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningCLI

import raygrad
from raygrad.cli import fit_config
from raygrad.demo.gpt import GPT
from raygrad.demo.text import PythonSource
from tests.programs import REPOSITORY, run

CONFIGS = REPOSITORY / "configs"
CLEAN = """\
model:
  class_path: raygrad.demo.gpt.GPT
optimizer:
  class_path: torch.optim.AdamW
  init_args:
    lr: 0.0003
launch:
  num_workers: 2
  storage_path: mes données
"""
MISTYPED_SCHEDULE = "trainer: {callbacks: [{class_path: raygrad.OptimizerMigration, init_args: {schedule: {9: lino}}}]}"


def read(content, folder, *overrides):
    (path := folder / "ma config é.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
    return fit_config.read([str(path), *overrides])


def built(job):
    """What a worker would fit."""
    with mock.patch.object(L.Trainer, "fit", autospec=True) as fit:
        job.script.fit(job.config)
    return SimpleNamespace(trainer=fit.call_args.args[0], **fit.call_args.kwargs)


def test_a_config_reads_the_same_however_it_was_saved_or_typed(tmp_path):
    typed = CLEAN.replace("0.0003", "3e-4").replace("torch.optim.AdamW", "adamw").replace("\n", "\r\n")
    nested = "fit:\n" + "".join(f"  {line}\n" for line in CLEAN.replace("torch.optim.", "").splitlines())
    clean = read(CLEAN, tmp_path)
    assert (clean.config.optimizer.init_args.lr, clean.launch["storage_path"]) == (3e-4, "mes données")
    for content in typed.encode("utf-8-sig"), typed.encode("utf-16"), nested, clean.text:
        assert read(content, tmp_path).text == clean.text


@pytest.mark.parametrize(
    ("content", "overrides", "words"),
    [
        (CLEAN + "  max_failure: 1\n", [], r"(?s)ma config é\.yaml.*max_failure"),
        (CLEAN.replace("0.0003", "fast"), [], r"(?s)ma config é\.yaml.*lr"),
        (CLEAN, ["--trainer.max_steps=many"], r"(?s)the command line.*max_steps"),
        (CLEAN + MISTYPED_SCHEDULE, [], r"(?s)ma config é\.yaml.*lino"),
        ("model: [", [], r"ma config é\.yaml cannot be read"),
    ],
    ids=["key", "type", "override", "schedule", "syntax"],
)
def test_a_mistake_is_named_with_its_file(content, overrides, words, tmp_path):
    with pytest.raises(raygrad.ConfigurationError, match=words):
        read(content, tmp_path, *overrides)


def test_secrets_reach_the_workers_but_not_the_saved_config(tmp_path):
    job = read(CLEAN + "  name: '1e3'\n  env: {HF_TOKEN: hush, TOKENIZERS_PARALLELISM: false}\n", tmp_path)
    assert (job.launch["name"], job.launch["env"]["HF_TOKEN"]) == ("1e3", "hush")
    assert "hush" not in job.text


@pytest.mark.parametrize(("devices", "workers"), [("'0,1,2'", 6), ("-1", 8), ("auto", 8)])
def test_devices_are_counted_as_lightning_does(devices, workers, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    content = f"model: raygrad.demo.gpt.GPT\ntrainer: {{accelerator: gpu, num_nodes: 2, devices: {devices}}}"
    assert read(content, tmp_path).launch["num_workers"] == workers


def test_the_config_and_not_the_checkpoint_gives_the_models_settings(tmp_path):
    torch.save({"hyper_parameters": {"lr": 0.5}}, path := tmp_path / "old.ckpt")
    fitted = built(read(CLEAN, tmp_path, "--model.lr=0.25", f"--ckpt_path={path}"))
    assert (fitted.model.lr, str(fitted.ckpt_path)) == (0.25, str(path))


def test_the_gpu_configs_build_a_trainer_and_ask_for_gpus():
    small = ["--model.layers=1", "--model.width=12"]
    job = fit_config.read([str(CONFIGS / "gpu_node.yaml"), str(CONFIGS / "cluster.yaml"), *small])
    assert (job.launch["num_workers"], job.launch["use_gpu"]) == ((16, 32), True)
    [optimizer], [scheduler] = built(job).model.configure_optimizers()
    assert (type(optimizer), optimizer.defaults["lr"], scheduler.T_max) == (torch.optim.AdamW, 3e-4, 10)


def test_a_config_for_a_script_with_classes_and_ddp_needs_only_the_launch_section(tmp_path):
    ddp = "{class_path: DDPStrategy, init_args: {timeout: '0:01:00'}, dict_kwargs: {find_unused_parameters: true}}"
    old = f"model: {{layers: 1}}\ntrainer: {{accelerator: gpu, devices: 4, num_nodes: 2, strategy: {ddp}}}\n"
    job = read(old + "launch: {model_class: raygrad.demo.gpt.GPT}", tmp_path)
    assert (job.launch["num_workers"], job.launch["use_gpu"]) == (8, True)
    cli = built(job)
    assert len(cli.model.blocks) == 1
    assert isinstance(cli.trainer.strategy, raygrad.ShardedStrategy)
    assert cli.trainer.strategy._ddp_kwargs["find_unused_parameters"]


class OwnCLI(LightningCLI):
    def __init__(self, **options):
        super().__init__(GPT, PythonSource, trainer_defaults={"max_steps": 7}, save_config_callback=None, **options)

    def add_arguments_to_parser(self, parser):
        parser.add_argument("--depth", type=int)
        parser.add_lightning_class_args(raygrad.GradientMonitor, "watch")
        parser.link_arguments("data.context", "model.context")

    def before_instantiate_classes(self):
        self.config.fit.model.layers = self.config.fit.depth

    def before_fit(self):
        self.model.saw_context = self.config.fit.model.context


def test_a_subclass_of_lightning_cli_keeps_its_arguments_links_and_hooks(tmp_path):
    old = "depth: 2\ndata: {context: 24}\nwatch: {silence_timeout: 9}\n"
    job = read(old + f"launch: {{cli_class: {__name__}.OwnCLI}}", tmp_path)
    cli = built(job)
    assert (len(cli.model.blocks), cli.model.saw_context, cli.trainer.max_steps) == (2, 24, 7)
    assert sum(isinstance(callback, raygrad.GradientMonitor) for callback in cli.trainer.callbacks) == 1
    assert read(job.text, tmp_path).text == job.text


class Deeper(GPT):
    pass


def test_a_script_in_subclass_mode_finds_a_class_by_its_short_name(tmp_path):
    old = "model: {class_path: Deeper, init_args: {layers: 1}}\n"
    assert type(built(read(old + "launch: {model_class: raygrad.demo.gpt.GPT}", tmp_path)).model) is Deeper


def test_the_laptop_config_trains_a_users_own_module_and_migrates(tmp_path):
    (tmp_path / "mine.py").write_text("from raygrad.demo.gpt import GPT\nclass Mine(GPT): pass\n")
    configs = CONFIGS / "gpt.yaml", CONFIGS / "migration.yaml"
    overrides = "--model=mine.Mine", "--model.layers=1", "--trainer.max_steps=30", "--optimizer=adamw"
    output = run(sys.executable, "-P", "-m", "raygrad", "fit", *configs, *overrides, cwd=tmp_path)
    found = raygrad.Run.open(tmp_path)
    assert len(found.history()) == 30
    assert [(each.from_kind, each.to_kind, each.step) for each in found.migrations()] == [("adamw", "muon", 20)]
    saved = yaml.safe_load((found.folder / "config.yaml").read_text())
    assert (saved["model"]["class_path"], saved["trainer"]["max_steps"]) == ("mine.Mine", 30)
    assert str(found.folder / "checkpoints/step-00000030.ckpt") in output
    assert output.count("Epoch 0") == 1, "one progress bar"
