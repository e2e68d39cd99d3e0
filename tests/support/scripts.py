"""One training, through the manager and through the callback, for tests that vary its data."""

import contextlib

import lightning as L
import pytest
import torch
from torch import nn

from ckptmgr import CheckpointManager, LibreCheckpoint


class Crash(Exception):
    pass


class Setup:
    """What a script makes before its loop. Subclasses override the parts that they are about."""

    reloads = 0
    validation = None

    def __init__(self):
        self.network = nn.Linear(4, 1)
        self.build()

    def build(self):
        pass

    def batches(self, epoch):
        return self.loader

    def inputs(self, x):
        return x

    def start_epoch(self, epoch):
        pass

    def end_epoch(self, epoch):
        pass


def with_manager(run, setup, crash=None, epochs=3, **options):
    """Returns the inputs and outputs of each step."""
    steps, optimizer = [], torch.optim.SGD(setup.network.parameters(), 0.01)
    manager = CheckpointManager(run, model=setup.network, optimizer=optimizer, every_steps=1, **options)
    with contextlib.suppress(Crash), manager as ckpt:
        for epoch in ckpt.epochs(epochs):
            setup.start_epoch(epoch)
            for _, batch in ckpt.batches(setup.batches(epoch)):
                if ckpt.step == crash:
                    raise Crash
                optimizer.zero_grad()
                _loss(setup, batch, steps).backward()
                optimizer.step()
            with torch.no_grad():
                list(setup.validation or ())
            setup.end_epoch(epoch)
    return steps


def with_callback(run, setup, crash=None, epochs=3, **options):
    steps = []

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = setup.network

        def train_dataloader(self):
            return setup.batches(self.current_epoch)

        def val_dataloader(self):
            return setup.validation or []

        def training_step(self, batch):
            if self.global_step == crash:
                raise Crash
            return _loss(setup, batch, steps)

        def validation_step(self, batch):
            pass

        def on_train_epoch_start(self):
            setup.start_epoch(self.current_epoch)

        def on_train_epoch_end(self):
            setup.end_epoch(self.current_epoch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    trainer = L.Trainer(
        max_epochs=epochs,
        callbacks=[LibreCheckpoint(run, every_steps=1, **options)],
        reload_dataloaders_every_n_epochs=setup.reloads,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    with contextlib.suppress(Crash):
        trainer.fit(Module())
    return steps


def _loss(setup, batch, steps):
    x = setup.inputs(batch if torch.is_tensor(batch) else batch[0]).float()
    y = setup.network(x)
    steps.append((x.tolist(), y.tolist()))
    return y.square().mean()


both = pytest.mark.parametrize("train", [with_manager, with_callback])
