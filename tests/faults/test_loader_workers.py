"""What becomes of loader workers and other processes, under each way of starting them."""

import multiprocessing
import os
import signal
import time

import psutil
import pytest
from support.data import shuffled
from support.faults import until
from support.training import Training

METHODS = ["fork", "forkserver", pytest.param("spawn", marks=pytest.mark.sweep)]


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
