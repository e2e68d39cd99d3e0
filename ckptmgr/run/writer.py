"""The one writer of a run: claiming it, committing checkpoints and deleting them."""

import os
import secrets
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from ckptmgr.errors import DamagedError, InUseError, UnstorableError
from ckptmgr.log import log
from ckptmgr.run.checkpoint import Checkpoint
from ckptmgr.run.history import HISTORY, STARTS, HistoryWriter, numbered
from ckptmgr.run.keep import Keep
from ckptmgr.run.listing import Listing, is_original, order_in_name
from ckptmgr.run.records import FILES, MANIFEST, File, Manifest, Order, Standing, Start, seal, unseal
from ckptmgr.storage import LocalStore, Store, reporting
from ckptmgr.storage.local import TEMPORARY
from ckptmgr.threads import parallel_map

_CLAIM = ".claim"
_MAX_GENERATION = 10**15


def newest_generation(store: Store) -> int:
    """Of any name too, so that a new attempt never lands in a directory that was copied here from another run."""
    orders = [
        *filter(None, map(order_in_name, store.list())),
        *(item.order for item in Listing.read(store).checkpoints),
    ]
    newest = max([0, *numbered(store / STARTS, _CLAIM), *(generation for generation, _ in orders)])
    if newest > _MAX_GENERATION:
        raise DamagedError(f"{store} holds a record of generation {newest}, which no writer has made.")
    return newest


def write_file_table(directory: Store, files: Iterable[File]) -> File:
    data = msgspec.json.encode(sorted(files, key=lambda file: file.name))
    directory.write(FILES, data)
    return File.of(FILES, data)


def delete(directory: Store) -> None:
    """The manifest goes first, so that a deletion cut short leaves debris and never a damaged checkpoint."""
    if isinstance(directory, LocalStore) and os.path.islink(directory.url):  # what it leads to is not the run's
        parent, name = directory.split()
        parent.remove(name)
        return
    names = [name for name, size in directory.list().items() if size is not None]
    if MANIFEST in names:
        directory.remove(MANIFEST)
        directory.sync()
    parallel_map(directory.remove, (name for name in names if name != MANIFEST), directory.threads)
    directory.discard()


class RunWriter:
    """Holds a run's lock, where the store has locks, and its newest generation, which fences older writers."""

    start: Start

    def __init__(self, store: Store, after: int = 0) -> None:
        """Claim the run, with a generation later than all of its own and than `after`."""
        self.store = store
        self.token = secrets.token_hex(16).encode()
        self.kept: list[Checkpoint] = []
        self._abandoned: list[str] = []
        with reporting(f"write to {store}", "Choose a directory that exists or can be made, and can be written."):
            (store / STARTS).create()
            self.unlock = store.lock()
            try:
                self.generation = max(newest_generation(store), after) + 1
                while not self._claim():
                    self.generation += 1
            except BaseException:
                self.unlock()
                raise
        self.history = HistoryWriter(store, self.generation)

    @property
    def claim(self) -> str:
        return f"{STARTS}/{self.generation:06d}{_CLAIM}"

    def _claim(self) -> bool:
        try:
            (self.store / STARTS).put(f"{self.generation:06d}{_CLAIM}", self.token, exclusive=True)
        except FileExistsError:
            return False
        return True

    def next_start(self, listing: Listing, parent: Checkpoint | None, **fields: Any) -> Start:
        """The record of continuing from `parent`, one of this run's checkpoints, or from nothing."""
        known = listing.checkpoints[-1].manifest if listing.checkpoints else listing.start
        return Start(
            run=parent.manifest.run if parent else known.run if known else secrets.token_hex(16),
            generation=self.generation,
            created=time.time(),
            step=parent.step if parent else 0,
            parent=parent.digest if parent else None,
            lineage={**parent.manifest.lineage, parent.order[0]: parent.order[1]} if parent else {},
            **fields,
        )

    def begin(self, start: Start) -> None:
        """Record the start, which sets aside whatever is not in its lineage, and clear earlier writers' debris."""
        with reporting(f"write to {self.store}"):
            self.check_not_superseded()
            self.start = start
            (self.store / STARTS).put(f"{self.generation:06d}.json", seal(start))
            listing = Listing.read(self.store)
            self.kept = listing.current
        for name in listing.unfinished:
            if (order_in_name(name) or (0, 0))[0] < self.generation:
                self.abandon(name)
        with self._tidying():
            for records in (self.store / STARTS, self.store / HISTORY) if isinstance(self.store, LocalStore) else ():
                for name in records.list():
                    if name.endswith(TEMPORARY):
                        records.remove(name)

    def abandon(self, name: str) -> None:
        """Delete the directory of an attempt that failed or was cut short: now, or else after the next commit."""
        try:
            delete(self.store / name)
        except Exception:
            self._abandoned.append(name)

    @contextmanager
    def _tidying(self) -> Iterator[None]:
        """What cannot be deleted must not stop the training."""
        try:
            yield
        except Exception as error:
            log.warning("Could not prune %s: %s", self.store, error)

    def manifest(self, standing: Standing, **fields: Any) -> Manifest:
        """A manifest for the next checkpoint of this writer."""
        start = self.start
        parent = self.kept[-1].digest if self.kept else start.parent
        line = {"run": start.run, "lineage": start.lineage, "requests": start.requests, "parent": parent}
        known = {name: getattr(standing, name) for name in Standing.__struct_fields__}
        return Manifest(**{**known, **line, "created": time.time(), **fields})

    def commit(self, manifest: Manifest) -> Checkpoint:
        """Make a checkpoint exist. Each of its other files has been written."""
        directory = self.store / manifest.name
        try:
            unseal(sealed := seal(manifest), Manifest, "its manifest")
        except (DamagedError, ValueError) as error:
            raise UnstorableError(f"Cannot save step {manifest.step}: {error}.") from error
        directory.sync()
        self.check_not_superseded()
        directory.put(MANIFEST, sealed)
        checkpoint = Checkpoint(directory, manifest)
        self.kept = sorted([*self.kept, checkpoint], key=lambda item: item.order)
        return checkpoint

    def prune(self, keep: Keep, spare: Collection[Order] = ()) -> None:
        """Apply the keep rules. A deletion that fails is tried again the next time."""
        reasons = keep.reasons([item.manifest for item in self.kept])
        doomed = [item for item in self.kept if item.order not in reasons and item.order not in spare]
        for checkpoint in filter(is_original, doomed):
            with self._tidying():
                self.check_not_superseded()
                delete(checkpoint.store)
                self.kept = [item for item in self.kept if item is not checkpoint]
        abandoned, self._abandoned = self._abandoned, []
        for name in abandoned:
            self.abandon(name)

    def check_not_superseded(self) -> None:
        newest = max(numbered(self.store / STARTS, _CLAIM), default=0)
        if newest > self.generation:
            raise InUseError(
                f"A newer writer (generation {newest}) has taken over {self.store}, so this one saves no more."
            )
