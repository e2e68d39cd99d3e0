"""Checking a checkpoint dict against the schema."""

import reprlib
from collections.abc import Iterator
from typing import Any

from ckptmgr.schema.fields import BY_TASK, OPTIONAL, REQUIRED, Fields, absent, is_positive, type_errors, verdict
from ckptmgr.schema.names import has_classes, name_errors
from ckptmgr.schema.quant import quant_errors
from ckptmgr.schema.tasks import TASKS, canonical_task

_OCR_HEAD = "rec.head.ctc_head.fc.weight"


def validate_checkpoint_metadata(checkpoint: Any, *, strict: bool = False) -> list[str]:
    """Every way in which `checkpoint` breaks the schema. With `strict`, any is a `CheckpointMetadataError`."""
    return verdict(list(_errors(checkpoint)) if isinstance(checkpoint, dict) else ["checkpoint must be a dict"], strict)


def _errors(checkpoint: Fields) -> Iterator[str]:
    weights = checkpoint.get("model", {})
    yield from absent(checkpoint, REQUIRED)
    if not isinstance(weights, dict):
        yield f"model must be a state dict, not a {type(weights).__name__}"
        weights = {}
    yield from type_errors(checkpoint, {**REQUIRED, **OPTIONAL})
    yield from identity_errors(checkpoint)
    yield from _task_errors(checkpoint, weights)
    yield from _conditional_errors(checkpoint)
    if checkpoint.get("quant") is not None:
        yield from quant_errors(checkpoint["quant"], checkpoint.get("model_family"), weights)


def identity_errors(values: Fields) -> Iterator[str]:
    """The rules for the task, the names and the input size, which exported models share."""
    if "task" in values and not canonical_task(values["task"]):
        yield f"task cannot be {reprlib.repr(values['task'])}: use one of {', '.join(TASKS)}"
    if "names" in values and has_classes(values):
        yield from name_errors(values["names"], values["nc"])
    sides = [values[key] for key in ("imgsz_h", "imgsz_w") if key in values]
    if len(sides) == 1:
        yield "imgsz_h and imgsz_w must be given together"
    elif sides and all(map(is_positive, [*sides, values.get("imgsz")])) and values["imgsz"] != max(sides):
        yield f"imgsz must be {max(sides)}, the larger of imgsz_h and imgsz_w, not {values['imgsz']}"


def _task_errors(values: Fields, weights: Fields) -> Iterator[str]:
    task = canonical_task(values.get("task")) or ""
    if errors := list(type_errors(values, BY_TASK.get(task, {}))):
        yield from errors
    elif task == "pose" and (keypoints := values.get("num_keypoints")):
        if (sigmas := values.get("oks_sigmas")) is not None and len(sigmas) != keypoints:
            yield f"oks_sigmas has {len(sigmas)} entries, but num_keypoints is {keypoints}"
        if max(values.get("num_keypoints_per_class") or [0]) > keypoints:
            yield f"num_keypoints_per_class exceeds num_keypoints, which is {keypoints}"
    elif task == "ocr" and "charset" in values:
        shape = getattr(weights.get(_OCR_HEAD), "shape", ())
        if shape and shape[0] != len(values["charset"]):
            yield f"charset has {len(values['charset'])} entries, but {_OCR_HEAD} has {shape[0]} rows"


def _conditional_errors(values: Fields) -> Iterator[str]:
    def text(key: str) -> str | None:
        return value if isinstance(value := values.get(key), str) else None

    if "fitness_source" in values:
        if text("fitness_source") != "callback":
            yield "fitness_source must be 'callback' if it is there"
        if text("best_metric_key") != "fitness/custom":
            yield "fitness_source needs best_metric_key to be 'fitness/custom'"
    if "input_profile" in values and "input_initialization" not in values:
        yield "input_profile needs input_initialization"
    supported = text("model_family") in ("yolo9", "rfdetr") and text("task") == "detect"
    if values.get("input_profile") is not None and not supported:
        yield "input_profile is only for the task detect, and the families yolo9 and rfdetr"
