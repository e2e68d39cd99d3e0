"""One small training, laid out over the ranks in each of the ways that torch offers."""

import contextlib
from dataclasses import dataclass

import torch
import torch.distributed as dist
from support.data import Points, seed_all
from support.exactness import EVERYTHING, NoManager
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from ckptmgr import EMA, CheckpointManager

_meshes = {}


def place():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def sharing(layout):
    """How many ranks split a layer between them, and so must feed it the same batch."""
    return {"tp": place()[1], "fsdp+tp": 2}.get(layout, 1)


def mesh(**sizes):
    key = tuple(sizes.items())
    if key not in _meshes:
        _meshes[key] = init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    return _meshes[key]


class Net(nn.Module):
    """5 rows divide unevenly among any ranks, and the head's single row leaves all but one of them empty shards."""

    def __init__(self, width=12):
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Dropout(0.2))
        self.up, self.down, self.head = nn.Linear(5, width), nn.Linear(width, 5), nn.Linear(5, 1)

    def forward(self, x):
        return self.head(self.down(self.up(self.stem(x)).tanh()))


class Stage(nn.Module):
    """Some of the layers under their own names. What it passes on would not change what is saved, so it passes none."""

    def __init__(self, net, number, count):
        super().__init__()
        for name, layer in list(net.named_children())[number::count]:
            self.add_module(name, layer)

    def forward(self, x):
        inputs = {"stem": 4, "up": 5, "down": 12, "head": 5}
        return sum(layer(x.repeat(1, 3)[:, : inputs[name]]).mean(1, True) for name, layer in self.named_children())


def shard(net, on):
    for part in (*net.children(), net):
        fully_shard(part, mesh=on)
    return net


def split(net, on):
    return parallelize_module(net, on, {"up": ColwiseParallel(), "down": RowwiseParallel()})


def lay_out(net, layout, finalized_by_hand=False, **ddp):
    rank, size = place()
    match layout:
        case "plain":
            return net
        case "ddp" | "zero":
            wrapper = DistributedDataParallel(net, **ddp)
            wrapper.require_manual_backward_finalization = finalized_by_hand
            return wrapper
        case "fsdp":
            return shard(net, mesh(dp=size))
        case "hsdp":
            return shard(net, mesh(copies=2, dp=size // 2))
        case "tp":
            return split(net, mesh(tp=size))
        case "fsdp+tp":
            both = mesh(dp=size // 2, tp=2)
            return shard(split(net, both["tp"]), both["dp"])
        case "pipeline":
            return Stage(net, rank, size)
        case "pipeline+fsdp":
            return shard(Stage(net, rank // (size // 2), 2), mesh(pp=2, dp=size // 2)["dp"])
        case "pipeline+zero":
            group = mesh(pp=2, dp=size // 2).get_group("dp")
            return DistributedDataParallel(Stage(net, rank // (size // 2), 2), process_group=group)


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


@dataclass
class Training:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    ema: EMA
    loader: DataLoader

    @classmethod
    def of(cls, layout, seed=0, *, width=12, kind=torch.optim.AdamW, loader=None, **ddp):
        rank, size = place()
        seed_all(seed)
        model = lay_out(Net(width), layout, **ddp)
        if layout.endswith("zero"):
            optimizer = ZeroRedundancyOptimizer(model.parameters(), kind, model.process_group, lr=0.01)
        else:
            optimizer = kind(model.parameters(), 0.01)
        shared = sharing(layout)
        seed_all(1000 * seed + rank // shared)
        data = Points(6 * size // shared)
        sampler = DistributedSampler(data, size // shared, rank // shared)
        return cls(model, optimizer, EMA(model, 0.9, tau=3), DataLoader(data, 2, sampler=sampler, **loader or {}))

    def manager(self, run, **options):
        objects = {"model": self.model, "optimizer": self.optimizer, "ema": self.ema}
        if options.pop("in_extra", False):
            objects = {
                "model": nn.Identity(),
                "optimizer": self.optimizer,
                "extra": {"net": self.model, "ema": self.ema},
            }
        return CheckpointManager(run, **objects, **options)

    def loss(self, batch):
        return (self.model(batch[1]) - batch[2]).square().mean()

    def update(self, **zeroing):
        if getattr(self.model, "require_manual_backward_finalization", False):
            self.model.finalize_backward()
        self.optimizer.step()
        self.optimizer.zero_grad(**zeroing)
        self.ema.update()

    def step(self, batch=None):
        self.loss(batch or next(iter(self.loader))).backward()
        self.update()

    def state(self):
        """This rank's tensors by name, made whole by torch's own collectives."""
        net = self.model.module if isinstance(self.model, DistributedDataParallel) else self.model
        state = {f"model {name}": tensor for name, tensor in net.state_dict().items()}
        state |= {f"ema {name}": tensor for name, tensor in self.ema.state_dict()["ema"].items()}
        moments = getattr(self.optimizer, "optim", self.optimizer).state
        for name, parameter in net.named_parameters():
            state |= {f"{key} {name}": tensor for key, tensor in moments.get(parameter, {}).items()}
        return {name: whole(tensor) for name, tensor in state.items()}


def train(run, seed, layout, *, accumulate=1, set_to_none=True, options=None, **setup):
    """What happened on this rank, and the state in which it ended."""
    training, happened = Training.of(layout, seed, **setup), []
    model, loader = training.model, training.loader
    with training.manager(run, **EVERYTHING | (options or {})) if run else NoManager() as ckpt:
        for epoch in ckpt.epochs(2):
            model.train()
            loader.sampler.set_epoch(epoch)
            for i, batch in ckpt.batches(loader):
                steps = (i + 1) % accumulate == 0
                with model.no_sync() if not steps and hasattr(model, "no_sync") else contextlib.nullcontext():
                    (loss := training.loss(batch)).backward()
                if steps:
                    training.update(set_to_none=set_to_none)
                happened.append((epoch, i, batch[0].tolist(), loss.item()))
            model.eval()
            with training.ema.applied(), torch.no_grad():
                score = training.loss(Points(4, augment=False)[:]).item()
                ckpt.report({"val_loss": score})
            happened.append(("validated", score))
    return [*happened, {name: tensor.tolist() for name, tensor in training.state().items()}]


def loop(ckpt, training, count, each=lambda: None):
    for _ in range(count):
        training.step()
        each()
        ckpt.maybe_save()
