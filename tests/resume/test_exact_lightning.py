"""Exact resume of what only Lightning can do. tests/conformance has what every adapter can."""

import itertools
import signal
from functools import partial

import lightning as L
import pytest
import torch
from conformance.drivers import callback
from conformance.exact import exact
from conformance.scenario import Job
from lightning.pytorch import callbacks
from lightning.pytorch.utilities import CombinedLoader
from support.data import Points, Stream, shuffled
from support.exactness import assert_same, check_every_resume, outcome
from torch.utils.data import DataLoader

pytestmark = pytest.mark.filterwarnings("ignore")


class Module(callback.Thorough):
    def training_step(self, batch, index):
        """Also of a `CombinedLoader`, which gives None for a loader that has ended."""
        batches = batch.values() if isinstance(batch, dict) else [batch]
        return super().training_step([torch.cat(parts) for parts in zip(*filter(None, batches), strict=True)], index)


class PlateauOnTraining(Module):
    def configure_optimizers(self):
        config = super().configure_optimizers()
        config["lr_scheduler"]["monitor"] = "train_loss_epoch"
        return config


class Manual(Module):
    """The second optimizer steps every third batch, and its gradients add up in between."""

    def __init__(self, job):
        super().__init__(job)
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.manual_backward(super().training_step(batch, index))
        for optimizer in self.optimizers()[: 2 if index % 3 == 2 else 1]:
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        self.job.optimizer = torch.optim.Adam(self.net[:2].parameters())
        return self.job.optimizer, torch.optim.SGD(self.net[4].parameters(), 0.01, 0.9)


def train(run, seed, *, kind=Module, others=list, happened=None, **settings):
    """`settings` are the scenario's loaders and schedule, and arguments of the trainer."""
    fields = {name: settings.pop(name) for name in ("loader", "val_loader", "schedule") if name in settings}
    job = Job(exact("callback", checkpointing=bool(run), **fields), seed)
    if happened is not None:
        job.happened = happened
    callback.train(run, job, kind, others(), **settings)
    return job.story()


def two_loaders(mode="max_size_cycle", second=lambda: shuffled(Points(6), batch_size=3)):
    return lambda: CombinedLoader({"long": shuffled(Points(20)), "short": second()}, mode)


def persistent_validation():
    return DataLoader(Points(8), 4, num_workers=1, persistent_workers=True)


SETUPS = {
    "validation while accumulating": {"accumulate_grad_batches": 2, "val_check_interval": 3},
    "accumulation schedule": {"others": lambda: [callbacks.GradientAccumulationScheduler({1: 2})]},
    "plateau on a training mean": {"schedule": "plateau", "kind": PlateauOnTraining},
    "validation within epochs": {"val_check_interval": 0.5, "schedule": "plateau"},
    "validation across epochs": {"val_check_interval": 3, "check_val_every_n_epoch": None},
    "validation every other epoch": {"check_val_every_n_epoch": 2},
    "max_steps": {"max_steps": 12, "max_epochs": None, "schedule": "plateau"},
    "reloading": {"reload_dataloaders_every_n_epochs": 2, "max_epochs": 5, "limit_train_batches": 2},
    "manual optimisation": {"kind": Manual},
    "weight averaging": {"others": lambda: [callbacks.EMAWeightAveraging(decay=0.8)]},
    "early stopping": {"others": lambda: [callbacks.EarlyStopping("val_loss", 100, patience=2)], "max_epochs": 9},
    "progress bar": {"enable_progress_bar": True},
    "two loaders": {"loader": two_loaders()},
    "two loaders, the shorter decides": {"loader": two_loaders("min_size")},
    "two loaders, the shorter ends": {"loader": two_loaders("max_size")},
    "a loader and a stream": {"loader": two_loaders("min_size", lambda: DataLoader(Stream(), 4))},
    "persistent validation within epochs": {"val_loader": persistent_validation, "val_check_interval": 2},
}


@pytest.mark.parametrize("every", [3, pytest.param(1, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("name", SETUPS)
def test_setups(tmp_path, name, every, caplog):
    check_every_resume(partial(train, **SETUPS[name]), tmp_path, every=every)
    assert "Not bit for bit" not in caplog.text


class Stop(L.Callback):
    def on_train_batch_start(self, *_):
        signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize(
    "name",
    [
        "max_steps",
        "validation while accumulating",
        "validation within epochs",
        "plateau on a training mean",
        "validation every other epoch",
        "manual optimisation",
        "a loader and a stream",
    ],
)
def test_a_stop_before_each_validation_and_after_each_step(tmp_path, name):
    happened = []
    for job in itertools.count():
        try:
            joined = train(tmp_path / "run", job, happened=happened, others=lambda: [Stop()], **SETUPS[name])
            break
        except SystemExit as stop:
            assert stop.code == 128 + signal.SIGTERM
    assert job >= 6 and joined == train(tmp_path / "whole", 0, **SETUPS[name])
    assert_same(outcome(tmp_path / "run"), outcome(tmp_path / "whole"))
