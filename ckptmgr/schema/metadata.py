"""Metadata: written strictly, in types that safe loaders accept, and read as leniently as LibreYOLO reads it."""

from collections.abc import Mapping, Sequence
from importlib.metadata import PackageNotFoundError, version
from numbers import Integral, Real
from typing import Any

from ckptmgr.errors import listed
from ckptmgr.log import log
from ckptmgr.redact import redact_data
from ckptmgr.schema.fields import (
    EXPECTED_BY_TASK,
    RELEASE_KEYS,
    REQUIRED,
    SCHEMA_VERSION,
    TRAINING_KEYS,
    WEIGHT_KEYS,
    CheckpointMetadataError,
    Fields,
    is_positive,
)
from ckptmgr.schema.names import COCO_NAMES, full_names, has_classes
from ckptmgr.schema.tasks import canonical_task
from ckptmgr.schema.validation import validate_checkpoint_metadata

_MAX_DEPTH = 32
_SIZE_KEYS = ("imgsz", "imgsz_h", "imgsz_w")
# The families that could only detect when files did not yet name a task, by the names that they had then.
_EARLY_DETECTORS = {"yolox": "yolox", "yolo9": "yolo9", "v9": "yolo9"}


def wrap_libreyolo_checkpoint(
    state_dict: dict[str, Any],
    *,
    model_family: str,
    size: str,
    task: str,
    nc: int,
    names: Mapping[Any, str] | Sequence[str] | None = None,
    imgsz: int | Sequence[int] | None = None,
    libreyolo_version: str | None = None,
    schema_version: str = SCHEMA_VERSION,
    **extra_metadata: Any,
) -> dict[str, Any]:
    """A checkpoint dict that LibreYOLO loads, around `state_dict`, which is not copied.

    `imgsz` may be (height, width). Metadata that breaks the schema raises `CheckpointMetadataError`.
    """
    if "model" in extra_metadata:
        raise CheckpointMetadataError("model is the state dict, and cannot be given again")
    given = {"schema_version": schema_version, "libreyolo_version": libreyolo_version or None}
    fields = {"model_family": model_family, "size": size, "task": task, "nc": nc, "names": names, "imgsz": imgsz}
    values = plain({**given, **fields, **extra_metadata}, tensors=True)
    if names is None and values["nc"] == len(COCO_NAMES):
        values["names"] = COCO_NAMES
    return _completed(values, state_dict)


def unwrap_libreyolo_checkpoint(loaded: Any, *, strict: bool = False) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split a loaded checkpoint into its state dict and its other keys. With `strict`, it must satisfy the schema."""
    if strict or not isinstance(loaded, dict):
        validate_checkpoint_metadata(loaded, strict=True)
    if not isinstance(loaded.get("model"), dict):
        return loaded, {}
    return loaded["model"], {key: value for key, value in loaded.items() if key != "model"}


def checked_metadata(metadata: Fields | None) -> dict[str, Any]:
    """The `metadata` option in canonical form. Without any required key, it is the user's own and claims nothing."""
    if metadata is not None and not isinstance(metadata, Mapping):
        raise CheckpointMetadataError(f"metadata must be a dict, not a {type(metadata).__name__}.")
    values: dict[str, Any] = _without_secrets(plain(metadata or {}, "metadata"))
    if taken := [key for key in values if key in TRAINING_KEYS | WEIGHT_KEYS or not isinstance(key, str)]:
        raise CheckpointMetadataError(f"metadata cannot have the key {listed(taken)}, which a checkpoint uses itself.")
    if not (claimed := [key for key in REQUIRED if key in values]):
        return values
    try:
        values = _completed(values, {})
    except CheckpointMetadataError as error:
        raise CheckpointMetadataError(f"metadata has {listed(claimed)}, so schema v1.0 applies: {error}.") from None
    if lacking := [key for key in EXPECTED_BY_TASK.get(values["task"], ()) if key not in values]:
        log.warning("metadata has no %s, which LibreYOLO expects of a %s model.", listed(lacking), values["task"])
    del values["model"]
    return values


def file_metadata(stored: Fields, given: Fields | None = None) -> dict[str, Any]:
    """`given` laid over `stored` and checked, with the pair of sizes without which LibreYOLO ignores `imgsz`."""
    given = {} if given is None else plain(given, "metadata")
    if not isinstance(given, Mapping):
        return checked_metadata(given)
    replaced = _SIZE_KEYS if any(key in given for key in _SIZE_KEYS) else ()
    values = checked_metadata({**{key: value for key, value in stored.items() if key not in replaced}, **given})
    if "imgsz" in values and "imgsz_h" not in values:
        values["imgsz_h"] = values["imgsz_w"] = values["imgsz"]
    return values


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
    return _without_secrets(values)


def _without_secrets(metadata: Fields) -> dict[str, Any]:
    """A class may be called anything."""
    labels = {"names": metadata["names"]} if "names" in metadata else {}
    return {**redact_data({**metadata, **dict.fromkeys(labels)}), **labels}


def _completed(given: Fields, weights: Any) -> dict[str, Any]:
    values = {key: value for key, value in given.items() if value is not None}
    values.setdefault("schema_version", SCHEMA_VERSION)
    if "libreyolo_version" not in values:
        values["libreyolo_version"] = _installed_version()
    if task := canonical_task(values.get("task")):
        values["task"] = task
    size = values.get("imgsz")
    if isinstance(size, list | tuple) and len(size) == 2 and not {"imgsz_h", "imgsz_w"} & values.keys():
        values["imgsz_h"], values["imgsz_w"] = values.pop("imgsz")
    if all(map(is_positive, sides := [values.get("imgsz_h"), values.get("imgsz_w")])):
        values.setdefault("imgsz", max(sides))  # type: ignore[type-var]
    named = "names" in values
    if isinstance(values.setdefault("names", []), tuple):
        values["names"] = list(values["names"])
    values["model"] = weights
    validate_checkpoint_metadata(values, strict=True)
    values["names"] = full_names(values["names"], values["nc"], warn=named)
    return {**{key: values[key] for key in REQUIRED}, **values}


def _installed_version() -> str:
    try:
        return version("libreyolo")
    except PackageNotFoundError:
        return "0.0.0.dev0"  # what LibreYOLO writes when it cannot tell


def plain(value: Any, path: str = "", *, tensors: bool = False, depth: int = 0) -> Any:
    """A copy in built-in types. With `tensors`, torch's own values may be among them."""

    def inner(child: Any, key: object) -> Any:
        return plain(child, f"{path}.{key}".lstrip("."), tensors=tensors, depth=depth + 1)

    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if tensors and (kind.__module__ in ("torch", "torch.nn.parameter") or (kind is bytes and value)):
        return value
    if depth > _MAX_DEPTH:
        raise CheckpointMetadataError(f"{path[:200]} holds itself, or is nested over {_MAX_DEPTH} deep.")
    if kind.__module__ == "numpy" and hasattr(value, "tolist") and type(listed_value := value.tolist()) is not kind:
        return plain(listed_value, path, tensors=tensors, depth=depth + 1)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, Mapping):
        return {inner(key, "<key>"): inner(child, key) for key, child in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, bytes | bytearray):
        return (tuple if isinstance(value, tuple) else list)(inner(child, i) for i, child in enumerate(value))
    raise CheckpointMetadataError(
        f"{path} is a {kind.__name__}, which safe loaders refuse. Use numbers, strings, lists and dicts."
    )
