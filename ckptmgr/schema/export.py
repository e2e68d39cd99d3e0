"""The metadata of exported models: in an ONNX file, or in a JSON sidecar."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from ckptmgr.schema.fields import (
    OPTIONAL,
    REQUIRED,
    CheckpointMetadataError,
    Count,
    Fields,
    Fraction,
    Positive,
    PositiveFloat32,
    Text,
    absent,
    type_errors,
    verdict,
)
from ckptmgr.schema.metadata import file_metadata, plain
from ckptmgr.schema.names import has_classes
from ckptmgr.schema.tasks import canonical_task
from ckptmgr.schema.validation import identity_errors

Runtime = Literal["onnx", "executorch", "mnn"]
SIDECARS: dict[str, Runtime] = {".pte.json": "executorch", ".mnn.json": "mnn"}

_COMMON: Fields = {key: kind for key, kind in REQUIRED.items() if key != "model"}
_WORDS: Fields = {
    **dict.fromkeys(("model_size", "default_task", "precision", "exported_from"), Text),
    "letterbox_pad": OPTIONAL["letterbox_pad"],
    "pose_input": Literal["person_crop"],
    "gaze_input": Literal["face_crop"],
    "interpolation": Literal["bilinear", "bicubic"],
    "resize_mode": Literal["center_crop", "stretch"],
}
# ONNX stores these as text too.
_VALUES: Fields = {
    **dict.fromkeys(("imgsz_h", "imgsz_w", "nb_classes", "max_det", "num_bins"), Positive),
    **dict.fromkeys(("num_keypoints", "keypoint_dim"), Positive),
    **dict.fromkeys(("dynamic", "half", "obb", "segmentation", "nms", "nms_raw_output"), bool),
    **dict.fromkeys(("nms_conf", "nms_iou"), Fraction),
    **dict.fromkeys(("crop_pct", "bin_width_deg"), PositiveFloat32),
    **dict.fromkeys(("norm_mean", "norm_std"), tuple[float, float, float]),
    "offset_deg": float,
    "supported_tasks": list[str],
    "num_keypoints_per_class": list[Count],
}
_MIRRORS = {"model_size": "size", "nb_classes": "nc"}
_RECTANGULAR = ("yolo9", "yolo9_e2e", "yolo9_p2", "hrnet", "nafnet", "realesrgan", "quicksrnet", "ppliteseg")
_MNN_FAMILIES = "yolo9 yolo9_e2e yolo9_p2 rfdetr ec rtdetr rtdetrv2 rtdetrv4 dfine deim deimv2 yolonas"
_FIXED: Fields = {"precision": Annotated[str, Meta(pattern="^(?i:fp32)$")], "dynamic": bool}
_BY_RUNTIME: Mapping[str, Fields] = {
    "executorch": {
        **_FIXED,
        "executorch_delegate": Annotated[str, Meta(pattern="^(?i:xnnpack)$")],
        "executorch_version": Text,
        "executorch_delegate_partitions": Positive,
    },
    "mnn": {
        **_FIXED,
        "format": Literal["mnn"],
        "model_family": Literal[tuple(_MNN_FAMILIES.split())],
        "mnn_version": Text,
        "mnn_backend": Literal["cpu"],
        "mnn_input_names": tuple[Text],
        "mnn_output_names": Annotated[list[Text], Meta(min_length=1)],
        "mnn_input_shape": tuple[Positive, Literal[3], Positive, Positive],
    },
}


def validate_export_metadata(metadata: Any, runtime: Runtime | None = None, *, strict: bool = False) -> list[str]:
    """Every fault in the metadata of an exported model, whose values may be JSON's or ONNX's strings."""
    if runtime not in (None, "onnx", *_BY_RUNTIME):
        raise CheckpointMetadataError(f"runtime must be 'onnx', 'executorch', 'mnn' or None, not {runtime!r}.")
    if not isinstance(metadata, dict):
        return verdict(["export metadata must be a JSON object"], strict)
    values = metadata | {key: _typed(metadata[key]) for key in (*_VALUES, "nc", "imgsz", "names") if key in metadata}
    for mirror, key in _MIRRORS.items():
        if mirror in values:
            values.setdefault(key, values[mirror])
    required = {**_COMMON, **_BY_RUNTIME.get(runtime or "", {})}
    errors = [*absent(values, required), *type_errors(values, {**_WORDS, **_VALUES, **required})]
    errors += identity_errors(values)
    return verdict(errors or list(_disagreements(values, runtime)), strict)


def _typed(value: Any) -> Any:
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return msgspec.json.decode(value.lower() if value in ("True", "False") else value)
    return value


def _disagreements(values: Fields, runtime: Runtime | None) -> Iterator[str]:
    for mirror, key in _MIRRORS.items():
        if values.get(mirror, values[key]) != values[key]:
            yield f"{mirror} must equal {key}"
    family, task = values["model_family"], canonical_task(values["task"])
    height, width = (values.get(key, values["imgsz"]) for key in ("imgsz_h", "imgsz_w"))
    if height != width and family not in _RECTANGULAR and (family, task) != ("gtr", "semantic"):
        yield f"imgsz_h and imgsz_w must be equal for the family {family}"
    if values.get("nms"):
        yield from (f"nms needs {key}" for key in ("nms_conf", "nms_iou", "max_det") if key not in values)
    if runtime in _BY_RUNTIME and values["dynamic"]:
        yield f"dynamic must be false for {runtime}"
    if runtime == "mnn":
        batch, _, *size = values["mnn_input_shape"]
        if task != "detect":
            yield "task must be detect for mnn"
        if size != [height, width]:
            yield f"mnn_input_shape must end in the input size, {height} by {width}"
        if _typed(values.get("mnn_batch", batch)) != batch:
            yield f"mnn_batch must be {batch}, as in mnn_input_shape"
        if has_classes(values) and len(values["names"]) != values["nc"]:
            yield "names must cover every class for mnn"


def export_metadata(checkpoint: Fields, runtime: Runtime | None = None, **fields: Any) -> dict[str, Any]:
    """What to store with a model exported from `checkpoint`, checked. `fields` add to it, and win."""
    shared = {*_COMMON, "imgsz_h", "imgsz_w", "letterbox_pad", "crop_pct", "interpolation"}
    shared |= {"num_keypoints", "num_keypoints_per_class"}
    stored, given = ({key: value for key, value in each.items() if key in shared} for each in (checkpoint, fields))
    own = file_metadata(stored, given)
    verdict(absent(own, _COMMON), strict=True)
    task = own["task"]
    values = {**own, **{mirror: own[key] for mirror, key in _MIRRORS.items()}}
    values |= {"names": {str(index): name for index, name in own["names"].items()}}
    values |= {"supported_tasks": [task], "default_task": task, "precision": "fp32", "dynamic": False}
    values |= {"obb": task == "obb", **plain({key: value for key, value in fields.items() if key not in shared})}
    if runtime == "onnx":
        values = {"half": values["precision"] == "fp16", "segmentation": task == "segment", **values}
        values = {key: _onnx_text(key, value) for key, value in values.items()}
    validate_export_metadata(values, runtime, strict=True)
    return values


def _onnx_text(key: str, value: Any) -> str:
    return str(value) if isinstance(value, str) or key in ("dynamic", "half") else json.dumps(value)
