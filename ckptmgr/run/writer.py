"""The one writer of a run: claiming it, committing checkpoints and deleting them."""

import secrets
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from ckptmgr.errors import DamagedError, InUseError, StorageError, UnstorableError
from ckptmgr.log import log
from ckptmgr.run.checkpoint import Checkpoint
from ckptmgr.run.deleting import clear_debris, delete
from ckptmgr.run.history import HISTORY, STARTS, HistoryWriter, numbered
from ckptmgr.run.keep import Keep
from ckptmgr.run.listing import Listing, is_original, order_in_name
from ckptmgr.run.marks import CLAIM, NOTICE, Mark, mark_name, newest_mark
from ckptmgr.run.records import FILES, MANIFEST, File, Manifest, Order, RunSummary, Start, seal, unseal
from ckptmgr.storage import LocalStore, Store, reporting
from ckptmgr.storage.local import TEMPORARY

_MAX_GENERATION = 10**15
_UNDECIDED_SECONDS = 30.0
_POLL = 0.1


def newest_generation(store: Store) -> int:
    """Of any name too, so that a new attempt never lands in a directory that was copied here from another run."""
    orders = [item.order for item in Listing.read(store).checkpoints]
    orders += filter(None, map(order_in_name, store.list()))
    newest = max([newest_mark(store, NOTICE, CLAIM), *(generation for generation, _ in orders)])
    if newest > _MAX_GENERATION:
        raise DamagedError(f"{store} holds a record of generation {newest}, which no writer has made.")
    return newest


def write_file_table(directory: Store, files: Iterable[File]) -> File:
    data = msgspec.json.encode(sorted(files, key=lambda file: file.name))
    directory.write(FILES, data)
    return File.of(FILES, data)


class RunWriter:
    """Holds a run's lock, where the store has locks, and a generation. From `begin` on, that fences older writers."""

    start: Start

    def __init__(self, store: Store, after: int = 0, previous: RunWriter | None = None) -> None:
        """Reserve a generation later than all of the run's own and than `after`. A live writer does not notice.

        The lock of a `previous` writer of this process is taken over.
        """
        self.store, self.mark = store, Mark.new()
        self.kept: list[Checkpoint] = []
        self._chores: list[Callable[[], None]] = []
        with reporting(f"write to {store}", "Choose a directory that exists or can be made, and can be written."):
            (store / STARTS).create()
            self._unlock: Callable[[], None] = previous._unlock if previous else store.lock()
            try:
                self.generation = max(newest_generation(store), after) + 1
                while not self._reserve():
                    self.generation += 1
            except BaseException:
                if not previous:
                    self._unlock()
                raise
        self._has_notice = True
        self.history = HistoryWriter(store, self.generation)

    def _reserve(self) -> bool:
        """A writer that has begun removes its notice, so its claim must be looked for too."""
        placed = self.mark.place(self.store, self.generation, NOTICE)
        return placed and self.generation not in numbered(self.store / STARTS, CLAIM)

    def unlock(self) -> None:
        """Let go of the run. A writer that has not begun gives its generation back."""
        try:
            if self._has_notice:
                self._has_notice = False
                with suppress(Exception):  # the next writer clears it
                    (self.store / STARTS).remove(mark_name(self.generation, NOTICE))
        finally:
            self._unlock()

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

    def begin(self, start: Start, confirm: Callable[[], None] = lambda: None) -> None:
        """Claim the run, record the start, which sets aside whatever is not in its lineage, and clear debris.

        Older writers stand still while `confirm` runs. If it raises, the claim is taken back and they go on.
        """
        starts = self.store / STARTS
        with reporting(f"write to {self.store}"):
            self.check_not_superseded()
            if not self.mark.place(self.store, self.generation, CLAIM):
                raise InUseError(f"Another writer has just taken over {self.store}. Stop it, or let it train.")
            try:
                confirm()
            except BaseException:
                starts.remove(mark_name(self.generation, CLAIM))
                raise
            self.start = start
            starts.put(f"{self.generation:06d}.json", seal(start))
            listing = Listing.read(self.store)
            self.kept, self._has_notice = listing.current, False
        self._tidy(self._clear_records)
        for name in listing.unfinished:
            if (order_in_name(name) or (0, 0))[0] < self.generation:
                self._tidy(partial(clear_debris, self.store / name))

    def _clear_records(self) -> None:
        starts = self.store / STARTS
        for generation, name in numbered(starts, NOTICE).items():
            if generation <= self.generation:
                starts.remove(name)
        starts.sync()
        for records in (starts, self.store / HISTORY) if isinstance(self.store, LocalStore) else ():
            for name in records.list():
                if name.endswith(TEMPORARY):
                    records.remove(name)

    def abandon(self, name: str) -> None:
        """Delete the directory of an attempt of this writer that failed."""

        def chore() -> None:
            if all(item.manifest.name != name for item in self.kept):  # an import is tried again under the same name
                delete(self.store / name)

        self._tidy(chore)

    def _tidy(self, chore: Callable[[], None]) -> None:
        """Now, or else after the next commit: what cannot be deleted must not stop the training."""
        try:
            chore()
        except Exception:
            self._chores.append(chore)

    def manifest(self, summary: RunSummary, **fields: Any) -> Manifest:
        """A manifest for the next checkpoint of this writer."""
        start = self.start
        parent = self.kept[-1].digest if self.kept else start.parent
        line = {"run": start.run, "lineage": start.lineage, "requests": start.requests, "parent": parent}
        known = {name: getattr(summary, name) for name in RunSummary.__struct_fields__}
        return Manifest(**{**known, **line, "created": time.time(), **fields})

    def commit(self, manifest: Manifest) -> Checkpoint:
        """Make a checkpoint exist. Each of its other files has been written."""
        directory = self.store / manifest.name
        try:
            unseal(sealed := seal(manifest), Manifest, "its manifest")
        except (DamagedError, ValueError) as error:
            raise UnstorableError(f"Cannot save step {manifest.step}: {error}.") from error
        directory.sync()
        checkpoint = Checkpoint(directory, manifest)
        is_incomplete = checkpoint.damage(read=False)
        self.check_not_superseded()
        if is_incomplete:  # a commit is followed by the pruning of checkpoints that are whole
            raise StorageError(
                f"Files of {directory} went missing or changed size before it was committed. "
                "Something else may be deleting in the run."
            )
        directory.put(MANIFEST, sealed)
        try:
            self.check_not_superseded()  # a writer that began meanwhile may not have seen it, so it is not safe
        except InUseError:
            if checkpoint.damage(read=False):  # that one took it for debris
                delete(directory)
            raise
        self.kept = sorted([*self.kept, checkpoint], key=lambda item: item.order)
        return checkpoint

    def prune(self, keep: Keep, spare: Collection[Order] = ()) -> None:
        """Apply the keep rules. A deletion that fails is tried again the next time."""
        reasons = keep.reasons([item.manifest for item in self.kept])
        doomed = [item for item in self.kept if item.order not in reasons and item.order not in spare]
        for checkpoint in filter(is_original, doomed):
            try:
                self.check_not_superseded()
                delete(checkpoint.store)
                self.kept = [item for item in self.kept if item is not checkpoint]
            except Exception as error:
                log.warning("Could not prune %s: %s", self.store, error)
        chores, self._chores = self._chores, []
        for chore in chores:
            self._tidy(chore)

    def check_not_superseded(self) -> None:
        """A newer claim that no start has followed yet may still be taken back, so it is waited out."""
        deadline = time.monotonic() + _UNDECIDED_SECONDS
        while (newest := newest_mark(self.store, CLAIM)) > self.generation:
            if newest in numbered(self.store / STARTS, ".json") or time.monotonic() > deadline:
                raise InUseError(
                    f"A newer writer (generation {newest}) has taken over {self.store}, so this one saves no more."
                )
            time.sleep(_POLL)
