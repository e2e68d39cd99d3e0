"""SIGKILL to a real process, before and after each storage operation."""

import itertools
import os
import shutil
import signal

from support.faults import die, intercepted

from ckptmgr.run import Listing
from ckptmgr.run.verifying import verify_run
from ckptmgr.storage import open_store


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
