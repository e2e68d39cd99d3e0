"""Class names."""

import re
import reprlib
import warnings
from typing import Any

from ckptmgr.errors import listed
from ckptmgr.schema.fields import MAX_CLASSES, Fields, is_positive

_COCO = (
    "person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,stop sign,parking meter,"
    "bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,backpack,umbrella,handbag,tie,suitcase,frisbee,"
    "skis,snowboard,sports ball,kite,baseball bat,baseball glove,skateboard,surfboard,tennis racket,bottle,wine glass,"
    "cup,fork,knife,spoon,bowl,banana,apple,sandwich,orange,broccoli,carrot,hot dog,pizza,donut,cake,chair,couch,"
    "potted plant,bed,dining table,toilet,tv,laptop,mouse,remote,keyboard,cell phone,microwave,oven,toaster,sink,"
    "refrigerator,book,clock,vase,scissors,teddy bear,hair drier,toothbrush"
)
COCO_NAMES = tuple(_COCO.split(","))


def has_classes(values: Fields) -> bool:
    return is_positive(values.get("nc")) and values["nc"] <= MAX_CLASSES


def _entries(names: Any) -> list[tuple[Any, Any]]:
    return list(names.items() if isinstance(names, dict) else enumerate(names))


def _index(key: object) -> int | None:
    if isinstance(key, str):
        return int(key) if re.fullmatch(r"\s*[-+]?[0-9]{1,18}\s*", key) else None
    return key if type(key) is int else None


def name_errors(names: Any, nc: int) -> list[str]:
    if not isinstance(names, dict | list):
        return [f"names must be a dict or a list, not {reprlib.repr(names)}"]
    entries = _entries(names)
    indices = [index for key, _ in entries if (index := _index(key)) is not None]
    faults: dict[str, list[Any]] = {
        "has keys that are not class indices": [reprlib.repr(key) for key, _ in entries if _index(key) is None],
        f"has out-of-range indices, as nc is {nc}": [index for index in indices if not 0 <= index < nc],
        # YAML reads an unquoted `no` as False.
        "has values that are not text, at": [key for key, name in entries if not _is_name(name)],
    }
    errors = [f"names {fault}: {listed(found)}" for fault, found in faults.items() if found]
    return errors + ["names gives an index twice"] * (len(set(indices)) < len(indices))


def _is_name(name: object) -> bool:
    return isinstance(name, str | int | float) and not isinstance(name, bool)


def full_names(names: Any, nc: int, *, warn: bool = False) -> dict[int, str]:
    """A name for each index, `class_<index>` where none is given. What is out of range is dropped."""
    given = {_index(key): str(name) for key, name in _entries(names)}
    if warn and (gaps := [index for index in range(nc) if index not in given]):
        warnings.warn(f"names has no entry for {listed(gaps)}. Using class_<index>.", RuntimeWarning, stacklevel=4)
    return {index: given.get(index, f"class_{index}") for index in range(nc)}
