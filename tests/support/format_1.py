"""The two trainings whose runs are kept in `tests/fixtures/format-1`. Their arithmetic is exact on any machine."""

import math

import lightning as L
import torch
from torch.utils.data import DataLoader

from ckptmgr import EMA, CheckpointManager, LibreCheckpoint

POINTS = [torch.tensor([float(i), 1.0]) for i in range(4)]


def network():
    model = torch.nn.Linear(2, 1, bias=False)
    torch.nn.init.ones_(model.weight)
    return model


def optimizer_of(model):
    return torch.optim.SGD(model.parameters(), 0.125, momentum=0.5)


def train_loop(run, crash=None):
    model, seen = network(), []
    optimizer, ema = optimizer_of(model), EMA(model, 0.5, tau=0)
    with CheckpointManager(run, model=model, optimizer=optimizer, ema=ema, every_steps=1, keep_last=1) as ckpt:
        ckpt.state.setdefault("kept", {"pair": (1, b"two"), 3: {math.inf}} if crash else None)
        for epoch in ckpt.epochs(3):
            for _, x in ckpt.batches(DataLoader(POINTS, 2)):
                if ckpt.step == crash:
                    raise InterruptedError
                optimizer.zero_grad()
                model(x).sum().backward()
                optimizer.step()
                ema.update()
                seen.append(x[:, 0].tolist())
            ckpt.report({"val_loss": 0.25 + epoch})
    return seen


class Module(L.LightningModule):
    def __init__(self, crash):
        super().__init__()
        self.net, self.crash, self.seen = network(), crash, []

    def training_step(self, x):
        if self.global_step == self.crash:
            raise InterruptedError
        self.seen.append(x[:, 0].tolist())
        self.log("val_loss", 0.25 + self.current_epoch, on_step=False, on_epoch=True)
        return self.net(x).sum()

    def configure_optimizers(self):
        return optimizer_of(self)


def train_lightning(run, crash=None):
    callback = LibreCheckpoint(run, ema={"decay": 0.5, "tau": 0}, every_steps=1, keep_last=1)
    module = Module(crash)
    L.Trainer(max_epochs=3, callbacks=[callback], logger=False, enable_progress_bar=False).fit(
        module, DataLoader(POINTS, 2)
    )
    return module.seen
