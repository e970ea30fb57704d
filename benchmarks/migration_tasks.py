"""The three tasks on which bench_migration_quality switches optimizers. Running this module lists them."""

import dataclasses
import sysconfig
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

USUAL_RATES = {
    "adamw": 2e-3,
    "adam": 2e-3,
    "sgd": 0.1,
    "lion": 3e-4,
    "rmsprop": 1e-3,
    "adagrad": 1e-2,
    "adafactor": 1e-2,
    "muon": 2e-3,
    "nadam": 2e-3,
    "radam": 2e-3,
    "adamax": 2e-3,
}


@dataclasses.dataclass
class Task:
    model: Callable[[], nn.Module]
    batch: Callable[[torch.Generator], tuple]
    validation: tuple
    steps_before: int
    usual_rates: dict
    looks: tuple = (1, 2, 4, 7, 11, 16, 24, 40, 60, 80, 100, 112, 116, 120)
    """Steps after the switch at which the validation loss is taken. The last three give the final loss."""


def library_text():
    """The first 400 kB of Python's own library, in ASCII."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    return b"".join(file.read_bytes() for file in files)[:400_000].decode("ascii", "ignore")


def text_task(tokens, model, context, batch, validation, steps_before, usual_rates):
    windows = tokens[: len(tokens) // (context + 1) * (context + 1)].view(-1, context + 1)
    windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]
    held_out, train = windows[:validation], windows[validation:]

    def draw(generator):
        rows = train[torch.randint(len(train), (batch,), generator=generator)]
        return rows[:, :-1], rows[:, 1:]

    return Task(model, draw, (held_out[:, :-1], held_out[:, 1:]), steps_before, usual_rates)


class SmallGPT(nn.Module):
    def __init__(self, width=48, layers=2, context=32):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(128, width), nn.Embedding(context, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 2, 4 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 128, bias=False)
        self.mask = nn.Transformer.generate_square_subsequent_mask(context)
        for parameter in self.parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.05)

    def forward(self, tokens):
        hidden = self.tokens(tokens) + self.positions.weight
        for block in self.blocks:
            hidden = block(hidden, self.mask, is_causal=True)
        return self.head(self.norm(hidden))


def gpt():
    """A 2-layer, 48-wide character GPT on Python's library."""
    return text_task(torch.tensor(list(library_text().encode())), SmallGPT, 32, 16, 96, 400, USUAL_RATES)


def conv():
    """Two convolutions and two linear layers on scikit-learn's handwritten digits, shifted and with noise added."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = (
        F.pad(torch.tensor(digits.images, dtype=torch.float32) / 16, (2, 2, 2, 2)).unfold(1, 10, 1).unfold(2, 10, 1)
    )
    labels = torch.tensor(digits.target)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))

    def draw(generator, pool=order[400:], count=96):
        chosen = pool[torch.randint(len(pool), (count,), generator=generator)]
        down, right = torch.randint(3, (2, count), generator=generator)
        shifted = images[chosen, down, right].unsqueeze(1)
        return shifted + 0.5 * torch.randn(shifted.shape, generator=generator), labels[chosen]

    def model():
        return nn.Sequential(
            *(nn.Conv2d(1, 8, 3), nn.GroupNorm(2, 8), nn.ReLU()),
            *(nn.Conv2d(8, 16, 3, stride=2, padding=1), nn.GroupNorm(2, 16), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, 10)),
        )

    validation = draw(torch.Generator().manual_seed(0), order[:400], 1500)
    return Task(model, draw, validation, 150, USUAL_RATES | {"sgd": 0.03})


class Logits(nn.Module):
    def __init__(self, language_model):
        super().__init__()
        self.language_model = language_model

    def forward(self, tokens):
        with torch.autocast("cpu", torch.bfloat16):
            return self.language_model(tokens, use_cache=False).logits.float()


def distilgpt2():
    """Fine-tuning the last two blocks of distilgpt2 (downloaded) on Python's library, in mixed precision."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    tokens = torch.tensor(AutoTokenizer.from_pretrained(name)(library_text(), verbose=False).input_ids)
    vocabulary, tokens = tokens.unique(return_inverse=True)  # the other tokens' logits would cost most of a step

    def model():
        pretrained = AutoModelForCausalLM.from_pretrained(name).eval().requires_grad_(False)
        embedding = pretrained.get_input_embeddings()
        embedding.weight.data = embedding.weight[vocabulary]
        pretrained.transformer.h[-2:].requires_grad_(True)
        return Logits(pretrained)

    task = text_task(tokens, model, 32, 2, 16, 40, {"adamw": 5e-5, "lion": 1e-5, "sgd": 1e-3})
    return dataclasses.replace(task, looks=(1, 2, 4, 7, 11, 16, 24, 40, 80, 112, 116, 120))


TASKS = {task.__name__: task for task in (gpt, conv, distilgpt2)}

if __name__ == "__main__":
    for name, task in TASKS.items():
        print(f"{name}: {task.__doc__}")
