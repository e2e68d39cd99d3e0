import os
from pathlib import Path

import pytest
import torch
from support.foreign import EARLY, LAST, LEAN, METADATA, early_dict, fingerprint, flip, same, save, training_dict

from ckptmgr import Run, load, publish
from ckptmgr.errors import DamagedError, FormatError, InUseError, NotFoundError, OptionError
from ckptmgr.release.convert import convert
from ckptmgr.schema import CheckpointMetadataError

real = pytest.importorskip("libreyolo.utils.serialization")


def test_a_real_file_returns_from_a_run_as_it_was():
    convert(convert(LAST, "run"), "back.pt")
    original, back = torch.load(LAST), torch.load("back.pt")
    assert same({key: back[key] for key in original}, original)
    assert back.keys() - original.keys() == {"imgsz_h", "imgsz_w", "global_step", "ckptmgr"}
    assert all(value.data_ptr() == back["ema"][name].data_ptr() for name, value in back["model"].items())


@pytest.mark.parametrize("source", [LAST, LEAN, EARLY])
def test_libreyolo_accepts_what_we_write(source):
    converted = torch.load(convert(source, "new.pt"))
    assert real.validate_checkpoint_metadata(converted) == []
    assert ("optimizer" in converted) == (source != LEAN)
    if source == EARLY:
        assert (converted["best_metric_value"], converted["best_epoch"]) == (0.0, 0)
        assert load("new.pt")["best_metric_value"] is None


def test_metadata_completes_a_file_and_its_best():
    for name, values in {"best": early_dict(1, 0.1, 1), "last": early_dict(3, 0.3, 2)}.items():
        save(values | {"model_family": "rfdetr"}, f"old/weights/{name}.pt")
    with pytest.raises(CheckpointMetadataError, match="missing required key: task"):
        convert("old", "new.pt")
    assert not Path("new.pt").exists()
    assert torch.load(convert("old", "new.pt", metadata={"task": "seg"}))["task"] == "segment"
    convert("old", "run", metadata={"task": "seg"})
    assert torch.load(publish("run"))["task"] == "segment"


def test_a_loss_is_negated_for_libreyolo_and_returns_as_a_loss():
    keys = {"best_metric_key": "distance", "best_metric_value": 2.5, "best_metric_mode": "min"}
    converted = torch.load(convert(save(training_dict(**keys), "last.pt"), "new.pt"))
    assert converted["best_metric_value"] == -2.5
    assert not {"best_mAP50_95", "best_metric_mode"} & converted.keys()
    assert {key: load("new.pt")[key] for key in keys} == keys


@pytest.mark.parametrize("name", ["new.pt", "new.ckpt"])
@pytest.mark.parametrize("best_epoch", [1, 2])
def test_a_converted_file_knows_whether_it_holds_the_best(name, best_epoch):
    convert(convert(save(training_dict(1, best_epoch=best_epoch), "last.pt"), name), "run")
    assert (Run("run").best is not None) == (best_epoch == 2)


def test_libreyolo_takes_one_optimizer():
    values = training_dict()
    with pytest.raises(FormatError, match="several optimizers"):
        convert(save(values | {"optimizer": [values["optimizer"]] * 2}, "last.pt"), "new.pt")


def test_a_bare_state_dict_becomes_a_lean_file():
    save(training_dict()["model"], "bare.pt")
    assert real.validate_checkpoint_metadata(torch.load(convert("bare.pt", "new.pt", metadata=METADATA))) == []
    assert torch.load(convert("bare.pt", "plain.pt")).keys() == {"model"}


def test_nothing_is_replaced():
    save(training_dict(), "old/weights/last.pt")
    convert("old", "run")
    publish("run", "release.pt")
    before = fingerprint(".")
    for destination in ("old/weights/last.pt", "old", "run", "release.pt"):
        with pytest.raises(InUseError, match="exists already"):
            convert("old", destination)
    with pytest.raises(OptionError, match="is a checkpoint"):
        convert("old", f"{Run('run').last.path}/new.pt")
    with pytest.raises(OptionError, match="use publish"):
        convert("old", "new.safetensors")
    assert fingerprint(".") == before


@pytest.mark.parametrize("destination", ["new.pt", "new.ckpt", "run"])
def test_a_failure_leaves_nothing(destination):
    values = training_dict()
    flip(save(values, "last.pt"), values["train_model"]["0.weight"])
    with pytest.raises(DamagedError):
        convert("last.pt", destination)
    with pytest.raises(NotFoundError):
        convert("absent.pt", destination)
    assert os.listdir() == ["last.pt"]


def test_through_urls(tmp_path):
    base = f"memory://{tmp_path.name}"
    place = convert(convert(convert(LAST, f"{base}/run"), f"{base}/a.ckpt"), f"{base}/b.pt")
    assert same(load(place), load(LAST) | {"imgsz_h": 64, "imgsz_w": 64})
