"""What datasets, samplers and transforms change in themselves during training: a count, a place, an order.

Only an attribute that has changed is state. Any other is a setting, which the script may edit between runs.
"""

import operator
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset
from torch.utils.data.sampler import Sampler, SubsetRandomSampler, WeightedRandomSampler

from ckptmgr.errors import listed
from ckptmgr.log import log
from ckptmgr.run.records import digest
from ckptmgr.training import columns, rank_rng, rng
from ckptmgr.training.datasets import length
from ckptmgr.training.search import ARRAYS, Found, attributes_of, is_a_part, is_of_a_framework, walk

_PLAIN = (bool, int, float, str, type(None), np.bool_, np.int32, np.int64, np.float32, np.float64)
_CONTAINERS = (list, dict, set)
_MAX_NUMBERS, _PROBE = 2**16, 128
_MISSING = object()


def _may_count(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, nn.Module):  # a transform, but not a model
        return not (is_of_a_framework(kind) or hasattr(kind, "trainer") or any(True for _ in value.parameters()))
    if kind in (Subset, SubsetRandomSampler, WeightedRandomSampler):
        return True
    is_other = issubclass(kind, (type, FunctionType, MethodType, DataLoader)) or is_of_a_framework(kind)
    return not is_other and is_a_part(value)


def _is_a_row(value: Any) -> bool:
    """Whether it is a list or a flat array that could be put in another order."""
    is_flat = type(value) in ARRAYS and value.ndim == 1 and getattr(value, "is_cpu", True) and columns.is_column(value)
    return (is_flat or type(value) is list) and 1 < len(value) <= columns.MAX_INDICES


def _is_weights(row: Any) -> bool:
    is_float = type(row) in ARRAYS and str(row.dtype).endswith(("float32", "float64"))
    return is_float and _is_a_row(row) and not getattr(row, "requires_grad", False)


def _as_array(row: Any) -> Any:
    return np.array(row.numpy() if isinstance(row, torch.Tensor) else row)


def _probe(row: Any) -> Any:
    """Enough of a row to notice a change."""
    if _is_weights(row):  # a few of them may change at a time
        return digest(_as_array(row).tobytes())
    part = row[:: len(row) // _PROBE + 1]
    return len(row), list(map(id, part)) if type(row) is list else part.tolist()


class _Watched:
    """One object, and its attributes as the script made them."""

    def __init__(self, owner: Any) -> None:
        self.first = first = dict(attributes_of(owner))
        self.owner, self.kind = weakref.ref(owner, lambda _: first.clear()), type(owner).__name__
        self._sizes = {name: len(item) for name, item in self.first.items() if isinstance(item, _CONTAINERS)}
        self._rows: dict[str, tuple[Any, Any]] = {}
        """A copy and a probe of each list, and of each array of indices."""
        self.copy_rows(map(id, first.values()))
        self.sized = {*self._sizes, *self._rows}
        self._stored: dict[str, tuple[Any, Any, Any]] = {}
        self._loaded: set[str] = set()
        self.alias: str | None = None
        """Its path from a loader, once one has used it."""
        self.ahead: set[str] = set()
        """The attributes that the way back to a position has already put right."""

    def copy_rows(self, ids: Iterable[int]) -> None:
        ids = set(ids)
        for name, item in self.first.items():
            if id(item) in ids and _is_a_row(item):
                copy = list(item) if type(item) is list else columns.indices(item)
                copy = _as_array(item) if isinstance(self.owner(), Sampler) and _is_weights(item) else copy
                self._rows |= {} if copy is None else {name: (copy, _probe(item))}

    def changed(self) -> dict[str, Any]:
        attributes, first = attributes_of(self.owner()), self.first
        rows = {name: first[name] for name, row in self._rows.items() if first and _probe(first[name]) != row[1]}
        if len(attributes) == len(first) and all(map(operator.is_, attributes.values(), first.values(), strict=True)):
            return rows
        return rows | {name: item for name, item in attributes.items() if not _same(item, first.get(name, _MISSING))}

    def state(self) -> dict[str, Any]:
        if not (changed := self.changed()):
            return {}
        values = {name: self._store(name, item) for name, item in changed.items()}
        lost = [name for name, stored in values.items() if stored is None]
        filled = [name for name, size in self._sizes.items() if len(self.first[name]) != size and name not in changed]
        values = {name: stored for name, stored in values.items() if stored is not None}
        # What goes with a file, a shard or a cache that a new process lacks would make it believe that it has them.
        if replaced := [name for name in lost if changed[name] is not self.first.get(name)]:
            counts = [name for name in values if type(changed[name]) in (int, float)]
            return {"lost": counts, "beside": replaced} if counts else {}
        if lost or filled:
            values = {name: stored for name, stored in values.items() if type(changed[name]) is not bool}
        return {"values": values, "scale": self._scale()} if values else {}

    def _scale(self) -> list[int]:
        """An order or a list of indices is of use only for as many samples and ranks."""
        sizes = [len(row) for row, _ in self._rows.values() if len(row) >= columns.SHORT]
        held = (item for item in self.first.values() if isinstance(item, Dataset) and type(item) is not Subset)
        lengths = [length(item) or 0 for item in held if not isinstance(item, IterableDataset)]
        return [rank_rng.world_size(), *sizes, *lengths]

    def _store(self, name: str, value: Any) -> Any:
        if type(value) in _PLAIN:
            return ["plain", value]
        if rng.is_own(value):
            return ["generator", rng.kind_of(value), rng.get_state(value)]
        if type(value) not in (list, tuple, *ARRAYS) or getattr(value, "ndim", 1) != 1:
            return None
        probe = _probe(value if type(value) is not tuple else list(value))
        if name not in self._stored or self._stored[name][0] is not value or self._stored[name][1] != probe:
            self._stored[name] = value, probe, self._store_row(name, value)
        return self._stored[name][2]

    def _store_row(self, name: str, value: Any) -> Any:
        in_place, (before, _) = value is self.first.get(name), self._rows.get(name, (None, None))
        if before is not None and (order := _order(value, before)) is not None:
            return ["order", type(value).__name__, in_place, order]
        if _is_weights(before) and _is_weights(value):
            return ["numbers", type(value).__name__, in_place, _as_array(value)]
        numbers = columns.indices(value)
        if in_place and (columns.indices(before) is None or numbers is None):
            return None  # a cache or a log
        if numbers is None and len(value) <= _MAX_NUMBERS:
            with suppress(TypeError, RuntimeError):  # a type that NumPy lacks, a gradient or a device
                if isinstance(value, ARRAYS) or set(map(type, value)) in ({int}, {float}, set()):
                    numbers = _as_array(value)
        elif numbers is not None and isinstance(value, ARRAYS):
            numbers = _as_array(value.cpu() if isinstance(value, torch.Tensor) else value)
        is_storable = numbers is not None and not numbers.dtype.hasobject
        return ["numbers", type(value).__name__, in_place, numbers] if is_storable else None

    def load(self, state: Mapping[str, Any]) -> None:
        attributes, ahead, self.ahead = attributes_of(self.owner()), self.ahead, set()
        values = state.get("values", {})
        if any(how in ("order", "numbers") for how, *_ in values.values()) and state["scale"] != self._scale():
            return
        self.undo(self._loaded - values.keys() - ahead)  # they had not changed by the time of this state
        self._loaded = set(values)
        for name, (how, *stored) in values.items():
            if name in ahead:
                continue
            if how == "plain":
                attributes[name] = stored[0]
            elif how == "generator":
                if not rng.fits(attributes.get(name), stored[1]):
                    attributes[name] = rng.make(stored[0])
                if attributes[name] is not None:
                    rng.set_state(attributes[name], stored[1])
            else:
                self._load_row(attributes, name, how, *stored)

    def _load_row(self, attributes: dict[str, Any], name: str, how: str, kind: str, in_place: bool, data: Any) -> None:
        items = data
        if how == "order":
            before, _ = self._rows.get(name, ((), None))
            if len(before) != len(data):
                return
            items = [before[place] for place in data.tolist()] if type(before) is list else before[data]
        if in_place and type(self.first.get(name)).__name__ == kind:
            attributes[name] = self.first[name]
            columns.overwrite(attributes[name], items)
        elif kind in ("list", "tuple"):
            attributes[name] = (list if kind == "list" else tuple)(items if type(items) is list else items.tolist())
        else:
            attributes[name] = torch.tensor(items) if kind == "Tensor" else np.array(items)

    def undo(self, names: Iterable[str]) -> None:
        attributes = attributes_of(self.owner())
        for name in names:
            if name not in self.first:
                attributes.pop(name, None)
                continue
            attributes[name] = self.first[name]
            if name in self._rows:
                columns.overwrite(attributes[name], self._rows[name][0])


def _same(value: Any, first: Any) -> bool:
    return value is first or (type(value) is type(first) and type(value) in _PLAIN and bool(value == first))


def _order(value: Any, before: Any) -> Any:
    """Where in `before` each entry was, if they are the same entries."""
    if len(value) != len(before):
        return None
    old, new = columns.integers(before), columns.integers(value)
    if old is None or new is None:
        if type(value) is not list or type(before) is not list:
            return None
        old, new = (np.fromiter(map(id, row), np.int64, len(row)) for row in (before, value))
    by_value = np.argsort(old, kind="stable")
    order = by_value[np.searchsorted(old[by_value], new).clip(max=len(old) - 1)]
    return order.astype(np.int32) if np.array_equal(np.sort(new), old[by_value]) else None


class DataState:
    """An object that the script made before its loop goes by its path from there, and is restored before the loop."""

    def __init__(self) -> None:
        self._watched: dict[str, _Watched] = {}
        self._by_id: dict[int, _Watched] = {}
        self._loaded: Mapping[str, Any] = {}
        self._has_warned = False

    def _watch(self, owner: Any, path: str) -> _Watched | None:
        watched = self._by_id.get(id(owner))
        if watched and watched.owner() is owner:
            return watched
        with suppress(TypeError):  # it cannot be referred to weakly
            watched = self._watched[path] = self._by_id[id(owner)] = _Watched(owner)
            return watched
        return None

    def survey(self, everything: Iterable[Found], put_back: list[Any]) -> None:
        """The columns in `put_back` count as if the script had made them as they are now."""
        known = dict(self._watched)
        for watched in known.values() if put_back else ():
            watched.copy_rows(map(id, put_back))
        for item in everything:
            if _may_count(item.value):
                self._watch(item.value, item.path)
        self._load({path: item for path, item in self._watched.items() if item is not known.get(path)})

    def follow(self, name: str, roots: Mapping[str, Any]) -> None:
        """These objects make a loader's batches, so their changes are saved."""
        self._by_id = {key: item for key, item in self._by_id.items() if item.owner() is not None}
        self._watched = {path: item for path, item in self._watched.items() if item.owner() is not None}
        for item in walk(roots, stop=lambda value: hasattr(type(value), "trainer") or columns.is_column(value)):
            path = f"{name} {item.path}"
            if _may_count(item.value) and (watched := self._watch(item.value, path)):
                # Its variable may have been renamed.
                renamed = {} if watched.alias or self._watched.get(path) is watched else self._loaded
                for old, state in renamed.items():
                    if state["alias"] == path != old and old not in self._watched and state["kind"] == watched.kind:
                        watched.load(state)
                watched.alias = watched.alias or path

    def state(self) -> dict[str, Any]:
        return {
            path: state | {"kind": item.kind, "alias": item.alias}
            for path, item in self._watched.items()
            if item.alias and (state := item.state())
        }

    def load(self, states: Mapping[str, Any]) -> None:
        self._loaded = states
        self._load(self._watched)
        if not self._has_warned and (lost := [state for state in states.values() if "lost" in state]):
            self._has_warned = True
            log.warning(
                "Not bit for bit, if samples depend on %s of %s: that changes along with %s, which cannot be saved. "
                "Give the object state_dict and load_state_dict, and save it with the run.",
                *(listed(lost[0]["lost"]), lost[0]["kind"], listed(lost[0]["beside"])),
            )

    def _load(self, watched: Mapping[str, _Watched]) -> None:
        by_alias = {state["alias"]: state for path, state in self._loaded.items() if path not in self._watched}
        for path, item in watched.items():
            # One that the loop has made in its place comes first.
            state = self._loaded.get(item.alias or path) or self._loaded.get(path) or by_alias.get(item.alias) or {}
            if state.get("kind", item.kind) == item.kind and item.owner() is not None:
                item.alias = item.alias or state.get("alias")
                item.load(state)

    def start_over(self) -> None:
        """Undo every change. A state has only what had changed by then, so it cannot lead back by itself."""
        for item in self._watched.values():
            if item.alias:
                item.undo(item.changed())

    @contextmanager
    def _changes(self) -> Iterator[dict[_Watched, set[str]]]:
        before = {item: _Watched(owner) for item in self._watched.values() if (owner := item.owner()) is not None}
        changes: dict[_Watched, set[str]] = {}
        yield changes
        changes |= {item: set(earlier.changed()) for item, earlier in before.items()}

    @contextmanager
    def catching_up(self) -> Iterator[None]:
        """What is run forward in this block is where it should be, so the next `load` leaves it there."""
        with self._changes() as changes:
            yield
        for item, names in changes.items():
            item.ahead = names

    @contextmanager
    def setting_up(self) -> Iterator[None]:
        """What the script sets in this block is a setting."""
        with self._changes() as changes:
            yield
        for item, names in changes.items():
            item.first |= {name: attributes_of(item.owner())[name] for name in names if name not in item.sized}
