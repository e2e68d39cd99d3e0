"""Where a start begins, and which changes of the script it refuses."""

import contextlib
from functools import partial

import pytest
import torch
from conformance.drivers import lacks
from conformance.stepwise import of_the_network, stepwise
from omegaconf import OmegaConf
from support.data import network
from support.exactness import assert_same
from support.faults import assert_alike, at, steps, train
from support.inside import ema_of
from torch.optim import lr_scheduler

from ckptmgr import Run, load, publish
from ckptmgr.errors import InUseError, MismatchError

AVERAGE = {"decay": 0.5, "tau": 0}
CONFIG = {"data": {"path": "a", "size": 64}, "epochs": 1}


def test_five_restarts_have_one_last(api, run, uninterrupted, caplog):
    for epochs in range(1, 6):
        train(api, run, epochs, seed=epochs - 1)
        assert Run(run).last.step == 3 * epochs == Run(run).checkpoints[-1].step
    assert f"Resuming {run} from step 12" in caplog.text
    assert_alike(run, uninterrupted(api, 5))


def test_a_used_directory_is_refused_to_a_fresh_start(api, run):
    stepwise(api, run, [1])
    with pytest.raises(InUseError, match="resume='never'"):
        stepwise(api, run, [1, 2], resume="never")
    assert steps(run) == [1]


def test_a_finished_run_trains_on_only_if_its_limit_is_raised(api, run):
    stepwise(api, run, [2, 1])
    before = Run(run).checkpoints
    assert stepwise(api, run, [2, 1]) == {}
    assert (Run(run).checkpoints, Run(run).ended) == (before, "finished")
    assert list(stepwise(api, run, [2, 1, 3])) == [3]


def test_another_run_is_resumed_into_a_new_one_with_its_best(api, tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    history = stepwise(api, old, [1, 2, 3])
    before = Run(old).checkpoints
    assert list(stepwise(api, new, [1, 2, 3, 4], seed=1, resume=old)) == [4]
    assert list(stepwise(api, new, [1, 2, 3, 4, 5], seed=1, resume=old)) == [5]
    assert Run(old).checkpoints == before
    assert_same(of_the_network(load(new, "best")["model"]), history[1])
    stepwise(api, tmp_path / "third", [1])
    with pytest.raises(InUseError, match="did not start from"):
        stepwise(api, tmp_path / "third", [1], resume=old)


def test_init_from_takes_weights_alone_and_only_once(api, tmp_path):
    old, new, seen = tmp_path / "old", tmp_path / "new", []
    history = stepwise(api, old, [2, 1, 3])

    def look(job):
        seen.append(len(job.optimizer.state))
        assert_same(job.weights(), history[2])
        assert_same(of_the_network(ema_of(job.adapter).state_dict()["ema"]), history[2])

    script = {"init_from": old, "ema": AVERAGE, "lr": 0.5, "on": {"forward": at(1, look)}}
    assert list(stepwise(api, new, [None], seed=1, **script)) == [1]
    assert Run(new).last.manifest.parent == Run(old).best.digest
    assert (list(stepwise(api, new, [None, None], seed=2, **script)), seen) == ([2], [0])


def test_a_release_cannot_be_resumed(api, tmp_path):
    stepwise(api, tmp_path / "old", [1])
    with pytest.raises(MismatchError, match="init_from"):
        stepwise(api, tmp_path / "new", [1], resume=publish(tmp_path / "old"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lr": 0.2}, r"optimizer\.lr: 0\.01 -> 0\.2"),
        ({"ema": AVERAGE}, r"ema\.decay: nothing -> 0\.5"),
        ({"config": {**CONFIG, "data": {"path": "b", "size": 64}}}, r"config\.data\.path: a -> b"),
        ({"monitor": "val_loss", "mode": "max"}, "mode: min -> max"),
        ({"monitor": "val_acc"}, "monitor: val_loss -> val_acc"),
        ({"lr": 0.2, "config": {}, "allow_changes": ["lr"]}, r"\(config\.data\.path"),
    ],
)
def test_changed_settings_are_refused_and_listed(api, run, changes, message):
    stepwise(api, run, [1], config=CONFIG)
    net = network()
    before = {name: tensor.clone() for name, tensor in net.state_dict().items()}
    with pytest.raises(MismatchError, match=message):
        stepwise(api, run, [1, 2], network=lambda: net, **{"config": CONFIG, **changes})
    if not lacks(api, "refusal before loading"):
        assert_same(dict(net.state_dict()), before)


def test_the_length_and_the_form_of_the_config_may_change(api, run):
    stepwise(api, run, [1], config=CONFIG)
    assert list(stepwise(api, run, [1, 2], config=OmegaConf.create({**CONFIG, "epochs": 2}), keep_last=5)) == [2]


@pytest.mark.parametrize(
    ("key", "exempt"),
    [
        *((key, False) for key in ("diffusion.num_steps", "augment.mirror", "tiles.overlap")),
        *((key, True) for key in ("trainer.num_steps", "schedule.max_epochs", "checkpoint.mirror")),
    ],
)
def test_only_the_length_of_training_and_our_own_options_are_exempt(api, run, key, exempt):
    stepwise(api, run, [1], config=OmegaConf.from_dotlist([f"{key}=1"]))
    with contextlib.nullcontext() if exempt else pytest.raises(MismatchError, match=key):
        assert list(stepwise(api, run, [1, 2], config=OmegaConf.from_dotlist([f"{key}=2"]))) == [2]


@pytest.mark.parametrize("schedule", [None, "epoch"])
def test_an_allowed_rate_wins_and_its_schedule_goes_on(api, run, schedule):
    def rates(epochs, lr, **options):
        seen = []
        on = {"forward": lambda _, job: seen.append(job.optimizer.param_groups[0]["lr"])}
        halving = partial(lr_scheduler.LambdaLR, lr_lambda=lambda epoch: 0.5**epoch)
        stepwise(api, run, [None] * epochs, lr=lr, schedule=schedule, scheduler=halving, on=on, **options)
        return seen

    rates(2, 1.0)
    assert rates(4, 8.0, allow_changes="lr") == ([2, 1] if schedule else [8, 8])
    assert rates(5, 8.0) == ([0.5] if schedule else [8])


def test_an_allowed_setting_of_a_scheduler_wins(api, run):
    for epochs, gamma in [(1, 0.5), (2, 0.9)]:
        script = {"schedule": "epoch", "scheduler": partial(lr_scheduler.ExponentialLR, gamma=gamma)}
        stepwise(api, run, [None] * epochs, **script, config={"gamma": gamma}, allow_changes="gamma")
    assert load(run)["scheduler"]["gamma"] == 0.9


def test_another_monitor_starts_another_best(api, run):
    stepwise(api, run, [0.1])
    stepwise(api, run, [0, 0.05], metric="val_acc", monitor="val_acc", allow_changes=True)
    assert (Run(run).best.step, load(run)["best_metric_key"]) == (2, "val_acc")


def test_another_optimizer_starts_without_state(api, run):
    stepwise(api, run, [1])
    other = partial(torch.optim.SGD, momentum=0.9)
    assert list(stepwise(api, run, [1, 2], optimizer=other, allow_changes=["optimizer"])) == [2]
    assert load(run)["optimizer"]["state"][0].keys() == {"momentum_buffer"}
