"""A model and an optimizer that tests can step by hand."""

import copy

import torch
from torch import nn

from ckptmgr import EMA, CheckpointManager, Run


class Tiny:
    def __init__(self, seed=0, *, lr=0.1, width=3, ema=False):
        torch.manual_seed(seed)
        self.model = nn.Sequential(nn.Linear(2, width), nn.BatchNorm1d(width))
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr)
        self.ema = EMA(self.model, 0.5, tau=0) if ema else None

    def manager(self, run, **options):
        return CheckpointManager(run, **{"model": self.model, "optimizer": self.optimizer, "ema": self.ema, **options})

    def step(self):
        self.optimizer.zero_grad()
        (self.model(torch.randn(4, 2)) - torch.randn(4, 1)).square().mean().backward()
        self.optimizer.step()
        if self.ema:
            self.ema.update()

    def weights(self):
        return copy.deepcopy(dict(self.model.state_dict()))

    def train(self, run, scores, key="val_loss", **options):
        """One step and one score in each epoch. Returns the weights at each step."""
        history = {}
        with self.manager(run, **options) as ckpt:
            for epoch in ckpt.epochs(len(scores)):
                self.step()
                history[ckpt.step] = self.weights()
                if scores[epoch] is not None:
                    ckpt.report({key: scores[epoch]})
        return history


def steps(run):
    return [checkpoint.step for checkpoint in Run(run).checkpoints]
