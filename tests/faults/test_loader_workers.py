"""A signal to the whole job, and the death of the trainer, under each way of starting loader workers."""

import multiprocessing
import os
import signal
import time

import lightning as L
import psutil
import pytest
import torch
from support.data import Points, network, shuffled
from support.faults import until
from support.training import Training

from ckptmgr import CheckpointManager, LibreCheckpoint, Run

METHODS = ["fork", "forkserver", pytest.param("spawn", marks=pytest.mark.sweep)]


def signal_the_job(number=signal.SIGTERM):
    os.killpg(0, number)
    time.sleep(0.2)  # for whoever would die of it


class Module(L.LightningModule):
    def __init__(self, where):
        super().__init__()
        self.net, self.where = network(), where

    def loss(self, batch, place):
        if place == self.where:
            signal_the_job()
        return self.net(batch[1]).square().mean()

    def training_step(self, batch, index):
        return self.loss(batch, ("training", index))

    def validation_step(self, batch, index):
        self.log("val_loss", self.loss(batch, ("validation", index)))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def train(api, run, method, where=None, dataset=None):
    """Two steps of five batches each to an epoch. The workers have little made ahead, so dead ones are missed."""
    multiprocessing.set_forkserver_preload([])
    options = {"num_workers": 1, "prefetch_factor": 1, "multiprocessing_context": method}
    module, loader, validation = Module(where), shuffled(dataset or Points(40), **options), shuffled(**options)
    if api == "callback":
        quiet = {
            "logger": False,
            "enable_progress_bar": False,
            "enable_model_summary": False,
            "num_sanity_val_steps": 0,
        }
        trainer = L.Trainer(max_epochs=2, accumulate_grad_batches=5, callbacks=[LibreCheckpoint(run)], **quiet)
        trainer.fit(module, loader, validation)
        return
    optimizer = module.configure_optimizers()
    with CheckpointManager(run, model=module, optimizer=optimizer) as ckpt:
        for _ in ckpt.epochs(2):
            for index, batch in ckpt.batches(loader):
                module.loss(batch, ("training", index)).backward()
                if index % 5 == 4:
                    optimizer.step()
                    optimizer.zero_grad()
            with torch.no_grad():
                losses = [module.loss(batch, ("validation", index)) for index, batch in enumerate(validation)]
            ckpt.report({"val_loss": sum(losses)})


def assert_stopped(child, run, step, number=signal.SIGTERM):
    assert child.wait() == 128 + number, child.log
    assert "Traceback" not in child.log and "died" not in child.log
    assert (Run(run).last.step, Run(run).ended) == (step, "signal")


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("where", "step"),
    [(("training", 0), 1), pytest.param(("training", 4), 1, marks=pytest.mark.sweep), (("validation", 0), 2)],
    ids=["accumulation", "step", "validation"],
)
def test_a_signal_to_the_job_saves(api, run, start, method, where, step):
    assert_stopped(start(lambda: train(api, run, method, where)), run, step)


class SignalsWhenUnpickled:
    def __init__(self, number):
        self.number = number

    def __reduce__(self):
        return os.killpg, (0, self.number)


@pytest.mark.sweep
@pytest.mark.parametrize("method", ["forkserver", "spawn"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_while_a_worker_imports(api, run, start, method, number):
    dataset = Points(40)
    dataset.trap = SignalsWhenUnpickled(number)
    assert_stopped(start(lambda: train(api, run, method, dataset=dataset)), run, 1, number)


def test_a_signal_while_the_fork_server_imports(run, start):
    child = start(lambda: train("manager", run, "forkserver"))
    until(lambda: any("forkserver" in " ".join(item.cmdline()) for item in psutil.Process(child.pid).children()))
    os.killpg(child.pid, signal.SIGTERM)
    assert_stopped(child, run, 1)


@pytest.mark.parametrize("method", METHODS)
def test_no_process_outlives_a_trainer_that_is_killed(run, start, tmp_path, method):
    def main():
        multiprocessing.set_forkserver_preload([])
        for index, _ in Training().manager(run).batches(shuffled(num_workers=2, multiprocessing_context=method)):
            if index == 1:
                (tmp_path / "ready").touch()
                time.sleep(100)

    child = start(main)
    until(lambda: (tmp_path / "ready").exists() or child.has_ended)
    family = psutil.Process(child.pid).children(recursive=True)
    os.kill(child.pid, signal.SIGKILL)
    assert len(family) >= 2
    until(lambda: not any(map(is_alive, family)))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("method", METHODS[:2])
def test_a_worker_can_still_be_terminated(run, start, method):
    def main():
        multiprocessing.set_forkserver_preload([])
        with Training().manager(run):
            (worker,) = (batches := iter(shuffled(num_workers=1, multiprocessing_context=method)))._workers
            next(batches)
            worker.terminate()
            worker.join()

    child = start(main)
    assert child.wait() == 0, child.log


def test_the_scripts_other_processes_still_obey_signals(run, start):
    def main():
        multiprocessing.set_forkserver_preload([])
        with Training().manager(run) as ckpt:
            list(ckpt.batches(shuffled(num_workers=1, multiprocessing_context="forkserver")))
            other = multiprocessing.get_context("forkserver").Process(target=time.sleep, args=[100])
            other.start()
            other.terminate()
            other.join()
            assert other.exitcode == -signal.SIGTERM

    child = start(main)
    assert child.wait() == 0, child.log
