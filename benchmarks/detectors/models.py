"""Three small models of different make, each with a stream of batches."""

import functools
import re
import zlib

import torch
import torch.nn.functional as F
from torch import nn

from raygrad.demo.gpt import GPT
from raygrad.demo.text import passages

WORDS = 2000


@functools.cache
def _text():
    return passages(33)


@functools.cache
def _words():
    source = bytes(_text()[:40_000].flatten().tolist())
    return torch.tensor([zlib.crc32(word) % WORDS for word in re.findall(rb"\w+|\S", source)]).unfold(0, 5, 1)


def _draw(rows, count, generator):
    return rows[torch.randint(len(rows), (count,), generator=generator)]


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.gpt = GPT(layers=2, width=32, heads=2, context=32)

    def batch(self, generator):
        text = _draw(_text(), 8, generator)
        return text[:, :-1], text[:, 1:].flatten()

    def forward(self, text):
        return self.gpt(text).flatten(0, 1)


class ConvNet(nn.Sequential):
    """Tells ten fixed patterns apart under shifts and noise."""

    def __init__(self):
        def stage(inputs, outputs):
            return nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU())

        super().__init__(stage(1, 8), stage(8, 16), stage(16, 16), nn.Flatten(), nn.Linear(64, 10))
        self.patterns = F.avg_pool2d(torch.randn(10, 1, 14, 14), 3, 1) * 3

    def batch(self, generator):
        labels = torch.randint(10, (32,), generator=generator)
        shift = torch.randint(-1, 2, (2,), generator=generator).tolist()
        images = self.patterns[labels].roll(shift, (2, 3))
        return images + 1.5 * torch.randn(images.shape, generator=generator), labels


class Embeddings(nn.Module):
    """Guesses the class of a word from the four before it. Over nine tenths of its weights are embeddings."""

    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(WORDS, 12) for _ in range(4))
        self.mlp = nn.Sequential(nn.Linear(48, 64), nn.ReLU(), nn.Linear(64, 64))

    def batch(self, generator):
        words = _draw(_words(), 64, generator)
        return words[:, :4], words[:, 4] % 64

    def forward(self, words):
        return self.mlp(torch.cat([table(words[:, index]) for index, table in enumerate(self.tables)], dim=1))


MODELS = {"transformer": Transformer, "conv net": ConvNet, "embeddings": Embeddings}
