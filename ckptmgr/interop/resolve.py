"""The one way from a path or URL to a source."""

from collections.abc import Callable
from typing import TypeVar

from ckptmgr.errors import DamagedError, NotFoundError, OptionError
from ckptmgr.interop.native import open_checkpoint
from ckptmgr.interop.source import Source
from ckptmgr.log import log
from ckptmgr.run import Checkpoint, Listing, Run
from ckptmgr.run.listing import enclosing_checkpoint
from ckptmgr.storage import Location, StorageOptions, open_store

SourceLike = Location | Run | Checkpoint
Result = TypeVar("Result")


def use_source(
    source: SourceLike,
    action: Callable[[Source], Result],
    which: str | int = "last",
    *,
    storage_options: StorageOptions = None,
    allow_pickle: bool = False,
) -> Result:
    """Open a source and read it with `action`.

    From a run, `which` takes `"last"`, `"best"`, a step, or `"release"`: the best, or the last if no metric was ever
    recorded. Damage shows only when bytes are read, so for the last, `action` may be tried on the one before.
    """
    if isinstance(which, bool) or not (isinstance(which, int) or which in ("last", "best", "release")):
        raise OptionError(f"which must be 'last', 'best' or a step, not {which!r}.")
    store = source.store if isinstance(source, Run | Checkpoint) else open_store(source, storage_options)
    if checkpoint := enclosing_checkpoint(store):
        return action(open_checkpoint(checkpoint))
    listing = Listing.read(store)
    if not (listing.checkpoints or listing.unreadable or listing.start):
        raise NotFoundError(f"There is no run or checkpoint at {store}.")
    chosen = listing.select(which)
    candidates = [chosen]
    if which == "last" or (which == "release" and not chosen.manifest.scored):
        candidates += [item for item in reversed(listing.current) if item.order < chosen.order and not item.diverged]
        for problem in listing.unreadable_after(chosen.order):
            log.warning("%s. Using the checkpoint before.", problem)
    for candidate in candidates[:-1]:
        try:
            return action(open_checkpoint(candidate))
        except DamagedError as error:
            log.warning("%s. Using the checkpoint before.", error)
    return action(open_checkpoint(candidates[-1]))
