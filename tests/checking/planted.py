"""A model with one custom layer, whose backward pass can be wrong in a named way."""

import numpy as np
import torch
from torch import nn

WIDTH = 8
FAULTS = ("sign", "factor", "missing term", "transpose", "one row", "detach")


class Mix(torch.autograd.Function):
    """y = h * sigmoid(h), with h = x @ weight.T. `fault` is in the gradient of `target`."""

    @staticmethod
    def forward(ctx, x, weight, fault, target):
        ctx.save_for_backward(x, weight)
        ctx.fault, ctx.target = fault, target
        return nn.functional.silu(x @ weight.T)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        hidden = x @ weight.T
        gate = hidden.sigmoid()

        def gradient(target):
            fault = ctx.fault if target == ctx.target else None
            inner = grad * (gate if fault == "missing term" else gate + hidden * gate * (1 - gate))
            if target == "input":
                found = inner @ (weight.T if fault == "transpose" else weight)
            else:
                found = x.T @ inner if fault == "transpose" else inner.T @ x
            if fault == "one row":
                found[1] = found[0]
            return found * {"sign": -1, "factor": 1.01}.get(fault, 1)

        return gradient("input"), gradient("weight"), None, None


def mix(x, weight, fault=None, target="input"):
    if fault == "detach":
        x, weight = (x.detach(), weight) if target == "input" else (x, weight.detach())
    return Mix.apply(x, weight, fault, target)


class Custom(nn.Module):
    def __init__(self, fault=None, target="input", width=WIDTH):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(width, width) / width**0.5)
        self.fault, self.target = fault, target

    def forward(self, x):
        return mix(x, self.weight, self.fault, self.target)


class Block(nn.Module):
    def __init__(self, middle, width=WIDTH):
        super().__init__()
        self.norm, self.middle, self.out = nn.LayerNorm(width), middle, nn.Linear(width, width)

    def forward(self, x):
        return x + self.out(self.middle(self.norm(x)))


class Model(nn.Module):
    """Has dropout, batch norm, a kink and tied weights. `middle` goes to blocks.1.middle."""

    def __init__(self, middle=None, width=WIDTH):
        super().__init__()
        self.embed, self.head = nn.Embedding(24, width), nn.Linear(width, 24)
        self.head.weight = self.embed.weight
        last = nn.Sequential(nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.2))
        middles = (Custom(width=width), middle or Custom(width=width), last)
        self.blocks = nn.Sequential(*(Block(one, width) for one in middles))

    def forward(self, batch):
        return nn.functional.cross_entropy(self.head(self.blocks(self.embed(batch["x"]))), batch["y"])


def loss_on_a_batch():
    batch = {"x": torch.randint(24, (16,)), "y": torch.randint(24, (16,))}
    return lambda model: model(batch)


class OnlyIn(nn.Module):
    """Stands for a kernel that takes only one dtype: it looks at the memory itself."""

    def __init__(self, dtype, inner):
        super().__init__()
        self.itemsize, self.inner = dtype.itemsize, inner

    def forward(self, x):
        if x.element_size() != self.itemsize:
            raise RuntimeError("unsupported dtype")
        return self.inner(x)


class CoarseInside(torch.autograd.Function):
    """tanh, as a kernel that takes any dtype and computes in float32."""

    @staticmethod
    def forward(ctx, x, factor):
        y = x.new_tensor(np.tanh(x.detach().numpy().astype("float32")))
        ctx.save_for_backward(y)
        ctx.factor = factor
        return y

    @staticmethod
    def backward(ctx, grad):
        return grad * (1 - ctx.saved_tensors[0] ** 2) * ctx.factor, None


class SquaredError(torch.autograd.Function):
    """Gives its target no gradient. If `is_deaf`, it ignores the gradient that reaches it."""

    @staticmethod
    def forward(ctx, x, target, is_deaf=False):
        ctx.save_for_backward(x - target)
        ctx.is_deaf = is_deaf
        return (x - target).square().sum()

    @staticmethod
    def backward(ctx, grad):
        return 2 * ctx.saved_tensors[0] * (1 if ctx.is_deaf else grad), None, None


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def kinky(middle):
    """A deep ReLU network, with `middle` at "3", and its loss. Any step that float32 can resolve crosses kinks."""
    blocks = [(nn.Conv2d(16 if n else 3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()) for n in range(4)]
    layers = [*blocks[0], middle, *(layer for block in blocks[1:] for layer in block)]
    images, labels = torch.randn(8, 3, 16, 16), torch.randint(10, (8,))
    module = nn.Sequential(*layers, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(1024, 10))
    return module, lambda module: nn.functional.cross_entropy(module(images), labels)
