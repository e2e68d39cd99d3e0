"""A disk that is full, refuses, fails or stalls."""

import os
import resource
import signal
import sys
import tempfile
import time
from pathlib import Path

import pytest
from conformance.drivers import lacks
from support.disks import STREAMED, schedule
from support.faults import assert_alike, debris, steps, train

from ckptmgr import Run, load
from ckptmgr.core import lease, saver
from ckptmgr.errors import StorageError

pytestmark = pytest.mark.usefixtures("short_pauses")


def fill_the_disk(_):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))


def lose_permission(run):
    def action(job):
        os.chmod(run, 0o555)
        if os.getuid() == 0:
            os.seteuid(65534)

    return action


@pytest.mark.parametrize("cause", ["File too large", "Permission denied"])
@pytest.mark.parametrize("options", [{"frozen": True}, STREAMED], ids=["staged", "streamed"])
def test_a_real_refusal_raises_and_the_first_checkpoint_survives(api, start, uninterrupted, cause, options):
    with tempfile.TemporaryDirectory() as parent:  # unlike pytest's own, one that another user can enter
        os.chmod(parent, 0o755)
        run = Path(parent, "run")
        refuse = lose_permission(run) if cause == "Permission denied" else fill_the_disk
        if options is STREAMED and refuse is fill_the_disk:  # its files are small
            options = {**options, "config": {"text": "x" * 200_000}}

        def main():
            with pytest.raises(StorageError, match=f"{cause}.*newest safe checkpoint is at step 3"):
                train(api, run, keep_last=1, on=schedule(at_4=lambda it: (it.settle(), refuse(it))), **options)

        child = start(main)
        assert child.wait() == 0, child.log
        assert "The save of step 6 failed" in child.log
        assert (steps(run), debris(run)) == ([3], [])
        run.chmod(0o755)
        assert train(api, run, seed=1, **options) == [4, 5, 6, 7, 8, 9]
        assert_alike(run, uninterrupted(api, frozen=True))


@pytest.mark.parametrize("options", [{"frozen": True}, STREAMED], ids=["staged", "streamed"])
def test_training_goes_on_through_an_outage(api, run, disk, uninterrupted, caplog, options):
    log = caplog.handler.stream  # ckptmgr searches the hook's closure, and `caplog` leads to all of pytest

    def look_and_heal(job):
        job.settle()
        assert "failed" in log.getvalue() and "Input/output error" in log.getvalue()
        assert steps(run) == [6]
        disk.heal()

    train(api, run, 4, every_steps=1, keep_last=1, on=schedule(at_7=disk.fail, at_11=look_and_heal), **options)
    assert (steps(run), debris(run)) == ([6, 12], [])
    assert_alike(run, uninterrupted(api, 4, frozen=True))


def test_a_best_that_failed_is_written_later_with_its_own_weights(api, run, disk, uninterrupted):
    train(api, run, 4, every_steps=1, on=schedule(at_6=disk.fail, at_11=disk.heal))
    assert disk.failures
    assert (Run(run).best.step, Run(run).last.step) == (6, 12)
    assert_alike(Run(run).best.path, Run(uninterrupted(api)).best.path)


def test_a_best_that_is_lost_does_not_count(api, run, disk):
    """A streamed state cannot be written again, so a later and lesser score has only the committed best to beat."""
    train(api, run, 3, on=schedule(at_6=disk.fail, at_7=disk.heal), **STREAMED)
    assert (Run(run).best.step, load(run)["best_metric_value"]) == (9, 2.0)


def test_failures_raise_in_the_training_thread_after_retry_minutes(api, run, disk):
    reached = []
    hooks = schedule(at_4=disk.fail, at_7=lambda job: (job.settle(), time.sleep(0.07)), at_8=reached.append)
    with pytest.raises(StorageError, match=r"Input/output error.*step 3"):
        train(api, run, retry_minutes=0.001, on=hooks)
    assert (reached, steps(run)) == ([], [3])
    disk.heal()
    assert train(api, run) == [4, 5, 6, 7, 8, 9]


def test_a_signal_on_a_failing_disk_is_an_error_and_not_a_clean_stop(api, run, disk, start):
    hooks = schedule(at_5=lambda job: (disk.fail(job), signal.raise_signal(signal.SIGTERM)))
    child = start(lambda: train(api, run, on=hooks))
    assert child.wait() == 1
    assert "StorageError" in child.log and steps(run) == [3]


def test_an_exception_is_not_hidden_by_the_failure_of_the_save_in_flight(api, run, disk, caplog):
    with pytest.raises(ZeroDivisionError):
        train(api, run, on=schedule(at_4=disk.fail, at_7=lambda _: 1 / 0))
    assert "The newest state has not been saved" in caplog.text


@pytest.fixture
def quick_stalls(monkeypatch):
    monkeypatch.setattr(saver, "_STALL_SECONDS", 0.05)


@pytest.mark.parametrize("options", [{"frozen": True}, STREAMED], ids=["staged", "streamed"])
def test_training_goes_on_through_a_stall(api, run, disk, uninterrupted, quick_stalls, caplog, options):
    train(api, run, 4, every_steps=1, on=schedule(at_7=disk.stall, at_12=disk.heal), **options)
    assert "has not answered" in caplog.text
    assert_alike(run, uninterrupted(api, 4, frozen=True))


@pytest.mark.parametrize("options", [{}, STREAMED], ids=["staged", "streamed"])
def test_a_stall_that_lasts_raises_and_the_process_ends(api, run, disk, start, options):
    train(api, run, 1, **options)
    child = start(lambda: train(api, run, retry_minutes=0.003, on=schedule(at_4=disk.stall), **options))
    assert child.wait() == 1
    assert "StorageError" in child.log and "has not answered" in child.log
    assert train(api, run, **options) == [4, 5, 6, 7, 8, 9]
    assert debris(run) == []


@pytest.mark.parametrize("stuck", ["history", "unlink"])
def test_a_stall_after_the_last_commit_neither_hangs_nor_raises(api, run, disk, quick_stalls, monkeypatch, stuck):
    monkeypatch.setattr(lease, "_HISTORY_SECONDS", 0.05)
    disk.only = lambda operation, path: stuck in (operation, path.parent.name)
    train(api, run, on=schedule(at_9=disk.stall))
    assert Run(run).last.step == 9


def test_one_checkpoint_that_cannot_be_deleted_does_not_keep_the_others(api, run, disk, caplog):
    disk.only = lambda operation, path: operation == "unlink" and "step-00000001" in str(path)
    disk.fail()
    train(api, run, every_steps=1)
    assert steps(run) == [1, 6, 8, 9]
    assert "Could not prune" in caplog.text


def test_debris_that_cannot_be_deleted_does_not_block_a_resume(api, run, disk):
    train(api, run, 1)
    (run / "step-00000004-1.2").mkdir()
    (run / "step-00000004-1.2" / "files.json").touch()
    disk.only = lambda operation, path: operation == "unlink"
    disk.fail()
    assert train(api, run, on=schedule(at_7=disk.heal)) == [4, 5, 6, 7, 8, 9]
    assert debris(run) == []


def test_nothing_is_written_outside_the_run(api, run, start, tmp_path):
    def main():
        written = []

        def note(event, arguments):
            if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR) and not isinstance(arguments[0], int):
                written.append(Path(arguments[0]))

        tempfile.tempdir = str(tmp_path / "absent")
        sys.addaudithook(note)
        train(api, run, publish=not lacks(api, "publish"))
        outside = [path for path in written if not path.is_relative_to(run) and "__pycache__" not in path.parts]
        assert [path.parent.name for path in outside] in ([], ["launches"]), outside

    train(api, tmp_path / "imports")  # torch makes a cache directory of its own when it is first used
    child = start(main)
    assert child.wait() == 0, child.log
