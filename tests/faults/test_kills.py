"""SIGKILL to a prune from outside the trainer."""

import shutil

import pytest
from support.faults import debris, steps
from support.kills import assert_sound, each_moment

from ckptmgr.run.keep import Keep
from ckptmgr.run.pruning import Pruning
from ckptmgr.storage import open_store


@pytest.mark.parametrize("every", [13, pytest.param(1, marks=pytest.mark.sweep)])
def test_a_kill_at_any_operation_of_a_prune_from_outside(tmp_path, start, uninterrupted, every):
    before = uninterrupted("manager", 4, keep_last=4)

    def prune(run):
        Pruning.plan(open_store(run), Keep(1, 1)).apply()

    for run in each_moment(tmp_path, start, every, lambda run: shutil.copytree(before, run), prune):
        assert_sound(run)
        prune(run)
        assert (steps(run), debris(run)) == ([6, 12], [])
