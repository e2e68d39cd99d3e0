"""One small training, through any adapter, and the means to make things go wrong in it."""

import builtins
import dataclasses
import io
import logging
import multiprocessing
import os
import re
import shutil
import signal
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

import pytest
import torch._dynamo  # the first optimizer would import it in every child
from conformance.drivers import drive
from conformance.scenario import Scenario
from support.data import Points, shuffled
from support.exactness import assert_same
from torch.utils.data import DataLoader

from ckptmgr import Run, load
from ckptmgr.storage import LocalStore

SCORES = (3.0, 1.0, 2.0, 2.5, 2.6, 2.7)
"""Of each epoch, which has three steps. The best is at step 6."""
_COMPARED = ["model", "train_model", "optimizer", "global_step", "epoch", "best_metric_value", "best_epoch"]


_FIELDS = {field.name for field in dataclasses.fields(Scenario)}
_USUAL = {
    "scores": SCORES,
    "ema": {"decay": 0.9, "tau": 0},
    "loader": lambda: shuffled(Points(12)),
    "val_loader": lambda: DataLoader([0]),
}


def scenario_of(epochs=3, **arguments):
    """Each argument is a field of `Scenario`, or else an option of the adapter."""
    fields = {name: arguments.pop(name) for name in _FIELDS & arguments.keys()}
    return Scenario(epochs=epochs, options=arguments, **_USUAL | fields)


def train(api, run, epochs=3, *, seed=0, **arguments):
    """Returns the steps that it trained."""
    return drive(api, run, scenario_of(epochs, **arguments), seed).steps


def at(step, action):
    """A hook that calls `action` with the job at one step."""
    return lambda now, job: action(job) if now == step else None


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
        os.setsid()  # in a mere group, its death would make the kernel wake the children that a test has stopped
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


def copy_of(original, run):
    shutil.rmtree(run, ignore_errors=True)
    return shutil.copytree(original, run)
