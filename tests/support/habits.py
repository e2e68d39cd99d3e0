"""One script, as a plain loop or as a fit, with the habits that a test gives it. An epoch has four steps."""

import copy

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader

from ckptmgr import CheckpointManager, LibreCheckpoint

QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def points(seed=0):
    return torch.randn(16, 4, generator=torch.Generator().manual_seed(seed))


def weights(module):
    return copy.deepcopy(dict(module.state_dict()))


class Script(L.LightningModule):
    def __init__(self, seed=0, *, data=0, lr=0.05, schedule=None, interval="epoch", kind=torch.optim.Adam):
        super().__init__()
        if seed is not None:
            torch.manual_seed(seed)
        self.net = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 1))
        self.data, self.lr, self.schedule, self.interval, self.kind = points(data), lr, schedule, interval, kind
        self.rates, self.scored, self.scores = [], [], []

    def forward(self, batch):
        return (self.net(batch) - batch.sum(1, keepdim=True)).square().mean()

    def configure_optimizers(self):
        self.optimizer = self.kind(self.net.parameters(), self.lr)
        if self.schedule is None:
            return {"optimizer": self.optimizer}
        config = {"scheduler": self.schedule(self.optimizer), "interval": self.interval, "monitor": "val_loss"}
        return {"optimizer": self.optimizer, "lr_scheduler": config}

    def training_step(self, batch):
        self.rates.append(float(self.optimizer.param_groups[0]["lr"]))
        return self(batch)

    def score(self):
        self.scored.append(weights(self))
        self.scores.append(self(points(9)).item())
        return self.scores[-1]

    def validation_step(self, batch):
        self.log("val_loss", self.score())

    @property
    def best(self):
        return self.scored[self.scores.index(min(self.scores))]

    def loop(self, run, epochs, max_steps=None, **options):
        scheduler = self.configure_optimizers().get("lr_scheduler", {}).get("scheduler")
        loader = DataLoader(self.data, 4)
        with CheckpointManager(run, model=self, optimizer=self.optimizer, scheduler=scheduler, **options) as ckpt:
            for _ in ckpt.epochs(epochs, max_steps):
                self.train()
                self.on_train_epoch_start()
                for index, batch in ckpt.batches(loader):
                    self.optimizer.zero_grad()
                    self.training_step(batch).backward()
                    self.optimizer.step()
                    if scheduler and self.interval == "step":
                        scheduler.step()
                    self.on_train_batch_end(None, batch, index)
                self.eval()
                self.on_validation_start()
                with torch.no_grad():
                    ckpt.report({"val_loss": (score := self.score())})
                self.on_validation_end()
                self.on_train_epoch_end()
                if scheduler and self.interval == "epoch":
                    scheduler.step(*[score] * isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau))
            ckpt.publish()

    def fit(self, run, epochs, max_steps=None, callbacks=(), ckpt_path=None, **options):
        callbacks = [*callbacks, LibreCheckpoint(run, **options)]
        limits = {"max_epochs": epochs, "max_steps": max_steps or -1}
        trainer = L.Trainer(callbacks=callbacks, num_sanity_val_steps=0, **limits, **QUIET)
        trainer.fit(self, DataLoader(self.data, 4), DataLoader([0]), ckpt_path=ckpt_path)

    def run(self, api, *arguments, **options):
        (self.loop if api == "manager" else self.fit)(*arguments, **options)
        return self
