"""One small training, through the manager or the callback, and the means to make things go wrong in it."""

import builtins
import io
import logging
import multiprocessing
import os
import re
import signal
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

import lightning as L
import pytest
import torch
from support.data import Points, network, seed_all, shuffled
from support.exactness import assert_same
from support.inside import saver_of
from torch.utils.data import DataLoader

from ckptmgr import EMA, CheckpointManager, LibreCheckpoint, Run, load
from ckptmgr.storage import LocalStore

SCORES = (3.0, 1.0, 2.0, 2.5, 2.6, 2.7)
"""Of each epoch, which has three steps. The best is at step 6."""
_COMPARED = ["model", "train_model", "optimizer", "global_step", "epoch", "best_metric_value", "best_epoch"]


class Module(L.LightningModule):
    def __init__(self, hooks, scores, frozen):
        super().__init__()
        self.net, self.hooks, self.scores, self.steps = network(), hooks, scores, []
        if frozen:  # large enough for its file to be linked rather than written again
            self.table = torch.nn.Parameter(torch.arange(70_000.0), requires_grad=False)

    def fire(self, name, step):
        if hook := self.hooks.get(name):
            hook(step, self)

    def loss(self, batch, step):
        """`step` is the one that this batch will complete."""
        self.steps.append(step)
        self.fire("forward", step)
        loss = (self.net(batch[1]) - batch[2]).square().mean()
        loss.register_hook(lambda _: self.fire("backward", step))
        return loss

    def training_step(self, batch, index):
        return self.loss(batch, self.global_step + 1)

    def on_train_batch_end(self, *_):
        self.fire("stepped", self.global_step)

    def validation_step(self, batch, index):
        self.fire("validating", self.global_step)
        self.log("val_loss", self.scores[self.current_epoch], batch_size=1)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.net.parameters(), 0.01)

    def settle(self):
        """Wait for the writer's present attempt, so that a test does not depend on its speed."""
        saver = saver_of(self.adapter)
        until(lambda: not saver.busy or saver.failing)


def _with_manager(run, module, loader, epochs, options, close):
    optimizer, ema = module.configure_optimizers(), EMA(module, 0.9, 0)
    ckpt = CheckpointManager(run, model=module, optimizer=optimizer, ema=ema, **options)
    module.adapter = ckpt
    with ExitStack() as stack:
        if close:
            stack.enter_context(ckpt)
        for epoch in ckpt.epochs(epochs):
            for _, batch in ckpt.batches(loader):
                optimizer.zero_grad()
                module.loss(batch, ckpt.step + 1).backward()
                optimizer.step()
                ema.update()
                module.fire("stepped", ckpt.step)
            with ema.applied():
                module.fire("validating", ckpt.step)
                ckpt.report({"val_loss": module.scores[epoch]})


def _with_callback(run, module, loader, epochs, options, close):
    callback = LibreCheckpoint(run, ema={"decay": 0.9, "tau": 0}, **{"publish": False, **options})
    module.adapter = callback
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = L.Trainer(accelerator="cpu", callbacks=[callback], max_epochs=epochs, num_sanity_val_steps=0, **quiet)
    trainer.fit(module, loader, DataLoader([0]))


DRIVERS = {"manager": _with_manager, "callback": _with_callback}


def train(api, run, epochs=3, *, seed=0, scores=SCORES, loader=None, frozen=False, close=True, on=None, **options):
    """Returns the steps that it trained. `on` maps a point within a step to a function of the step and the module."""
    seed_all(seed)
    module = Module(on or {}, scores, frozen)
    DRIVERS[api](run, module, loader() if loader else shuffled(Points(12)), epochs, options, close)
    return module.steps


def at(step, action):
    """A hook that calls `action` with the module at one step."""
    return lambda now, module: action(module) if now == step else None


def assert_alike(run, other):
    assert_same(load(run, keys=_COMPARED), load(other, keys=_COMPARED))


def steps(run, *, set_aside=False):
    return [item.step for item in Run(run).checkpoints if item.set_aside == set_aside]


def debris(run):
    """Whatever is in a run that belongs to no checkpoint, start or history."""
    known = {Path(item.path, name) for item in Run(run).checkpoints for name in (*item.files, "", "files.json")}
    own = re.compile(r"\.lock|starts(/\d+\.(json|claim))?|history(/\d+-\d+\.json)?|step-[^/]+/manifest\.json")
    return [path for path in run.rglob("*") if path not in known and not own.fullmatch(str(path.relative_to(run)))]


def contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def flip(path, bit=None):
    data = bytearray(path.read_bytes())
    bit = len(data) * 8 - 20 if bit is None else bit
    data[bit // 8] ^= 1 << bit % 8
    path.write_bytes(data)


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


HARMS = {"flip": flip, "truncate": truncate, "remove": Path.unlink}


def until(condition):
    while not condition():
        time.sleep(0.002)


class Child:
    """A real process in a group of its own. It is forked, which spares it the import of torch."""

    def __init__(self, directory, function):
        if torch.accelerator.is_available():
            pytest.skip("autograd cannot be forked once it has seen a device: hide the devices to run this")
        self._log = directory / "child.log"
        self._process = multiprocessing.get_context("fork").Process(target=self._main, args=[function])
        self._process.start()
        self.pid = self._process.pid

    def _main(self, function):
        os.setpgid(0, 0)
        forkserver._forkserver._forkserver_pid = None  # that server is a child of the test's process
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a test run in the background ignores it
        with self._log.open("w") as file:
            os.dup2(file.fileno(), 2)
        sys.stderr = io.TextIOWrapper(io.FileIO(2, "w"), write_through=True)
        logging.getLogger().handlers = [logging.StreamHandler()]
        function()

    @property
    def log(self):
        return self._log.read_text()

    @property
    def has_ended(self):
        return self._process.exitcode is not None

    def wait(self):
        """The exit code. Its descendants may live on."""
        try:
            until(lambda: self.has_ended)
        finally:
            self._process.kill()
        return self._process.exitcode

    def end_group(self):
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


@contextmanager
def intercepted(run, around):
    """Calls `around(perform, operation, *paths)` in place of each system call that changes something in `run`."""
    opened = {}

    def replacement(operation, original, paths_of):
        def call(*arguments, **keywords):
            paths = [Path(path) for path in paths_of(*arguments)]
            if not paths or not paths[-1].is_relative_to(run) or paths[-1].name == ".lock":
                return original(*arguments, **keywords)
            return around(lambda: original(*arguments, **keywords), operation, *paths)

        return call

    def created(path, mode="r", *_):
        return [path] if set(mode) & set("xwa+") and not isinstance(path, int) else []

    def noting_open(path, *arguments, **keywords):
        file = stock_open(path, *arguments, **keywords)
        if created(path, *arguments):
            opened[os.fstat(file.fileno()).st_ino] = path
        return file

    def noting_os_open(path, *arguments, **keywords):
        descriptor = stock_os_open(path, *arguments, **keywords)
        opened[os.fstat(descriptor).st_ino] = path
        return descriptor

    stock_open, stock_os_open = builtins.open, os.open
    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(LocalStore, "threads", 1))  # so that the order is always the same
        patches.enter_context(mock.patch("builtins.open", replacement("create", noting_open, created)))
        patches.enter_context(mock.patch("os.open", noting_os_open))
        for name, paths_of in {
            "fsync": lambda descriptor: [opened[os.fstat(descriptor).st_ino]],
            "replace": lambda *paths: paths,
            "link": lambda *paths: paths,
            **dict.fromkeys(["mkdir", "rmdir", "unlink"], lambda path, *_: [path]),
        }.items():
            patches.enter_context(mock.patch.object(os, name, replacement(name, getattr(os, name), paths_of)))
        yield
