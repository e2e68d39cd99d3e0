"""A file that has not changed is shared with the checkpoint two back, and every checkpoint still stands alone."""

import os
import shutil
from pathlib import Path

import pytest
from support.inside import saver_of
from support.training import Training, assert_holds, small_network

from ckptmgr import Run


def fine_tune():
    model = small_network(400)
    model[2].requires_grad_(False)
    return Training(model=model)


def train(training, run, saves, after_save=lambda step: None, **options):
    """Returns the state of each step."""
    states = {}
    with training.manager(run, **options) as manager:
        for _ in range(saves):
            training.step()
            states[manager.step] = training.state()
            manager.save()
            manager.wait()
            after_save(manager.step)
    return states


def inodes(checkpoint):
    return {path.name: path.stat().st_ino for path in Path(checkpoint.path).iterdir()}


def shared(first, second):
    return {name.rsplit("-", 2)[0] for name, _ in inodes(first).items() & inodes(second).items()}


def damage_frozen(checkpoint):
    with open(next(Path(checkpoint.path).glob("frozen-*")), "r+b") as file:
        file.seek(5000)
        file.write(b"damage")


def test_frozen_weights_and_their_average_are_linked(tmp_path):
    train(fine_tune(), tmp_path, 5, keep_last=5)
    checkpoints = Run(tmp_path).checkpoints
    for i in range(2, 5):
        assert shared(checkpoints[i], checkpoints[i - 2]) == {"frozen", "ema-frozen"}
        assert not shared(checkpoints[i], checkpoints[i - 1])


def test_under_the_default_keep_rules_most_bytes_are_not_written(tmp_path):
    training, written = fine_tune(), []
    with training.manager(tmp_path) as manager:
        for _ in range(6):
            training.step()
            manager.save()
            manager.wait()
            written.append(saver_of(manager).commits[-1][1].written)
    assert max(written[2:]) < written[0] / 5


def test_each_checkpoint_stands_alone(tmp_path):
    states = train(fine_tune(), tmp_path / "run", 4, keep_last=4)
    for checkpoint in Run(tmp_path / "run").checkpoints:
        assert not any(path.is_symlink() for path in Path(checkpoint.path).iterdir())
        alone = shutil.copytree(checkpoint.path, tmp_path / str(checkpoint.step) / checkpoint.manifest.name)
        assert_holds(checkpoint.path, "last", states[checkpoint.step])  # all before it have been removed
        shutil.rmtree(checkpoint.path)
        assert_holds(alone, "last", states[checkpoint.step])


@pytest.mark.parametrize("damaged", [-1, -2])
def test_one_damaged_file_leaves_one_of_the_two_newest(tmp_path, damaged):
    states = train(fine_tune(), tmp_path, 6)
    damage_frozen(Run(tmp_path).checkpoints[damaged])
    resumed = fine_tune()
    with resumed.manager(tmp_path) as manager:
        assert manager.step == (5 if damaged == -1 else 6)
        assert_holds(tmp_path, manager.step, states[manager.step])
        assert_holds(tmp_path, manager.step, resumed.state())


def test_damage_is_not_handed_on(tmp_path):
    def damage_once(step):
        if step == 3:
            damage_frozen(Run(tmp_path).last)

    states = train(fine_tune(), tmp_path, 5, damage_once)
    assert_holds(tmp_path, 5, states[5])


def test_a_frozen_weight_that_changes_without_a_trace_is_written(tmp_path):
    training = fine_tune()
    states = train(training, tmp_path, 4, lambda step: training.model[2].weight.numpy().fill(step / 1000))
    assert_holds(tmp_path, 4, states[4])


def test_without_hard_links_the_files_are_written(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError("this file system has no links")

    training = fine_tune()
    states = train(training, tmp_path, 4, lambda step: monkeypatch.setattr(os, "link", refuse), keep_last=4)
    assert not shared(*Run(tmp_path).checkpoints[1::2])
    assert_holds(tmp_path, 4, states[4])
