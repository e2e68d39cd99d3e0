"""The trainings whose runs are kept in `tests/fixtures`, in `format-1-mid-epoch` and `format-2`. Never change them.

Gradients are whole numbers and each factor is a power of two, so every machine computes the same bits. Epochs have
five shuffled batches, to which two loader workers add noise. `head` steps with each batch, and `body` with every
second, so that a save finds gradients that it has yet to use.

To keep the runs of a new format, with the code that writes it: `python -m support.stored_runs FOLDER`, from `tests`.
"""

import contextlib
import sys
from pathlib import Path
from unittest import mock

import lightning as L
import torch
from torch.utils.data import DataLoader, Dataset

from ckptmgr import CheckpointManager, LibreCheckpoint
from ckptmgr.run.records import Launch

CRASH = 8
"""The batches that the stored runs trained: one epoch, and three batches of the next."""
OPTIONS = {"every_steps": 1, "keep_last": 1, "keep_best": 0}


class Points(Dataset):
    def __len__(self):
        return 5

    def __getitem__(self, index):
        return torch.tensor([float(index), float(torch.randint(8, ()))])


def loader():
    return DataLoader(Points(), shuffle=True, num_workers=2, multiprocessing_context="fork")


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.body = torch.nn.Parameter(torch.ones(2)), torch.nn.Parameter(torch.ones(2))

    def forward(self, x):
        return ((self.head + float(torch.randint(1, 4, ())) * self.body) * x).sum()


class Training:
    def __init__(self, seed, crash):
        torch.manual_seed(seed)
        self.net, self.crash, self.seen = Net(), crash, []
        self.optimizers = [torch.optim.SGD([item], 0.5, momentum=0.5) for item in (self.net.head, self.net.body)]
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizers[0], 3, 0.5)

    def loss(self, x):
        if len(self.seen) == self.crash:
            raise InterruptedError
        self.seen.append((x.tolist(), self.scheduler.get_last_lr(), self.net.head.tolist(), self.net.body.tolist()))
        return self.net(x)

    def update(self, optimizers, index):
        for optimizer in optimizers[: 1 + index % 2]:
            optimizer.step()
            optimizer.zero_grad()
        self.scheduler.step()


def train_loop(run, seed=0, crash=None):
    training, batches = Training(seed, crash), loader()
    objects = {"model": training.net, "optimizer": training.optimizers, "scheduler": training.scheduler}
    with CheckpointManager(run, **objects, **OPTIONS) as ckpt:
        for _ in ckpt.epochs(3):
            for index, x in ckpt.batches(batches):
                training.loss(x).backward()
                training.update(training.optimizers, index)
    return training.seen


class Module(L.LightningModule):
    """Lightning's own accumulation leaves no gradient pending at a save."""

    def __init__(self, training):
        super().__init__()
        self.net, self.script, self.automatic_optimization = training.net, training, False

    def training_step(self, x, index):
        self.manual_backward(self.script.loss(x))
        self.script.update(self.optimizers(), index)

    def configure_optimizers(self):
        return self.script.optimizers, [self.script.scheduler]


def train_lightning(run, seed=0, crash=None):
    training, callback = Training(seed, crash), LibreCheckpoint(run, publish=False, **OPTIONS)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    L.Trainer(accelerator="cpu", max_epochs=3, callbacks=[callback], **quiet).fit(Module(training), loader())
    return training.seen


TRAININGS = {"loop": train_loop, "lightning": train_lightning}


def store(folder):
    """The runs say nothing of the machine that wrote them."""
    folder.mkdir()
    launch = Launch(("python", "train.py"), ".", 0, None)
    with (
        mock.patch("ckptmgr.run.launch.Launch", lambda *_: launch),
        mock.patch("socket.gethostname", lambda: "trainer"),
    ):
        for name, train in TRAININGS.items():
            with contextlib.suppress(InterruptedError):
                train(folder / name, crash=CRASH)
            (folder / name / ".lock").unlink(missing_ok=True)


if __name__ == "__main__":
    store(Path(sys.argv[1]))
