"""A column is a list or an array with an entry for each sample. A summary tells whether two hold the same samples."""

import functools
import itertools
import math
from pathlib import PurePath
from typing import Any

import msgspec
import numpy as np
import torch

from ckptmgr.run.records import digest
from ckptmgr.training.search import ARRAYS, ATOMS, attributes_of, is_a_part, package

SHORT = 8
MAX_INDICES = 2**21
_WIDTH, _FIELDS, _GLANCE, _SLOW_ROWS = 32, 4, 32, 4096
_NUMBERS = (int, float, np.number, np.bool_)


class Field(msgspec.Struct, array_like=True):
    """One part of every entry, such as the name in `(name, label)`."""

    members: str
    """A digest that no order changes."""
    order: str
    totals: list[float] = []
    """Of floats, which another machine may have rounded otherwise."""
    peaks: list[list[float]] | None = None
    """The largest values of some features. None for names and indices, and empty for labels."""

    def has_members_of(self, other: Field) -> bool:
        comparable = 0 < len(self.totals) == len(other.totals)
        return self.members == other.members or (comparable and np.allclose(self.totals, other.totals, 1e-6, 0))


def overlap(pairs: list[tuple[Field, Field]]) -> bool:
    """Whether a sample is on both sides, even if each was standardised by itself: that keeps the ratios of gaps."""
    peaks = [(new.peaks, old.peaks) for new, old in pairs if new.peaks and old.peaks]
    ours, theirs = ({value for pair in peaks for value in pair[side][0]} for side in (0, 1))
    ratios = (zip(map(_gap_ratios, new), map(_gap_ratios, old), strict=False) for new, old in peaks)
    alike = ((np.abs(new[:, None] - old).max(2) < 2e-5).any() for new, old in itertools.chain.from_iterable(ratios))
    return len(peaks) < len(pairs) or bool(ours & theirs) or any(alike)


def _gap_ratios(values: list[float]) -> Any:
    fours = np.array(list(itertools.combinations(values, 4))).reshape(-1, 4)
    return (fours[:, 1:3] - fours[:, :1]) / (fours[:, 3:] - fours[:, :1])


def is_column(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, ARRAYS):
        return not isinstance(value, torch.nn.Parameter | torch.nn.UninitializedBuffer) and _has_rows(value)
    if kind in (list, tuple, range):
        return len(value) > 0 and (isinstance(value[0], ATOMS) or (len(value) > SHORT and not is_a_part(value[0])))
    return (hasattr(kind, "iloc") or _is_arrows(value)) and len(value) > 0


def _is_arrows(value: Any) -> bool:
    """Hugging Face's datasets keep their samples in such a table, and the indices of a split in another."""
    return (package(type(value)), type(value).__name__) == ("pyarrow", "Table")


def _has_rows(array: Any) -> bool:
    if isinstance(array, torch.Tensor):
        special = array.is_meta or array.is_nested or array.is_quantized or array.layout != torch.strided
        if special or type(array).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return False
    return bool(array.ndim and math.prod(array.shape))


def integers(value: Any) -> Any:
    """A flat list or array of whole numbers as an array, unless it is huge. None for anything else."""
    if _is_arrows(value) and value.column_names == ["indices"] and len(value) <= MAX_INDICES:
        value = value.column(0).to_numpy()
    if type(value) not in (list, tuple, range, np.ndarray, torch.Tensor) or not is_column(value):
        return None
    if len(value) > MAX_INDICES or getattr(value, "ndim", 1) != 1:
        return None
    if isinstance(value, torch.Tensor):
        return value.cpu().numpy().astype(np.int64) if value.dtype in (torch.int32, torch.int64) else None
    whole = value.dtype.kind in "iu" if isinstance(value, np.ndarray) else _are_whole(value)
    return np.array(value, np.int64) if whole else None


def _are_whole(items: Any) -> bool:
    if not isinstance(items[0], int | np.integer):
        return False
    kinds = set(map(type, items))
    return all(kind is int or issubclass(kind, np.integer) for kind in kinds) and max(map(abs, items)) < 2**62


def indices(value: Any) -> Any:
    """Its integers, if none is repeated."""
    array = integers(value)
    return array if array is not None and array.min() >= 0 and np.diff(np.sort(array)).all() else None


def is_writable(column: Any) -> bool:
    return isinstance(column, list | torch.Tensor) or (isinstance(column, np.ndarray) and column.flags.writeable)


def overwrite(column: Any, entries: Any) -> None:
    """In place, for whoever else holds it."""
    if isinstance(column, list):
        column[:] = entries if isinstance(entries, list) else entries.tolist()
    else:
        column[:] = torch.tensor(entries) if isinstance(column, torch.Tensor) else entries


def glance(column: Any) -> str:
    """A digest of a few entries, the same for a list, an array or a tensor of them."""
    parts = [_bytes(table) for table in _tables(column, _GLANCE)]
    return digest(b"".join([b"%d" % len(column), *parts]))


def is_blank(column: Any) -> bool:
    """Whether it is yet to be filled, as a cache is."""
    return not any(any(table) if isinstance(table, list) else table.any() for table in _tables(column, _GLANCE))


def summary(column: Any, rows: int) -> list[Field]:
    """It reads no more than `rows` entries, and a few numbers of each."""
    if (array := indices(column)) is not None:
        return [Field(digest(np.sort(array).tobytes()), digest(array.tobytes()))]
    return [
        Field(digest(_bytes(sorted(table))), digest(_bytes(table))) if isinstance(table, list) else _field(table)
        for table in _tables(column, rows)
    ]


def _bytes(table: Any) -> bytes:
    return "\0".join(table).encode(errors="replace") if isinstance(table, list) else bytes(table.tobytes())


def _field(table: Any) -> Field:
    table = np.nan_to_num(table, posinf=0, neginf=0)
    blend = sum(feature * math.sqrt(number + math.pi) for number, feature in enumerate(table.T))
    whole = bool((table == table.round()).all())
    features = [np.unique(item) for item in (blend, *(() if whole else table.T[:: -(-table.shape[1] // 4)]))]
    is_label = table.shape[1] == 1 and (whole or len(features[0]) * 2 < len(table))
    return Field(
        digest(np.sort(blend).tobytes()),
        digest(table.tobytes()),
        [] if whole else np.abs(table).sum(0)[:: -(-table.shape[1] // 8)].tolist(),
        [] if is_label else [item[-8:].tolist() for item in features],
    )


def _tables(column: Any, most: int) -> list[Any]:
    """For each field of the entries, a list of names or a matrix of numbers."""
    try:
        return _read(column, most)
    except Exception:  # a script's lists may hold anything, and none is worth ending its training for
        return []


def _read(column: Any, most: int) -> list[Any]:
    is_numeric = isinstance(column, torch.Tensor) or (isinstance(column, np.ndarray) and column.dtype.kind in "biuf")
    if is_numeric:
        rows = _spread(len(column), min(most, _GLANCE) if isinstance(column, np.memmap) else most)
        return [_numbers(column[(rows[:, None], *_places(tuple(column.shape[1:])))])]
    if hasattr(type(column), "iloc"):
        entries = column.iloc[_spread(len(column), min(most, _SLOW_ROWS))].to_numpy().tolist()
    elif _is_arrows(column):
        entries = [column.slice(row, 1).to_pylist()[0] for row in _spread(len(column), _GLANCE).tolist()]
    else:
        quick = all(isinstance(leaf, ATOMS) for leaf in _leaves(column[0]))
        entries = [column[row] for row in _spread(len(column), most if quick else min(most, _SLOW_ROWS)).tolist()]
    return [_table(field) for field in itertools.zip_longest(*map(_leaves, entries))]


def _table(field: tuple[Any, ...]) -> Any:
    if any(isinstance(leaf, str | PurePath) for leaf in field):
        return _without_directory([str(leaf)[-256:] if isinstance(leaf, str | PurePath) else "" for leaf in field])
    if all(isinstance(leaf, _NUMBERS) for leaf in field):
        return _numbers(np.array(field))[:, None]
    samples = [_sample(leaf) for leaf in field]
    table = np.zeros((len(samples), max(map(len, samples))))
    for row, sample in zip(table, samples, strict=True):
        row[: len(sample)] = sample
    return table


def _sample(leaf: Any) -> Any:
    if isinstance(leaf, list | tuple):
        return [float(item) if isinstance(item, int | float) else 0 for item in leaf[:: len(leaf) // _WIDTH + 1]] or [0]
    if isinstance(leaf, torch.Tensor) or (type(leaf) is np.ndarray and leaf.dtype.kind in "biuf"):
        return _numbers(leaf[_places(tuple(leaf.shape))]).reshape(-1) if not leaf.ndim or _has_rows(leaf) else [0]
    return [float(leaf) if isinstance(leaf, int | float) else 0]


def _without_directory(names: list[str]) -> list[str]:
    """So that data may move."""
    last = [name.rpartition("/")[2] for name in names]
    if len(set(last)) == len(set(names)):
        return last
    pairs = zip(min(names).split("/")[:-1], max(names).split("/")[:-1], strict=False)
    start = sum(len(pair[0]) + 1 for pair in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
    return [name[start:] for name in names]


def _leaves(entry: Any, depth: int = 2) -> list[Any]:
    if isinstance(entry, ATOMS + ARRAYS) or not depth:
        return [entry]
    if isinstance(entry, list | tuple):
        if len(entry) > _FIELDS and isinstance(entry[0], _NUMBERS) and isinstance(entry[-1], _NUMBERS):
            return [entry]
        parts: Any = entry
    else:
        parts = (entry if isinstance(entry, dict) else attributes_of(entry)).values()
    return [leaf for part in itertools.islice(parts, _FIELDS) for leaf in _leaves(part, depth - 1)][:_FIELDS]


def _numbers(array: Any) -> Any:
    if isinstance(array, torch.Tensor):
        array = array.detach().cpu()
        array = (array.abs() if array.is_complex() else array).double().numpy()
    with np.errstate(all="ignore"):
        return np.ascontiguousarray(np.real(array), np.float32).astype(np.float64)


def _spread(size: int, most: int) -> Any:
    return np.arange(size) if size <= most else np.linspace(0, size - 1, most).astype(np.int64)


@functools.lru_cache(256)
def _places(shape: tuple[int, ...]) -> Any:
    return tuple(np.array(axis) for axis in np.unravel_index(_spread(math.prod(shape), _WIDTH), shape)) if shape else ()
