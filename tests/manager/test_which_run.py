import contextlib

import pytest
import torch
from omegaconf import OmegaConf
from support.exactness import assert_same
from support.tiny import Tiny, steps

from ckptmgr import EMA, CheckpointError, CheckpointManager, Run, load, publish
from ckptmgr.errors import InUseError, MismatchError, OptionError, StorageError


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep_lats": 2}, "Did you mean 'keep_last'"),
        ({"every_steps": 0}, "every_steps must be 1 or more"),
        ({"keep_last": "2"}, "keep_last must be a whole number"),
        ({"monitor": "score"}, "Give mode='max' or mode='min'"),
        ({"mode": "up"}, "'min' or 'max'"),
        ({"resume": 3, "init_from": "x"}, "only one"),
        ({"metadata": {"model_family": "yolox"}}, "nc"),
        ({"extra": {"count": 3}}, r"ckpt\.state"),
        ({"optimizer": "adam"}, "torch optimizer"),
        ({"scheduler": print}, "state_dict"),
        ({"model": {}}, r"nn\.Module"),
        ({"ema": EMA(torch.nn.Linear(1, 1))}, "of this model"),
    ],
)
def test_a_bad_argument_fails_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(CheckpointError, match=message):
        Tiny().manager(tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_an_unwritable_directory_fails_at_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match=r"Cannot write to .*file/run.*Choose a directory"):
        Tiny().manager(tmp_path / "file" / "run")


def test_a_used_directory_is_refused_without_a_restore(tmp_path):
    Tiny().train(tmp_path, [1])
    with pytest.raises(InUseError, match="resume='never'"):
        Tiny().manager(tmp_path, resume="never")
    with pytest.raises(InUseError, match=r"restore\(\)"), Tiny().manager(tmp_path) as ckpt:
        ckpt.save()
    assert steps(tmp_path) == [1]


@pytest.mark.parametrize("start", [2, "best", "path"])
def test_a_start_is_chosen_once(tmp_path, start):
    Tiny().train(tmp_path, [3, 1, 2, 4], keep_last=9)
    start = Run(tmp_path).best.path if start == "path" else start
    assert list(Tiny().train(tmp_path, [0, 0, 5], resume=start, keep_last=9)) == [3]
    assert list(Tiny().train(tmp_path, [0, 0, 5, 6, 7], resume=start, keep_last=9)) == [4, 5]
    assert [item.step for item in Run(tmp_path).checkpoints if item.set_aside] == [3, 4]


def test_another_run_is_resumed_into_a_new_one_with_its_best(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    history = Tiny().train(old, [1, 2, 3])
    before = Run(old).checkpoints
    assert list(Tiny(1).train(new, [1, 2, 3, 4], resume=old)) == [4]
    assert list(Tiny(1).train(new, [1, 2, 3, 4, 5], resume=old)) == [5]
    assert Run(old).checkpoints == before
    assert_same(load(new, "best")["model"], history[1])
    Tiny().train(tmp_path / "third", [1])
    with pytest.raises(InUseError, match="did not start from"):
        Tiny().train(tmp_path / "third", [1], resume=old)


def test_init_from_takes_weights_alone_and_only_once(tmp_path):
    history = Tiny().train(tmp_path / "old", [2, 1, 3])
    tiny = Tiny(1, ema=True, lr=0.5)
    with tiny.manager(tmp_path / "new", init_from=tmp_path / "old") as ckpt:
        assert (ckpt.restore(), ckpt.step, len(tiny.optimizer.state)) == (None, 0, 0)
        assert_same(tiny.weights(), history[2])
        assert_same(tiny.ema.state_dict()["ema"], history[2])
        tiny.step()
        ckpt.save()
    assert Run(tmp_path / "new").last.manifest.parent == Run(tmp_path / "old").best.digest
    with Tiny(2, ema=True, lr=0.5).manager(tmp_path / "new", init_from=tmp_path / "old") as ckpt:
        assert ckpt.restore().step == 1


def test_a_release_cannot_be_resumed(tmp_path):
    Tiny().train(tmp_path / "old", [1])
    with pytest.raises(MismatchError, match="init_from"):
        Tiny().train(tmp_path / "new", [1], resume=publish(tmp_path / "old"))


CONFIG = {"data": {"path": "a", "size": 64}, "epochs": 1}


@pytest.mark.parametrize(
    ("tiny", "options", "message"),
    [
        ({"lr": 0.2}, {}, r"optimizer\.lr: 0\.1 -> 0\.2"),
        ({"ema": True}, {}, r"ema\.decay: nothing -> 0\.5"),
        ({}, {"config": {**CONFIG, "data": {"path": "b", "size": 64}}}, r"config\.data\.path: a -> b"),
        ({}, {"monitor": "val_loss", "mode": "max"}, "mode: min -> max"),
        ({}, {"monitor": "val_acc"}, "monitor: val_loss -> val_acc"),
        ({}, {"optimizer": None}, r"optimizer\.class: Adam -> nothing"),
        ({"lr": 0.2}, {"config": {}, "allow_changes": ["lr"]}, r"\(config\.data\.path"),
    ],
)
def test_changed_settings_are_refused_and_listed(tmp_path, tiny, options, message):
    Tiny().train(tmp_path, [1], config=CONFIG)
    changed = Tiny(1, **tiny)
    before = changed.weights()
    with pytest.raises(MismatchError, match=message):
        changed.train(tmp_path, [1, 2], **{"config": CONFIG, **options})
    assert_same(changed.weights(), before)


def test_the_length_and_the_form_of_the_config_may_change(tmp_path):
    Tiny().train(tmp_path, [1], config=CONFIG)
    assert Tiny().train(tmp_path, [1, 2], config=OmegaConf.create({**CONFIG, "epochs": 2}), keep_last=5)


@pytest.mark.parametrize("scheduled", [False, True])
def test_an_allowed_rate_wins_and_its_schedule_goes_on(tmp_path, scheduled):
    def train(epochs, lr, **options):
        tiny, rates = Tiny(lr=lr), []
        scheduler = torch.optim.lr_scheduler.LambdaLR(tiny.optimizer, lambda epoch: 0.5**epoch) if scheduled else None
        with tiny.manager(tmp_path, scheduler=scheduler, **options) as ckpt:
            for _ in ckpt.epochs(epochs):
                rates.append(tiny.optimizer.param_groups[0]["lr"])
                tiny.step()
                if scheduler:
                    scheduler.step()
        return rates

    train(2, 1.0)
    assert train(4, 8.0, allow_changes="lr") == ([2, 1] if scheduled else [8, 8])
    assert train(5, 8.0) == ([0.5] if scheduled else [8])


def test_another_monitor_starts_another_best(tmp_path):
    Tiny().train(tmp_path, [0.1])
    Tiny().train(tmp_path, [0, 0.05], "val_acc", monitor="val_acc", allow_changes=True)
    assert (Run(tmp_path).best.step, load(tmp_path)["best_metric_key"]) == (2, "val_acc")


def test_another_optimizer_starts_without_state(tmp_path):
    Tiny().train(tmp_path, [1])
    tiny = Tiny()
    tiny.optimizer = torch.optim.SGD(tiny.model.parameters(), 0.1, momentum=0.9)
    assert list(tiny.train(tmp_path, [1, 2], allow_changes=["optimizer"])) == [2]


def test_a_closed_manager_says_so(tmp_path):
    with Tiny().manager(tmp_path) as ckpt:
        ckpt.save()
    ckpt.close()
    with pytest.raises(CheckpointError, match="closed"):
        ckpt.save()


def test_from_config(tmp_path):
    (tmp_path / "run.yaml").write_text(f"directory: {tmp_path}/run\nkeep_last: 1\n")
    with CheckpointManager.from_config(tmp_path / "run.yaml", "keep_last=2", model=Tiny().model) as ckpt:
        for step in range(4):
            ckpt.save(step)
    assert steps(tmp_path / "run") == [2, 3]
    with pytest.raises(OptionError, match="no directory"):
        CheckpointManager.from_config({"keep_last": 1}, model=Tiny().model)


def test_a_best_from_another_tool_does_not_silently_hide_training_that_is_scored_otherwise(tmp_path, caplog):
    tiny = Tiny()
    legacy = {"model": tiny.weights(), "optimizer": tiny.optimizer.state_dict(), "epoch": 0, "best_epoch": 1}
    torch.save(legacy | {"best_mAP50_95": 0.9}, tmp_path / "best.pt")
    Tiny().train(tmp_path / "usual", [None, None], resume=tmp_path / "best.pt")
    assert load(tmp_path / "usual")["best_metric_value"] == 0.9
    history = Tiny().train(tmp_path / "usual", [None, None, 5, 4], resume=tmp_path / "best.pt")
    assert_same(load(tmp_path / "usual", "best")["model"], history[max(history)])
    Tiny().train(tmp_path / "unknown", [None, 5, 4], "score", resume=tmp_path / "best.pt")
    assert caplog.text.count("followed metrics/mAP50-95, which this script does not report") == 1


def test_gradients_that_a_step_has_used_are_not_stored(tmp_path):
    sizes = []
    for set_to_none in (False, True):
        tiny = Tiny(width=5000)
        tiny.step()
        if set_to_none:
            tiny.optimizer.zero_grad()
        with tiny.manager(tmp_path / str(set_to_none)) as ckpt:
            ckpt.save()
        sizes.append(Run(ckpt.directory).last.manifest.size)
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize(
    ("key", "exempt"),
    [
        *((key, False) for key in ("diffusion.num_steps", "augment.mirror", "tiles.overlap")),
        *((key, True) for key in ("trainer.num_steps", "schedule.max_epochs", "checkpoint.mirror")),
    ],
)
def test_only_the_length_of_training_and_our_own_options_are_exempt(tmp_path, key, exempt):
    Tiny().train(tmp_path, [1], config=OmegaConf.from_dotlist([f"{key}=1"]))
    with contextlib.nullcontext() if exempt else pytest.raises(MismatchError, match=key):
        Tiny().train(tmp_path, [1, 2], config=OmegaConf.from_dotlist([f"{key}=2"]))


def test_an_allowed_setting_of_a_scheduler_wins(tmp_path):
    for epochs, gamma in [(1, 0.5), (2, 0.9)]:
        tiny = Tiny()
        scheduler = torch.optim.lr_scheduler.ExponentialLR(tiny.optimizer, gamma)
        tiny.train(tmp_path, [None] * epochs, scheduler=scheduler, config={"gamma": gamma}, allow_changes="gamma")
    assert load(tmp_path)["scheduler"]["gamma"] == 0.9


def test_a_layer_that_the_script_now_freezes_stays_frozen(tmp_path):
    Tiny().train(tmp_path, [None])
    tiny = Tiny()
    tiny.model[0].requires_grad_(False)
    tiny.train(tmp_path, [None, None])
    assert not tiny.model[0].weight.requires_grad
