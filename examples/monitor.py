"""Watch an ordinary Trainer, with no Ray set up: `python examples/monitor.py`. One batch is spoilt on purpose."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import raygrad


class Regression(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1))

    def training_step(self, batch):
        inputs, targets = batch
        return nn.functional.mse_loss(self.net(inputs), targets)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


if __name__ == "__main__":
    L.seed_everything(0)
    inputs = torch.randn(200 * 32, 16)
    targets = inputs[:, :1].sin()
    targets[150 * 32] = 1e5  # a wrong label in batch 150

    monitor = raygrad.GradientMonitor()
    trainer = L.Trainer(devices=1, max_epochs=1, callbacks=[monitor, raygrad.WeightMonitor()])
    trainer.fit(Regression(), DataLoader(TensorDataset(inputs, targets), batch_size=32))

    print(monitor.run.gradients("net.0.weight"))
    print(monitor.run.weights())
    print("Alerts:", [(alert.kind, alert.batch_idx) for alert in monitor.run.alerts()])
