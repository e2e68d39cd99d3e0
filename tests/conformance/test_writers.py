"""A second writer, a dead writer, and checkpoints that vanish under a live one."""

import os
import shutil
import signal

import psutil
import pytest
from support.data import Points, shuffled
from support.faults import assert_alike, at, debris, die, steps, train
from support.training import Training

from ckptmgr import Run
from ckptmgr.errors import InUseError
from ckptmgr.storage import LocalStore


def persistent_workers():
    return shuffled(Points(12), num_workers=2, persistent_workers=True)


def workers():
    return shuffled(Points(12), num_workers=1)


def no_workers():
    return shuffled(Points(12))


@pytest.mark.parametrize("loader", [no_workers, workers])
def test_a_second_writer_is_refused_and_the_first_goes_on(api, run, start, uninterrupted, loader):
    """With workers, some have come and gone by then, and must not have taken the lock with them."""
    child = start(
        lambda: train(api, run, loader=loader, on={"forward": at(5, lambda _: signal.raise_signal(signal.SIGSTOP))})
    )
    os.waitid(os.P_PID, child.pid, os.WSTOPPED)
    for options in ({}, {"resume": 3}):
        with pytest.raises(InUseError, match="another trainer"):
            train(api, run, **options)
    os.kill(child.pid, signal.SIGCONT)
    assert child.wait() == 0, child.log
    assert_alike(run, uninterrupted(api, loader=loader))


def test_a_second_writer_in_the_same_process_is_refused(api, run):
    with Training().manager(run), pytest.raises(InUseError):
        train(api, run)
    assert train(api, run, 1) == [1, 2, 3]


def test_a_dead_writer_blocks_nothing_though_its_workers_live(api, run, start, uninterrupted):
    def die_alone(job):
        job.settle()
        orphans = psutil.Process().children()
        for orphan in orphans:
            orphan.suspend()
        run.with_name("orphans").write_text(" ".join(str(orphan.pid) for orphan in orphans))
        die()

    child = start(lambda: train(api, run, loader=persistent_workers, on={"forward": at(5, die_alone)}))
    assert child.wait() == -signal.SIGKILL
    assert train(api, run, loader=persistent_workers, seed=1) == [4, 5, 6, 7, 8, 9]
    assert [psutil.pid_exists(int(pid)) for pid in run.with_name("orphans").read_text().split()] == [True, True]
    assert_alike(run, uninterrupted(api, loader=persistent_workers))


def test_where_locks_do_not_work_the_older_writer_stops_and_harms_nothing(api, run, monkeypatch, uninterrupted):
    monkeypatch.setattr(LocalStore, "lock", lambda _: lambda: None)

    def take_over(job):
        job.settle()
        assert train(api, run, seed=1) == [4, 5, 6, 7, 8, 9]

    with pytest.raises(InUseError, match="newer writer"):
        train(api, run, keep_last=1, on={"forward": at(5, take_over)})
    assert [item.order for item in Run(run).checkpoints] == [(2, 1), (2, 2)]
    assert_alike(run, uninterrupted(api))


def test_a_run_whose_checkpoints_are_removed_under_it_goes_on(api, run, uninterrupted):
    def remove(job):
        job.settle()
        shutil.rmtree(Run(run).last.path)

    train(api, run, on={"forward": at(5, remove)})
    assert (steps(run), debris(run)) == ([6, 9], [])
    assert_alike(run, uninterrupted(api))
