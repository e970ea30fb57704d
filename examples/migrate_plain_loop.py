"""AdamW, then Muon, then SGD, in a plain PyTorch loop with one learning-rate schedule throughout.

python examples/migrate_plain_loop.py
"""

import torch
from torch import nn

import raygrad

STEPS = 300
SWITCHES = {100: "muon", 200: "sgd"}


def main():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 32), nn.GELU(), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)

    def loss_on(inputs):
        return nn.functional.mse_loss(model(inputs), inputs.sin().sum(1, keepdim=True))

    held_out = torch.randn(1024, 4)
    for step in range(STEPS):
        if step in SWITCHES:
            optimizer, report = raygrad.migrate(optimizer, SWITCHES[step], model=model, scheduler=scheduler)
            print(report)
        optimizer.zero_grad()
        loss_on(torch.randn(64, 4)).backward()
        optimizer.step()
        scheduler.step()
        if step % 50 == 49:
            print(f"step {step + 1}: held-out loss {loss_on(held_out).item():.4f}")


if __name__ == "__main__":
    main()
