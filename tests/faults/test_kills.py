"""SIGKILL to a real process, at every storage operation and at random moments."""

import itertools
import os
import random
import shutil
import signal
import threading
import time

import pytest
from support.faults import assert_alike, debris, die, intercepted, steps, train

from ckptmgr import Run
from ckptmgr.run import Listing
from ckptmgr.run.keep import Keep
from ckptmgr.run.pruning import Pruning
from ckptmgr.run.verifying import verify_run
from ckptmgr.storage import open_store

SWEEP = pytest.mark.sweep
# In two epochs: four saves, of which two are bests and two link a file, and two deletions.
OPTIONS = {"frozen": True, "every_epochs": None, "every_steps": 2, "keep_last": 2}


def killed_at(run, moment, action):
    """Moments count from 0: before the first operation, after it, before the second, and so on."""
    moments = itertools.count()

    def around(perform, operation, *paths):
        if next(moments) == moment:
            die()
        result = perform()
        if operation == "replace" and paths[-1].name == "manifest.json":
            os.close(os.open(run.with_name(f"committed-{paths[-1].parent.name.split('-')[1]}"), os.O_CREAT))
        if next(moments) == moment:
            die()
        return result

    def main():
        with intercepted(run, around):
            action()

    return main


def newest_commit(run):
    return max((int(path.name.split("-")[1]) for path in run.parent.glob("committed-*")), default=0)


def assert_sound(run):
    assert [finding.problems for finding in verify_run(Listing.read(open_store(run))) if finding.problems] == []


def assert_recovers(api, run, expected, **options):
    assert_sound(run)
    last = Run(run).last
    if last and last.manifest.best:
        assert Run(run).best
    done = last.step if last else 0
    assert train(api, run, seed=done, **options) == list(range(done + 1, 10))
    assert_alike(run, expected)
    assert Run(run).best.step == 6
    assert debris(run) == []


def each_moment(tmp_path, start, every, prepare, action):
    """Yields the run after each kill, and ends when the action has outlived the moments."""
    for moment in itertools.count(every // 2, every):
        run = tmp_path / str(moment) / "run"
        run.parent.mkdir()
        prepare(run)
        child = start(killed_at(run, moment, lambda: action(run)))  # noqa: B023
        if (code := child.wait()) == 0:
            print(f"{moment // every} kills")
            assert moment > 30
            return
        assert code == -signal.SIGKILL, child.log
        yield run
        shutil.rmtree(run.parent)


@pytest.mark.parametrize("every", [41, pytest.param(1, marks=SWEEP)])
def test_a_kill_at_any_operation_of_saving_and_pruning(api, tmp_path, start, uninterrupted, every):
    expected = uninterrupted(api, **OPTIONS)
    for run in each_moment(tmp_path, start, every, lambda _: None, lambda run: train(api, run, 2, **OPTIONS)):
        assert max(steps(run), default=0) == newest_commit(run)
        assert_recovers(api, run, expected, **OPTIONS)


@pytest.mark.parametrize("every", [23, pytest.param(1, marks=SWEEP)])
def test_a_kill_at_any_operation_of_a_rollback(tmp_path, start, uninterrupted, every):
    options = {"keep_last": 3, "epochs": 2, "resume": 3}
    before, expected = uninterrupted("manager", keep_last=3), uninterrupted("manager", 2)
    copy, roll_back = (lambda run: shutil.copytree(before, run)), lambda run: train("manager", run, **options)
    for run in each_moment(tmp_path, start, every, copy, roll_back):
        assert_sound(run)
        assert train("manager", run, **options) == ([] if newest_commit(run) else [4, 5, 6])
        assert (steps(run), steps(run, set_aside=True), debris(run)) == ([3, 6], [6, 9], [])
        assert_alike(run, expected)


@pytest.mark.parametrize("every", [37, pytest.param(1, marks=SWEEP)])
def test_a_kill_at_any_operation_of_taking_in_another_run(tmp_path, start, uninterrupted, every):
    source, expected = uninterrupted("manager"), uninterrupted("manager", 4)

    def go_on(run):
        return train("manager", run, 4, resume=source)

    for run in each_moment(tmp_path, start, every, lambda _: None, go_on):
        assert_sound(run)
        assert go_on(run) == ([] if newest_commit(run) == 12 else [10, 11, 12])
        assert_alike(run, expected)
        assert (Run(run).best.step, debris(run)) == (6, [])


@pytest.mark.parametrize("every", [13, pytest.param(1, marks=SWEEP)])
def test_a_kill_at_any_operation_of_a_prune_from_outside(tmp_path, start, uninterrupted, every):
    before = uninterrupted("manager", 4, keep_last=4)

    def prune(run):
        Pruning.plan(open_store(run), Keep(1, 1)).apply()

    for run in each_moment(tmp_path, start, every, lambda run: shutil.copytree(before, run), prune):
        assert_sound(run)
        prune(run)
        assert (steps(run), debris(run)) == ([6, 12], [])


@pytest.mark.parametrize("kills", [4, pytest.param(100, marks=SWEEP)])
def test_kills_at_random_moments(api, tmp_path, start, uninterrupted, kills):
    """Each run is killed again and again until it gets through, with the writer's threads running free."""
    options, chance = {"every_steps": 1, "frozen": True}, random.Random(0)
    expected = uninterrupted(api, **options)
    began = time.monotonic()
    start(lambda: train(api, tmp_path / "timed", **options)).wait()
    longest = time.monotonic() - began
    for number in itertools.count():
        run, code, done = tmp_path / str(number), None, 0
        while code != 0 and kills:
            child = start(lambda: train(api, run, seed=done, **options))  # noqa: B023
            timer = threading.Timer(chance.uniform(0, longest), child.end_group)
            timer.start()
            code = child.wait()
            timer.cancel()
            timer.join()
            assert code in (0, -signal.SIGKILL), child.log
            assert_sound(run)
            assert max(steps(run), default=0) >= done
            done, kills = max(steps(run), default=0), kills - bool(code)
        assert_recovers(api, run, expected, allow_changes="seed", **options)  # it may have finished under another
        if not kills:
            break


def test_nothing_is_relied_on_before_it_is_durable(api, run):
    """A kill keeps the page cache, and a power cut does not. So follow what a disk would hold at each operation."""
    trace = []

    def record(perform, operation, *paths):
        result = perform()
        trace.append((operation, *paths))
        return result

    with intercepted(run, record):
        train(api, run, **OPTIONS)
    unsynced_data, unsynced_names, manifests, deletions = set(), set(), [], 0
    for operation, *paths in trace:
        path = paths[-1]
        if path.is_relative_to(run / "history"):
            continue
        if operation == "replace":
            assert paths[0] not in unsynced_data
            unsynced_names.discard(paths[0])
        if operation == "replace" and path.name == "manifest.json":
            assert not unsynced_data
            assert not [name for name in unsynced_names if path.parent in (name, name.parent) or "starts" in name.parts]
            manifests.append(path)
        elif operation == "unlink" and path.name == "manifest.json":
            assert manifests[-1] != path and manifests[-1] not in unsynced_names
            manifests.remove(path)
            deletions += 1
        elif operation != "fsync":  # what is committed is not touched, until its manifest is gone for good
            assert path.with_name("manifest.json") not in (*manifests, *unsynced_names)
        if operation == "fsync":
            unsynced_data.discard(path)
            unsynced_names = {name for name in unsynced_names if name.parent != path}
        elif path != run:
            unsynced_names.add(path)
            unsynced_data |= {path} if operation == "create" else set()
    assert not unsynced_data and not unsynced_names & set(manifests)
    assert deletions >= 2 and any(operation == "link" for operation, *_ in trace)
