import os
import runpy
import sys

import tokenizers
import torch
import transformers

import raygrad
from tests.programs import REPOSITORY, run


def test_the_monitor_example_finds_its_wrong_label(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())  # seed_everything leaves its seed there
    runpy.run_path(str(REPOSITORY / "examples/monitor.py"), run_name="__main__")
    assert "('explosion', 150)" in capsys.readouterr().out


def test_a_hugging_face_model_is_fine_tuned(tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "self": 1, "def": 2}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "tiny")
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=8, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "tiny")

    example = sys.executable, REPOSITORY / "examples/launch_finetune.py"
    run("env", "-u", "PYTHONPATH", *example, "--model=tiny", "--steps=30", "--workers=1", cwd=tmp_path)
    loss = raygrad.Run.open(tmp_path).history()["loss"]
    assert len(loss) == 30
    assert loss.tail(5).mean() < loss.head(5).mean()
