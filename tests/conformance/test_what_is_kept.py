"""When a run is saved, which checkpoint is the best, and which ones pruning leaves."""

import math

import pytest
import torch
from conformance.stepwise import of_the_network, stepwise
from support.data import Points, network, shuffled
from support.exactness import assert_same
from support.faults import steps, train

from ckptmgr import Run, load, load_weights
from ckptmgr.errors import NotFoundError, OptionError


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [5, 10]),
        ({"every_epochs": 2, "epochs": 5}, [10, 20, 25]),
        ({"every_epochs": None, "every_steps": 4}, [4, 8, 10]),
        ({"every_steps": 5}, [5, 10]),
        ({"keep_last": 2, "epochs": 4}, [15, 20]),
        ({"keep_last": 0}, [10]),
        ({"keep_last": 1, "keep_every_steps": 4, "epochs": 3}, [4, 8, 12, 15]),
    ],
)
def test_saves_by_epoch_and_step(api, run, options, expected):
    unscored = {"scores": [None] * 5, "loader": lambda: shuffled(Points(20)), "ema": None}
    train(api, run, **{"epochs": 2, "keep_last": 100, **unscored, **options})
    assert steps(run) == expected


def shaped_like(run):
    """A new model with the keys that the adapter has stored."""
    return torch.nn.ModuleDict({"net": network()}) if "net.0.weight" in load(run)["model"] else network()


def test_the_best_is_saved_though_no_save_is_due_and_outlives_the_others(api, run):
    history = stepwise(api, run, [3, 1, 2, 1, 4, 5], every_epochs=None, keep_last=1)
    assert steps(run) == [2, 6]
    assert (Run(run).best.step, Run(run).best.metrics) == (2, {"val_loss": 1})
    assert_same(dict(load_weights(shaped_like(run), run).state_dict()), load(run, "best")["model"])
    assert_same(of_the_network(load(run, "best")["model"]), history[2])


def test_several_best_are_kept(api, run):
    stepwise(api, run, [0.5, 0.1, 0.9, 0.7, 0.2, 0.3], metric="val/acc", monitor="val/acc", keep_best=3, keep_last=1)
    assert steps(run) == [1, 3, 4, 6]


def test_the_best_survives_a_restart(api, run):
    stepwise(api, run, [1, 5])
    stepwise(api, run, [1, 5, 3, 4, 2])
    assert Run(run).best.step == 1


@pytest.mark.parametrize(
    ("scores", "best"),
    [
        ((math.nan, 2.0, 1.0, math.nan), 9),
        ((math.nan, 2.0, 1.0, -math.inf), 9),
        ((2.0, -math.inf, math.inf, 3.0), 3),
        ((math.nan,) * 4, None),
    ],
)
def test_a_score_that_is_not_finite_is_never_the_best(api, run, scores, best):
    train(api, run, 2, scores=scores)
    train(api, run, 4, scores=scores)
    assert (Run(run).last.step, Run(run).best and Run(run).best.step) == (12, best)
    if best is None:
        with pytest.raises(NotFoundError, match="no finite value"):
            load_weights(network(), run)


def test_a_monitor_that_is_never_reported_fails_after_a_commit_and_can_be_corrected(api, run):
    with pytest.raises(OptionError, match=r"'val/acc' was never reported.*val_acc"):
        stepwise(api, run, [1, 2, 3], metric="val_acc", monitor="val/acc", every_epochs=None)
    assert steps(run) == [1]
    assert list(stepwise(api, run, [1, 2, 3], metric="val_acc", monitor="val_acc")) == [2, 3]


def test_the_default_monitor_is_announced_once(api, run, caplog):
    stepwise(api, run, [2, 1], metric="val/loss")
    assert caplog.text.count("lowest val/loss") == 1
