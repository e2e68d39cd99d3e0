"""Exact resume of what only a loop of the user's own can do. tests/conformance has what every adapter can."""

from functools import partial

import pytest
import torch
from support.data import LOADERS, Points, network, seed_all, shuffled
from support.exactness import EVERYTHING, NoManager, check_every_resume
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, DistributedSampler
from torchmetrics import MeanMetric
from tqdm import tqdm

from ckptmgr import EMA, CheckpointManager


def train(
    run,
    seed,
    *,
    make_loader=shuffled,
    schedule="step",
    before_batches=lambda epoch, model, optimizer, loader: loader,
    passes=1,
):
    seed_all(seed)
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    if schedule == "step":
        scheduler = lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=100)
    else:
        scheduler = lr_scheduler.ExponentialLR(optimizer, 0.7)
    ema, mean_loss, happened = EMA(model, 0.9, tau=3), MeanMetric(), []
    loader, val_loader = make_loader(), DataLoader(Points(8), 4)
    objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "ema": ema}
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
                    loss = (model(scale * x.float()) - y).square().mean()
                    loss.backward()
                    mean_loss.update(loss.detach())
                    happened.append((epoch, i, indices.tolist(), loss.item(), optimizer.param_groups[0]["lr"]))
                    optimizer.step()
                    optimizer.zero_grad()
                    ema.update()
                    if schedule == "step":
                        scheduler.step()
            model.eval()
            with ema.applied(), torch.no_grad():
                score = sum((model(x.float()) - y).square().mean().item() for _, x, y in val_loader)
                ckpt.report({"val_loss": score})
            happened.append(("validated", score, mean_loss.compute().item()))
    return [*happened, [tensor.tolist() for tensor in model.state_dict().values()]]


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
    "scheduler stepped before the batches": {"schedule": "epoch start"},
    "weights changed before the batches": {"before_batches": shrink_weights},
    "set_epoch": {"make_loader": distributed, "before_batches": set_epoch},
    "generator seeded each epoch": {"make_loader": LOADERS["generator"], "before_batches": reseed},
    "loader made each epoch": {"before_batches": lambda *_: shuffled()},
    "tqdm": {"before_batches": lambda *arguments: tqdm(arguments[-1], disable=False)},
    "zip": {"before_batches": lambda *arguments: (a for a, _ in zip(arguments[-1], shuffled(), strict=True))},
    "two passes": {"passes": 2},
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
