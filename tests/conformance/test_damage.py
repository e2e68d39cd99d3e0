"""Files that are flipped, cut short or gone, and divergence."""

import math
import shutil
from pathlib import Path

import pytest
from support.faults import HARMS, assert_alike, at, contents, copy_of, debris, flip, steps, train
from support.inside import ema_of

from ckptmgr import Run, load, publish
from ckptmgr.errors import DamagedError, DivergedError, InUseError
from ckptmgr.run import Listing
from ckptmgr.run.verifying import verify_run
from ckptmgr.storage import open_store


def problems(run):
    return [problem for finding in verify_run(Listing.read(open_store(run))) for problem in finding.problems]


def model_file(checkpoint):
    return next(Path(checkpoint.path).glob("model-*"))


@pytest.mark.parametrize("harm", HARMS)
def test_each_damaged_file_is_named_and_the_checkpoint_before_is_used(api, run, uninterrupted, harm, caplog):
    original = uninterrupted(api, frozen=True)
    names = [path.relative_to(original) for path in Path(Run(original).last.path).iterdir()]
    assert len(names) >= 10
    for name in names:
        copy_of(original, run)
        HARMS[harm](run / name)
        assert [str(name) in problem for problem in problems(run)] == [True]
        caplog.clear()
        assert train(api, run, frozen=True, seed=1) == [7, 8, 9], name
        assert str(name) in caplog.text
        assert_alike(run, original)


@pytest.mark.parametrize("harm", HARMS)
def test_no_checkpoint_depends_on_the_runs_other_files(api, run, uninterrupted, harm):
    original = uninterrupted(api)
    for path in [*original.glob("starts/*"), *original.glob("history/*")]:
        HARMS[harm](copy_of(original, run) / path.relative_to(original))
        assert train(api, run, 4, seed=1) == [10, 11, 12]
        assert_alike(run, uninterrupted(api, 4))


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("name", ["manifest.json", "model-*"])
def test_a_run_with_nothing_usable_is_not_started_afresh(api, run, uninterrupted, harm, name):
    options = {"init_from": uninterrupted(api)} if harm == "remove" else {}
    train(api, run, 2, **options)
    for path in list(run.glob(f"step-*/{name}")):
        HARMS[harm](path)
    before = {path: data for path, data in contents(run).items() if path.parent.name != "starts"}
    for _ in range(2):
        with pytest.raises(DamagedError, match="not started afresh"):
            train(api, run, **options)
    with pytest.raises(InUseError, match="already holds a run"):
        train(api, run, resume="never")
    assert before.items() <= contents(run).items()


def test_a_run_emptied_by_hand_starts_afresh_only_once_its_history_is_gone_too(api, run):
    train(api, run, 1)
    shutil.rmtree(Run(run).last.path)
    (run / "step-00000003-2.1").mkdir()
    with pytest.raises(DamagedError, match=r"not started afresh.*history up to step 3"):
        train(api, run, 1)
    shutil.rmtree(run / "history")
    assert train(api, run, 1) == [1, 2, 3]
    assert debris(run) == []


def test_a_damaged_checkpoint_takes_no_place_among_those_kept(api, run):
    train(api, run, 4)
    flip(model_file(Run(run).last))
    train(api, run, 4)
    assert (steps(run), steps(run, set_aside=True)) == ([6, 9, 12], [12])


def test_a_chosen_checkpoint_that_is_damaged_is_an_error(api, run):
    train(api, run)
    flip(next(Path(Run(run).best.path).glob("ema-*")))
    for attempt in (lambda: train(api, run, resume=6), lambda: load(run, "best"), lambda: publish(run)):
        with pytest.raises(DamagedError, match="ema-"):
            attempt()
    assert train(api, run, 4) == [10, 11, 12]


def test_damage_to_a_linked_file_never_costs_both_of_the_newest(api, run):
    train(api, run, 5, frozen=True, keep_last=5)
    (frozen,) = Path(Run(run).last.path).glob("frozen-*")
    assert frozen.stat().st_nlink == 3
    flip(frozen)
    assert train(api, run, 5, frozen=True) == [13, 14, 15]
    assert Run(run).last.damage() == []


def test_a_directory_that_is_not_the_runs_own_is_left_alone(api, run, tmp_path, uninterrupted):
    train(api, run, 1)
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    first = Path(Run(run).last.path)
    first.symlink_to(first.rename(elsewhere / "moved"))
    (elsewhere / "data").mkdir()
    (elsewhere / "data" / "notes.txt").write_text("mine")
    (run / "step-00000001-1.9").symlink_to(elsewhere / "data")
    stranger = shutil.copytree(Run(uninterrupted(api)).best.path, run / "step-00000006-2.1")
    before = contents(elsewhere), contents(stranger)
    assert train(api, run) == [4, 5, 6, 7, 8, 9]
    assert (steps(run), (contents(elsewhere), contents(stranger))) == ([6, 9], before)


def poison(value):
    def action(job):
        job.net[4].bias.data.fill_(value)

    return action


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_weights_that_are_not_finite_never_replace_the_last_finite_ones(api, run, uninterrupted, value, caplog):
    """The scores still improve at step 6, which must not make those weights the best."""
    train(api, run, every_steps=1, keep_last=1, on_divergence="warn", on={"stepped": at(5, poison(value))})
    assert "diverged: step 5" in caplog.text
    assert [(item.step, item.diverged) for item in Run(run).checkpoints] == [(3, 0), (4, 0), (5, 1), (9, 1)]
    assert (Run(run).last.step, Run(run).best.step, load(run)["global_step"]) == (4, 3, 4)
    caplog.clear()
    assert train(api, run, seed=1) == [5, 6, 7, 8, 9]
    assert "has diverged" in caplog.text
    assert_alike(run, uninterrupted(api))


def test_the_score_of_diverged_weights_is_not_the_one_to_beat(api, run):
    def recover(job):
        job.settle()
        for holder in (job.net.state_dict(), ema_of(job.adapter).averages()):
            next(tensor for name, tensor in holder.items() if name.endswith("4.bias")).zero_()

    train(api, run, on={"stepped": at(6, poison(math.nan)), "forward": at(7, recover)})
    assert (Run(run).best.step, load(run)["best_metric_value"]) == (9, 2.0)


def test_a_run_that_diverged_before_its_first_save_is_not_resumed(api, run):
    with pytest.raises(DivergedError, match="No checkpoint is sound"):
        train(api, run, 1, on={"stepped": at(1, poison(math.nan))})
    with pytest.raises(DamagedError, match="has diverged"):
        train(api, run)
