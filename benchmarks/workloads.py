"""The training states that the benchmarks save: real modules, most with AdamW's moments and an EMA of the weights."""

from contextlib import nullcontext
from dataclasses import dataclass

import torch
import xxhash
from torch import Tensor, nn

from ckptmgr.training.ema import EMA


@dataclass
class Workload:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    ema: EMA | None
    batch: Tensor

    @classmethod
    def of(cls, model, batch, device="cpu", *, sgd=False):
        """After one step, so that the optimizer has its moments. With `sgd` there is no EMA."""
        trained = [parameter for parameter in model.to(device).parameters() if parameter.requires_grad]
        optimizer = torch.optim.SGD(trained, 1e-3, momentum=0.9) if sgd else torch.optim.AdamW(trained, fused=True)
        workload = cls(model, optimizer, None if sgd else EMA(model), batch.to(device))
        workload.step()
        return workload

    def loss(self):
        return self.model(self.batch).sin().mean()

    def step(self, around_update=nullcontext):
        self.optimizer.zero_grad()
        self.loss().backward()
        with around_update():
            self.optimizer.step()
            if self.ema:
                self.ema.update()

    def synchronize(self):
        """Wait for the training's own stream, and not for a copy beside it."""
        if self.batch.is_cuda:
            torch.cuda.current_stream().synchronize()

    @property
    def parts(self):
        """As keyword arguments of `CheckpointManager`."""
        return {"model": self.model, "optimizer": self.optimizer} | ({"ema": self.ema} if self.ema else {})

    def state_dict(self):
        """For the peers. Its tensors are the live ones."""
        return {name: part.state_dict() for name, part in self.parts.items()}

    def load_state_dict(self, state):
        for name, part in self.parts.items():
            part.load_state_dict(state[name])

    def tensors(self):
        return [leaf for leaf in torch.utils._pytree.tree_leaves(self.state_dict()) if isinstance(leaf, Tensor)]

    @property
    def nbytes(self):
        return sum(tensor.nbytes for tensor in self.tensors())

    def fingerprint(self):
        contents = (tensor.cpu().reshape(-1).view(torch.uint8).numpy() for tensor in self.tensors())
        return sorted(map(xxhash.xxh3_64_intdigest, contents))

    def describe(self):
        return f"{self.nbytes / 1e6:,.0f} MB in {len(self.tensors()):,} tensors"


def _layers(scale, width=768):
    torch.manual_seed(0)
    count = max(1, round(9 * scale))
    return nn.Sequential(*(nn.TransformerEncoderLayer(width, 8, 4 * width, batch_first=True) for _ in range(count)))


def transformer(scale=1.0, device="cpu"):
    """About 1 GB in 540 tensors. `scale` multiplies the number of layers."""
    return Workload.of(_layers(scale), torch.randn(1, 64, 768), device)


def detector(scale=1.0, device="cpu"):
    """About 37 MB in 4,000 tensors, as a small convolutional network with batch norm has."""
    torch.manual_seed(0)
    blocks = (
        nn.Sequential(nn.Conv2d(36, 36, 3, padding=1, bias=False), nn.BatchNorm2d(36), nn.SiLU())
        for _ in range(max(1, round(190 * scale)))
    )
    model = nn.Sequential(*blocks)
    for block in model:  # or the gradients of so deep a stack would overflow
        nn.init.ones_(block[1].bias)
    return Workload.of(model, torch.randn(2, 36, 8, 8), device)


def finetune(scale=1.0, device="cpu"):
    """A transformer of 20 layers, of which the last is trained: 95% of the weights are frozen."""
    model = _layers(scale * 20 / 9, width=384)
    model[:-1].requires_grad_(False)
    return Workload.of(model, torch.randn(1, 64, 384), device)


def embedding(scale=1.0, device="cpu"):
    """One table of 256 MB, eight times a shard."""
    return Workload.of(nn.Embedding(round(125_000 * scale), 512), torch.arange(64), device)


def bf16(scale=1.0, device="cpu"):
    return Workload.of(_layers(scale).bfloat16(), torch.randn(1, 64, 768).bfloat16(), device)


def sgd(scale=1.0, device="cpu"):
    return Workload.of(_layers(scale), torch.randn(1, 64, 768), device, sgd=True)


def tiny(scale=1.0, device="cpu"):
    return Workload.of(_layers(scale / 2, width=32), torch.randn(1, 64, 32), device)


def large(scale=1.0, device="cpu"):
    """About 20 GB, for a GPU."""
    return Workload.of(_layers(scale * 25 / 9, width=2048), torch.randn(8, 1024, 2048), device)


WORKLOADS = {"transformer": transformer, "detector": detector}
SHAPES = {
    "finetune": finetune,
    "embedding": embedding,
    "bf16": bf16,
    "sgd": sgd,
    "1mb": tiny,
    "40000-tensors": lambda scale, device: detector(10 * scale, device),
    "8gb": lambda scale, device: transformer(8 * scale, device),
}
EVERY_WORKLOAD = {**WORKLOADS, **SHAPES, "20gb": large}
