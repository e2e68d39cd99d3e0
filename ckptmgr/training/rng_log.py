"""The order of a pass over the data: following a sampler or an iterator, so that it can be run again alike."""

import ast
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec
import numpy as np
from torch.utils.data import BatchSampler

from ckptmgr.training import rng

MAX_MARKS = 2000  # about 10 MB
_MAX_OWN = 4


class RngLog:
    """An iterator may draw from the same generators as the training does between its items.

    A mark is the state of those generators before one item, kept only if the iterator used them and training had too.
    """

    def __init__(self, stored: Any = None, own: Mapping[str, Any] | None = None) -> None:
        """The script's `own` generators are followed as the global ones are, if they are few: each item reads them."""
        self._own = own if own and len(own) <= _MAX_OWN else {}
        self.marks: dict[int, dict[str, Any]] = {}
        self.overflowed = False
        self.replaying = stored is not None
        if stored is not None:
            self.marks, self.overflowed = msgspec.msgpack.decode(stored.data, type=tuple[dict[int, Any], bool])

    def stored(self) -> Any:
        return np.frombuffer(bytearray(msgspec.msgpack.encode([self.marks, self.overflowed])), np.uint8)

    def _states(self) -> dict[str, Any]:
        return rng.packed() | rng.get_states(self._own)

    def _return_to(self, mark: Mapping[str, Any]) -> None:
        rng.unpack(mark)
        for name in mark.keys() & self._own.keys():
            if rng.fits(self._own[name], state := ast.literal_eval(mark[name])):
                rng.set_state(self._own[name], state)

    def follow(self, iterator: Iterator[Any], watched: int | None = None) -> Iterator[Any]:
        """`watched` is how many items may draw, if that is known."""
        left: dict[str, Any] = {}
        for position in itertools.islice(itertools.count(), watched):
            if len(self.marks) >= MAX_MARKS and position not in self.marks and not self.replaying:
                self.overflowed = True
                break
            if self.replaying:
                self._return_to(self.marks.get(position, {}))
            before = self._states()
            try:
                item = next(iterator)
            except StopIteration:
                return
            used = {name: state for name, state in self._states().items() if state != before[name]}
            if mark := {name: before[name] for name in used if left.get(name) != before[name]}:
                # As text, since NumPy's integers are too wide for MessagePack.
                self.marks[position] = mark | {name: repr(mark[name]) for name in mark.keys() & self._own.keys()}
            left |= used
            yield item
        # Not `yield from`, which would close the user's generator along with this one.
        for item in iterator:
            yield item


class Indices:
    """Stands in for a loader's sampler during one pass, and can start further on without loading anything."""

    def __init__(self, sampler: Any, draws: RngLog, *, skip_batches: int = 0, skip_samples: int = 0) -> None:
        self.sampler, self._draws = sampler, draws
        self._skip_batches, self._skip_samples = skip_batches, skip_samples
        self.before_first: Callable[[], None] | None = None
        self._own: Any = iter(())
        self._followed: Iterator[Any] = iter(())

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Indices:
        sampler = self.sampler
        self._own = iter(sampler.sampler if self._skip_samples else sampler)
        self._followed = self._draws.follow(self._own, 1 if _draws_once(sampler) else None)
        return self

    def catch_up(self) -> None:
        if self.before_first:
            call, self.before_first = self.before_first, None
            call()
            iter(self)
        deque(itertools.islice(self._followed, self._skip_batches + self._skip_samples), maxlen=0)
        if self._skip_samples:
            self._followed = iter(BatchSampler(self._followed, self.sampler.batch_size, self.sampler.drop_last))
        self._skip_batches = self._skip_samples = 0

    def __next__(self) -> Any:
        if self._skip_batches or self._skip_samples or self.before_first:
            self.catch_up()
        return next(self._followed)

    # torchdata asks a sampler's iterator for its state.
    def state_dict(self) -> Any:
        return self._own.state_dict() if hasattr(self._own, "state_dict") else None

    def load_state_dict(self, state: Any) -> None:
        self._own.load_state_dict(state)


def _draws_once(sampler: Any) -> bool:
    """The libraries' own samplers take all that they need from the global generators for their first item."""
    if isinstance(sampler, list | tuple | range | np.ndarray):
        return True
    known = getattr(getattr(sampler, "__iter__", None), "__module__", "").startswith(("torch.", "torchdata."))
    return known and (not isinstance(sampler, BatchSampler) or _draws_once(sampler.sampler))
