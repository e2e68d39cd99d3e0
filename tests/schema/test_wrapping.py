import inspect
import io
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from support.foreign import METADATA, SCHEMA, warnings_in

from ckptmgr import schema
from ckptmgr.schema import (
    CheckpointMetadataError,
    checked_metadata,
    file_metadata,
    unwrap_libreyolo_checkpoint,
    wrap_libreyolo_checkpoint,
)
from ckptmgr.schema.tasks import SPELLINGS

real = pytest.importorskip("libreyolo.utils.serialization")
WEIGHTS = {"w": torch.ones(2)}


def wrap(**changes):
    return wrap_libreyolo_checkpoint(WEIGHTS, **{**METADATA, **changes})


@pytest.mark.parametrize(
    "name", ["wrap_libreyolo_checkpoint", "validate_checkpoint_metadata", "unwrap_libreyolo_checkpoint"]
)
def test_the_signatures_are_libreyolos(name):
    def outline(module):
        return [(p.name, p.kind, p.default) for p in inspect.signature(getattr(module, name)).parameters.values()]

    assert outline(schema) == outline(real)


def test_wrapping_gives_what_libreyolo_gives():
    for task in SPELLINGS:
        given = {**METADATA, "task": f" {task.upper()}", "names": ["a", "b"], "mine": [1], "absent": None}
        ours, theirs = wrap(**given), real.wrap_libreyolo_checkpoint(WEIGHTS, **given)
        assert ours["model"] is WEIGHTS
        assert list(ours.items()) == list(theirs.items())


def test_names_are_always_a_full_dict():
    with pytest.warns(RuntimeWarning, match="no entry for 0, 2") as caught:
        assert wrap(nc=3, names={"1": "b"})["names"] == {0: "class_0", 1: "b", 2: "class_2"}
    assert caught[0].filename == __file__
    assert wrap(names=None)["names"] == {0: "class_0", 1: "class_1"}
    coco = wrap(nc=80, names=None)["names"]
    assert (coco[0], coco[9], coco[79], len(set(coco.values()))) == ("person", "traffic light", "toothbrush", 80)
    with pytest.raises(CheckpointMetadataError, match="out-of-range"):
        wrap(names=["a", "b", "c"])


def test_a_pair_is_a_rectangle():
    wrapped = wrap(imgsz=(32, 96))
    assert (wrapped["imgsz"], wrapped["imgsz_h"], wrapped["imgsz_w"]) == (96, 32, 96)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"imgsz": None}, "imgsz"),
        ({"imgsz": 64.9}, "imgsz"),
        ({"task": "fly"}, "task"),
        ({"nc": [80]}, "nc"),
        ({"model": {}}, "model"),
        ({"config": {"data": Path("x")}}, "config.data is a PosixPath"),
    ],
)
def test_wrapping_is_strict(changes, named):
    with pytest.raises(CheckpointMetadataError, match=named):
        wrap(**changes)


def test_what_is_wrapped_loads_safely():
    wrapped = wrap(nc=np.int64(2), names=np.array(["a", "b"]), loss=np.float32(0.5), ema=WEIGHTS)
    torch.save(wrapped, buffer := io.BytesIO())
    loaded = torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    assert (loaded["nc"], loaded["names"], loaded["loss"]) == (2, {0: "a", 1: "b"}, 0.5)
    assert wrapped["ema"]["w"] is WEIGHTS["w"]


def test_unwrapping_gives_what_libreyolo_gives():
    for loaded in (wrap(epoch=3), {"model": WEIGHTS, "nc": "x"}, WEIGHTS, {"model": 3}):
        assert unwrap_libreyolo_checkpoint(loaded) == real.unwrap_libreyolo_checkpoint(loaded)
    for loaded, strict in ((WEIGHTS, True), ([], False)):
        with pytest.raises(CheckpointMetadataError):
            unwrap_libreyolo_checkpoint(loaded, strict=strict)


def test_the_option_is_completed_and_made_plain():
    config = OmegaConf.create({**METADATA, "task": "det", "names": ["a", "b"], "note": {"of": "${size}"}})
    checked = checked_metadata(config)
    assert checked == {**SCHEMA, "note": {"of": "n"}}
    assert type(checked["note"]) is dict
    assert checked_metadata(checked) == checked


def test_the_users_own_keys_claim_no_schema():
    assert checked_metadata({"license": "MIT"}) == {"license": "MIT"}
    assert checked_metadata(None) == {}


@pytest.mark.parametrize(
    ("metadata", "named"),
    [
        ({"task": "detect"}, "has task, so schema v1.0 applies.*model_family.*size.*nc.*imgsz"),
        ({"ema": 0.9}, "cannot have the key ema"),
        ({"net": "x"}, "cannot have the key net"),
        ({"where": Path("x")}, "metadata.where"),
        (["task"], "must be a dict"),
    ],
)
def test_the_option_is_strict(metadata, named):
    with pytest.raises(CheckpointMetadataError, match=named):
        checked_metadata(metadata)


def test_a_dict_that_holds_itself_is_refused():
    metadata = {}
    metadata["me"] = metadata
    with pytest.raises(CheckpointMetadataError, match="holds itself"):
        checked_metadata(metadata)


def test_a_task_without_its_fields_is_warned_about(caplog):
    checked_metadata({**METADATA, "task": "pose", "keypoint_dim": 3})
    assert warnings_in(caplog) == ["metadata has no num_keypoints, which LibreYOLO expects of a pose model."]


def test_a_file_gets_the_pair_of_sizes_and_a_new_size_replaces_it():
    stored = file_metadata(SCHEMA)
    assert (stored["imgsz_h"], stored["imgsz_w"]) == (64, 64)
    assert file_metadata(stored, {"imgsz": 96}) == {**SCHEMA, "imgsz": 96, "imgsz_h": 96, "imgsz_w": 96}
