"""What the tests of whole runs on each store share."""

import time

import torch
from torch import nn

from ckptmgr import EMA, CheckpointManager, Run


class Script:
    """A small training script whose every step depends on the random state, the data order and the optimizer."""

    LOSSES = (3.0, 1.0, 2.0, 2.5, 2.6, 2.7)
    """Of each epoch, which has two steps. The best is at step 4."""

    def __init__(self, directory, workers=0, **options):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))
        self.optimizer, self.ema = torch.optim.AdamW(self.model.parameters()), EMA(self.model, 0.9, 0)
        self.loader = torch.utils.data.DataLoader(torch.randn(8, 4), batch_size=4, shuffle=True, num_workers=workers)
        self.manager = CheckpointManager(directory, model=self.model, optimizer=self.optimizer, ema=self.ema, **options)

    def step(self, batch=None):
        self.optimizer.zero_grad()
        self.model(torch.ones(4) if batch is None else batch).square().mean().backward()
        self.optimizer.step()
        self.ema.update()

    def save(self):
        """One more step, saved durably."""
        self.step()
        self.manager.save()
        self.manager.wait()

    def train(self, epochs):
        with self.manager:
            for epoch in self.manager.epochs(epochs):
                for _, batch in self.manager.batches(self.loader):
                    self.step(batch)
                self.manager.report({"val_loss": self.LOSSES[epoch]})
        return self.weights()

    def weights(self):
        return [tensor.tolist() for tensor in (*self.model.parameters(), *self.ema.state_dict()["ema"].values())]


def steps(location):
    return [item.step for item in Run(location).checkpoints if not item.set_aside]


def until(condition):
    while not condition():
        time.sleep(0.01)


def damage(checkpoint):
    name = next(name for name in checkpoint.files if name.startswith("model"))
    data = bytes(checkpoint.store.read(name))
    checkpoint.store.put(name, data[:-1] + bytes([data[-1] ^ 1]))
