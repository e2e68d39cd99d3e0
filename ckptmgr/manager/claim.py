"""Taking a run for writing: which directory, where in it to start, and its mirror. Rank 0 acts for all."""

import gc
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from ckptmgr.engine.ranks import Channel
from ckptmgr.errors import DamagedError, InUseError, MismatchError, OptionError, StorageError, listed
from ckptmgr.interop.importing import import_source
from ckptmgr.interop.native import open_checkpoint
from ckptmgr.interop.resolve import use_source
from ckptmgr.interop.source import Source
from ckptmgr.log import log
from ckptmgr.manager.fetching import fetch_missing, fetch_stand_in
from ckptmgr.manager.mirror import Mirror
from ckptmgr.manager.target import Request, Target
from ckptmgr.options import Options
from ckptmgr.run import Checkpoint, Listing
from ckptmgr.run.history import STARTS
from ckptmgr.run.launch import remember
from ckptmgr.run.listing import enclosing_checkpoint, order_in_name
from ckptmgr.run.records import MANIFEST, Event, Manifest, Order, Reason
from ckptmgr.run.writer import RunWriter
from ckptmgr.storage import open_store, reporting
from ckptmgr.threads import spawn

_VISIBLE_SECONDS = 10
_HISTORY_SECONDS = 30


class Claim:
    writer: RunWriter
    """On rank 0 only."""

    def __init__(self, target: Target, options: Options, channel: Channel) -> None:
        self.store, self.options, self._target, self._channel = target.store, options, target, channel
        self.begun = self.imported = False
        self.parent: Checkpoint | None = None
        self._mirror: Mirror | None = None
        self._listing: Listing
        self._requests: tuple[str, ...] = ()
        self._initialised_from: str | None = None
        self.generation, claim, token = channel.lead(self._take)
        try:
            channel.together(lambda: self._see(claim, token))
            self._request = channel.lead(self._open_request)
        except BaseException:
            self.close()
            raise

    def _take(self) -> tuple[int, str, bytes]:
        if self.options.mirror is not None:
            self._mirror = Mirror(open_store(self.options.mirror, self.options.storage_options))
            if self._mirror.store.url == self.store.url:
                raise OptionError(f"mirror must be another location than the run's own, {self.store}.")
        after = self._mirror.newest_generation() if self._mirror else 0
        if self._target.refuses_use and self._is_used():  # before a claim, which would stop its writer
            raise InUseError(f"{self.store} already holds a run, and resume='never'. Name another directory.")
        try:
            self.writer = RunWriter(self.store, after)
        except InUseError:
            gc.collect()  # the holder may be a manager that this process has dropped without closing it
            time.sleep(0.2)  # or `ckptmgr prune`, which takes the lock for an instant
            self.writer = RunWriter(self.store, after)
        return self.writer.generation, self.writer.claim, self.writer.token

    def _is_used(self) -> bool:
        listings = [Listing.read(self.store), *([self._mirror.listing()] if self._mirror else [])]
        return any(listing.is_used for listing in listings)

    def _see(self, claim: str, token: bytes) -> None:
        deadline = time.monotonic() + _VISIBLE_SECONDS
        while self._channel.rank:
            with reporting(f"read {self.store}"), suppress(FileNotFoundError):
                (self.store / STARTS).list()  # NFS remembers that a file was absent until its directory is read
                if self.store.read(claim) == token:
                    return
            if time.monotonic() > deadline:
                raise StorageError(
                    f"Rank {self._channel.rank} does not see what rank 0 wrote to {self.store}. "
                    "All ranks must share the directory: use a shared file system or an object store."
                )
            time.sleep(0.2)

    def _open_request(self) -> Request:
        """What is left to do of the request: a choice that the run has already carried out is not made again."""
        if self._mirror:
            fetch_missing(self._mirror, self.writer, self._target.request.start)
        listing = self._listing = Listing.read(self.store)
        # Both, because a start that is damaged or gone must not make a restart roll back again.
        records = [listing.start, listing.checkpoints[-1].manifest if listing.checkpoints else None]
        recorded, request = [key for record in records if record for key in record.requests], self._target.request
        self._requests = tuple(dict.fromkeys([*recorded, *filter(None, [request.key, self._target.overridden])]))
        used = listing.is_used and not (request.is_source and request.key in recorded and _is_half_imported(listing))
        if request.key is None or (request.key in recorded and used):
            return Request("auto")
        if request.is_source and not request.weights_only:
            source = open_store(str(request.start), self.options.storage_options)
            if source.url == self.store.url:
                return Request("auto")
            if (inside := enclosing_checkpoint(source)) and inside.digest in (
                item.digest for item in listing.checkpoints
            ):
                return Request("checkpoint", key=inside.digest)
        if request.is_source and used:
            raise InUseError(
                f"{self.store} already holds a run that did not start from {request.key}. Name another directory."
            )
        return request

    def restore[Result](
        self,
        check: Callable[[Source], object],
        read: Callable[[Source], Result],
        initialise: Callable[[Source], object],
    ) -> Result | None:
        """Give `read` the checkpoint to go on from, or the one before if it finds damage. None on a fresh run.

        Another source is first given to `check` and then copied into the run. `init_from` goes to `initialise`.
        """
        request, options = self._request, self.options
        using: dict[str, Any] = {"storage_options": options.storage_options, "allow_pickle": options.allow_pickle}
        if request.weights_only:

            def start_from(source: Source) -> str | None:
                initialise(source)
                return source.checkpoint.digest if source.checkpoint else None

            self._initialised_from = self._channel.together(
                lambda: use_source(str(request.start), start_from, "release", **using)
            )
            return None
        if request.is_source:

            def take_in(source: Source) -> None:
                if not source.resumable:
                    raise MismatchError(
                        f"{source.location} holds weights alone, so it cannot be resumed. Start from it with init_from."
                    )
                check(source)
                if not self.begun:
                    self._begin()
                import_source(source, self.writer)

            self._channel.lead(lambda: use_source(str(request.start), take_in, monitor=options.monitor, **using))
            self.begun = self.imported = True
            request = Request("auto")
        candidates = self._channel.lead(
            lambda: [(item.store.split()[1], item.manifest) for item in self._candidates(request)]
        )
        problems = []
        for checkpoint in self._with_second_chances(candidates, exact=request.start != "auto"):
            try:
                result = self._channel.together(lambda: read(self._open(checkpoint)))  # noqa: B023
            except DamagedError as error:
                problems.append(str(error))
                if not self._channel.rank:
                    log.warning("%s. Passing over step %d.", error, checkpoint.step)
            else:
                self.parent = checkpoint
                return result
        if problems:
            raise DamagedError(f"{self.store} has no usable checkpoint, and is not started afresh: {listed(problems)}.")
        return None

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

    def _candidates(self, request: Request) -> list[Checkpoint]:
        listing = self._listing = Listing.read(self.store)
        if request.start == "checkpoint":
            return [item for item in listing.checkpoints if item.digest == request.key]
        if request.start != "auto":
            return [listing.select(request.start)]
        usable = [item for item in reversed(listing.current) if not item.diverged]
        newest = usable[0].order if usable else (0, 0)
        unfinished = [name for name in listing.unfinished if (order_in_name(name) or newest) > newest]
        missing = [f"{self.store}/{name}/{MANIFEST} is missing" for name in unfinished]
        diverged = [f"{item.store} has diverged" for item in listing.current if item.diverged and item.order > newest]
        problems = [*listing.unreadable_after(newest), *diverged, *missing]
        if not usable:
            if listing.checkpoints and not listing.current:
                listing.select("last")
            if listing.is_used:
                raise DamagedError(
                    f"{self.store} has no usable checkpoint, and is not started afresh: {listed(problems)}."
                )
            return []
        for problem in problems:
            log.warning("%s. Using the checkpoint before.", problem)
        return sorted(usable, key=lambda item: item.manifest.reason == Reason.WITHIN_A_STEP)

    def begin(self, *, restored: bool) -> None:
        """Record where this writer starts. Until then nothing in the run has changed."""
        if not self.begun:
            self._channel.lead(lambda: self._begin(restored=restored))
            self.begun = True
        elif self.imported and self._mirror:
            self._mirror.offer(self.writer.kept)

    def _begin(self, *, restored: bool = True) -> None:
        listing, keep = self._listing, self.options.keep
        if not restored and listing.is_used:
            raise InUseError(
                f"{self.store} already holds a run. Call restore() to continue it, or name another directory."
            )
        start = self.writer.next_start(
            listing,
            self.parent,
            requests=self._requests if restored else (),
            launch=self._target.launch,
            keep_last=keep.last,
            keep_best=keep.best,
            keep_every_steps=keep.every_steps,
        )
        self.writer.begin(replace(start, parent=start.parent or self._initialised_from))
        remember(self._target.launch)
        if self._mirror:
            self._mirror.begin(self.writer.start, keep, self.writer.kept)
        self.begun = True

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
            self.writer.unlock()


def _is_half_imported(listing: Listing) -> bool:
    """Whether the run holds only a source that was taken in, and not yet the best that was to follow it."""
    manifests = [item.manifest for item in listing.checkpoints]
    waiting = [item for item in manifests if item.reason == Reason.IMPORT and item.best and item.best.order]
    return bool(waiting) and waiting == manifests and listing.best is None
