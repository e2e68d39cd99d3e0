"""Taking a run for writing: which directory, where in it to start, and its mirror. Rank 0 acts for all."""

import gc
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from ckptmgr.core.mirror import Mirror
from ckptmgr.core.mirror_fetch import fetch_missing, fetch_stand_in
from ckptmgr.core.spec import ResumeRequest, Target
from ckptmgr.engine.ranks import Channel
from ckptmgr.errors import DamagedError, InUseError, MismatchError, NotFoundError, OptionError, StorageError, listed
from ckptmgr.interop.importing import stage_source
from ckptmgr.interop.native import open_checkpoint
from ckptmgr.interop.resolve import use_source
from ckptmgr.interop.source import Source
from ckptmgr.log import log
from ckptmgr.options import Options
from ckptmgr.redact import redact_text
from ckptmgr.run import Checkpoint, Listing
from ckptmgr.run.history import STARTS
from ckptmgr.run.launch import remember
from ckptmgr.run.listing import counts, enclosing_checkpoint, order_in_name
from ckptmgr.run.marks import NOTICE, Mark
from ckptmgr.run.records import MANIFEST, Event, Manifest, Order, Reason, Start
from ckptmgr.run.verifying import is_gone
from ckptmgr.run.writer import RunWriter
from ckptmgr.storage import open_store, reporting
from ckptmgr.threads import spawn

_VISIBLE_SECONDS = 10
_HISTORY_SECONDS = 30
_CHASES = 3
_ROLLBACK = "the rollback of writer "
_NEVER = ", and resume='never'. Name another directory."
type _Use = Callable[[Source], object]


class RunLease:
    """Until `begin`, a trainer that is at work in the run is not hindered, so the run may change as it is read."""

    writer: RunWriter
    """On rank 0 only."""

    def __init__(self, target: Target, options: Options, channel: Channel) -> None:
        self.store, self.options, self._target, self._channel = target.store, options, target, channel
        self.begun = self.imported = False
        self.parent: Checkpoint | None = None
        self._mirror: Mirror | None = None
        self._seen: list[Listing] = []
        """The mirror, if there is one, and the run, as they were when the start was chosen."""
        self._staged: list[Checkpoint] = []
        """A source that has been copied in, and is committed by `begin`."""
        self._requests: tuple[str, ...] = ()
        self._initialised_from: str | None = None
        self.generation, mark = channel.lead(self._take)
        try:
            channel.together(lambda: self._see(mark))
        except BaseException:
            self.close()
            raise

    @property
    def _listing(self) -> Listing:
        return self._seen[-1]

    def _take(self) -> tuple[int, Mark]:
        if self.options.mirror is not None:
            self._mirror = Mirror(open_store(self.options.mirror, self.options.storage_options))
            if self._mirror.store.url == self.store.url:
                raise OptionError(f"mirror must be another location than the run's own, {self.store}.")
        after = self._mirror.newest_generation() if self._mirror else 0
        if self._target.refuses_use:
            self._refuse_use(_NEVER)
        try:
            self.writer = RunWriter(self.store, after)
        except InUseError:
            gc.collect()  # the holder may be a manager that this process has dropped without closing it
            time.sleep(0.2)  # or `ckptmgr prune`, which takes the lock for an instant
            self.writer = RunWriter(self.store, after)
        return self.writer.generation, self.writer.mark

    def _refuse_use(self, advice: str) -> None:
        """For a start that must be the run's first."""
        self._seen = [*([self._mirror.listing()] if self._mirror else []), Listing.read(self.store)]
        if used := next((item for item in self._seen if item.is_used), None):
            raise InUseError(f"{self.store} already holds a run{advice}{_emptied(used)}")

    def _see(self, mark: Mark) -> None:
        deadline = time.monotonic() + _VISIBLE_SECONDS
        while self._channel.rank:
            with reporting(f"read {self.store}"):
                (self.store / STARTS).list()  # NFS remembers that a file was absent until its directory is read
                if Mark.read(self.store, self.generation, NOTICE) == mark:
                    return
            if time.monotonic() > deadline:
                raise StorageError(
                    f"Rank {self._channel.rank} does not see what rank 0 wrote to {self.store}. "
                    "All ranks must share the directory: use a shared file system or an object store."
                )
            time.sleep(0.2)

    def _open_request(self, asked: ResumeRequest | None) -> ResumeRequest:
        """What is left to do of the request: a choice that the run has already carried out is not made again."""
        if self.begun:  # a rollback, which always acts
            self.writer.check_not_superseded()
            self._seen = [Listing.read(self.store)]
            self._listing.select("last")
            return asked or ResumeRequest("auto")
        target = self._target.asking(asked) if asked else self._target
        self._drop_staged()
        if self._target.refuses_use:
            self._refuse_use(_NEVER)
        self._seen = []
        if self._mirror:
            self._seen.append(remote := self._mirror.listing())
            fetch_missing(self._mirror, remote, self.writer, target.request.start)
        self._seen.append(listing := Listing.read(self.store))
        # Both, because a start that is damaged or gone must not make a restart roll back again.
        records = [listing.start, listing.checkpoints[-1].manifest if listing.checkpoints else None]
        recorded = [redact_text(key) for record in records if record for key in record.requests]
        request = target.request
        self._requests = tuple(dict.fromkeys([*recorded, *filter(None, [request.key, target.overridden])]))
        used = any(item.is_used for item in self._seen)
        used &= not (request.is_source and request.key in recorded and _is_half_imported(listing))
        if request.key is None or (used and (request.key in recorded or not listing.checkpoints)):
            return ResumeRequest("auto")
        if request.is_source and not request.weights_only:
            source = open_store(str(request.start), self.options.storage_options)
            if source.url == self.store.url:
                return ResumeRequest("auto")
            if (inside := enclosing_checkpoint(source)) and inside.digest in (
                item.digest for item in listing.checkpoints
            ):
                return ResumeRequest("checkpoint", key=inside.digest)
        if request.is_source and used:
            raise InUseError(
                f"{self.store} already holds a run that did not start from {request.key}. Name another directory."
            )
        return request

    def restore(self, asked: ResumeRequest | None, check: _Use, read: _Use, initialise: _Use) -> bool:
        """Give `read` the checkpoint to go on from, or the one before if it finds damage. False on a fresh run.

        Another source is first given to `check` and then copied into the run. `init_from` goes to `initialise`.
        """
        for _ in range(_CHASES):
            try:
                found = self._restore(asked, check, read, initialise)
            except DamagedError, NotFoundError:
                if not self._channel.lead(self._is_overtaken):
                    raise
            else:
                if not self._channel.lead(self._is_overtaken):
                    return found
        raise self._overtaken()

    def _is_overtaken(self) -> bool:
        """Whether to go on from what was read would set aside newer work, or build on what has been pruned."""
        pruned = self.parent is not None and not self._staged and is_gone(self.parent)
        return pruned or any(listing.is_outdated() for listing in self._seen)

    def _overtaken(self) -> InUseError:
        return InUseError(
            f"{self.store} changed while this trainer was starting, so another is at work in it or in its mirror. "
            "That one has not been disturbed. Stop it and start again, or name another directory."
        )

    def _restore(self, asked: ResumeRequest | None, check: _Use, read: _Use, initialise: _Use) -> bool:
        self.parent, self.imported, self._initialised_from = self.parent if self.begun else None, False, None
        request, options = self._channel.lead(partial(self._open_request, asked)), self.options
        using: dict[str, Any] = {"storage_options": options.storage_options, "allow_pickle": options.allow_pickle}
        if request.weights_only:

            def start_from(source: Source) -> str | None:
                initialise(source)
                return source.checkpoint.digest if source.checkpoint else None

            self._initialised_from = self._channel.together(
                lambda: use_source(str(request.start), start_from, "release", **using)
            )
            return False
        if request.is_source:

            def take_in(source: Source) -> None:
                if not source.resumable:
                    raise MismatchError(
                        f"{source.location} holds weights alone, so it cannot be resumed. Start from it with init_from."
                    )
                check(source)
                self.writer.start = self._next_start()
                self._staged = stage_source(source, self.writer)

            self._channel.lead(lambda: use_source(str(request.start), take_in, monitor=options.monitor, **using))
            self.imported = True
            request = ResumeRequest("auto")
        candidates = self._channel.lead(
            lambda: [(item.store.split()[1], item.manifest) for item in self._candidates(request)]
        )
        problems = []
        for checkpoint in self._with_second_chances(candidates, exact=request.start != "auto"):
            try:
                self._channel.together(lambda: read(self._open(checkpoint)))  # noqa: B023
            except DamagedError as error:
                problems.append(str(error))
                if not self._channel.rank:
                    log.warning("%s. Passing over step %d.", error, checkpoint.step)
            else:
                self.parent = checkpoint
                return True
        if problems:
            raise DamagedError(f"{self.store} has no usable checkpoint, and is not started afresh: {listed(problems)}.")
        return False

    def _open(self, checkpoint: Checkpoint) -> Source:
        same_ranks = checkpoint.manifest.world_size == self._channel.size
        return open_checkpoint(checkpoint, self._channel.rank if same_ranks else None)

    def _with_second_chances(self, candidates: list[tuple[str, Manifest]], *, exact: bool) -> Iterator[Checkpoint]:
        """Each candidate, and then the mirror's copy of it or, unless `exact`, its newest since the next candidate."""
        for name, manifest in candidates:
            yield Checkpoint(self.store / name, manifest)
            before = max((other.order for _, other in candidates if other.order < manifest.order), default=(0, 0))
            stand_in = partial(self._stand_in, manifest, manifest.order if exact else before)
            if self.options.mirror is not None and (found := self._channel.lead(stand_in)):
                yield Checkpoint(self.store / found.name, found)

    def _stand_in(self, damaged: Manifest, after: Order) -> Manifest | None:
        return fetch_stand_in(self._mirror, self.writer, damaged, after) if self._mirror else None

    def _candidates(self, request: ResumeRequest) -> list[Checkpoint]:
        listing = self._listing
        if self._staged:
            listing = Listing(self.store, self._staged[::-1], {}, [], None)
        if request.start == "checkpoint":
            return [item for item in listing.checkpoints if item.digest == request.key]
        if request.start != "auto":
            return [listing.select(request.start)]
        usable = listing.fallbacks(resume=True)
        newest = max((item.order for item in usable), default=(0, 0))
        unfinished = [name for name in listing.unfinished if (order_in_name(name) or newest) > newest]
        problems = listing.passed_over() + [f"{self.store}/{name}/{MANIFEST} is missing" for name in unfinished]
        if not usable:
            if used := next((item for item in (listing, *self._seen) if item.is_used), None):
                if used.checkpoints and not used.current:
                    used.select("last")
                why = (f": {listed(problems)}." if problems else ".") + _emptied(used)
                raise DamagedError(f"{self.store} has no usable checkpoint, and is not started afresh{why}")
            return []
        for problem in problems:
            log.warning("%s. Using the checkpoint before.", problem)
        return usable

    def begin(self, *, restored: bool) -> None:
        """Take the run over and record where this writer starts, unless that would cost another's work."""
        if self.begun:
            self.generation = self._channel.lead(self._renew)
        self._channel.lead(lambda: self._begin(restored=restored))
        self.begun = True

    def _renew(self) -> int:
        """Only a new generation can set checkpoints aside. Its request tells other machines that it rolled back."""
        if self._mirror:
            self._mirror.close()
        self.writer = RunWriter(self.store, self._mirror.newest_generation() if self._mirror else 0, self.writer)
        earlier = (key for key in self._requests if not key.startswith(_ROLLBACK))
        self._requests = (*earlier, f"{_ROLLBACK}{self.writer.generation}")
        return self.writer.generation

    def _begin(self, *, restored: bool) -> None:
        if not restored:
            self._refuse_use(". Call restore() to continue it, or name another directory.")
            self._requests = ()
            self._drop_staged()
        start = self.writer.start if self._staged else self._next_start()

        def require_unchanged() -> None:
            if self._is_overtaken():
                raise self._overtaken()

        def claim_mirror() -> None:
            assert self._mirror
            kept = [item for item in self._listing.checkpoints if counts(item.order, start.generation, start.lineage)]
            self._mirror.begin(start, self.options.keep, kept, require_unchanged)

        # Once before any claim, which a live trainer would wait for, and once when the claims hold everything still.
        require_unchanged()
        self.writer.begin(start, claim_mirror if self._mirror else require_unchanged)
        remember(self._target.launch)
        staged, self._staged = self._staged, []
        for checkpoint in staged:
            with reporting(f"write {checkpoint.store}"):
                self.writer.commit(checkpoint.manifest)
        if self._mirror:
            self._mirror.offer(self.writer.kept)

    def _next_start(self) -> Start:
        keep = self.options.keep
        start = self.writer.next_start(
            self._listing,
            self.parent,
            requests=self._requests,
            launch=self._target.launch,
            keep_last=keep.last,
            keep_best=keep.best,
            keep_every_steps=keep.every_steps,
        )
        return replace(start, parent=start.parent or self._initialised_from)

    def _drop_staged(self) -> None:
        while self._staged:
            self.writer.abandon(self._staged.pop().manifest.name)

    def path_of(self, order: Order | None) -> str | None:
        return self._channel.lead(lambda: next((item.path for item in self.writer.kept if item.order == order), None))

    def after_commit(self, events: Sequence[Event]) -> None:
        self.writer.history.add(*events)
        if self._mirror:
            self._mirror.offer(self.writer.kept)
        self.writer.prune(self.options.keep, self._mirror.pinned() if self._mirror else ())

    def record_end(self, reason: str, step: int, scores: Sequence[Event]) -> None:
        if self.begun and not self._channel.rank:
            order = self.writer.kept[-1].order if self.writer.kept else (0, 0)
            order = max(order, (self.generation, 0))
            end = Event(kind="end", order=order, created=time.time(), step=step, reason=reason)
            events = [*(replace(score, order=order) for score in scores), end]
            spawn(partial(self.writer.history.add, *events)).join(_HISTORY_SECONDS)  # the store may have stalled

    def drain_mirror(self) -> None:
        if self._mirror and self.begun:
            self._mirror.drain(self.options.retry_minutes * 60)
            self.writer.prune(self.options.keep)  # what the mirror had pinned

    def close(self) -> None:
        if self._mirror:
            self._mirror.close()
            self._mirror = None
        if not self._channel.rank:
            self._drop_staged()
            self.writer.unlock()


def _emptied(listing: Listing) -> str:
    """For a run of which only traces are left, and otherwise nothing."""
    if listing.checkpoints or listing.unreadable:
        return ""
    return (
        f" The checkpoints of {listing.store} are gone, but it still has {' and '.join(listing.traces())}, "
        "which a new training would supersede. Put the checkpoints back, or name another directory, with init_from "
        "to build on a release. To start over in this one, move or delete it first."
    )


def _is_half_imported(listing: Listing) -> bool:
    """Whether the run holds only a source that was taken in, and not yet the best that was to follow it."""
    manifests = [item.manifest for item in listing.checkpoints]
    waiting = [item for item in manifests if item.reason == Reason.IMPORT and item.best and item.best.order]
    return bool(waiting) and waiting == manifests and listing.best is None
