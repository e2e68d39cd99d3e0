"""A resume must train on the samples that the run has trained on, or what it validates on has been seen.

A run records the columns that its loaders use and that the script had made before its loop. A resume compares them
with those that the script has made this time. What the loop itself draws or grows is no part of the split.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from types import GeneratorType
from typing import Any

import msgspec
import numpy as np
import torch
from torch.utils.data import DataLoader

from ckptmgr.errors import MismatchError
from ckptmgr.log import log
from ckptmgr.training import columns, rank_rng
from ckptmgr.training.datasets import columns_in, names_samples, parts, rows_for_each
from ckptmgr.training.search import Found, gives_items

_MAX_SURVEYED = 8192
_MAX_KEPT = 2**18  # indices: each save copies them


class _Record(msgspec.Struct):
    variable: str
    """Its path from the script."""
    place: str
    """Its path from a loader."""
    glance: str
    length: int
    rows: int
    fields: list[columns.Field]
    indices: bytes | None
    role: str = ""
    """What a loader has used its samples for. Without one it may stand in the way of a restore, but refuses nothing."""
    superseded: bool = False
    """Whether the loop has put another in its place."""
    lasts: bool = False
    """Whether it was used again after that."""

    def old_indices(self) -> Any:
        return np.frombuffer(self.indices or b"", np.uint32).astype(np.int64)


class _Stored(msgspec.Struct):
    records: list[_Record]
    seeding: str
    world_size: int
    others: list[str]
    """Glances at what else the script holds that is as long as a list of indices, and so may be made from it."""


def _seeding() -> str:
    """The calls that put the global generators where they started."""
    calls = [f"torch.manual_seed({torch.initial_seed()})"]
    if entropy := getattr(np.random.get_bit_generator().seed_seq, "entropy", None):
        calls.append(f"np.random.set_bit_generator(np.random.MT19937({entropy}))")
    return " and ".join(calls)


class Splits:
    def __init__(self) -> None:
        self.allow_changes = False
        self._seeding = self._own_seeding = _seeding()
        self._script: dict[str, tuple[Found, str]] = {}
        """By path, each column that the script has made and a glance at it. Let go of when the loop starts."""
        self._variables: dict[str, tuple[str, int]] = {}
        """By glance, the path and the length of each."""
        self._records: dict[str, _Record] = {}
        """By glance."""
        self._expected: _Stored | None = None
        self._is_other_ranks = self._has_expected = False
        self._encoded: Any = None
        self.put_back: list[Any] = []
        """The columns that the last survey has overwritten."""

    def start_over(self) -> None:
        self._records, self._encoded = {}, None

    def expect(self, state: Mapping[str, Any]) -> None:
        if state and not self._has_expected:
            self._expected = msgspec.msgpack.decode(state["records"].data, type=_Stored)
            self._is_other_ranks, self._has_expected = bool(state.get("borrowed")), True

    @property
    def is_expecting(self) -> bool:
        return bool(self._expected and self._expected.records)

    def survey(self, everything: list[Found], *, final: bool) -> None:
        """Compare what the script has made so far. `final` is the last look, at the top of the loop."""
        self.put_back = []
        # What is in `extra` has been restored, and is the script's own business.
        found = (item for item in everything if not item.path.startswith("extra") and columns.is_column(item.value))
        for item in itertools.islice((item for item in found if len(item.value) > 1), _MAX_SURVEYED):
            if item.path not in self._script:
                self._script[item.path] = item, columns.glance(item.value)
        loaders = [item.value for item in everything if issubclass(type(item.value), DataLoader)]
        used = [item for loader in loaders for item in columns_in(parts(loader)).values()]
        if self._expected:
            self._compare(self._expected, used if final else [], any(item._iterator for item in loaders))
        if final:
            self._variables = {mark: (path, len(item.value)) for path, (item, mark) in reversed(self._script.items())}
            owned = [item for path, (item, _) in self._script.items() if not path.startswith("script")]
            subsets = [item for item in owned if gives_items(item.owner) and columns.indices(item.value) is not None]
            for item in used + subsets:
                if (mark := columns.glance(item.value)) not in self._records:
                    self._record(item, mark, rows_for_each(len(used)))
            self._expected, self._script, self._encoded = None, {}, None

    def note(self, loader: Any, role: str) -> None:
        """Call as a pass over a loader starts."""
        frame = loader.gi_frame if isinstance(loader, GeneratorType) else None
        found = columns_in(parts(dict(frame.f_locals) if frame else loader))
        by_place = defaultdict(list)
        for record in self._records.values():
            by_place[record.place].append(record)
        for place, item in found.items():
            mark, rivals = columns.glance(item.value), [record for record in by_place[place] if record.role == role]
            same = self._records.get(mark) or self._record(item, mark, rows_for_each(len(found)))
            same = same or next((record for record in rivals if _has_members(item.value, record)), None)
            if same and not same.role and names_samples(item):
                same.role, same.place, self._encoded = role, place, None
            if same and same.superseded and not same.lasts:
                same.lasts, self._encoded = True, None
            for record in () if same else rivals:
                if not record.superseded:
                    record.superseded, self._encoded = True, None

    def _record(self, item: Found, mark: str, rows: int) -> _Record | None:
        if mark not in self._variables or columns.is_blank(item.value):
            return None
        indices = columns.indices(item.value)
        room = _MAX_KEPT - sum(record.length for record in self._records.values() if record.indices)
        is_left_out = indices is None or len(indices) > room or indices.max() >= 2**32
        kept = None if is_left_out else indices.astype(np.uint32).tobytes()
        variable, fields = self._variables[mark][0], columns.summary(item.value, rows)
        record = self._records[mark] = _Record(variable, item.path, mark, len(item.value), rows, fields, kept)
        self._encoded = None
        return record

    def state(self) -> dict[str, Any]:
        if self._encoded is None:
            records = [record for record in self._records.values() if record.lasts or not record.superseded]
            lengths = {record.length for record in records if record.indices}
            others = [mark for mark, (_, length) in self._variables.items() if length in lengths]
            stored = _Stored(records, self._seeding, rank_rng.world_size(), others)
            if self._expected:  # saved again before the loop
                stored = msgspec.structs.replace(self._expected, records=records + self._expected.records)
            encoded = np.frombuffer(bytearray(msgspec.msgpack.encode(stored)), np.uint8)
            self._encoded = {"records": encoded} if stored.records else {}
        return dict(self._encoded)

    def _compare(self, stored: _Stored, used: list[Found], has_workers: bool) -> None:
        changed, waiting, reordered = [], [], []
        for record in stored.records:
            candidates = self._candidates(record, used)
            alike = next((column for column in candidates if _has_members(column, record)), None)
            if alike is not None and not _has_order(alike, record):
                reordered.append((record, alike))
            elif alike is not None or any(_is_another(column, record, stored) for column in candidates):
                self._records[record.glance] = record
            elif candidates:
                changed.append((record, candidates[0]))
            else:
                waiting.append(record)
        is_other_data = any(record.role for record, _ in changed)
        if is_other_data and not self.allow_changes:
            is_other_data = has_workers or not self._restore(changed, stored)
            if is_other_data and not self._is_other_ranks:
                self._refuse_or_warn(changed, stored)
        if is_other_data:
            stored.seeding = self._seeding = self._own_seeding
        else:
            self._seeding = stored.seeding
            self._restore_order(reordered)
        stored.records, self._encoded = waiting, None

    def _candidates(self, record: _Record, used: list[Found]) -> list[Any]:
        """What stands in its place now. If its variable has been renamed, what a loader has in the same place."""
        if record.variable in self._script:
            return [self._script[record.variable][0].value]
        if copies := self._with_glance(record.glance):
            return [item.value for item in copies]
        return [item.value for item in used if (item.path, len(item.value)) == (record.place, record.length)]

    def _restore_order(self, reordered: list[tuple[_Record, Any]]) -> None:
        lost = [record for record, column in reordered if not self._put_back(record, column)]
        names = [record.place for record in lost if record.role == "training" and record.place.startswith("dataset")]
        if names:
            log.warning("Not bit for bit: the training data has its samples in another order (%s).", names[0])

    def _with_glance(self, mark: str) -> list[Found]:
        return [item for item, its_mark in self._script.values() if its_mark == mark]

    def _can_put_back(self, record: _Record, column: Any) -> bool:
        fits = record.indices and len(column) == record.length and columns.indices(column) is not None
        return bool(fits) and all(columns.is_writable(item.value) for item in self._with_glance(columns.glance(column)))

    def _put_back(self, record: _Record, column: Any) -> bool:
        if not self._can_put_back(record, column):
            return False
        for item in self._with_glance(columns.glance(column)):
            columns.overwrite(item.value, record.old_indices())
            self._script[item.path] = item, record.glance
            self.put_back.append(item.value)
        self._records[record.glance] = record
        return True

    def _restore(self, changed: list[tuple[_Record, Any]], stored: _Stored) -> bool:
        """Only if the indices of every part are known, and nothing that we can see was made from the new ones."""
        if not all(self._can_put_back(record, column) for record, column in changed):
            return False
        old, new = [record.old_indices() for record, _ in changed], [columns.indices(column) for _, column in changed]
        marks, lengths = {*stored.others, *map(columns.glance, new)}, set(map(len, new))
        derived = any(len(item.value) in lengths and mark not in marks for item, mark in self._script.values())
        if derived or not (_is_everything(old) and _is_everything(new)):
            return False
        for record, column in changed:
            self._put_back(record, column)
        log.warning(
            "The script has split its data anew, so the run's own split was put back. "
            "Call %s before the split if anything else is worked out from it.",
            stored.seeding,
        )
        return True

    def _refuse_or_warn(self, changed: list[tuple[_Record, Any]], stored: _Stored) -> None:
        resized = [(record, column) for record, column in changed if len(column) != record.length]
        changed = [(record, column) for record, column in changed if record.role]
        if any(record.role for record, _ in resized):
            if stored.world_size != rank_rng.world_size() or not self._is_divided_otherwise(resized):
                return
        elif _is_unrelated(changed):
            log.warning(
                "Not bit for bit: the data shares no sample with that of the checkpoint (%s). "
                "If the script makes it up, call %s before that.",
                *(changed[0][0].place, stored.seeding),
            )
            return
        record = next((record for record, _ in changed if record.role == "training"), changed[0][0])
        raise MismatchError(
            f"The {record.role} data has other samples than when the run was saved ({record.place}), so going on could "
            "mix training and validation data. If the script splits its data at random, seed it as the run was seeded: "
            f"call {stored.seeding} at the top of the script. "
            'If the change is meant, give allow_changes=["data"].'
        )

    def _is_divided_otherwise(self, resized: list[tuple[_Record, Any]]) -> bool:
        """A split by chance for each sample or group changes the lengths. So does data that has grown."""
        if all(columns.indices(column) is None for _, column in resized):
            return sum(len(column) - record.length for record, column in resized) == 0
        pool = max((record.length for record in self._records.values() if not record.indices), default=0)
        pairs = [(record.old_indices(), columns.indices(column)) for record, column in resized if record.indices]
        return any(
            new is not None and max(old.max(), new.max()) < pool and np.isin(old, new).sum() < min(len(old), len(new))
            for old, new in pairs
        )


def _pairs(column: Any, record: _Record) -> list[tuple[columns.Field, columns.Field]]:
    return list(zip(columns.summary(column, record.rows or 1), record.fields, strict=False))


def _has_members(column: Any, record: _Record) -> bool:
    return len(column) == record.length and all(new.has_members_of(old) for new, old in _pairs(column, record))


def _has_order(column: Any, record: _Record) -> bool:
    return all(new.order == old.order for new, old in _pairs(column, record))


def _is_another(column: Any, record: _Record, stored: _Stored) -> bool:
    """Whether the run has used these samples for the same purpose too, as in a later phase."""
    mark = columns.glance(column)
    return mark != record.glance and any((other.glance, other.role) == (mark, record.role) for other in stored.records)


def _is_everything(pieces: Iterable[Any]) -> bool:
    joined = np.sort(np.concatenate(list(pieces)))
    return np.array_equal(joined, np.arange(len(joined)))


def _is_unrelated(changed: list[tuple[_Record, Any]]) -> bool:
    """Whether no sample is left of the old data, so that none can cross over. Labels cannot tell."""
    pairs = [pair for record, column in changed for pair in _pairs(column, record)]
    telling = [(new, old) for new, old in pairs if not new.has_members_of(old) and [] not in (new.peaks, old.peaks)]
    return bool(telling) and not columns.overlap(telling)
