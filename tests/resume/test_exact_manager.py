import contextlib
from functools import partial

import pytest
import torch
from support.data import LOADERS, WORKER_LOADERS, Points, network, seed_all, shuffled
from support.exactness import EVERYTHING, check_every_resume
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, DistributedSampler
from torchmetrics import MeanMetric
from tqdm import tqdm

from ckptmgr import EMA, CheckpointManager


class NoManager(contextlib.nullcontext):
    epochs, batches = range, enumerate

    def __init__(self):
        super().__init__(self)
        self.state = {}

    def report(self, metrics):
        pass


def train(
    run,
    seed,
    *,
    make_loader=shuffled,
    make_val_loader=lambda: DataLoader(Points(8), 4),
    make_optimizer=lambda parameters: torch.optim.AdamW(parameters, 0.01),
    schedule="step",
    accumulate=1,
    precision=None,
    before_batches=lambda epoch, model, optimizer, loader: loader,
    frozen=False,
    passes=1,
    limit=None,
    compiled=False,
):
    seed_all(seed)
    model = network().to(torch.bfloat16 if precision == "bf16-true" else torch.float32)
    model[0].requires_grad_(not frozen)
    optimizer = make_optimizer([parameter for parameter in model.parameters() if parameter.requires_grad])
    scheduler = {
        "step": lambda: lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=100),
        "epoch": lambda: lr_scheduler.ExponentialLR(optimizer, 0.7),
        "epoch start": lambda: lr_scheduler.ExponentialLR(optimizer, 0.7),
        "plateau": lambda: lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9),
    }[schedule]()
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**17, growth_interval=2, enabled=precision == "fp16")
    cast = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(precision)
    forward = torch.compile(model, backend="aot_eager") if compiled else model
    ema, mean_loss, loader, val_loader = EMA(model, 0.9, tau=3), MeanMetric(), make_loader(), make_val_loader()
    dtype, happened = model[0].weight.dtype, []
    objects = {"model": forward, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler, "ema": ema}
    with CheckpointManager(run, **objects, extra={"loss": mean_loss}, **EVERYTHING) if run else NoManager() as ckpt:
        for epoch in ckpt.epochs(3):
            model.train()
            mean_loss.reset()
            ckpt.state["scale"] = 1 + 0.1 * torch.rand(()).item()
            scale = ckpt.state["scale"]
            if schedule == "epoch start" and epoch:
                scheduler.step()
            batches = before_batches(epoch, model, optimizer, loader)
            for _ in range(passes):
                for i, (indices, x, y) in ckpt.batches(batches):
                    if i == limit:
                        break
                    with torch.autocast("cpu", cast, enabled=bool(cast)):
                        loss = (forward(scale * x.to(dtype)) - y).square().mean()
                    scaler.scale(loss).backward()
                    mean_loss.update(loss.detach())
                    happened.append((epoch, i, indices.tolist(), loss.item(), optimizer.param_groups[0]["lr"]))
                    if (i + 1) % accumulate == 0:
                        scaler.step(optimizer)
                        scaler.update()
                        optimizer.zero_grad()
                        ema.update()
                        if schedule == "step":
                            scheduler.step()
            model.eval()
            with ema.applied(), torch.no_grad():
                score = sum((model(x.to(dtype)) - y).square().mean().item() for _, x, y in val_loader)
                ckpt.report({"val_loss": score})
            happened.append(("validated", score, mean_loss.compute().item()))
            if schedule in ("epoch", "plateau"):
                scheduler.step(*[score] * (schedule == "plateau"))
    return [*happened, [tensor.tolist() for tensor in model.state_dict().values()]]


@pytest.mark.parametrize("name", LOADERS)
def test_loaders(tmp_path, name, caplog):
    check_every_resume(partial(train, make_loader=LOADERS[name]), tmp_path)
    assert "Not bit for bit" not in caplog.text


@pytest.mark.parametrize("every", [4, pytest.param(1, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("name", WORKER_LOADERS)
def test_loaders_with_workers(tmp_path, name, every, caplog):
    check_every_resume(partial(train, make_loader=WORKER_LOADERS[name]), tmp_path, every=every)
    assert "Not bit for bit" not in caplog.text


def unfreeze(epoch, model, optimizer, loader):
    if epoch == 1:
        model[0].requires_grad_(True)
        optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.003})
    return loader


def set_epoch(epoch, model, optimizer, loader):
    loader.sampler.set_epoch(epoch)
    return loader


def reseed(epoch, model, optimizer, loader):
    loader.generator.manual_seed(100 + epoch)
    return loader


def shrink_weights(epoch, model, optimizer, loader):
    with torch.no_grad():
        model[0].weight.mul_(0.9)
    return loader


def distributed():
    return DataLoader(Points(), 4, sampler=DistributedSampler(Points(), 1, 0, seed=torch.initial_seed()))


SETUPS = {
    "accumulation that runs over the epoch's end": {"accumulate": 3},
    "epoch scheduler": {"schedule": "epoch"},
    "scheduler stepped before the batches": {"schedule": "epoch start"},
    "plateau scheduler": {"schedule": "plateau"},
    "bf16 autocast": {"precision": "bf16"},
    "bf16 weights": {"precision": "bf16-true"},
    "GradScaler": {"precision": "fp16"},
    "fused": {"make_optimizer": lambda parameters: torch.optim.AdamW(parameters, 0.01, fused=True)},
    "SGD": {"make_optimizer": lambda parameters: torch.optim.SGD(parameters, 0.01, momentum=0.9)},
    "Adafactor": {"make_optimizer": torch.optim.Adafactor, "schedule": "epoch"},
    "NAdam": {"make_optimizer": torch.optim.NAdam},
    "compiled": {"compiled": True},
    "unfrozen later": {"frozen": True, "before_batches": unfreeze, "schedule": "plateau"},
    "weights changed before the batches": {"before_batches": shrink_weights},
    "set_epoch": {"make_loader": distributed, "before_batches": set_epoch},
    "generator seeded each epoch": {"make_loader": LOADERS["generator"], "before_batches": reseed},
    "loader made each epoch": {"before_batches": lambda *_: shuffled()},
    "tqdm": {"before_batches": lambda *arguments: tqdm(arguments[-1], disable=False)},
    "zip": {"before_batches": lambda *arguments: (a for a, _ in zip(arguments[-1], shuffled(), strict=True))},
    "two passes": {"passes": 2},
    "persistent validation": {
        "make_val_loader": lambda: DataLoader(Points(8), 4, num_workers=1, persistent_workers=True)
    },
    "persistent and cut short": {"make_loader": WORKER_LOADERS["persistent"], "limit": 2},
}


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
@pytest.mark.parametrize("name", SETUPS)
def test_setups(tmp_path, name, caplog):
    check_every_resume(partial(train, **SETUPS[name]), tmp_path)
    assert "Not bit for bit" not in caplog.text


def test_passes_without_epochs(tmp_path):
    def by_steps(run, seed):
        seed_all(seed)
        model, loader, happened = network(), shuffled(), []
        optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=2)
        scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
        objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler}

        def closure():
            optimizer.zero_grad()
            (loss := (model(x) - y).square().mean()).backward()
            return loss

        with CheckpointManager(run, **objects, **EVERYTHING) if run else NoManager() as ckpt:
            while scheduler.last_epoch < 3:
                for i, (_, x, y) in ckpt.batches(loader):  # noqa: B007
                    happened.append((i, optimizer.step(closure).item()))
                happened.append(torch.rand(()).item())
                scheduler.step()
        return happened

    check_every_resume(by_steps, tmp_path)
