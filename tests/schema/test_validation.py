import copy
import subprocess
import sys
import warnings
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.foreign import EARLY, LAST, LEAN, METADATA, SCHEMA

from ckptmgr import CheckpointError
from ckptmgr.schema import (
    REQUIRED_KEYS,
    TASKS,
    CheckpointMetadataError,
    checked_metadata,
    validate_checkpoint_metadata,
)
from ckptmgr.schema.tasks import SPELLINGS

real = pytest.importorskip("libreyolo.utils.serialization")
VALID = {"model": {}, **SCHEMA}
PROFILE = {"format": "event_histogram", "layout": "HWC", "polarity": "positive_negative", "encoding": "counts"}
PROFILE |= {"scale": 4, "window_us": 50_000}
EVENTS = {"model_family": "yolo9", "input_profile": PROFILE, "input_initialization": "random"}


@pytest.fixture(autouse=True, scope="module")
def without_opencv():
    """LibreYOLO's check of `input_profile` lives in a module that imports OpenCV, which it needs only to draw."""
    with pytest.MonkeyPatch.context() as patch:
        if find_spec("cv2") is None:
            patch.setitem(sys.modules, "cv2", ModuleType("cv2"))
        import_module("libreyolo.utils.event_histogram")


def real_errors(checkpoint):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return real.validate_checkpoint_metadata(checkpoint)
        except (OverflowError, TypeError) as error:  # an infinite class index, or a list where it expects a name
            return [str(error)]


def test_the_tasks_and_their_aliases_are_libreyolos():
    from libreyolo import tasks

    assert len(TASKS) == 20
    assert set(TASKS) == set(tasks.TASKS)
    assert SPELLINGS == tasks.TASK_ALIASES


@pytest.mark.parametrize("path", [LAST, LEAN, EARLY])
def test_real_files_get_the_real_verdict(path):
    checkpoint = torch.load(path)
    assert bool(validate_checkpoint_metadata(checkpoint)) == bool(real_errors(checkpoint)) == (path == EARLY)


def test_every_error_is_returned_and_nothing_is_changed():
    checkpoint = {
        **VALID,
        "task": " Det ",
        "names": {"0": "a", 5: "b"},
        "imgsz": True,
        "size": "",
        "schema_version": 1.0,
    }
    before = copy.deepcopy(checkpoint)
    errors = validate_checkpoint_metadata(checkpoint)
    assert sorted(error.split()[0] for error in errors) == ["imgsz", "names", "schema_version", "size"]
    assert checkpoint == before
    with pytest.raises(CheckpointMetadataError) as raised:
        validate_checkpoint_metadata(checkpoint, strict=True)
    assert str(raised.value) == "; ".join(errors)
    assert isinstance(raised.value, ValueError) and isinstance(raised.value, CheckpointError)


def test_each_required_key_is_named():
    assert validate_checkpoint_metadata({}) == [f"missing required key: {key}" for key in REQUIRED_KEYS]
    assert REQUIRED_KEYS == real.REQUIRED_CHECKPOINT_METADATA_KEYS
    assert validate_checkpoint_metadata([]) == ["checkpoint must be a dict"]


@pytest.mark.parametrize(
    "changes",
    [
        {"names": ["a"]},
        {"names": {}},
        {"names": {" 1 ": 7}},
        {"size": " "},
        {"imgsz_h": 64, "imgsz_w": 32},
        {"fitness_source": "callback", "best_metric_key": "fitness/custom"},
        EVENTS,
        {"input_profile": None, "input_initialization": "rgb_mean"},
        {"task": "pose", "num_keypoints": 2, "keypoint_dim": 3, "oks_sigmas": [0.1, 0.2]},
        {"task": "keypoints", "num_keypoints": 17, "num_keypoints_per_class": [0, 17]},
        {"task": "hmr", "body_model": "mhr", "num_betas": 45, "rotation_format": "euler_zyx"},
        {"task": "depth", "depth_encoding": "log_depth"},
        {"task": "sr", "scale": 4, "degradation": None},
        {"task": "ocr", "charset": ["", "a", " "], "pipeline": {"rec_image_shape": [3, 48, 320]}, "components": {}},
        {"scale": "is only a field of restore"},
    ],
    ids=str,
)
def test_both_validators_accept(changes):
    assert validate_checkpoint_metadata({**VALID, **changes}) == real_errors({**VALID, **changes}) == []


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"names": {True: "a"}}, "names"),
        ({"names": {1.9: "a"}}, "names"),
        ({"names": {0: "a", "0": "b"}}, "twice"),
        ({"names": [False, None]}, "not text"),
        ({"nc": 10**6 + 1}, "nc"),
        ({"imgsz_h": 64}, "together"),
        ({"imgsz_h": 32, "imgsz_w": 96}, "must be 96"),
        ({"letterbox_pad": "left"}, "'topleft' or 'center'"),
        ({"task": "pose", "keypoint_dim": 4}, "keypoint_dim"),
        ({"task": "pose", "num_keypoints": 3, "oks_sigmas": [0.1]}, "oks_sigmas"),
        ({"task": "pose", "num_keypoints": 3, "num_keypoints_per_class": [4]}, "num_keypoints_per_class"),
        ({"task": "mesh", "num_joints": 0}, "num_joints"),
        ({"task": "depth", "depth_encoding": "metric"}, "depth_encoding"),
        ({"task": "restore", "scale": 1.5}, "scale"),
        ({"task": "ocr", "pipeline": {"det_db_thresh": 3}}, "det_db_thresh"),
        ({"task": "ocr", "charset": ["a"], "model": {"rec.head.ctc_head.fc.weight": torch.zeros(3, 2)}}, "3 rows"),
        ({"quant": {"recipe": "int3"}}, "quant.recipe"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_where_we_are_stricter(changes, named):
    (error,) = validate_checkpoint_metadata({**VALID, **changes})
    assert named in error
    assert real_errors({**VALID, **changes}) == []


SCALARS = st.none() | st.booleans() | st.integers(-2, 90) | st.floats() | st.text("01a ", max_size=3)
WORDS = st.sampled_from(["1.0", "callback", "fitness/custom", "random", "yolo9", "det", "Pose ", "detect"])
PROFILES = st.builds(lambda key, value: {**PROFILE, key: value}, st.sampled_from([*PROFILE, "x"]), SCALARS)
VALUES = SCALARS | WORDS | PROFILES | st.lists(SCALARS, max_size=3) | st.dictionaries(SCALARS, SCALARS, max_size=3)
KEYS = st.sampled_from([*VALID, *EVENTS, "fitness_source", "best_metric_key", "imgsz_h", "quant"])
CHECKPOINTS = st.builds(
    lambda base, changes, dropped: {key: value for key, value in (base | changes).items() if key not in dropped},
    st.sampled_from([VALID, VALID | EVENTS]),
    st.dictionaries(KEYS, VALUES, max_size=2),
    st.lists(KEYS, max_size=1),
)


@settings(max_examples=600, deadline=None, database=None)
@given(CHECKPOINTS)
@pytest.mark.filterwarnings("ignore:names has no entry")
def test_whatever_we_accept_or_write_libreyolo_accepts(checkpoint):
    if not validate_checkpoint_metadata(checkpoint):
        assert real_errors(checkpoint) == []
    try:
        written = checked_metadata({key: value for key, value in checkpoint.items() if key != "model"})
    except CheckpointMetadataError:
        return
    assert real_errors({"model": {}, **written}) == []


def test_the_schema_needs_no_torch():
    code = f"import sys, ckptmgr.schema as s; s.checked_metadata({METADATA}); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
