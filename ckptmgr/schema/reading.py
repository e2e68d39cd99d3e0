"""Reading metadata: leniently, mending what LibreYOLO's own loader mends, and inventing nothing."""

from typing import Any

from ckptmgr.redact import redact_data
from ckptmgr.schema.fields import RELEASE_KEYS, Fields, is_positive
from ckptmgr.schema.names import full_names
from ckptmgr.schema.tasks import canonical_task
from ckptmgr.schema.validation import has_classes

# The families that could only detect when files did not yet name a task, by the names that they had then.
_EARLY_DETECTORS = {"yolox": "yolox", "yolo9": "yolo9", "v9": "yolo9"}


def read_metadata(checkpoint: Fields) -> dict[str, Any]:
    """The keys that a release keeps, in canonical form where they have one. They may still be incomplete."""
    values = {key: value for key, value in checkpoint.items() if key in RELEASE_KEYS and value is not None}
    config = checkpoint.get("config")
    if "imgsz" not in values and isinstance(config, dict) and is_positive(config.get("imgsz")):
        values["imgsz"] = config["imgsz"]  # where it was before 1.2
    if all(map(is_positive, sides := [values.get("imgsz_h", 0), values.get("imgsz_w", 0)])):
        values["imgsz"] = max(sides)  # the pair wins
    if "schema_version" not in values and (family := _EARLY_DETECTORS.get(str(values.get("model_family")))):
        values = {"task": "detect", **values, "model_family": family}
    if task := canonical_task(values.get("task")):
        values["task"] = task
    if isinstance(names := values.get("names"), dict | list | tuple):
        values.setdefault("nc", len(names))
        if has_classes(values):
            values["names"] = full_names(names, values["nc"])
    return without_secrets(values)


def without_secrets(metadata: Fields) -> dict[str, Any]:
    """A class may be called anything."""
    labels = {"names": metadata["names"]} if "names" in metadata else {}
    return {**redact_data({**metadata, **dict.fromkeys(labels)}), **labels}
