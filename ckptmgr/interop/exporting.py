"""A source as the dict that LibreYOLO or Lightning would have saved, in types that their safe loaders accept."""

import datetime
from collections import Counter, deque
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from ckptmgr.engine.lazy import materialize
from ckptmgr.engine.sanitize import is_omitted
from ckptmgr.errors import FormatError, listed
from ckptmgr.interop.inventory import as_container
from ckptmgr.interop.lightning_layout import HYPERPARAMETERS, to_lightning
from ckptmgr.interop.readers.training_dict import MAP
from ckptmgr.interop.roundtrip import ROUNDTRIP_KEY, pack
from ckptmgr.interop.source import Source
from ckptmgr.log import log
from ckptmgr.schema import file_metadata, validate_checkpoint_metadata

_NOT_IN_LIGHTNING = ("metadata", "network", "files", "config", "loss", "rng_state", "extra", "state", "carried")


def libreyolo_file(source: Source) -> dict[str, Any]:
    metadata = file_metadata(source.tree.get("metadata", {}))
    flat = {key: value for key, value in source.flat().items() if key not in source.tree.get("metadata", {})}
    flat = {"model": flat.pop("model"), **metadata, **flat}
    if left_out := len(source.tree["model"]) - len(flat["model"]):
        log.warning("Leaving out %d weights that are not under %s.", left_out, source.tree["network"])
    if source.resumable:
        flat = {key: value for key, value in flat.items() if not _is_empty(value)}
        flat |= {**_best_keys(source), ROUNDTRIP_KEY: pack(source, "files", "scored")}
        flat.pop("best_metric_mode", None)
    if flat.get("best_metric_key") != "fitness/custom":
        flat.pop("fitness_source", None)
    contents: dict[str, Any] = portable(materialize(flat))
    if "schema_version" not in metadata:
        log.warning("%s has no schema v1.0 metadata, so LibreYOLO would have to guess the model.", source.location)
        return contents
    validate_checkpoint_metadata(contents, strict=True)
    if isinstance(contents.get("optimizer"), list):
        raise FormatError(f"{source.location} has several optimizers, and a LibreYOLO training file holds one.")
    if source.resumable and not isinstance(contents.get("config"), dict):
        log.warning("%s has no config, without which LibreYOLO predicts but does not resume.", source.location)
    return contents


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, dict) and not value)


def _best_keys(source: Source) -> dict[str, Any]:
    """LibreYOLO wants a number, of which more is better."""
    summary, best = source.summary, source.summary.best
    value = 0.0 if best is None else -best.value if summary.mode == "min" else best.value
    keys = {"best_metric_value": value, "best_metric": value, "best_epoch": best.epoch if best else 0}
    named = {"best_metric_name": summary.monitor} if summary.monitor else {}
    return {**keys, **named, **({"best_mAP50_95": value} if summary.monitor == MAP else {})}


def lightning_file(source: Source) -> dict[str, Any]:
    checkpoint = to_lightning(source)
    average = () if "current_model_state" in checkpoint else ("ema", "ema_updates")
    checkpoint[ROUNDTRIP_KEY] = pack(source, *_NOT_IN_LIGHTNING, *average, "scored", "parameter_names")
    if "callbacks" in checkpoint:  # a trainer without ours would warn that it is missing
        callbacks = checkpoint["callbacks"].items()
        checkpoint["callbacks"] = {key: state for key, state in callbacks if not key.startswith("LibreCheckpoint")}
    contents: dict[str, Any] = portable(materialize(checkpoint))
    for arguments in (contents[key] for key in HYPERPARAMETERS if isinstance(contents.get(key), dict)):
        if omitted := [name for name, value in arguments.items() if is_omitted(value)]:
            log.warning("The hyperparameters %s were not saved. Pass them to load_from_checkpoint.", listed(omitted))
        for name in omitted:
            del arguments[name]
    return contents


def portable(value: Any) -> Any:
    """With each value that `torch.load(weights_only=True)` refuses turned into the nearest that it accepts."""
    value = as_container(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc" and value.ndim:
        return torch.from_numpy(np.array(value, value.dtype.newbyteorder("=")))
    if isinstance(value, np.ndarray | np.generic):
        return portable(value.tolist())
    if isinstance(value, Mapping):
        items = {portable(key): portable(item) for key, item in value.items()}
        return Counter(items) if isinstance(value, Counter) else items  # MultiStepLR's milestones
    if type(value) in (list, deque, tuple, set, frozenset):
        kind = set if isinstance(value, set | frozenset) else tuple if isinstance(value, tuple) else list
        return kind(map(portable, value))
    if isinstance(value, PurePath | datetime.date | datetime.timedelta):
        return str(value)
    return "" if isinstance(value, bytes | bytearray) and not value else value
