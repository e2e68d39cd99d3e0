"""The judge of exact resume: a run resumed from any of its checkpoints must be the rest of the uninterrupted run."""

import contextlib
import shutil

import torch

from ckptmgr import Run, load

EVERYTHING = {"every_steps": 1, "keep_last": 1000}
_COMPARED = ("model", "train_model", "ema_updates", "optimizer", "scheduler", "scaler", "global_step", "epoch", "extra")


class NoManager(contextlib.nullcontext):
    """Lets a loop that was written for a manager train without one."""

    epochs, batches, step = range, enumerate, 0

    def __init__(self):
        super().__init__(self)
        self.state = {}

    def report(self, metrics):
        pass


def assert_same(actual, expected, path="state"):
    assert type(actual) is type(expected), path
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{path}: {text}")
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys(), path
        for key in expected:
            assert_same(actual[key], expected[key], f"{path}/{key}")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), path
        for position, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{path}/{position}")
    else:
        assert actual == expected, path


def outcome(run):
    state = load(run)
    return {key: state.get(key) for key in (*_COMPARED, "state", "best_metric_value", "best_epoch", "rng_state")}


def check_every_resume(train, directory, *, at_least=4, every=1):
    """`train(run, seed)` returns the list of what happened, with None for `run` if ckptmgr is to stay out of it."""
    whole = directory / "whole"
    expected = train(whole, 0)
    assert train(None, 0) == expected, "ckptmgr has changed the training"
    checkpoints = Run(whole).checkpoints[:-1]
    assert len(checkpoints) >= at_least
    for number, checkpoint in list(enumerate(checkpoints))[::every]:
        run = directory / f"from-{number}"
        shutil.copytree(checkpoint.path, run / checkpoint.manifest.name)
        happened = train(run, seed=number + 1)
        where = f"resumed from step {checkpoint.step}, epoch {checkpoint.epoch}"
        assert 1 < len(happened) < len(expected), where
        assert happened == expected[-len(happened) :], where
        assert_same(outcome(run), outcome(whole), where)
