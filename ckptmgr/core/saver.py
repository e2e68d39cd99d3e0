"""The thread that writes and commits one save at a time, and tries again when the store fails."""

import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from ckptmgr.core import backoff, exit_code
from ckptmgr.core.lease import RunLease
from ckptmgr.engine.ranks import Channel
from ckptmgr.engine.snapshot import InvalidSnapshotError, Snapshot
from ckptmgr.engine.writing import Earlier, Written, write_snapshot
from ckptmgr.errors import CheckpointError, InUseError, RankError, StorageError, UnstorableError, listed
from ckptmgr.log import log
from ckptmgr.run.checkpoint import Checkpoint
from ckptmgr.run.listing import checkpoint_name
from ckptmgr.run.records import Best, Event, Manifest, Order, RunSummary
from ckptmgr.run.writer import write_file_table
from ckptmgr.storage import reporting
from ckptmgr.threads import spawn

_STALL_SECONDS = 60.0
_GRACE_SECONDS = 10.0
_LAST_TRIES = 3
_POLL = 0.05
_IMPORT_ATTEMPTS = 2  # an imported source and its best


@dataclass(eq=False)
class Save:
    snapshot: Snapshot
    summary: RunSummary
    reason: str
    best: Best | None
    """Set if this save is to become the best."""
    began: float
    events: list[Event]
    is_flaw: Callable[[str, str], bool]
    """See `Soundness.counts`."""
    stall: float = 0.0
    failures: int = 0
    cancelled: bool = False
    committed: Checkpoint | None = None
    active: float = field(default_factory=time.monotonic)
    """When the store last answered. Infinite while this rank is not waiting for the store."""
    taken: threading.Event = field(default_factory=threading.Event)
    wake: threading.Event = field(default_factory=threading.Event)
    done: threading.Event = field(default_factory=threading.Event)


class Saver:
    """The writer threads of all ranks take each step together, so every rank sees the same outcomes."""

    def __init__(self, lease: RunLease, channel: Channel) -> None:
        self._lease, self._channel = lease, channel
        self.patience = lease.options.retry_minutes * 60
        self.save: Save | None = None
        self.best: Best | None = None
        self.best_path: str | None = None
        self.last: Checkpoint | None = None
        self.commits: deque[tuple[Checkpoint, Event]] = deque(maxlen=16)
        """For the training thread to announce."""
        self.flaws = ""
        """What was not finite in the newest commit."""
        self.diverged_saves = 0
        self.seconds = 0.0
        """How long the last save took to become durable."""
        self.torn = False
        """Whether something has changed a tensor behind our back while it was being copied."""
        self._error: Exception | None = None
        self._failing_since = math.inf
        self._displaceable_from = 0.0
        self._stall_reported = False
        self._attempts = _IMPORT_ATTEMPTS if lease.imported else 0
        self._recent: deque[Earlier] = deque(maxlen=2)
        self._was_told = self._is_closed = False
        self._loss = object()
        exit_code.at_exit(partial(_finish_at_exit, weakref.ref(self)))

    def condition(self) -> tuple[bool, bool, bool, bool]:
        """`gave_up`, `busy`, `lost` and whether the newest commit has diverged. Each step asks, so it is quick."""
        save = self.save
        if self._error is None and (save is None or (save.committed and save.done.is_set())):
            return False, False, False, bool(self.flaws)
        return self.gave_up, self.busy, self.lost, bool(self.flaws)

    @property
    def busy(self) -> bool:
        return self.save is not None and not self.save.done.is_set()

    @property
    def lost(self) -> bool:
        """Whether the newest save has ended without a commit."""
        return self.save is not None and self.save.done.is_set() and self.save.committed is None

    @property
    def failing(self) -> bool:
        """Whether the save in flight has failed at least once."""
        return self.save is not None and self.busy and self.save.failures > 0

    @property
    def gave_up(self) -> bool:
        return self._is_fatal or time.monotonic() - self._failing_since > self.patience or self._stalled_for_good()

    @property
    def score_to_beat(self) -> float | None:
        """That of a best on its way, or else of the committed one. A best that diverged or was lost does not count."""
        best = (self.save.best if self.save and self.busy else None) or self.best
        return best.value if best else None

    @property
    def streaming_patience(self) -> float:
        """How long training stands still for one shard. If that was too short, the store is slow and gets longer."""
        return (
            max(self.patience, _STALL_SECONDS) if isinstance(self._error, InvalidSnapshotError) else self._stall_seconds
        )

    @property
    def _stall_seconds(self) -> float:
        return min(self.patience or _STALL_SECONDS, _STALL_SECONDS)

    @property
    def _is_fatal(self) -> bool:
        return isinstance(self._error, InUseError | RankError | UnstorableError)

    def _silence(self) -> float:
        return time.monotonic() - self.save.active if self.save and self.busy else 0.0

    def _stalled(self) -> bool:
        stalled = self._silence() > self._stall_seconds
        if stalled and not self._stall_reported:
            log.error("%s has not answered for %.0f s.", self._lease.store, self._silence())
        self._stall_reported = stalled
        return stalled

    def _stalled_for_good(self) -> bool:
        if self.save and self._stalled() and self._silence() > self.patience:
            # It may be this process that was away: Ctrl-Z and schedulers suspend jobs, and the clock runs on.
            self.save.done.wait(min(self.patience, _GRACE_SECONDS))
        return self._stalled() and self._silence() > self.patience

    def error(self) -> CheckpointError:
        """To be raised, so that the script knows."""
        self._was_told = True
        exit_code.forget_loss(self._loss)
        return self._describe_error()

    def close(self) -> None:
        self._was_told = self._is_closed = True
        exit_code.forget_loss(self._loss)
        self.cancel()

    def _describe_error(self) -> CheckpointError:
        if self._is_fatal:
            assert isinstance(self._error, CheckpointError)
            return self._error
        cause = f"It has not answered for {self._silence():.0f} s." if self._stalled() else self._error
        safe = f"The newest safe checkpoint is at step {self.last.step}." if self.last else "No checkpoint is safe yet."
        error = StorageError(f"The newest state has not been saved to {self._lease.store}. {cause or ''} {safe}")
        error.__cause__ = self._error
        return error

    def submit(self, save: Save) -> None:
        self.save, self._was_told = save, False
        spawn(partial(self._run, save))

    def make_room(self, *, must: bool, best: bool) -> bool:
        """Wait until the buffers are free, but not for a store in trouble unless we `must`.

        A save that has failed gives way to a newer one, though a best only to a better. Frequent saves back off too.
        """
        while (save := self.save) and not save.done.is_set():
            if save.failures and (
                (save.best and not best) or (not must and time.monotonic() < self._displaceable_from)
            ):
                return False
            if save.failures:
                self._displaceable_from = time.monotonic() + backoff.pause(self._failing_since)
                self.cancel()
            if not must and (save.failures or self._stalled()):
                return bool(save.failures) and save.done.wait(_POLL)
            if not save.done.wait(_POLL) and self._stalled_for_good():
                raise self.error()
        if self._is_fatal:
            raise self.error()
        return True

    def cancel(self) -> None:
        """Try no more. An attempt that is under way may still commit."""
        if self.save:
            self.save.cancelled = True
            self.save.wake.set()

    def drain(self) -> None:
        """Return once the save has ended, or raise after a few more tries in quick succession."""
        if save := self.save:
            limit, hurried = save.failures + _LAST_TRIES, -math.inf
            while not save.done.wait(_POLL):
                if save.committed and self._stalled():  # only the pruning is stuck
                    return
                if save.failures >= limit or (not save.committed and self._stalled_for_good()):
                    raise self.error()
                if save.failures and time.monotonic() - hurried > backoff.FIRST_PAUSE:
                    hurried = time.monotonic()
                    save.wake.set()
        if self._is_fatal:
            raise self.error()

    def _run(self, save: Save) -> None:
        try:
            if not save.snapshot.streaming:
                save.taken.wait()  # or the training would queue for the GIL behind the threads that start here
            spawn(save.snapshot.copy_deferred)
            while not self._attempt(save) and self._should_retry(save):
                pass
        except Exception as error:
            self._error = error
        finally:
            if save.committed is None and not self._was_told:
                exit_code.note_loss(self._loss, str(self._describe_error()))
            save.done.set()

    def _attempt(self, save: Save) -> bool:
        self._attempts += 1
        order = (self._lease.generation, self._attempts)
        name = checkpoint_name(save.summary.step, order)
        directory = self._lease.store / name

        def answered() -> None:
            save.active = time.monotonic()

        def write() -> Written:
            # Files are shared with the checkpoint two back, so that one damaged file never costs both of the newest.
            earlier = self._recent[0] if len(self._recent) == 2 else None
            answered()
            try:
                with reporting(f"write {directory}"):
                    written = write_snapshot(save.snapshot, directory, self._channel.rank, earlier, answered)
                written.flaws = [flaw for flaw in written.flaws if save.is_flaw(*flaw)]
                return written
            finally:
                save.active = math.inf

        try:
            written = self._channel.together(write)
            manifest, event, flaws = self._channel.agree(written, partial(self._commit, save, order))
        except Exception as error:
            self._note_failure(save, error)
            if not self._channel.rank and not isinstance(error, InUseError):
                answered()
                self._lease.writer.abandon(name)
            save.active = math.inf
            save.failures += 1
            return False
        self._recent.append(Earlier(directory, set(written.files)))
        self._error, self._failing_since = None, math.inf
        exit_code.forget_loss(self._loss)
        self.flaws, self.diverged_saves = flaws, self.diverged_saves + 1 if flaws else 0
        self.best, save.committed = manifest.best, Checkpoint(directory, manifest)
        if not manifest.diverged or self.last is None or self.last.diverged:
            self.last = save.committed
        self.best_path = directory.url if event.best else self.best_path
        self.commits.append((save.committed, event))
        self.seconds = event.seconds
        if not self._channel.rank:
            self._lease.after_commit([*(replace(score, order=order) for score in save.events), event])
        return True

    def _commit(self, save: Save, order: Order, results: list[Written]) -> tuple[Manifest, Event, str]:
        """On rank 0, once every rank's files are durable."""
        save.active, writer = time.monotonic(), self._lease.writer
        name, files = checkpoint_name(save.summary.step, order), [file for item in results for file in item.files]
        flaws = listed(sorted({f"{kind} in {name}" for item in results for kind, name in item.flaws}), 3)
        finite = not flaws
        with reporting(f"write {writer.store / name}"):
            manifest = writer.manifest(
                save.summary,
                name=name,
                order=order,
                reason=save.reason,
                best=replace(save.best, order=order) if save.best and finite else self.best,
                diverged=not finite,
                world_size=len(results),
                size=sum(file.size for file in files),
                files=write_file_table(writer.store / name, files),
            )
            writer.commit(manifest)
        seconds = time.perf_counter() - save.began
        save.taken.wait()
        event = Event(
            kind="save",
            order=order,
            created=manifest.created,
            step=manifest.step,
            reason=save.reason,
            metrics=manifest.metrics,
            best=bool(save.best and finite),
            stall=save.stall + save.snapshot.waited,
            seconds=seconds,
            size=manifest.size,
            written=sum(item.sent for item in results),
        )
        _log_commit(manifest, event, flaws)
        return manifest, event, flaws

    def _note_failure(self, save: Save, error: Exception) -> None:
        if isinstance(error, InvalidSnapshotError) and (save.snapshot.torn or not save.snapshot.streaming):
            self.torn, self._error = True, error
            save.cancelled = True
            log.warning(
                "The save of step %d was dropped: %s. From now on all is copied at once.", save.summary.step, error
            )
            return
        self._error, self._failing_since = error, min(self._failing_since, time.monotonic())
        again = "" if self._is_fatal else " Nothing has been pruned, and it will be tried again."
        log.error("The save of step %d failed: %s.%s", save.summary.step, str(error).removesuffix("."), again)

    def _should_retry(self, save: Save) -> bool:
        if self._is_fatal:
            return False
        if not save.cancelled:
            save.wake.wait(backoff.pause(self._failing_since))
            save.wake.clear()
        return self._channel.agree(save.snapshot.repeatable and not save.cancelled, all)


def _log_commit(manifest: Manifest, event: Event, flaws: str) -> None:
    if manifest.diverged:
        log.warning("Training has diverged: step %d has %s. No sound checkpoint is pruned for it.", event.step, flaws)
    best = f", best {manifest.monitor} {manifest.best.value:.6g}" if event.best and manifest.best else ""
    log.info(
        "Saved step %d%s: %s MB written in %.2f s, training held up for %.1f ms.",
        *(
            event.step,
            best,
            f"{event.written / 1e6:.{1 if event.written > 1e6 else 3}f}",
            event.seconds,
            event.stall * 1e3,
        ),
    )


def _finish_at_exit(reference: weakref.ref[Saver]) -> None:
    if (saver := reference()) and not saver._is_closed:
        if saver.busy and not (saver.save and saver.save.cancelled):
            was_told = saver._was_told
            with suppress(CheckpointError) if was_told else nullcontext():
                saver.drain()
        saver._lease.drain_mirror()
