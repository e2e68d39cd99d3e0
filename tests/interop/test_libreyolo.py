import math
import shutil
from pathlib import Path

import pytest
import torch
from support.foreign import (
    EARLY,
    LAST,
    LEAN,
    MAP,
    SCHEMA,
    early_dict,
    fingerprint,
    flip,
    opened,
    same,
    save,
    training_dict,
    warnings_in,
)

from ckptmgr import Run, load, publish
from ckptmgr.errors import DamagedError, NotFoundError
from ckptmgr.interop.verifying import verify_source
from ckptmgr.release.convert import convert

NO_BEST = ("best_metric_key", "best_metric_value")


def released(source, **options):
    return torch.load(publish(source, "release.pt", **options))["model"]


def test_a_real_training_file_reads_as_libreyolo_means_it(caplog):
    real, state = torch.load(LAST), load(LAST)
    copies = {"best_metric", "best_metric_name", "best_mAP50_95"}
    assert same({key: state[key] for key in real.keys() - copies}, {key: real[key] for key in real.keys() - copies})
    assert (state["global_step"], state["best_metric_mode"]) == (200, "max")
    assert not same(state["model"], state["train_model"])
    assert warnings_in(caplog) == []
    assert verify_source(LAST) == []


def test_a_real_lean_file_is_weights_and_metadata(caplog):
    assert same(load(LEAN), torch.load(LEAN))
    assert not opened(LEAN).resumable
    assert warnings_in(caplog) == []


def test_a_real_early_file_gets_one_warning_and_invents_no_best(caplog):
    state = load(EARLY)
    (warning,) = warnings_in(caplog)
    assert all(words in warning for words in ("schema v1.0", "ckptmgr convert", "live weights", "stale"))
    assert (state["best_metric_value"], state["ema_updates"], state["imgsz"]) == (None, 100, 64)
    assert "schema_version" not in state
    assert same(state["train_model"], torch.load(EARLY)["model"])
    assert "missing required key: schema_version" in verify_source(EARLY)[0]


def test_the_warning_names_what_conversion_needs(caplog):
    load(save(early_dict(1, 0.1, 1) | {"model_family": "rfdetr"}, "old file.pt"))
    assert "`ckptmgr convert 'old file.pt' converted.pt --metadata task=...`" in warnings_in(caplog)[0]


def test_the_first_releases_files(caplog):
    values = {key: training_dict()[key] for key in ("epoch", "model", "optimizer", "config", "loss")}
    state = load(save(values, "last.pt"))
    assert (state["epoch"], state["global_step"], state["is_ema_weights"]) == (1, 6, False)
    assert "model_family=..." in warnings_in(caplog)[0]
    assert load(save(early_dict(1, 0.1, 1) | {"model_family": "v9"}, "last.pt"))["model_family"] == "yolo9"


def test_readers_mend_names_and_tasks(caplog):
    state = load(save(training_dict(task="Det", nc=3, names={"0": "a", 7: "x"}), "last.pt"))
    assert (state["task"], state["names"]) == ("detect", {0: "a", 1: "class_1", 2: "class_2"})
    assert "out-of-range" in warnings_in(caplog)[0]


@pytest.mark.parametrize(
    ("keys", "monitor", "expected"),
    [
        (
            {"best_metric_value": 0.4, "best_metric": 0.3, "best_metric_key": "a", "best_metric_name": "b"},
            None,
            ("a", 0.4),
        ),
        ({"best_metric_value": None, "best_metric": 0.3, "best_metric_name": "b"}, None, ("b", 0.3)),
        ({"best_metric_value": math.nan, "best_metric": math.inf, "best_mAP50_95": 0.2}, None, (MAP, 0.2)),
        ({"best_mAP50_95": 0.2, "best_metric_key": "metrics/mIoU"}, None, ("metrics/mIoU", 0.2)),
        ({"best_mAP": torch.tensor(0.25), "best_mAP50": 0.9}, None, (MAP, 0.25)),
        ({"best_mAP50": 0.9}, None, ("metrics/mAP50", 0.9)),
        ({"best_mAP50": 0.9}, MAP, None),
        ({"best_mAP50_95": 0.2, "best_mAP50": 0.9}, "metrics/mAP50", ("metrics/mAP50", 0.9)),
        ({"best_mAP50_95": 0.2, "best_mAP50": 0.9}, "val_loss", None),
        ({"best_metric_value": 0.4}, None, None),
        ({"best_metric_value": 0.4, "best_mAP50_95": 0.4}, MAP, (MAP, 0.4)),
        ({"best_metric_value": 0.0, "best_metric_key": MAP, "best_epoch": 0}, None, None),
        ({"best_metric_value": -2.5, "best_metric_key": "loss/val"}, "loss/val", ("loss/val", 2.5)),
        ({"best_metric_value": 2.5, "best_metric_key": "loss/val"}, None, None),
        ({"best_metric_value": 2.5, "best_metric_key": "loss/val", "best_metric_mode": "min"}, None, ("loss/val", 2.5)),
        ({"best_metric_value": -2.5, "best_metric_key": "metrics/keypoints_mAP50-95"}, None, None),
    ],
)
def test_best_metric_aliases(keys, monitor, expected):
    values = training_dict(without=NO_BEST) | keys
    summary = opened(save(values, "last.pt"), monitor=monitor).summary
    assert (summary.best and (summary.monitor, summary.best.value)) == expected
    assert summary.mode == (expected and ("min" if "loss" in expected[0] else "max"))


@pytest.fixture
def old_run():
    """The second of four epochs was the best."""
    files = {
        "best": training_dict(1),
        "epoch_3": training_dict(2, best_epoch=2),
        "last": training_dict(3, best_epoch=2),
    }
    for name, values in files.items():
        save(values, f"old/weights/{name}.pt")
    return files


def test_a_run_directory_has_a_last_a_best_and_steps(old_run):
    for source in ("old", "old/weights"):
        assert [load(source, which)["epoch"] for which in ("last", "best", 9)] == [3, 1, 2]
    assert load("old/weights/last.pt", "best")["epoch"] == 1
    assert same(released("old"), old_run["best"]["model"])
    assert same(released("old/weights/last.pt"), old_run["last"]["model"])
    with pytest.raises(NotFoundError, match="It has steps 12, 9, 6"):
        load("old", 5)


def test_the_inherited_best_stays_publishable_without_the_source(old_run):
    before = fingerprint("old")
    convert("old", "run")
    assert fingerprint("old") == before
    shutil.rmtree("old")
    assert (Run("run").last.step, Run("run").best.step, Run("run").best.metrics) == (12, 6, {MAP: 0.4})
    assert same(released("run"), old_run["best"]["model"])


@pytest.mark.parametrize("fate", ["gone", "another epoch's", "another run's", "damaged"])
def test_worse_weights_are_never_released_as_the_best(old_run, fate, caplog):
    best = Path("old/weights/best.pt")
    {
        "gone": best.unlink,
        "another epoch's": lambda: save(training_dict(0, best_metric_value=0.1), best),
        "another run's": lambda: save(training_dict(1, best_metric_value=0.3), best),
        "damaged": lambda: flip(best, old_run["best"]["model"]["0.weight"]),
    }[fate]()
    convert("old", "run")
    assert "not available" in warnings_in(caplog)[0]
    assert load("run")["best_metric_value"] == 0.4
    for source in ("old", "run"):
        with pytest.raises((NotFoundError, DamagedError)):
            released(source)
    assert same(released("run", which="last"), old_run["last"]["model"])


def test_a_periodic_file_can_hold_the_best(old_run):
    Path("old/weights/best.pt").rename("old/weights/epoch_2.pt")
    assert same(released("old"), old_run["best"]["model"])


@pytest.mark.parametrize("fate", ["cut", "flipped", "gone"])
def test_a_last_file_that_a_kill_spoiled_is_passed_over(old_run, fate, caplog):
    last = Path("old/weights/last.pt")
    {
        "cut": lambda: last.write_bytes(last.read_bytes()[:3000]),
        "flipped": lambda: flip(last, old_run["last"]["model"]["0.weight"]),
        "gone": last.unlink,
    }[fate]()
    assert load("old")["epoch"] == 2
    assert len(warnings_in(caplog)) == len(verify_source("old")) == (fate != "gone")


def test_an_early_best_gets_its_score_from_the_later_file():
    best = early_dict(1, 0.1, 1)
    save(best, "old/weights/best.pt")
    save(early_dict(3, 0.3, 2), "old/weights/last.pt")
    assert load("old", "best")["best_metric_value"] == 0.3
    convert("old", "run")
    assert Run("run").best.metrics == {MAP: 0.3}
    assert same(released("run"), best["model"])


def test_an_early_score_that_was_since_beaten_is_not_pinned_on_any_weights():
    newest = early_dict(3, 0.3, 2)
    for name, values in {"epoch_2": early_dict(1, 0.1, 1), "best": newest, "last": newest}.items():
        save(values, f"old/weights/{name}.pt")
    assert same(released("old"), newest["model"])
    convert("old", "run")
    assert Run("run").best is None
    with pytest.raises(NotFoundError):
        released("run")


def test_unknown_keys_travel_with_convert_and_not_with_a_release():
    extras = {"letterbox_pad": "center", "distiller": {"w": torch.ones(2)}, "mine": {"a": [1]}, "api_key": "hunter2"}
    convert(convert(save(training_dict(**extras), "last.pt"), "run"), "back.pt")
    assert same({key: torch.load("back.pt")[key] for key in extras}, extras | {"api_key": "<omitted: secret>"})
    for source in ("last.pt", "run", "back.pt"):
        assert torch.load(publish(source, "r.pt")).keys() == {"model", *SCHEMA, "imgsz_h", "imgsz_w", "letterbox_pad"}


def test_an_average_of_the_best_is_not_a_training_state():
    values = training_dict(without=("optimizer", "config", "train_model", "ema", "ema_updates"))
    assert not opened(save(values, "average.pt")).resumable
    assert same(load("average.pt"), values)
