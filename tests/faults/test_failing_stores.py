"""A disk that fails or stalls, under the manager's own calls and at every single operation."""

import errno
import itertools
import os
import signal
import threading
import time

import pytest
import torch
from support.disks import STREAMED, schedule
from support.faults import assert_alike, debris, intercepted, steps, train
from support.training import Training, assert_holds

from ckptmgr import CheckpointManager, Run
from ckptmgr.errors import StorageError, UnstorableError

pytestmark = pytest.mark.usefixtures("short_pauses")


class OneError:
    """Falls just before or just after one operation on a checkpoint or the history."""

    def __init__(self, moment):
        self.moments_left = moment

    def __call__(self, perform, operation, *paths):
        if not any(part.startswith(("step-", "history")) for part in paths[-1].parts):
            return perform()
        self._pass_a_moment()
        result = perform()
        self._pass_a_moment()
        return result

    def _pass_a_moment(self):
        self.moments_left -= 1
        if self.moments_left == -1:
            raise OSError(errno.EIO, "Input/output error")


@pytest.mark.parametrize("every", [19, pytest.param(1, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("options", [{"frozen": True}, STREAMED], ids=["staged", "streamed"])
def test_any_one_operation_may_fail(tmp_path, uninterrupted, options, every):
    """Once it has started, a run gets over an error wherever it falls, and whether or not the call took effect."""
    options = {**options, "max_staging_bytes": 256 << 10} if options is STREAMED else options
    for moment in itertools.count(every // 2, every):
        run, error = tmp_path / str(moment), OneError(moment)
        with intercepted(run, error):
            train("manager", run, 2, keep_last=1, **options)
        assert Run(run).best.step == 6
        assert all(item.damage() == [] for item in Run(run).checkpoints)
        assert_alike(run, uninterrupted("manager", 2, frozen=True))
        if error.moments_left >= 0:
            print(f"{moment // every} errors")
            assert moment > 100
            break


def test_a_script_that_never_closes_still_hears_of_a_failure(run, disk):
    with pytest.raises(StorageError, match="step 6"):
        train("manager", run, close=False, on=schedule(at_9=disk.fail))


def test_wait_raises_until_the_state_is_safe(run, disk):
    training = Training()
    with training.manager(run) as ckpt:
        training.step()
        expected = training.state()
        disk.fail()
        ckpt.save()
        training.step()
        for _ in range(2):
            with pytest.raises(StorageError, match="No checkpoint is safe yet"):
                ckpt.wait()
        disk.heal()
        ckpt.wait()
        assert_holds(run, 1, expected)


def test_the_pauses_grow_however_often_saves_are_due(run, disk, monkeypatch):
    monkeypatch.setattr("ckptmgr.core.backoff.FIRST_PAUSE", 0.05)
    monkeypatch.setattr("ckptmgr.core.backoff.LONGEST_PAUSE", 60)
    training = Training()
    with training.manager(run, every_steps=1) as ckpt:
        disk.only = lambda operation, path: operation == "mkdir"
        disk.fail()
        began = time.monotonic()
        for _ in range(200):
            training.step()
            ckpt.maybe_save()
        doublings = ((time.monotonic() - began) / 0.05 + 2).__ceil__().bit_length()
        assert 1 <= disk.failures <= 2 * doublings + 2
        disk.heal()
    assert Run(run).last.step == 200


def test_a_job_that_was_suspended_does_not_blame_the_store(run, disk, start):
    def main():
        training = Training()
        with training.manager(run, retry_minutes=0.01) as ckpt:
            disk.stall()
            ckpt.save()
            os.kill(os.getpid(), signal.SIGSTOP)
            threading.Timer(0.02, disk.heal).start()
            ckpt.maybe_save()

    child = start(main)
    os.waitid(os.P_PID, child.pid, os.WSTOPPED)
    time.sleep(0.7)
    os.kill(child.pid, signal.SIGCONT)
    assert child.wait() == 0, child.log


@pytest.mark.parametrize("arguments", [{"step": 2**63}, {"metrics": {"\ud800": 1}}, {"metrics": {"x" * 2**24: 1}}])
def test_a_manifest_that_could_not_be_read_is_not_committed(run, arguments):
    with pytest.raises(UnstorableError), CheckpointManager(run, model=torch.nn.Linear(1, 1), keep_last=1) as ckpt:
        ckpt.save(1)
        ckpt.save(**{"step": 2, **arguments})
    assert (steps(run), debris(run)) == ([1], [])
