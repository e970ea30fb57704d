"""Fine-tune a Hugging Face language model on Ray, with a sharded optimizer. It needs `pip install transformers`.

    python examples/launch_finetune.py --model distilbert/distilgpt2 --workers 2

Ctrl-C saves a checkpoint, and the same command goes on from it. With RAY_ADDRESS set it runs on that cluster.
"""

import argparse
import sysconfig
from functools import partial
from pathlib import Path

import lightning as L
import torch
from torch.utils.data import DataLoader

import raygrad

CONTEXT = 64


class LanguageModel(L.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model.train()

    def training_step(self, tokens):
        loss = self.model(tokens, labels=tokens).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=5e-5)


def train(name, text, steps):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    L.seed_everything(0)
    tokens = AutoTokenizer.from_pretrained(name)(text.read_text("utf-8"), return_tensors="pt", verbose=False).input_ids
    trainer = L.Trainer(
        strategy=raygrad.ShardedStrategy(),
        callbacks=[raygrad.GradientMonitor(), raygrad.WeightMonitor(), raygrad.OptimizerMigration()],
        max_steps=steps,
        gradient_clip_val=1.0,
        logger=False,
        enable_checkpointing=False,  # launch saves its own
    )
    model = LanguageModel(AutoModelForCausalLM.from_pretrained(name))
    trainer.fit(model, DataLoader(tokens[0].unfold(0, CONTEXT, CONTEXT), batch_size=2, shuffle=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    parser.add_argument("--text", type=Path, default=Path(sysconfig.get_path("stdlib"), "argparse.py"))
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()

    result = raygrad.launch(
        partial(train, args.model, args.text, args.steps),
        num_workers=args.workers,
        use_gpu=None,  # if there are any
        name="finetune",
        resume=True,
        max_failures=3,
    )
    print(result.run.history()[["step", "loss", "grad_norm"]])
    print("Checkpoint:", result.checkpoint)
