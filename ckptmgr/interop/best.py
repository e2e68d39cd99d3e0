"""The best score that a flat training file states, under any of the names that it has had."""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ckptmgr.engine.lazy import LazyTensor, materialize
from ckptmgr.options import certain_direction
from ckptmgr.run.records import Mode

MAP = "metrics/mAP50-95"
MAP50 = "metrics/mAP50"
_MAP_ALIASES = ("best_mAP50_95", "best_mAP")
_ALIASES = ("best_metric_value", "best_metric", *_MAP_ALIASES)
ALIASES = frozenset({*_ALIASES, "best_metric_key", "best_metric_name", "best_metric_mode", "best_epoch"})


class Score(NamedTuple):
    key: str
    mode: Mode
    value: float


def finite(value: Any) -> float | None:
    """A number, or a tensor that holds one."""
    if getattr(value, "shape", None) in ((), (1,)):
        value = (materialize(value) if isinstance(value, LazyTensor) else value).item()
    is_number = isinstance(value, int | float | np.number) and not isinstance(value, bool)
    return float(value) if is_number and abs(value) <= sys.float_info.max else None


def stated_best(values: Mapping[str, Any], monitor: str | None = None) -> Score | str | None:
    """None if the file has no best yet. Text says why the one that it has cannot be used."""
    if finite(values.get("best_epoch")) == 0:  # its value is then a placeholder
        return None
    numbers = {alias: number for alias in _ALIASES if (number := finite(values.get(alias))) is not None}
    value, map50 = next(iter(numbers.values()), None), finite(values.get("best_mAP50"))
    keys = [values.get("best_metric_key"), values.get("best_metric_name")]
    keys += [MAP for alias in _MAP_ALIASES if alias in numbers and numbers[alias] == value]
    key = next((key for key in keys if isinstance(key, str) and key), None)
    if map50 is not None and (value is None or (monitor == MAP50 and key != MAP50)):
        return Score(MAP50, "max", map50)
    if value is None:
        return None
    if key is None:
        return f"it does not say which metric its best value, {value:g}, belongs to"
    if (mode := values.get("best_metric_mode")) in ("min", "max"):
        return Score(key, mode, value)
    # LibreYOLO always takes higher for better, so it stores a loss negated, at times under another metric's key.
    if certain_direction(key) == "min":
        return Score(key, "min", abs(value)) if value <= 0 else f"its best {key}, {value:g}, may or may not be negated"
    if value < 0 and "mAP" in key:
        return f"its best {key}, {value:g}, is a negated loss"
    return Score(key, "max", value)
