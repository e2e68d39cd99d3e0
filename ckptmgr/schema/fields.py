"""The keys of the schema, each with the type of its value."""

import reprlib
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from ckptmgr.errors import OptionError

SCHEMA_VERSION = "1.0"
MAX_CLASSES = 1_000_000

Fields = Mapping[str, Any]
Text = Annotated[str, Meta(min_length=1)]
Positive = Annotated[int, Meta(ge=1)]
Count = Annotated[int, Meta(ge=0)]
PositiveFloat32 = Annotated[float, Meta(ge=1e-45, le=3.4028234663852886e38)]
Fraction = Annotated[float, Meta(ge=0, le=1)]


class CheckpointMetadataError(OptionError):
    """Metadata does not satisfy the schema."""


class _InputProfile(msgspec.Struct, forbid_unknown_fields=True):
    format: Literal["event_histogram"]
    layout: Literal["HWC"]
    polarity: Literal["positive_negative"]
    encoding: Literal["counts"]
    scale: PositiveFloat32
    window_us: Positive


class _OcrPipeline(msgspec.Struct):
    det_limit_side_len: Positive | None = None
    det_db_thresh: Fraction | None = None
    det_db_box_thresh: Fraction | None = None
    det_db_unclip_ratio: PositiveFloat32 | None = None
    rec_image_shape: tuple[Positive, Positive, Positive] | None = None


# `Any` marks a value that has a rule of its own in code, or none.
REQUIRED: Fields = {
    "model": Any,
    "schema_version": Literal["1.0"],
    "libreyolo_version": Text,
    "model_family": Text,
    "size": Text,
    "task": Any,
    "nc": Annotated[int, Meta(ge=1, le=MAX_CLASSES)],
    "names": Any,
    "imgsz": Positive,
}
OPTIONAL: Fields = {
    **dict.fromkeys(("imgsz_h", "imgsz_w"), Positive),
    "quant": Any,
    "letterbox_pad": Literal["topleft", "center"],
    "input_profile": _InputProfile | None,
    "input_initialization": Literal["random", "rgb_mean"],
    "crop_pct": PositiveFloat32,
    "interpolation": Text,
    **dict.fromkeys(("weight_license", "weight_license_url", "weight_dataset", "weight_commercial_use"), Any),
    **dict.fromkeys(("source", "source_commit", "source_sha256"), Any),
    **dict.fromkeys(("variant", "base_model", "base_revision", "omitted_training_tensors"), Any),
}
BY_TASK: Mapping[str, Fields] = {
    "pose": {
        "num_keypoints": Positive,
        "keypoint_dim": Literal[2, 3],
        "oks_sigmas": list[PositiveFloat32] | None,
        "num_keypoints_per_class": list[Count] | None,
    },
    "mesh": {
        **dict.fromkeys(("body_model", "rotation_format"), Text),
        **dict.fromkeys(("num_betas", "num_body_pose", "num_vertices", "num_joints"), Positive),
    },
    "depth": {"depth_encoding": Literal["inverse_depth", "depth", "log_depth"]},
    "restore": {"degradation": str | None, "dataset": str | None, "scale": Positive},
    "ocr": {"charset": list[str], "pipeline": _OcrPipeline, "components": dict[str, Any]},
}
EXPECTED_BY_TASK = {"pose": ("num_keypoints", "keypoint_dim"), "mesh": ("body_model",), "ocr": ("charset",)}
"""What LibreYOLO needs to rebuild such a model, although its validator does not ask for it."""

REQUIRED_KEYS = tuple(REQUIRED)
RELEASE_KEYS = frozenset(REQUIRED).union(OPTIONAL, *BY_TASK.values()) - {"model"}
"""All that a release takes over from a foreign file."""
TRAINING_KEYS = frozenset(
    {"model", "train_model", "ema", "ema_updates", "is_ema_weights", "optimizer", "scheduler", "scaler", "distiller"}
    | {"epoch", "global_step", "config", "loss", "rng_state", "extra", "state", "best_epoch", "best_loss"}
    | {"best_metric", "best_metric_key", "best_metric_mode", "best_metric_name", "best_metric_value", "best_mAP50_95"}
)
WEIGHT_KEYS = frozenset({"ema_net", "net", "state_dict"})
"""Further places where LibreYOLO looks for weights."""


def type_errors(values: Fields, fields: Fields, prefix: str = "") -> Iterator[str]:
    """One message for each of the fields that is there, with a value of another type."""
    for key, kind in fields.items():
        if key in values:
            try:
                msgspec.convert(values[key], kind)
            except (msgspec.ValidationError, OverflowError) as error:
                yield f"{prefix}{key} cannot be {reprlib.repr(values[key])}: {error}{_choices(kind)}"


def _choices(kind: Any) -> str:
    is_literal = getattr(kind, "__origin__", None) is Literal
    return f" (use {' or '.join(map(repr, kind.__args__))})" if is_literal else ""


def absent(values: Fields, keys: Fields, prefix: str = "") -> list[str]:
    return [f"missing required key: {prefix}{key}" for key in keys if key not in values]


def verdict(errors: list[str], strict: bool) -> list[str]:
    if strict and errors:
        raise CheckpointMetadataError("; ".join(errors))
    return errors


def is_positive(value: object) -> bool:
    return type(value) is int and value > 0
