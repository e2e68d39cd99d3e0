"""Pruning a run from outside, while its trainer may be at work in it."""

from contextlib import ExitStack
from dataclasses import dataclass, field, replace

from ckptmgr.errors import CheckpointError, InUseError
from ckptmgr.run.checkpoint import Checkpoint, Progress
from ckptmgr.run.deleting import clear_debris, delete
from ckptmgr.run.history import STARTS, numbered
from ckptmgr.run.keep import Keep
from ckptmgr.run.listing import Listing, is_original
from ckptmgr.run.marks import CLAIM, NOTICE, Mark, newest_mark
from ckptmgr.run.records import Order
from ckptmgr.run.timeline import Timeline
from ckptmgr.run.verifying import is_gone
from ckptmgr.storage import Store, reporting


def recorded_keep(listing: Listing) -> Keep | None:
    """The rules that the run was last trained with."""
    start = listing.start
    return Keep(start.keep_last, start.keep_best, start.keep_every_steps) if start else None


def keep_reasons(
    listing: Listing, keep: Keep | None, damaged: frozenset[Order] = frozenset()
) -> dict[Order, list[str]]:
    """Why each checkpoint stays. One with no reason may go. A damaged one stays, but takes no rule's place."""
    reasons = (keep or Keep(1, 0)).reasons([item.manifest for item in listing.current if item.order not in damaged])
    for item in listing.checkpoints:
        states = {"set aside": item.set_aside, "damaged": item.order in damaged, "renamed": not is_original(item)}
        known = reasons.setdefault(item.order, [])
        known += [state for state, holds in states.items() if holds]
        if item.diverged and known and "diverged" not in known:
            known.append("diverged")
    return reasons


@dataclass(frozen=True)
class Pruning:
    """What a prune will do. Making the plan deletes nothing."""

    listing: Listing
    keep: Keep | None
    reasons: dict[Order, list[str]]
    to_delete: list[Checkpoint]
    debris: list[str]
    """Directories of saves and deletions that were cut short."""
    in_flight: list[str]
    """Directories that a live trainer may still be writing."""
    damage: list[str]
    _generation: int = field(repr=False)

    @classmethod
    def plan(
        cls, run: Store, keep: Keep | None = None, *, set_aside: bool = False, progress: Progress | None = None
    ) -> Pruning:
        """`keep` is by default the run's own rules. Before any is to go, the last and the best are read whole."""
        with reporting(f"read {run}"):
            # In this order: whatever an idle writer has left without a manifest will never get one.
            generation = newest_mark(run, NOTICE, CLAIM)
            at_work = _at_work(run)
            listing = Listing.read(run)
            if (newest := newest_mark(run, NOTICE, CLAIM)) > generation:
                at_work[newest] = Mark.new()
        keep = keep or recorded_keep(listing)
        damage: dict[Order, list[str]] = {}
        while True:
            damaged = frozenset(order for order, problems in damage.items() if problems)
            reasons = keep_reasons(listing, keep, damaged)
            to_delete = [
                item
                for item in filter(is_original, listing.checkpoints)
                if (set_aside if item.set_aside else keep and not reasons[item.order])
            ]
            intact = replace(listing, checkpoints=[item for item in listing.current if item.order not in damaged])
            unread = [item for item in (intact.last, intact.best) if item and item.order not in damage]
            if not to_delete or not unread:
                break
            damage[unread[0].order] = unread[0].damage(progress=progress)
            if damage[unread[0].order] and is_gone(unread[0]):
                return cls.plan(run, keep, set_aside=set_aside, progress=progress)
        if to_delete and (intact.last is None or intact.last.diverged):
            raise CheckpointError(f"{run} has no intact checkpoint but set-aside ones, so none is deleted.")
        begun = listing.start.generation if listing.start else 0
        if to_delete and any(number > begun and mark.is_recent for number, mark in at_work.items()):
            raise InUseError(
                f"A trainer is starting in {run}, and may need any checkpoint. "
                "Prune once it trains or, if it has died, an hour after it started."
            )
        debris, in_flight = ([], listing.unfinished) if at_work else (listing.unfinished, [])
        problems = [*listing.unreadable.values(), *(problem for found in damage.values() for problem in found)]
        return cls(listing, keep, reasons, to_delete, debris, in_flight, problems, generation)

    def apply(self) -> None:
        run = self.listing.store
        with reporting(f"prune {run}"):
            for name in self.debris:
                clear_debris(run / name)
            for checkpoint in self.to_delete:
                if newest_mark(run, NOTICE, CLAIM) > self._generation:
                    raise InUseError(f"A trainer has just started in {run}, and may need any checkpoint. Prune again.")
                delete(checkpoint.store)


def _at_work(run: Store) -> dict[int, Mark]:
    """The newest writer and those that are starting, by generation, but for any that is known to have stopped."""
    claim = newest_mark(run, CLAIM)
    notices = {number: Mark.read(run, number, NOTICE) for number in numbered(run / STARTS, NOTICE) if number > claim}
    marks = {number: mark for number, mark in notices.items() if mark.is_recent} | {claim: Mark.read(run, claim, CLAIM)}
    listing = Listing.read(run)
    if not listing.unfinished and listing.start and listing.start.generation == max(marks):
        return marks  # nothing hangs on the answer, so the lock is left alone
    try:
        has_locks = _has_locks(run)
    except InUseError, PermissionError:
        return marks
    ended = ending.order[0] if (ending := Timeline.read(listing).ending) else None
    # Some network file systems keep locks on each machine, so a free one says nothing of a writer on another.
    return {number: mark for number, mark in marks.items() if number != ended and not (has_locks and mark.is_from_here)}


def _has_locks(run: Store) -> bool:
    """A lock that can be taken twice tells nothing. Raises `InUseError` if somebody holds it."""
    with ExitStack() as locks:
        locks.callback(run.lock())
        try:
            locks.callback(run.lock())
        except InUseError:
            return True
    return False
