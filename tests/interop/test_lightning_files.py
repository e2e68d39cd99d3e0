import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
from omegaconf import OmegaConf
from support.foreign import opened, same, save, trained, training_dict, warnings_in
from support.foreign_lightning import Module, fit

from ckptmgr import Run, load, load_weights
from ckptmgr.errors import FormatError, NotFoundError
from ckptmgr.interop.lightning_layout import from_lightning, to_lightning
from ckptmgr.interop.source import Source
from ckptmgr.release.convert import convert

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(many workers|LeafSpec|torch.distributed is disabled|add the following callbacks)"
)
BEST = "old/checkpoints/epoch=1-step=6.ckpt"


@pytest.fixture
def old_run():
    best = ModelCheckpoint("old/checkpoints", monitor="score", mode="min", save_last=True)
    fit(module := Module(), 3, best, ModelCheckpoint("old/checkpoints", filename="newest"))
    return module


def test_a_directory_has_a_last_and_a_best(old_run):
    assert torch.load("old/checkpoints/last.ckpt")["global_step"] == 6  # Lightning left it behind
    state = load("old")
    assert same(state["model"], old_run.state_dict())
    assert [state[key] for key in ("epoch", "global_step", "best_epoch")] == [2, 9, 2]
    assert [state[f"best_metric_{key}"] for key in ("key", "value", "mode")] == ["score", 1.0, "min"]
    best = torch.load(BEST)["state_dict"]
    convert("old", "run")
    for source in ("old", "run"):
        assert same(load_weights(Module(1), source).state_dict(), best)
    assert Run("run").best.metrics == {"score": 1.0}


def test_a_file_that_was_saved_just_before_the_score_does_not_hide_the_best():
    scoring = ModelCheckpoint("old", filename="z{epoch}", monitor="score", mode="min", save_top_k=2)
    fit(module := Module(), 2, ModelCheckpoint("old", filename="a"), scoring)
    assert same(load("old", "best")["model"], module.state_dict())


def test_a_best_that_is_gone_is_said_to_be(old_run, caplog):
    shutil.copy("old/checkpoints/newest.ckpt", BEST)
    convert("old/checkpoints/newest.ckpt", "run")
    assert "not available" in warnings_in(caplog)[0]
    with pytest.raises(NotFoundError):
        load_weights(Module(), "run")


@pytest.mark.parametrize(("step", "epoch"), [(2, -1), (3, 0), (4, 0), (6, 1)])
def test_the_epoch_is_the_last_that_was_finished(step, epoch):
    fit(Module(), 2, ModelCheckpoint("old", filename="{step}", every_n_train_steps=1, save_top_k=-1))
    assert load("old", step)["epoch"] == epoch


def test_weights_alone_are_not_resumable():
    fit(Module(), 1).save_checkpoint("w.ckpt", weights_only=True)
    assert not opened("w.ckpt").resumable
    assert load("w.ckpt").keys() == {"model"}


def test_the_layout_goes_both_ways_without_copying():
    fit(Module(note="a"), 1, EMAWeightAveraging(decay=0.5), ModelCheckpoint(".", filename="a"))
    checkpoint = torch.load("a.ckpt") | {"MixedPrecision": torch.amp.GradScaler("cpu").state_dict()}
    tree = from_lightning(checkpoint)
    assert tree["model"] is checkpoint["current_model_state"] and tree["ema"] is checkpoint["state_dict"]
    assert (tree["ema_updates"], tree["scaler"]["scale"]) == (3, 65536.0)
    assert not {"state_dict", "optimizer_states", "lr_schedulers", "MixedPrecision"} & tree["lightning"].keys()
    source = Source("a", "", tree, opened("a.ckpt").summary, resumable=True)
    assert same(to_lightning(source), checkpoint)
    assert same(to_lightning(source, averaging=False)["state_dict"], checkpoint["current_model_state"])
    assert same(to_lightning(source, for_inference=True)["state_dict"], checkpoint["state_dict"])


@pytest.mark.parametrize("averaging", [False, True])
def test_stock_lightning_resumes_from_what_went_through_a_run(averaging):
    def callbacks():
        return [EMAWeightAveraging(decay=0.5)] * averaging

    fit(whole := Module(), 4, *callbacks())
    fit(Module(note="kept"), 2, *callbacks(), ModelCheckpoint(".", filename="a"))
    convert(convert("a.ckpt", "run"), "b.ckpt")
    loaded = Module.load_from_checkpoint("b.ckpt")
    assert loaded.hparams.note == "kept"
    assert same(loaded.state_dict(), torch.load("a.ckpt")["state_dict"])
    fit(resumed := Module(1), 4, *callbacks(), ckpt_path="b.ckpt")
    assert same(resumed.state_dict(), whole.state_dict())


@pytest.mark.parametrize("limit", [{}, {"max_steps": 12}], ids=str)
def test_stock_lightning_resumes_from_a_state_that_it_did_not_write(limit, recwarn):
    values = training_dict(1)
    for key in ("model", "ema", "train_model"):
        values[key] = {f"net.{name}": value for name, value in values[key].items()}
    convert(save(values, "last.pt"), "b.ckpt")
    trainer = fit(resumed := Module(1, schedule=False), 4, ckpt_path="b.ckpt", **limit)
    assert (trainer.global_step, trainer.current_epoch) == (12, 4)
    assert same(resumed.net.state_dict(), trained(4)[0].state_dict())
    assert not [warning for warning in recwarn if "resuming" in str(warning.message)]
    assert same(load("b.ckpt"), load("last.pt"))


def test_hyperparameters_that_need_pickle_come_out_safe(caplog):
    module = Module(note=OmegaConf.create({"password": "hunter2"}))
    module.hparams.update(data=Path("x"), activation=torch.nn.ReLU)
    fit(module, 1).save_checkpoint("a.ckpt")
    with pytest.raises(FormatError, match="DictConfig"):
        load("a.ckpt")
    convert(convert("a.ckpt", "run", allow_pickle=True), "b.ckpt")
    assert torch.load("b.ckpt")["hyper_parameters"] == {"schedule": True, "data": "x"}
    assert "note, activation" in warnings_in(caplog)[0]


@pytest.mark.parametrize("key", ["state_dict", "model"])
def test_a_sharded_checkpoint(key):
    trainer = fit(module := Module(), 1)
    trainer.save_checkpoint("a.ckpt")
    rest = torch.load("a.ckpt")
    dcp.save({key: rest.pop("state_dict"), "optimizer_0": rest.pop("optimizer_states")[0]}, checkpoint_id="b.ckpt")
    save(rest, "b.ckpt/meta.pt")
    assert same(load("b.ckpt"), load("a.ckpt"))
    assert same(load("b.ckpt")["model"], module.state_dict())
