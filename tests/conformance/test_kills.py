"""SIGKILL to a real process, at every storage operation and at random moments."""

import itertools
import random
import shutil
import signal
import threading
import time

import pytest
from conformance.drivers import DRIVERS
from support.faults import assert_alike, debris, intercepted, steps, train
from support.kills import assert_sound, each_moment, newest_commit

from ckptmgr import Run

SWEEP = pytest.mark.sweep


# In two epochs: four saves, of which two are bests and two link a file, and two deletions.
OPTIONS = {"frozen": True, "every_epochs": None, "every_steps": 2, "keep_last": 2}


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


@pytest.mark.parametrize("every", [41, pytest.param(1, marks=SWEEP)])
def test_a_kill_at_any_operation_of_saving_and_pruning(api, tmp_path, start, uninterrupted, every):
    expected = uninterrupted(api, **OPTIONS)
    for run in each_moment(tmp_path, start, every, lambda _: None, lambda run: train(api, run, 2, **OPTIONS)):
        assert max(steps(run), default=0) == newest_commit(run)
        assert_recovers(api, run, expected, **OPTIONS)


def swept_once(every):
    """The operations of a start are the core's alone, so one adapter is enough to try every one of them."""
    return [*((api, every) for api in DRIVERS), pytest.param("manager", 1, marks=SWEEP)]


@pytest.mark.parametrize(("api", "every"), swept_once(23))
def test_a_kill_at_any_operation_of_a_rollback(api, tmp_path, start, uninterrupted, every):
    options = {"keep_last": 3, "epochs": 2, "resume": 3}
    before, expected = uninterrupted(api, keep_last=3), uninterrupted(api, 2)
    copy, roll_back = (lambda run: shutil.copytree(before, run)), lambda run: train(api, run, **options)
    for run in each_moment(tmp_path, start, every, copy, roll_back):
        assert_sound(run)
        assert train(api, run, **options) == ([] if newest_commit(run) else [4, 5, 6])
        assert (steps(run), steps(run, set_aside=True), debris(run)) == ([3, 6], [6, 9], [])
        assert_alike(run, expected)


@pytest.mark.parametrize(("api", "every"), swept_once(37))
def test_a_kill_at_any_operation_of_taking_in_another_run(api, tmp_path, start, uninterrupted, every):
    source, expected = uninterrupted(api), uninterrupted(api, 4)

    def go_on(run):
        return train(api, run, 4, resume=source)

    for run in each_moment(tmp_path, start, every, lambda _: None, go_on):
        assert_sound(run)
        assert go_on(run) == ([] if newest_commit(run) == 12 else [10, 11, 12])
        assert_alike(run, expected)
        assert (Run(run).best.step, debris(run)) == (6, [])


@pytest.mark.parametrize("kills", [4, pytest.param(100, marks=SWEEP)])
def test_kills_at_random_moments(api, tmp_path, start, uninterrupted, kills):
    """Each run is killed again and again until it gets through, with the writer's threads running free."""
    options, chance = {"every_steps": 1, "frozen": True}, random.Random(0)
    expected = uninterrupted(api, **options)
    options["allow_changes"] = "seed"  # a kill may come when the run has finished, and each start has another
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
        assert_recovers(api, run, expected, **options)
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
