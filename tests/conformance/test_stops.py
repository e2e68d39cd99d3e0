"""Signals and exceptions, in real processes."""

import os
import signal
import sys
import threading
import time

import pytest
from conformance.drivers import lacks, require
from support.data import Points, Slow, shuffled
from support.faults import assert_alike, at, debris, die, intercepted, steps, train, until
from support.stops import send, with_slow_disk
from support.training import Training
from torch.utils.data import DataLoader

from ckptmgr import Run

STOPS = [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1]


@pytest.mark.parametrize(
    ("number", "point", "step"),
    [
        (signal.SIGTERM, "backward", 5),
        (signal.SIGINT, "forward", 1),
        (signal.SIGUSR1, "stepped", 6),
        (signal.SIGTERM, "validating", 6),
        (signal.SIGTERM, "backward", 9),
    ],
)
def test_a_signal_saves_at_the_next_boundary(api, run, start, uninterrupted, number, point, step):
    child = start(lambda: train(api, run, on={point: at(step, send(number))}))
    assert child.wait() == 128 + number, child.log
    assert (Run(run).last.step, Run(run).ended) == (step, "signal")
    assert train(api, run, seed=1) == list(range(step + 1, 10))
    assert_alike(run, uninterrupted(api))


def test_a_signal_waits_for_the_save_in_flight_and_for_its_own(api, run, start):
    child = start(with_slow_disk(run, lambda: train(api, run, on={"backward": at(4, send(signal.SIGTERM))})))
    assert child.wait() == 143, child.log
    assert (steps(run), debris(run)) == ([3, 4], [])


def test_an_interrupted_run_publishes_nothing(api, run, start):
    require(api, "publish")
    child = start(lambda: train(api, run, publish=True, on={"backward": at(5, send(signal.SIGTERM))}))
    assert child.wait() == 143, child.log
    assert not (run / "release").exists()


def test_repeated_signals_do_not_cut_the_save_short(api, run, start):
    def nagging(perform, operation, *paths):
        if "step-00000005" in str(paths[-1]):
            send(signal.SIGTERM, signal.SIGUSR1)()
        return perform()

    def main():
        with intercepted(run, nagging):
            train(api, run, on={"backward": at(5, send(signal.SIGTERM, signal.SIGINT))})

    child = start(main)
    assert child.wait() == 143, child.log
    assert Run(run).last.step == 5


@pytest.mark.parametrize("first", [[], [signal.SIGTERM]])
def test_a_second_ctrl_c_stops_at_once_and_saves_nothing_new(api, run, start, first):
    child = start(lambda: train(api, run, on={"forward": at(5, send(*first, signal.SIGINT, signal.SIGINT))}))
    assert child.wait() == 1, child.log
    assert (steps(run), debris(run)) == ([3], [])


def test_ctrl_c_may_have_ended_the_reader_of_standard_error(api, run, start):
    """As in `python train.py 2>&1 | tee log`."""

    def interrupt(_):
        reader, writer = os.pipe()
        os.dup2(writer, 2)
        os.close(reader)
        send(signal.SIGINT)()

    assert start(lambda: train(api, run, on={"forward": at(5, interrupt)})).wait() == 130
    assert Run(run).last.step == 5


def test_ten_preemptions_leave_two_checkpoints_and_the_best(api, run, start, uninterrupted):
    for step in range(2, 12):
        child = start(lambda: train(api, run, 4, seed=step - 2, on={"backward": at(step, send(signal.SIGTERM))}))  # noqa: B023
        assert child.wait() == 143, child.log
    assert ([item.step for item in Run(run).checkpoints], debris(run)) == ([6, 10, 11], [])
    assert train(api, run, 4) == [12]
    assert_alike(run, uninterrupted(api, 4))


def workers():
    return shuffled(Slow(12), num_workers=1, prefetch_factor=1)


def persistent_workers():
    return shuffled(Slow(12), num_workers=2, prefetch_factor=1, persistent_workers=True)


@pytest.mark.parametrize(
    ("number", "loader"), [(signal.SIGTERM, workers), (signal.SIGINT, persistent_workers), (signal.SIGUSR1, workers)]
)
def test_loader_workers_outlast_a_signal_to_the_group(api, run, start, uninterrupted, number, loader):
    def stop(_):
        send(number)()
        time.sleep(0.05)

    child = start(lambda: train(api, run, loader=loader, on={"forward": at(4, stop)}))
    assert child.wait() == 128 + number, child.log
    assert "Traceback" not in child.log
    assert train(api, run, loader=loader, seed=1) == [5, 6, 7, 8, 9]
    assert_alike(run, uninterrupted(api, loader=loader))


@pytest.mark.parametrize("number", STOPS)
def test_a_signal_while_the_workers_start(api, run, start, number):
    def main():
        train(
            api, run, loader=workers, on={"stepped": at(3, lambda _: os.register_at_fork(after_in_child=send(number)))}
        )

    child = start(main)
    assert child.wait() == 128 + number, child.log
    assert Run(run).last.step == 4


def test_workers_that_we_did_not_start_may_die_of_the_signal(api, run, start):
    def main():
        other = iter(DataLoader(Points(), num_workers=1))
        next(other)

        def stop(_):
            killer = threading.Thread(target=os.system, args=[f"kill -TERM -{os.getpgrp()}"])
            killer.start()
            until(lambda: not other._workers[0].is_alive())
            time.sleep(0.05)

        train(api, run, on={"forward": at(5, stop)})

    child = start(main)
    assert child.wait() == 143, child.log
    assert Run(run).last.step == 5


@pytest.mark.parametrize("named", [True, False])
def test_slurms_warning_requeues_after_the_commit_and_the_job_goes_on(api, run, start, slurm, uninterrupted, named):
    if not named:
        require(api, "no directory")
    directory = run if named else None
    child = start(lambda: train(api, directory, on={"backward": at(5, send(signal.SIGUSR1))}))
    assert child.wait() == 128 + signal.SIGUSR1, child.log
    (call,) = slurm.read_text().splitlines()
    assert call.startswith("requeue 77 ") and "step-00000005" in call
    child = start(lambda: sys.exit(train(api, directory, seed=1) != [6, 7, 8, 9]))
    assert child.wait() == 0, child.log
    assert "from step 5" in child.log
    assert not list(slurm.parent.rglob("hpc_ckpt*"))
    assert_alike(directory or next(slurm.parent.glob("checkpoints/*")), uninterrupted(api))


@pytest.mark.parametrize("step", [6, 9])
def test_a_signal_on_the_last_batch_is_durable_and_requeued_before_the_validation(
    api, run, start, slurm, uninterrupted, step
):
    child = start(lambda: train(api, run, on={"backward": at(step, send(signal.SIGUSR1)), "validating": at(step, die)}))
    assert child.wait() == (-signal.SIGKILL if lacks(api, "stop before validation") else 128 + signal.SIGUSR1), (
        child.log
    )
    (call,) = slurm.read_text().splitlines()
    assert f"step-0000000{step}" in call
    validated = []
    assert train(api, run, seed=1, on={"validating": lambda now, _: validated.append(now)}) == list(range(step + 1, 10))
    assert validated[0] == step
    assert_alike(run, uninterrupted(api))


def test_a_job_that_is_cancelled_is_not_requeued(api, run, start, slurm):
    assert start(lambda: train(api, run, on={"backward": at(5, send(signal.SIGTERM))})).wait() == 143
    assert Run(run).last.step == 5 and not slurm.exists()


def test_a_requeue_that_fails_is_reported(api, run, start, slurm):
    (slurm.parent / "bin" / "scontrol").write_text("#!/bin/sh\nexit 1\n")
    child = start(lambda: train(api, run, on={"backward": at(5, send(signal.SIGUSR1))}))
    assert child.wait() == 128 + signal.SIGUSR1
    assert "could not be requeued" in child.log and Run(run).last.step == 5


def test_the_scripts_own_handlers_run_and_are_put_back(api, run, start):
    def main():
        heard = []

        def handler(number, frame):
            heard.append(number)

        signal.signal(signal.SIGTERM, handler)
        with pytest.raises(SystemExit, match="143"):
            train(api, run, on={"forward": at(5, send(signal.SIGTERM))})
        assert heard == [signal.SIGTERM]
        assert [signal.getsignal(number) for number in STOPS] == [handler, signal.default_int_handler, signal.SIG_DFL]

    child = start(main)
    assert child.wait() == 0, child.log


def test_runs_may_be_closed_in_any_order(api, run, tmp_path, start):
    def main():
        earlier = Training().manager(tmp_path / "earlier")
        with pytest.raises(SystemExit, match="143"):
            train(api, run, on={"forward": at(2, lambda _: earlier.close()), "backward": at(5, send(signal.SIGTERM))})
        assert [signal.getsignal(number) for number in STOPS[:2]] == [signal.SIG_DFL, signal.default_int_handler]

    child = start(main)
    assert child.wait() == 0, child.log
    assert Run(run).last.step == 5


def crash(_):
    raise RuntimeError("out of memory")


@pytest.mark.parametrize("close", [True, False])
def test_an_exception_finishes_the_save_in_flight_and_saves_nothing_new(api, run, start, uninterrupted, close):
    if not close:
        require(api, "no close")
    child = start(with_slow_disk(run, lambda: train(api, run, close=close, on={"backward": at(5, crash)})))
    assert child.wait() == 1
    assert "out of memory" in child.log
    assert (steps(run), debris(run)) == ([3], [])
    assert train(api, run, seed=1) == [4, 5, 6, 7, 8, 9]
    assert_alike(run, uninterrupted(api))
