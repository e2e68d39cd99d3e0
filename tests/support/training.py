"""A small training whose whole state can be set beside a checkpoint."""

import copy

import torch
from support.exactness import assert_same
from torch import nn

from ckptmgr import EMA, CheckpointManager, load


def small_network(width=8):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Linear(width, width), nn.Linear(width, 1))


def copy_of_state(model, optimizer, ema):
    """It shares no memory with the live objects."""
    averages = ema.state_dict()["ema"]
    return copy.deepcopy([dict(model.state_dict()), averages, optimizer.state_dict()["state"]])


def assert_holds(run, step, expected):
    state = load(run, which=step)
    assert_same([dict(state["train_model"]), dict(state["ema"]), state["optimizer"]["state"]], expected)


class Training:
    def __init__(self, make_optimizer=torch.optim.AdamW, model=None):
        self.model = small_network() if model is None else model
        self.optimizer = make_optimizer([p for p in self.model.parameters() if p.requires_grad])
        self.ema = EMA(self.model, 0.9, 0)

    def manager(self, run, **options):
        manager = CheckpointManager(run, model=self.model, optimizer=self.optimizer, ema=self.ema, **options)
        manager.restore()
        return manager

    def backward(self):
        self.optimizer.zero_grad()
        weight = next(self.model.parameters())
        loss = self.model(torch.randn(6, 4).to(weight)).square().mean()
        loss.backward()
        return loss

    def step(self):
        self.optimizer.step(self.backward)
        self.ema.update()

    def state(self):
        return copy_of_state(self.model, self.optimizer, self.ema)
