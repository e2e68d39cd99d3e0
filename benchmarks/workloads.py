"""The training states that the benchmarks save: real modules, with AdamW's moments and an EMA of the weights."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ckptmgr.training.ema import EMA


@dataclass
class Workload:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    ema: EMA
    batch: Tensor

    @classmethod
    def of(cls, model, batch):
        """After one step, so that the optimizer has its moments."""
        workload = cls(model, torch.optim.AdamW(model.parameters(), fused=True), EMA(model), batch)
        workload.step()
        return workload

    def step(self):
        self.optimizer.zero_grad()
        self.model(self.batch).sin().mean().backward()
        self.optimizer.step()
        self.ema.update()

    @property
    def parts(self):
        """As keyword arguments of `CheckpointManager`."""
        return {"model": self.model, "optimizer": self.optimizer, "ema": self.ema}

    def state_dict(self):
        """For the peers. Its tensors are the live ones."""
        return {name: part.state_dict() for name, part in self.parts.items()}

    def load_state_dict(self, state):
        for name, part in self.parts.items():
            part.load_state_dict(state[name])

    def tensors(self):
        return [leaf for leaf in torch.utils._pytree.tree_leaves(self.state_dict()) if isinstance(leaf, Tensor)]

    def describe(self):
        return f"{sum(tensor.nbytes for tensor in self.tensors()) / 1e6:,.0f} MB in {len(self.tensors()):,} tensors"


def transformer(scale=1.0):
    """About 1 GB in 540 tensors. `scale` multiplies the number of layers."""
    torch.manual_seed(0)
    layers = (nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True) for _ in range(max(1, round(9 * scale))))
    return Workload.of(nn.Sequential(*layers), torch.randn(1, 16, 768))


def detector(scale=1.0):
    """About 37 MB in 4,000 tensors, as a small convolutional network with batch norm has."""
    torch.manual_seed(0)
    blocks = (
        nn.Sequential(nn.Conv2d(36, 36, 3, padding=1, bias=False), nn.BatchNorm2d(36), nn.SiLU())
        for _ in range(max(1, round(190 * scale)))
    )
    return Workload.of(nn.Sequential(*blocks), torch.randn(2, 36, 8, 8))


WORKLOADS = {"transformer": transformer, "detector": detector}
