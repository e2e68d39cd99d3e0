"""Which samples a loader has, told from the lists and arrays that it holds. No sample is loaded."""

import itertools
import weakref
from contextlib import suppress
from pathlib import PurePath
from typing import Any

from torch.utils.data import DataLoader

from ckptmgr.run.records import digest
from ckptmgr.training import columns
from ckptmgr.training.search import Found, attributes_of, gives_items, walk

MAX_COLUMNS = 1024
_ROWS = 2**18
_NAMES_OF_A_SHARE = ("fold", "fold_idx", "fold_index", "fold_id", "split")
_at_first_sight: dict[int, set[str]] = {}
"""By a dataset's id, the paths of its columns. What it collects later is a cache or a log, and not its data."""


def length(value: Any) -> int | None:
    with suppress(TypeError, NotImplementedError):
        return len(value)
    return None


def parts(loader: Any) -> dict[str, Any]:
    if not isinstance(loader, DataLoader):
        return {"dataset": loader}
    return {name: getattr(loader, name) for name in ("dataset", "sampler", "batch_sampler")}


def columns_in(roots: dict[str, Any]) -> dict[str, Found]:
    found = (item for item in walk(roots, stop=columns.is_column) if columns.is_column(item.value))
    return {item.path: item for item in itertools.islice(found, MAX_COLUMNS)}


def names_samples(column: Found) -> bool:
    """Whether it says which samples there are, unlike a setting such as a mean, or a sampler's weights."""
    value, owner = column.value, column.owner
    if owner is not None and not gives_items(owner):
        return False
    if not column.path.startswith("dataset"):
        return columns.indices(value) is not None
    if len(value) >= columns.SHORT or owner is None or len(value) == length(owner):
        return True
    is_of_files = isinstance(value, list | tuple) and isinstance(value[0], str | PurePath) and "." in str(value[0])
    return is_of_files and len(value) > 1


def rows_for_each(count: int) -> int:
    return max(64, _ROWS // max(count, 1))


def fingerprint(loader: Any) -> str:
    """Equal for the same samples, whatever their order, their directory and the loader's settings."""
    roots = parts(loader)
    dataset = roots["dataset"]
    found = {path: item for path, item in columns_in(roots).items() if names_samples(item)}
    own = {path for path, item in found.items() if path.startswith("dataset") and not columns.is_blank(item.value)}
    with suppress(TypeError):  # a list cannot be referred to weakly, and collects nothing
        if id(dataset) not in _at_first_sight:
            weakref.finalize(dataset, _at_first_sight.pop, id(dataset), None)
        own &= _at_first_sight.setdefault(id(dataset), own)
    kept = [item.value for path, item in found.items() if path in own or not path.startswith("dataset")]
    marks = {field.members for column in kept for field in columns.summary(column, rows_for_each(len(kept)))}
    shares = [
        share
        for item in walk({"dataset": dataset}, stop=columns.is_column)
        for name in _NAMES_OF_A_SHARE
        if type(share := attributes_of(item.value).get(name)) in (int, str)
    ]
    return digest(repr((length(dataset), sorted(marks), shares)).encode())
