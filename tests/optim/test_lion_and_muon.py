import copy

import pytest
import torch

from raygrad import ConfigurationError, Lion, Muon
from raygrad.optim.muon import hidden_matrices


@pytest.mark.parametrize("maximize", [False, True])
def test_lion_follows_its_equations(maximize):
    torch.manual_seed(0)
    weights = [torch.randn(shape, dtype=torch.float64) for shape in [(), (7,), (300, 500)]]
    weights.append(torch.randn(400, 300, dtype=torch.float64).T)
    expected, momenta = [weight.clone() for weight in weights], [0.0] * len(weights)
    optimizer = Lion(weights, lr=0.01, betas=(0.8, 0.95), weight_decay=0.3, maximize=maximize)
    for _ in range(4):
        for i, weight in enumerate(weights):
            weight.grad = torch.randn_like(weight)
            gradient = -weight.grad if maximize else weight.grad
            expected[i] = expected[i] - 0.01 * ((0.8 * momenta[i] + 0.2 * gradient).sign() + 0.3 * expected[i])
            momenta[i] = 0.95 * momenta[i] + 0.05 * gradient
        optimizer.step()
    torch.testing.assert_close(weights, expected)


def test_lion_leaves_a_parameter_with_no_gradient_alone():
    weight = torch.ones(3)
    optimizer = Lion([weight], weight_decay=1.0)
    assert optimizer.step(lambda: 5) == 5
    assert weight.tolist() == [1, 1, 1] and not optimizer.state


def test_lion_refuses_bad_betas():
    with pytest.raises(ConfigurationError, match="two betas"):
        Lion([torch.ones(3)], betas=(0.9, 1.0))


def test_muon_is_torchs_muon_on_hidden_matrices_and_adamw_on_the_rest():
    torch.manual_seed(0)
    ours = torch.nn.Sequential(torch.nn.Embedding(9, 6), torch.nn.Linear(6, 5), torch.nn.Linear(5, 9))
    theirs = copy.deepcopy(ours)
    assert hidden_matrices(ours) == [False, True, False, False, False]
    rest = [parameter for parameter in theirs.parameters() if parameter is not theirs[1].weight]
    optimizers = [
        Muon([{"params": ours.parameters(), "matrices": hidden_matrices(ours)}], lr=0.01, adamw_lr_ratio=0.5),
        torch.optim.Muon([theirs[1].weight], lr=0.01, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, lr=0.005, weight_decay=0.2),
    ]
    for _ in range(4):
        tokens = torch.randint(9, (12,))
        for model in (ours, theirs):
            model.zero_grad()
            torch.nn.functional.cross_entropy(model(tokens), tokens).backward()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
