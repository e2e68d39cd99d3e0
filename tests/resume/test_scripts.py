"""Training scripts as people write them. Each is crashed, started again with the same seed, and compared."""

import functools
import itertools
import signal

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch import callbacks
from support.data import Points, network, seed_all, shuffled
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Subset

from ckptmgr import EMA, CheckpointManager, LibreCheckpoint

pytestmark = pytest.mark.filterwarnings("ignore")
within_and_between_epochs = pytest.mark.parametrize("crashes", [[6], [8], [2, 8, 10]])


class Crash(Exception):
    pass


def ends_alike(train, directory, crashes):
    expected = train(directory / "whole", None)
    for step in crashes:
        with pytest.raises((Crash, SystemExit)):
            train(directory / "parts", step)
    return train(directory / "parts", None) == expected


def bits(*states):
    return [[tensor.tolist() for tensor in state.values()] for state in states]


class Loop:
    """Three epochs of four batches. Each subclass changes one thing."""

    set_to_none = True

    def __init__(self, run, crash):
        seed_all(0)
        self.crash, self.model, self.loader, self.extra = crash, network(), shuffled(), {}
        self.build()
        modules = nn.ModuleList([self.model, *self.extra.values()])
        self.optimizer = torch.optim.Adam(modules.parameters(), 0.01)
        self.scheduler = lr_scheduler.ExponentialLR(self.optimizer, 0.8)
        self.ema = None if isinstance(self, Lazy) else EMA(self.model, 0.9, tau=0)
        objects = {name: getattr(self, name) for name in ("model", "optimizer", "scheduler", "ema", "extra")}
        with CheckpointManager(run, **objects, every_steps=1) as self.ckpt:
            self.run()
        self.result = bits(modules.state_dict(), self.ema.state_dict()["ema"] if self.ema else {}), self.ckpt.state

    def build(self):
        pass

    def run(self, epochs=3):
        for epoch in self.ckpt.epochs(epochs):
            self.epoch = epoch
            self.start_epoch()
            for i, (_, x, y) in self.ckpt.batches(self.batches()):
                self.maybe_crash()
                self.optimizer.zero_grad(self.set_to_none)
                (self.model(self.inputs(i, x)) - y).square().mean().backward()
                self.optimizer.step()
                if self.ema:
                    self.ema.update()
            self.end_epoch()
            self.scheduler.step()

    def maybe_crash(self):
        if self.ckpt.step == self.crash:
            raise Crash

    def batches(self):
        return self.loader

    def inputs(self, i, x):
        return x

    start_epoch = end_epoch = build


class Tied(Loop):
    def build(self):
        self.model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 4), nn.Linear(4, 1))
        self.model[2].weight = self.model[0].weight


class Lazy(Loop):
    def build(self):
        self.model[0] = nn.LazyLinear(8)


class ChangesABuffer(Loop):
    def start_epoch(self):
        self.model[1].running_var.mul_(0.9)


class ChangesData(Loop):
    def start_epoch(self):
        self.model[0].weight.data.mul_(0.9)


class ClearsMoments(Loop):
    def start_epoch(self):
        self.optimizer.state.clear()


class ResetsTheAverage(Loop):
    def start_epoch(self):
        self.ema.reset()


class TwoPhases(Loop):
    def run(self):
        super().run(1)
        self.optimizer.param_groups[0]["lr"] = 0.002 + torch.rand(()).item() / 1000
        super().run(3)


class HoldsAList(Loop):
    def run(self):
        self.ckpt.restore()
        self.history = self.ckpt.state.setdefault("history", [])
        super().run()

    def end_epoch(self):
        self.history.append(self.epoch)


class FreezesLate(Loop):
    def build(self):
        self.extra = {"encoder": nn.Linear(4, 4).requires_grad_(False)}

    def run(self):
        self.ckpt.restore()
        self.model[0].requires_grad_(False)
        super().run()

    def start_epoch(self):
        if self.epoch == 1:
            self.model.requires_grad_(True)
            self.extra["encoder"].requires_grad_(True)

    def inputs(self, i, x):
        return self.extra["encoder"](x)


class UnusedBranch(Loop):
    set_to_none = False

    def build(self):
        self.extra = {"heads": nn.ModuleList(nn.Linear(4, 4) for _ in range(2))}

    def inputs(self, i, x):
        return self.extra["heads"][i % 2](x)


class Transformed(Points):
    def noise(self):
        return self.transform()


class GeneratorInAPartial(Loop):
    def build(self):
        self.loader = shuffled(Transformed())
        self.loader.dataset.transform = functools.partial(lambda rng: rng.random(), rng=np.random.default_rng(0))


class PeeksAndValidates(Loop):
    def build(self):
        self.loader = shuffled(num_workers=1)

    def inputs(self, i, x):
        if i == 0:
            next(iter(self.loader))
            assert len(list(self.ckpt.batches(shuffled(Points(8))))) == 2
        return x


class StoppedOnTheLastBatch(Loop):
    def start_epoch(self):
        self.seen = 0

    def maybe_crash(self):
        self.seen += 1
        if self.crash and self.ckpt.step == self.crash - 1:
            signal.raise_signal(signal.SIGTERM)

    def end_epoch(self):
        assert self.seen


class StoppedWhileValidating(Loop):
    def maybe_crash(self):
        pass

    def end_epoch(self):
        if self.crash and self.ckpt.step >= self.crash:
            signal.raise_signal(signal.SIGTERM)
        self.ckpt.save(metrics={"val_loss": 1.0})


class SecondIterator(Loop):
    def start_epoch(self):
        self.other = iter(self.target)

    def build(self):
        self.target = shuffled(Points(32))

    def inputs(self, i, x):
        return x + next(self.other)[1]


class EndlessStream(Loop):
    def build(self):
        self.stream = itertools.chain.from_iterable(itertools.repeat(shuffled(Points(28))))

    def batches(self):
        return itertools.islice(self.stream, 4)


INEXACT = {SecondIterator: "iterates by itself", EndlessStream: "iterates by itself"}


@within_and_between_epochs
@pytest.mark.parametrize("script", [script for script in Loop.__subclasses__() if script not in INEXACT])
def test_loops(tmp_path, script, crashes, caplog):
    crashes = crashes[:2] if script is StoppedWhileValidating else crashes
    assert ends_alike(lambda run, crash: script(run, crash).result, tmp_path, crashes)
    assert "Not bit for bit" not in caplog.text


@pytest.mark.parametrize("script", INEXACT)
def test_loops_that_cannot_be_exact_say_so(tmp_path, script, caplog):
    assert not ends_alike(lambda run, crash: script(run, crash).result, tmp_path, [6])
    assert caplog.text.count(INEXACT[script]) == 1


class Module(L.LightningModule):
    options = ()

    def __init__(self):
        super().__init__()
        self.net = network()

    def others(self):
        return []

    def train_dataloader(self):
        return shuffled()

    def val_dataloader(self):
        return DataLoader(Points(4), 4)

    def training_step(self, batch):
        return (self.net(batch[1]) - batch[2]).square().mean()

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))

    def on_before_backward(self, loss):
        if self.global_step == self.crash and self.trainer.checkpoint_callback:
            raise Crash

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


class EstimatesItsSteps(Module):
    def train_dataloader(self):
        return shuffled(num_workers=1, persistent_workers=True, generator=torch.Generator().manual_seed(1))

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class FindsItsRate(Module):
    def others(self):
        return [callbacks.LearningRateFinder(num_training_steps=15, early_stop_threshold=None, update_attr=False)]


class Aliased(Module):
    def __init__(self):
        super().__init__()
        self.head = self.net[-1]


class LazyModule(Module):
    def __init__(self):
        super().__init__()
        self.net[0] = nn.LazyLinear(8)


class Unfreezes(Module):
    def on_fit_start(self):
        self.net[0].requires_grad_(False)

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.net[0].requires_grad_(True)


class Resamples(Module):
    options = (("reload_dataloaders_every_n_epochs", 2),)

    def train_dataloader(self):
        return shuffled(Subset(Points(32), (torch.randperm(24)[:16] + self.current_epoch).tolist()))


class SharesAGenerator(Module):
    options = (("val_check_interval", 3),)

    def setup(self, stage):
        self.generator = torch.Generator().manual_seed(0)

    def train_dataloader(self):
        return shuffled(generator=self.generator)

    def val_dataloader(self):
        return DataLoader(Points(4), 4, generator=self.generator)


class ReplacesItsOptimizer(Module):
    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.trainer.optimizers = [torch.optim.Adam(self.parameters(), 0.001)]


class SetsUpItsDataset(Module):
    def train_dataloader(self):
        self.points = Points()
        return shuffled(Subset(self.points, range(16)))

    def on_train_epoch_start(self):
        self.points.augment = self.current_epoch != 1


def fit(kind, run, crash):
    seed_all(0)
    module = kind()
    module.crash = crash
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    ours = [LibreCheckpoint(run, every_steps=1)] if run else []
    options = {"enable_checkpointing": bool(run), **quiet, **dict(kind.options)}
    L.Trainer(max_epochs=3, callbacks=[*module.others(), *ours], **options).fit(module)
    return bits(module.state_dict())


@within_and_between_epochs
@pytest.mark.parametrize("kind", Module.__subclasses__())
def test_modules(tmp_path, kind, crashes):
    assert ends_alike(functools.partial(fit, kind), tmp_path, crashes)


@pytest.mark.parametrize("kind", [EstimatesItsSteps, FindsItsRate])
def test_loaders_that_are_made_early_are_not_disturbed(tmp_path, kind):
    assert fit(kind, tmp_path, None) == fit(kind, None, None)
