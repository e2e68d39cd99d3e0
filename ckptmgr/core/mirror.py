"""A second location for a run, which a thread fills behind the local commits."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress

from ckptmgr.core import backoff
from ckptmgr.engine.writing import Earlier, reuse_file
from ckptmgr.errors import CheckpointError, DamagedError, InUseError, StorageError
from ckptmgr.log import log
from ckptmgr.run.checkpoint import Checkpoint, Scratch
from ckptmgr.run.copying import copy_files
from ckptmgr.run.deleting import delete
from ckptmgr.run.history import HISTORY
from ckptmgr.run.keep import Keep
from ckptmgr.run.listing import Listing
from ckptmgr.run.records import Order, Start
from ckptmgr.run.writer import RunWriter, newest_generation
from ckptmgr.storage import Store, reporting
from ckptmgr.threads import parallel_map, spawn

_LEAST_SILENCE = 60.0  # an upload that has not failed gets this long for its next file, however small the patience


class Mirror:
    """Holds the same run, under the same names and generations, so that either location can be resumed from."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._uploader: _Uploader | None = None

    def listing(self) -> Listing:
        return Listing.read(self.store)

    def newest_generation(self) -> int:
        with reporting(f"list {self.store}"):
            return newest_generation(self.store)

    def pull(self, checkpoint: Checkpoint, writer: RunWriter) -> Checkpoint:
        """Copy one of the mirror's checkpoints into the writer's run, mending a damaged copy that is there."""
        target = writer.store / checkpoint.manifest.name
        self._refuse_another_history([checkpoint], Listing.read(writer.store).checkpoints)
        with reporting(f"copy {checkpoint.store} to {target}"):
            copy_files(checkpoint, target)
            _copy_history(self.store, writer.store)
            return writer.commit(checkpoint.manifest)

    def begin(
        self, start: Start, keep: Keep, kept: Sequence[Checkpoint], confirm: Callable[[], None] = lambda: None
    ) -> None:
        """Claim the mirror for the writer of `start`, as `RunWriter.begin` does, and start to catch up with `kept`."""
        there = self.listing().checkpoints
        if there and there[-1].manifest.run != start.run:
            raise InUseError(f"The mirror {self.store} holds another run. Give each run a mirror of its own.")
        self._refuse_another_history(there, kept)
        writer = RunWriter(self.store, after=start.generation - 1)
        try:
            if writer.generation != start.generation:
                raise InUseError(f"Another writer has just taken over the mirror {self.store}.")
            writer.begin(start, confirm)
        except BaseException:
            writer.unlock()
            raise
        self._uploader = _Uploader(writer, keep)
        self.offer(kept)

    def offer(self, kept: Sequence[Checkpoint]) -> None:
        """Tell the mirror what the run now keeps, oldest first. Never blocks."""
        if self._uploader:
            self._uploader.offer(kept)

    def pinned(self) -> set[Order]:
        """What local pruning must spare for now: at most the three being sent and the three that would be next."""
        return self._uploader.pinned() if self._uploader else set()

    def drain(self, patience_seconds: float) -> None:
        """Return once the mirror has caught up. Raises when it has got no further for `patience_seconds`."""
        if self._uploader:
            self._uploader.drain(patience_seconds)

    def close(self) -> None:
        """Stop without draining. What was half sent is cleared by the next writer."""
        if self._uploader:
            self._uploader.close()
            self._uploader = None

    def _refuse_another_history(self, there: Sequence[Checkpoint], local: Sequence[Checkpoint]) -> None:
        """Two machines that each went on without the other have given the same places to different checkpoints."""
        digests = {item.order: item.digest for item in there}
        for item in local:
            if digests.get(item.order, item.digest) != item.digest:
                raise InUseError(
                    f"The mirror {self.store} and {item.store.split()[0]} were trained on separately, and differ from"
                    f" step {item.step}. Move one of them away."
                )


class _Uploader:
    """The thread, and what it shares with the others under `_changed`."""

    def __init__(self, writer: RunWriter, keep: Keep) -> None:
        self._writer, self._keep = writer, keep
        self._changed = threading.Condition()
        self._offered: list[Checkpoint] = []
        self._sending: list[Checkpoint] = []
        self._damaged: dict[Order, DamagedError] = {}
        self._behind = self._hurry = self._closed = False
        self._error: CheckpointError | None = None
        self._advanced = time.monotonic()
        self._begun: dict[str, int] = {}
        """The most files that any try has sent of each checkpoint that is not committed."""
        self._recent: deque[Checkpoint] = deque(maxlen=2)
        self._thread = spawn(self._run)

    def offer(self, kept: Sequence[Checkpoint]) -> None:
        with self._changed:
            self._offered, self._behind = list(kept), bool(kept)
            self._changed.notify_all()

    def pinned(self) -> set[Order]:
        with self._changed:
            stopped = isinstance(self._error, InUseError)
            return set() if stopped else {item.order for item in self._sending + self._missing(self._essential())}

    def drain(self, patience: float) -> None:
        with self._changed:
            if not isinstance(self._error, InUseError):
                self._error, self._advanced = None, time.monotonic()
                self._behind = self._hurry = bool(self._offered)  # the history may have grown since the last offer
                self._changed.notify_all()
            while self._behind or self._sending or self._error:
                if isinstance(self._error, InUseError):
                    raise self._error
                limit = patience if self._error else max(patience, _LEAST_SILENCE)
                if (left := self._advanced + limit - time.monotonic()) <= 0:
                    cause = self._error or f"Nothing has arrived there for {limit:g} s."
                    raise StorageError(f"The mirror {self._writer.store} has not caught up. {cause}") from self._error
                self._changed.wait(min(left, threading.TIMEOUT_MAX))
            for item in self._essential():
                if item.order in self._damaged:
                    raise StorageError(f"The mirror {self._writer.store} is incomplete: {self._damaged[item.order]}")

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._thread.join(timeout=2)  # a call to the store cannot be interrupted, and no commit will follow it
        self._writer.unlock()

    def _essential(self) -> list[Checkpoint]:
        """The best, the newest that has not diverged, and the newest. The best goes before any that names it."""
        best = self._offered[-1].manifest.best if self._offered else None
        newest = self._offered[-1:] + [item for item in self._offered if not item.diverged][-1:]
        return [item for item in self._offered if item in newest or (best and item.order == best.order)]

    def _lasting(self) -> list[Checkpoint]:
        """Those that are kept for more than being recent. The run keeps them too, so they can wait their turn."""
        both = {item.order: item.manifest for item in self._writer.kept + self._offered}
        reasons = self._keep.reasons([both[order] for order in sorted(both)])
        return [item for item in self._offered if set(reasons.get(item.order, ())) - {"last"}]

    def _missing(self, checkpoints: list[Checkpoint]) -> list[Checkpoint]:
        settled = {item.order for item in self._writer.kept} | self._damaged.keys()
        return [item for item in checkpoints if item.order not in settled]

    def _run(self) -> None:
        failing_since = math.inf
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._behind or self._closed)
                if self._closed:
                    return
                self._hurry = False
                self._sending = self._missing(self._essential()) or self._missing(self._lasting())[-1:]
                offered = self._offered
            error = self._catch_up(offered[-1].store.split()[0])
            with self._changed:
                if self._closed:
                    return
                if self._error and not error:
                    log.info("The mirror %s works again.", self._writer.store)
                self._behind = bool(error or self._sending or self._hurry or self._offered is not offered)
                self._sending, self._error = [], error
                self._changed.notify_all()
                if isinstance(error, InUseError):
                    log.error("%s The checkpoints stay on the local disk alone.", error)
                    return
                if error:
                    pause, failing_since = backoff.pause(failing_since), min(failing_since, time.monotonic())
                    log.warning("%s Training goes on, and the mirror is tried again in %.1f s.", error, pause)
                    self._changed.wait_for(lambda: self._hurry or self._closed, pause)
                failing_since = failing_since if error and not self._hurry else math.inf

    def _catch_up(self, run: Store) -> CheckpointError | None:
        """Send what was chosen, or tidy up if nothing was."""
        store = self._writer.store
        try:
            with reporting(f"write to the mirror {store}"):
                for checkpoint in self._sending:
                    self._send(checkpoint)
                if self._sending:
                    self._writer.prune(self._keep)
                for name in list(self._begun):  # skipped after a failure
                    self._writer.check_not_superseded()
                    delete(store / name)
                    del self._begun[name]
                _copy_history(run, store)
        except CheckpointError as error:
            return error
        return None

    def _send(self, checkpoint: Checkpoint) -> None:
        name, scratch, earlier = checkpoint.manifest.name, Scratch(), self._earlier()
        target, files = self._writer.store / name, 0
        self._begun.setdefault(name, 0)

        def advance(size: int = 0) -> None:
            nonlocal files
            with self._changed:
                if self._closed:
                    raise StorageError(f"The mirror {self._writer.store} was closed.")
                files += 1
                if files > self._begun[name]:  # a retry that only finds the same files again has not advanced
                    self._begun[name], self._advanced = files, time.monotonic()

        try:
            copy_files(
                checkpoint, target, advance, lambda file: bool(earlier and reuse_file(file, earlier, target, scratch))
            )
        except DamagedError as error:
            log.error("%s, so it cannot be mirrored.", error)
            with self._changed:
                self._damaged[checkpoint.order] = error
            return
        advance()
        sent = self._writer.commit(checkpoint.manifest)
        del self._begun[name]
        if sent is self._writer.kept[-1]:
            self._recent.append(sent)

    def _earlier(self) -> Earlier | None:
        """The one before the newest lends its unchanged files, so that the two newest never share a damaged one."""
        newest = len(self._recent) == 2 and self._sending[0].order > self._recent[1].order
        if newest and self._keep.last > 1 and self._recent[0] in self._writer.kept:
            with suppress(DamagedError):
                return Earlier(self._recent[0].store, set(self._recent[0].files.values()))
        return None


def _copy_history(source_run: Store, target_run: Store) -> None:
    """Pages only grow, so the longer of two is the later."""
    source, target = source_run / HISTORY, target_run / HISTORY
    there = target.list()
    names = [
        name for name, size in source.list().items() if name.endswith(".json") and (size or 0) > (there.get(name) or 0)
    ]
    if names:
        target.create()
        parallel_map(lambda name: target.put(name, bytes(source.read(name))), names, target.threads)
