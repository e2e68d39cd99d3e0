"""A signal to the whole job, under each way of starting loader workers."""

import itertools
import multiprocessing
import os
import signal
import time

import psutil
import pytest
from conformance.drivers import drive, require
from conformance.scenario import Scenario
from support.data import Points, shuffled
from support.faults import until

from ckptmgr import Run

METHODS = ["fork", "forkserver", pytest.param("spawn", marks=pytest.mark.sweep)]


def signal_the_job_at(point, count):
    """Hooks that do so when the training reaches that point for the `count`-th time."""
    counts = itertools.count(1)

    def hook(*_):
        if next(counts) == count:
            os.killpg(0, signal.SIGTERM)
            time.sleep(0.2)  # for whoever would die of it

    return {point: hook}


def with_workers(api, run, method, where=None, dataset=None):
    """Two steps of five batches each to an epoch. The workers have little made ahead, so dead ones are missed."""
    options = {"num_workers": 1, "prefetch_factor": 1, "multiprocessing_context": method}
    scenario = Scenario(
        loader=lambda: shuffled(dataset or Points(40), **options),
        val_loader=lambda: shuffled(**options),
        epochs=2,
        accumulate=5,
        on=signal_the_job_at(*where) if where else {},
    )
    require(api, *scenario.needs)

    def main():
        multiprocessing.set_forkserver_preload([])
        drive(api, run, scenario)

    return main


def assert_stopped(child, run, step, number=signal.SIGTERM):
    assert child.wait() == 128 + number, child.log
    assert "Traceback" not in child.log and "died" not in child.log
    assert (Run(run).last.step, Run(run).ended) == (step, "signal")


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("where", "step"),
    [(("forward", 1), 1), pytest.param(("forward", 5), 1, marks=pytest.mark.sweep), (("validating", 1), 2)],
    ids=["accumulation", "step", "validation"],
)
def test_a_signal_to_the_job_saves(api, run, start, method, where, step):
    assert_stopped(start(with_workers(api, run, method, where)), run, step)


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
    assert_stopped(start(with_workers(api, run, method, dataset=dataset)), run, 1, number)


def test_a_signal_while_the_fork_server_imports(run, start):
    """The server is started by the core, in the same way under every adapter."""
    child = start(with_workers("manager", run, "forkserver"))
    until(lambda: any("forkserver" in " ".join(item.cmdline()) for item in psutil.Process(child.pid).children()))
    os.killpg(child.pid, signal.SIGTERM)
    assert_stopped(child, run, 1)
