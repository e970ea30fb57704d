"""torch.nn's common layers, each between a layer before it and a loss."""

import torch
from torch import nn
from torch.nn.utils import parametrizations

from tests.device import DEVICE

ACTIVATIONS = "ReLU ReLU6 LeakyReLU PReLU RReLU ELU SELU CELU GELU SiLU Mish Tanh Sigmoid Softplus Softsign Hardtanh"
ACTIVATIONS += " Hardswish Hardsigmoid Hardshrink Softshrink Tanhshrink LogSigmoid GLU"


def encoder():
    return nn.TransformerEncoderLayer(6, 2, 12, batch_first=True)


# name: (a function that builds it, the input's shape, how many times it takes that input)
LAYERS = {name: (getattr(nn, name), (5, 6), 1) for name in ACTIVATIONS.split()} | {
    "ReLU in place": (lambda: nn.ReLU(inplace=True), (5, 6), 1),
    "Softmax": (lambda: nn.Softmax(-1), (5, 6), 1),
    "LogSoftmax": (lambda: nn.LogSoftmax(-1), (5, 6), 1),
    "Linear": (lambda: nn.Linear(6, 4), (5, 6), 1),
    "Bilinear": (lambda: nn.Bilinear(6, 6, 3), (5, 6), 2),
    "Conv1d": (lambda: nn.Conv1d(4, 4, 3, groups=2, padding="same", padding_mode="reflect"), (2, 4, 6), 1),
    "Conv2d": (lambda: nn.Conv2d(3, 4, 3, stride=2), (2, 3, 6, 6), 1),
    "Conv3d": (lambda: nn.Conv3d(2, 2, 2), (2, 2, 3, 3, 6), 1),
    "ConvTranspose2d": (lambda: nn.ConvTranspose2d(3, 2, 3, 2), (2, 3, 4, 6), 1),
    "MaxPool2d": (lambda: nn.Sequential(nn.ReLU(), nn.MaxPool2d(2)), (2, 3, 6, 6), 1),
    "AvgPool2d": (lambda: nn.AvgPool2d(2), (2, 3, 6, 6), 1),
    "AdaptiveMaxPool1d": (lambda: nn.AdaptiveMaxPool1d(2), (2, 3, 6), 1),
    "Upsample": (lambda: nn.Upsample(scale_factor=2, mode="bilinear"), (2, 2, 3, 6), 1),
    "BatchNorm1d": (lambda: nn.BatchNorm1d(6, momentum=None), (5, 6), 1),
    "BatchNorm2d": (lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU()), (4, 3, 6, 6), 1),
    "BatchNorm in eval": (lambda: nn.BatchNorm1d(6).eval(), (5, 6), 1),
    "InstanceNorm1d": (lambda: nn.InstanceNorm1d(3, affine=True, track_running_stats=True), (2, 3, 6), 1),
    "GroupNorm": (lambda: nn.GroupNorm(2, 4), (2, 4, 6), 1),
    "LayerNorm": (lambda: nn.LayerNorm(6), (5, 6), 1),
    "RMSNorm": (lambda: nn.RMSNorm(6), (5, 6), 1),
    "LocalResponseNorm": (lambda: nn.LocalResponseNorm(2), (2, 4, 6), 1),
    "Dropout": (nn.Dropout, (5, 6), 1),
    "Dropout2d": (lambda: nn.Dropout2d(0.2), (3, 4, 2, 6), 1),
    "AlphaDropout": (nn.AlphaDropout, (5, 6), 1),
    "RNN": (lambda: nn.RNN(6, 4, nonlinearity="relu"), (4, 3, 6), 1),
    "LSTM": (lambda: nn.LSTM(6, 4, 2, dropout=0.2, bidirectional=True), (4, 2, 6), 1),
    "GRU": (lambda: nn.GRU(6, 4), (4, 2, 6), 1),
    "LSTMCell": (lambda: nn.LSTMCell(6, 4), (5, 6), 1),
    "MultiheadAttention": (lambda: nn.MultiheadAttention(6, 2, dropout=0.1), (4, 2, 6), 3),
    "TransformerEncoderLayer": (encoder, (2, 4, 6), 1),
    "TransformerEncoderLayer in eval": (lambda: encoder().eval(), (2, 4, 6), 1),
    "TransformerDecoderLayer": (lambda: nn.TransformerDecoderLayer(6, 2, 12), (4, 2, 6), 2),
    "Embedding": (lambda: nn.Embedding(5, 6, padding_idx=0), (4, 5), 0),
    "sparse Embedding": (lambda: nn.Embedding(5, 6, sparse=True), (4, 5), 0),
    "EmbeddingBag": (lambda: nn.EmbeddingBag(5, 6, padding_idx=1), (4, 5), 0),
    "weight_norm": (lambda: parametrizations.weight_norm(nn.Linear(6, 4)), (5, 6), 1),
    "spectral_norm": (lambda: parametrizations.spectral_norm(nn.Linear(6, 4)), (5, 6), 1),
    "spectral_norm by hook": (lambda: nn.utils.spectral_norm(nn.Linear(6, 4)), (5, 6), 1),
    "orthogonal": (lambda: parametrizations.orthogonal(nn.Linear(6, 6)), (5, 6), 1),
}


def case(name, seed):
    """A module and its loss function."""
    torch.manual_seed(seed)
    build, shape, copies = LAYERS[name]
    module = nn.ModuleDict({"before": nn.Linear(6, 6), "layer": build()})
    data = 2 * torch.randn(shape) if copies else torch.randint(5, shape)
    module, data, target = module.to(DEVICE), data.to(DEVICE), torch.randn(4096).to(DEVICE)

    def loss(module):
        inputs = [module["before"](data)] * copies if copies else [data]
        output = module["layer"](*inputs)
        output = (output[0] if isinstance(output, tuple) else output).flatten()
        return nn.functional.smooth_l1_loss(output, target[: len(output)])

    return module, loss
