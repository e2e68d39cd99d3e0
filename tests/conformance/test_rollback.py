"""A start from an earlier checkpoint acts once, sets the later ones aside and deletes none."""

from pathlib import Path

import pytest
from conformance.stepwise import stepwise
from support.faults import HARMS, assert_alike, contents, steps, train

from ckptmgr import Run
from ckptmgr.errors import NotFoundError


@pytest.mark.parametrize("which", [2, "best", "path"])
def test_a_start_is_chosen_once(api, run, which):
    stepwise(api, run, [3, 1, 2, 4], keep_last=9)
    which = Run(run).best.path if which == "path" else which
    assert list(stepwise(api, run, [0, 0, 5], resume=which, keep_last=9)) == [3]
    assert list(stepwise(api, run, [0, 0, 5, 6, 7], resume=which, keep_last=9)) == [4, 5]
    assert steps(run, set_aside=True) == [3, 4]


def test_a_rollback_sets_later_checkpoints_aside_and_a_restart_keeps_the_new_work(api, run, uninterrupted):
    train(api, run, 4, keep_last=4)
    later = {path: data for item in Run(run).checkpoints[1:] for path, data in contents(Path(item.path)).items()}
    worse = (3.0, 4.0, 2.9, 5.0, 5.0)
    assert train(api, run, 2, resume=3, scores=worse, seed=1) == [4, 5, 6]
    assert (Run(run).last.step, Run(run).best.step, steps(run, set_aside=True)) == (6, 3, [6, 9, 12])
    assert train(api, run, 5, resume=3, scores=worse, seed=2) == list(range(7, 16))
    assert (steps(run), Run(run).best.step) == ([9, 12, 15], 9)
    assert train(api, run, 5, resume=3, scores=worse, seed=2) == []  # though step 3 has been pruned by now
    assert later.items() <= contents(run).items()


@pytest.mark.parametrize("harm", HARMS)
def test_a_rollback_is_not_repeated_when_its_record_is_lost(api, run, harm):
    train(api, run, keep_last=4)
    train(api, run, 2, resume=3)
    HARMS[harm](run / "starts" / "000002.json")
    assert train(api, run, resume=3) == [7, 8, 9]


def test_a_rollback_can_be_taken_back(api, run, uninterrupted):
    train(api, run, keep_last=4)
    train(api, run, 2, resume=3)
    assert train(api, run, 4, resume=9, seed=1) == [10, 11, 12]
    assert steps(run, set_aside=True) == [6]
    assert_alike(run, uninterrupted(api, 4))


def test_a_rollback_to_a_step_that_is_not_there_changes_nothing(api, run):
    train(api, run)
    with pytest.raises(NotFoundError, match="It has steps 9, 6"):
        train(api, run, resume=4)
    assert train(api, run, 4) == [10, 11, 12]
