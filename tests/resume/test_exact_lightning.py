import itertools
import signal
from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.utilities import CombinedLoader
from support.data import LOADERS, WORKER_LOADERS, Points, Stream, network, seed_all, shuffled
from support.exactness import EVERYTHING, assert_same, check_every_resume, outcome
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader
from torchmetrics import MeanAbsoluteError, MeanSquaredError, MetricCollection, SpearmanCorrCoef

from ckptmgr import LibreCheckpoint

pytestmark = pytest.mark.filterwarnings("ignore")


class Recorder(Logger):
    name, version = "recorder", 0

    def __init__(self, happened):
        super().__init__()
        self.happened = happened

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        if not any(name.startswith("checkpoint/") for name in metrics):
            self.happened.append(("logged", step, metrics))


class Module(L.LightningModule):
    def __init__(self, happened, make_loader, make_val_loader, schedule):
        super().__init__()
        self.net, self.happened, self.schedule, self.scale = network(), happened, schedule, 1.0
        self.train_dataloader, self.val_dataloader = make_loader, make_val_loader
        self.error = MeanAbsoluteError()
        self.others = MetricCollection({"mse": MeanSquaredError(), "rank": SpearmanCorrCoef()})

    def train_dataloader(self):
        """Replaced on the instance."""

    def val_dataloader(self):
        """Replaced on the instance."""

    def loss(self, batch):
        batches = batch.values() if isinstance(batch, dict) else [batch]
        indices, x, y = (torch.cat(parts) for parts in zip(*filter(None, batches), strict=True))
        prediction = self.net(self.scale * x)
        return indices, prediction, y, (prediction - y).square().mean()

    def training_step(self, batch, index):
        indices, prediction, y, loss = self.loss(batch)
        self.error(prediction.float(), y.float())
        self.others.update(prediction.detach().float(), y.float())
        self.log("train_loss", loss, on_step=True, on_epoch=True, batch_size=len(y))
        self.log("largest", loss, on_step=False, on_epoch=True, reduce_fx="max")
        self.log("error", self.error, on_step=False, on_epoch=True)
        if index == 0:
            self.log("first", loss, on_step=False, on_epoch=True, batch_size=1)
        rate = self.trainer.optimizers[0].param_groups[0]["lr"]
        self.happened.append((self.current_epoch, index, self.global_step, indices.tolist(), loss.item(), rate))
        return loss

    def validation_step(self, batch, index):
        self.log("val_loss", self.loss(batch)[-1], batch_size=4)

    def on_train_epoch_start(self):
        self.scale = 1 + 0.1 * torch.rand(()).item()
        self.happened.append(("epoch start", self.current_epoch))

    def on_train_batch_end(self, *_):
        torch.rand(())

    def on_train_epoch_end(self):
        self.log_dict(self.others.compute())
        self.others.reset()
        self.happened.append(("epoch end", self.current_epoch))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW([parameter for parameter in self.parameters() if parameter.requires_grad], 0.01)
        if self.schedule == "step":
            config = {"scheduler": lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=100), "interval": "step"}
        elif self.schedule == "epoch":
            config = {"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.7)}
        else:
            plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.8, patience=0, threshold=0.9)
            config = {"scheduler": plateau, "monitor": self.schedule}
        return {"optimizer": optimizer, "lr_scheduler": config}


class Manual(Module):
    """The second optimizer steps every third batch, and its gradients add up in between."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.manual_backward(super().training_step(batch, index))
        for optimizer in self.optimizers()[: 2 if index % 3 == 2 else 1]:
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return torch.optim.Adam(self.net[:2].parameters()), torch.optim.SGD(self.net[4].parameters(), 0.01, 0.9)


class Unfreeze(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net[0], optimizer)


def train(
    run,
    seed,
    *,
    kind=Module,
    make_loader=shuffled,
    make_val_loader=lambda: DataLoader(Points(8), 4),
    schedule="step",
    others=list,
    plugins=lambda: None,
    compiled=False,
    ema=None,
    happened=None,
    **options,
):
    seed_all(seed)
    happened = [] if happened is None else happened
    module = kind(happened, make_loader, make_val_loader, schedule)
    if compiled:
        module.net = torch.compile(module.net, backend="aot_eager")
    trainer = L.Trainer(
        callbacks=[*others(), *[LibreCheckpoint(run, publish=False, ema=ema, **EVERYTHING)] * bool(run)],
        enable_checkpointing=bool(run),
        logger=Recorder(happened),
        plugins=plugins(),
        **{"max_epochs": 3, "log_every_n_steps": 2, "enable_progress_bar": False, **options},
        enable_model_summary=False,
    )
    trainer.fit(module)
    return [*happened, [tensor.tolist() for tensor in module.state_dict().values()]]


@pytest.mark.parametrize("name", [name for name in LOADERS if name != "list"])
def test_loaders(tmp_path, name, caplog):
    check_every_resume(partial(train, make_loader=LOADERS[name]), tmp_path)
    assert "Not bit for bit" not in caplog.text


@pytest.mark.parametrize("every", [5, pytest.param(1, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("name", WORKER_LOADERS)
def test_loaders_with_workers(tmp_path, name, every, caplog):
    check_every_resume(partial(train, make_loader=WORKER_LOADERS[name]), tmp_path, every=every)
    assert "Not bit for bit" not in caplog.text


def two_loaders(mode="max_size_cycle", second=lambda: shuffled(Points(6), batch_size=3)):
    return lambda: CombinedLoader({"long": shuffled(Points(20)), "short": second()}, mode)


def persistent_validation():
    return DataLoader(Points(8), 4, num_workers=1, persistent_workers=True)


SETUPS = {
    "accumulation": {"accumulate_grad_batches": 3},
    "validation while accumulating": {"accumulate_grad_batches": 2, "val_check_interval": 3},
    "accumulation schedule": {"others": lambda: [callbacks.GradientAccumulationScheduler({1: 2})]},
    "epoch scheduler": {"schedule": "epoch"},
    "plateau on validation": {"schedule": "val_loss"},
    "plateau on a training mean": {"schedule": "train_loss_epoch"},
    "validation within epochs": {"val_check_interval": 0.5, "schedule": "val_loss"},
    "validation across epochs": {"val_check_interval": 3, "check_val_every_n_epoch": None},
    "validation every other epoch": {"check_val_every_n_epoch": 2},
    "max_steps": {"max_steps": 12, "max_epochs": None, "schedule": "val_loss"},
    "limit_train_batches": {"limit_train_batches": 3},
    "reloading": {"reload_dataloaders_every_n_epochs": 2, "max_epochs": 5, "limit_train_batches": 2},
    "bf16": {"precision": "bf16-mixed"},
    "bf16 weights": {"precision": "bf16-true"},
    "fp64": {"precision": "64-true"},
    "GradScaler": {
        "plugins": lambda: MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 2.0**17, growth_interval=2))
    },
    "manual optimisation": {"kind": Manual},
    "compiled": {"compiled": True},
    "unfrozen later": {"others": lambda: [Unfreeze()], "schedule": "val_loss"},
    "weight averaging": {"others": lambda: [callbacks.EMAWeightAveraging(decay=0.8)]},
    "early stopping": {"others": lambda: [callbacks.EarlyStopping("val_loss", 100, patience=2)], "max_epochs": 9},
    "progress bar": {"enable_progress_bar": True},
    "two loaders": {"make_loader": two_loaders()},
    "two loaders, the shorter decides": {"make_loader": two_loaders("min_size")},
    "two loaders, the shorter ends": {"make_loader": two_loaders("max_size")},
    "a loader and a stream": {"make_loader": two_loaders("min_size", lambda: DataLoader(Stream(), 4))},
    "persistent validation": {"make_val_loader": persistent_validation, "val_check_interval": 2},
    "persistent and limited": {"make_loader": WORKER_LOADERS["persistent"], "limit_train_batches": 2},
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


def test_ema(tmp_path):
    """Validation on the average logs other scores than a run without the callback, so that run gets one too."""

    def with_ema(run, seed):
        return train(run or tmp_path / "again", seed, ema={"decay": 0.9, "tau": 3}, schedule="val_loss")

    check_every_resume(with_ema, tmp_path)
