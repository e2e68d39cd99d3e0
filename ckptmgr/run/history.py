"""A run's records beside its checkpoints: where each writer started, and what happened since."""

import re
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from ckptmgr.errors import DamagedError
from ckptmgr.log import log
from ckptmgr.run.records import Event, Start, read_sealed, seal
from ckptmgr.storage import Store
from ckptmgr.threads import parallel_map

STARTS = "starts"
HISTORY = "history"
_PAGE = 100  # an object store cannot append, so a page is rewritten until it is full


def numbered(store: Store, suffix: str) -> dict[int, str]:
    names = (name for name in store.list() if re.fullmatch(rf"[0-9]{{1,18}}\{suffix}", name))
    return {int(name.removesuffix(suffix)): name for name in names}


def read_starts(run: Store, problems: list[str] | None = None) -> Iterator[Start]:
    """Newest first. What is wrong with a damaged one is added to `problems`, or else logged."""
    store = run / STARTS
    for _, name in sorted(numbered(store, ".json").items(), reverse=True):
        try:
            yield read_sealed(store, name, Start)
        except DamagedError as error:
            if problems is None:
                log.warning("%s. The checkpoints do not depend on it.", error)
            else:
                problems.insert(0, str(error))


def read_history(run: Store) -> list[Event]:
    store = run / HISTORY

    def read_page(name: str) -> list[Event]:
        with suppress(DamagedError):  # pages are not synced, so a power cut may cost the newest
            return read_sealed(store, name, _Page).events
        return []

    names = sorted(name for name, size in store.list().items() if size and name.endswith(".json"))
    return [event for page in parallel_map(read_page, names, store.threads) for event in page]


def ending(start: Start | None, history: list[Event]) -> Event | None:
    """The last word of the writer that recorded `start`. None while it runs, or if it was killed."""
    last = history[-1] if history else None
    return last if start and last and last.kind == "end" and last.order[0] == start.generation else None


class _Page(msgspec.Struct):
    events: list[Event]


class HistoryWriter:
    def __init__(self, run: Store, generation: int) -> None:
        self._store, self._generation = run / HISTORY, generation
        self._page, self._events = 0, list[Event]()

    def add(self, *events: Event) -> None:
        """Never raises: history is not worth a run."""
        self._events += events
        try:
            self._store.create()
            while self._events:
                name = f"{self._generation:06d}-{self._page:06d}.json"
                self._store.put(name, seal(_Page(self._events[:_PAGE])), durable=False)
                if len(self._events) < _PAGE:
                    break
                self._page, self._events = self._page + 1, self._events[_PAGE:]
        except Exception as error:
            log.warning("Could not add to %s: %s", self._store, error)
