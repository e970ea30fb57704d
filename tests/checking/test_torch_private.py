import torch
from torch import nn

from raygrad.checking.torch_private import is_spectral_norm, map_tensors


def test_tensors_are_mapped_and_an_unchanged_nest_is_kept():
    nest = {"a": (torch.ones(()), "text")}
    assert map_tensors(torch.neg, nest) == {"a": (-1, "text")}
    assert map_tensors(lambda tensor: tensor, nest) is nest


def test_both_kinds_of_spectral_norm_are_found():
    for wrap, found in (
        (nn.utils.spectral_norm, 1),
        (nn.utils.parametrizations.spectral_norm, 1),
        (lambda one: one, 0),
    ):
        assert sum(map(is_spectral_norm, wrap(nn.Linear(2, 2)).modules())) == found
