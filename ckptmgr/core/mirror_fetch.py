"""What a resume takes from the mirror."""

from contextlib import suppress

from ckptmgr.core.mirror import Mirror
from ckptmgr.errors import DamagedError, InUseError, listed
from ckptmgr.log import log
from ckptmgr.run import Checkpoint, Listing
from ckptmgr.run.history import STARTS
from ckptmgr.run.listing import counts
from ckptmgr.run.records import Manifest, Order, Reason, seal
from ckptmgr.run.writer import RunWriter
from ckptmgr.storage import reporting


def fetch_missing(mirror: Mirror, remote: Listing, writer: RunWriter, start: str | int) -> None:
    """Bring in the newest usable checkpoint, the best and the step that `start` asks for, unless the run has them."""
    local = Listing.read(writer.store)
    if (
        local.checkpoints
        and remote.checkpoints
        and local.checkpoints[0].manifest.run != remote.checkpoints[0].manifest.run
    ):
        raise InUseError(f"The mirror {mirror.store} holds another run. Give each run a mirror of its own.")
    present = {item.order for item in local.checkpoints}
    own, theirs = (listing.current[-1].order if listing.current else (0, 0) for listing in (local, remote))
    # A later start elsewhere sets aside what the mirror never got only if it was a rollback.
    rolled_back = remote.start and set(remote.start.requests) - set(local.start.requests if local.start else ())
    later = remote.start and remote.start.generation > (local.start.generation if local.start else 0)
    follows = later and (rolled_back or own <= theirs)
    newer = [item for item in reversed(remote.current) if follows or item.order > own]
    asked = [item for item in remote.checkpoints if item.step == start]
    problems = list(remote.unreadable.values())

    def pull(checkpoint: Checkpoint) -> bool:
        try:
            if checkpoint.order not in present:
                log.info("Fetching step %d from the mirror %s.", checkpoint.step, mirror.store)
                present.add(mirror.pull(checkpoint, writer).order)
        except DamagedError as error:
            log.warning("%s.", error)
            problems.append(str(error))
        return checkpoint.order in present

    any(pull(item) and not item.diverged and item.manifest.reason != Reason.WITHIN_A_STEP for item in newer)
    for item in filter(None, [remote.best, *asked]):
        pull(item)
    if problems and not present:
        raise DamagedError(f"The mirror {mirror.store} has no usable checkpoint: {listed(problems)}.")
    if remote.start and follows:
        with reporting(f"write to {writer.store}"):
            (writer.store / STARTS).put(f"{remote.start.generation:06d}.json", seal(remote.start))


def fetch_stand_in(mirror: Mirror, writer: RunWriter, damaged: Manifest, after: Order) -> Manifest | None:
    """Bring in the mirror's copy of a damaged checkpoint, or else its newest between `after` and that one."""
    for item in reversed(mirror.listing().checkpoints):
        between = after < item.order < damaged.order and counts(item.order, damaged.order[0], damaged.lineage)
        if item.manifest == damaged or (between and not item.diverged):
            with suppress(DamagedError):
                return mirror.pull(item, writer).manifest
    return None
