"""Files that are flipped, cut short or gone, divergence, and rollbacks."""

import math
import shutil
from pathlib import Path

import pytest
import torch
from support.faults import HARMS, assert_alike, at, contents, debris, flip, steps, train
from support.inside import core_of

from ckptmgr import CheckpointManager, Run, load, publish
from ckptmgr.errors import DamagedError, DivergedError, InUseError, NotFoundError
from ckptmgr.run import Listing
from ckptmgr.run.verifying import verify_run
from ckptmgr.storage import open_store


def problems(run):
    return [problem for finding in verify_run(Listing.read(open_store(run))) for problem in finding.problems]


def copy_of(original, run):
    shutil.rmtree(run, ignore_errors=True)
    return shutil.copytree(original, run)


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


@pytest.mark.parametrize("every", [29, pytest.param(1, marks=pytest.mark.sweep)])
def test_no_bit_of_a_manifest_can_flip_unnoticed(run, uninterrupted, every):
    manifest = Path(Run(copy_of(uninterrupted("manager"), run)).last.path, "manifest.json")
    for bit in range(0, 8 * manifest.stat().st_size, every):
        flip(manifest, bit)
        listing = Listing.read(open_store(run))
        assert (listing.last.step, list(listing.unreadable)) == (6, [manifest.parent.name])
        flip(manifest, bit)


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
    def action(module):
        module.net[4].bias.data.fill_(value)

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
    def recover(module):
        module.settle()
        for holder in (module.state_dict(), core_of(module.adapter).state.ema.averages()):
            holder["net.4.bias"].zero_()

    train(api, run, on={"stepped": at(6, poison(math.nan)), "forward": at(7, recover)})
    assert (Run(run).best.step, load(run)["best_metric_value"]) == (9, 2.0)


def test_a_run_that_diverged_before_its_first_save_is_not_resumed(api, run):
    with pytest.raises(DivergedError, match="No checkpoint is sound"):
        train(api, run, 1, on={"stepped": at(1, poison(math.nan))})
    with pytest.raises(DamagedError, match="has diverged"):
        train(api, run)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64])
def test_divergence_is_found_in_any_dtype_and_only_in_what_is_trained(run, dtype):
    model = torch.nn.Linear(3, 1, dtype=dtype)
    model.register_buffer("mask", torch.full([2], -math.inf))
    with CheckpointManager(run, model=model, keep_last=9, on_divergence="warn") as ckpt:
        for step, value in enumerate([torch.finfo(dtype).max, torch.finfo(dtype).min, math.nan, -math.inf]):
            model.weight.data[0, -1] = value
            ckpt.save(step)
    assert [item.diverged for item in Run(run).checkpoints] == [False, False, True, True]


@pytest.mark.parametrize(
    ("scores", "best"),
    [((math.nan, 2.0, 1.0, math.nan), 9), ((2.0, -math.inf, math.inf, 3.0), 3), ((math.nan,) * 4, None)],
)
def test_a_score_that_is_not_finite_is_never_the_best(api, run, scores, best):
    train(api, run, 2, scores=scores)
    train(api, run, 4, scores=scores)
    assert (Run(run).last.step, Run(run).best and Run(run).best.step) == (12, best)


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


def test_five_restarts_have_one_last(api, run, uninterrupted, caplog):
    for epochs in range(1, 6):
        train(api, run, epochs, seed=epochs - 1)
        assert Run(run).last.step == 3 * epochs == Run(run).checkpoints[-1].step
    assert f"Resuming {run} from step 12" in caplog.text
    assert_alike(run, uninterrupted(api, 5))


def test_a_best_from_the_middle_of_a_step_does_not_push_out_the_last_exact_checkpoint(run):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    with CheckpointManager(run, model=model, optimizer=optimizer, keep_last=1, every_steps=1) as ckpt:
        for _ in range(2):
            optimizer.step()
            ckpt.maybe_save()
        ckpt.report({"val_loss": 1.0})
        optimizer.step()
        ckpt.wait()
        assert [item.manifest.reason for item in Run(run).checkpoints] == ["step", "best, within a step"]
