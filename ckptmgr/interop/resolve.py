"""The one way from a path or URL to a source."""

from collections.abc import Callable, Iterator
from functools import partial

from msgspec.structs import replace

from ckptmgr.errors import DamagedError, NotFoundError, OptionError
from ckptmgr.interop.files.foreign import foreign_at
from ckptmgr.interop.foreign_run import BEST, ForeignRun, best_of
from ckptmgr.interop.native import open_checkpoint
from ckptmgr.interop.readers import READERS
from ckptmgr.interop.readers.base import Opener
from ckptmgr.interop.source import Source
from ckptmgr.log import log
from ckptmgr.run import Checkpoint, Listing, Run
from ckptmgr.run.checkpoint import PRUNED
from ckptmgr.run.listing import find_own
from ckptmgr.run.verifying import is_gone
from ckptmgr.storage import Location, StorageOptions, Store, open_store

SourceLike = Location | Run | Checkpoint | Store
Candidate = Callable[[], Source]


def use_source[Result](
    source: SourceLike,
    action: Callable[[Source], Result],
    which: str | int = "last",
    *,
    storage_options: StorageOptions = None,
    allow_pickle: bool = False,
    monitor: str | None = None,
) -> Result:
    """Open a source and read it with `action`.

    From a run, `which` takes `"last"`, `"best"`, a step, or `"release"`: the best, or the last if no metric was ever
    recorded. Damage shows only when bytes are read, so for the last, `action` may be tried on the one before.
    With `monitor`, a foreign source keeps its best only if that is a score of this metric.
    """
    if isinstance(which, bool) or not (isinstance(which, int) or which in ("last", "best", "release")):
        raise OptionError(f"which must be 'last', 'best' or a step, not {which!r}.")
    candidates = _candidates(store_of(source, storage_options), which, Opener(READERS, allow_pickle, monitor))
    candidate = next(candidates)
    while True:
        try:
            return action(_with_remarks(candidate(), monitor))
        except DamagedError as error:
            if (earlier := next(candidates, None)) is None:
                raise
            log.warning("%s. Using %s.", error, "a newer one" if PRUNED in str(error) else "the checkpoint before")
            candidate = earlier


def store_of(source: SourceLike, storage_options: StorageOptions) -> Store:
    place = source.store if isinstance(source, Run | Checkpoint) else source
    return place if isinstance(place, Store) else open_store(place, storage_options)


def _with_remarks(source: Source, monitor: str | None) -> Source:
    summary = source.summary
    if source.checkpoint is None and monitor and summary.monitor not in (None, monitor):
        if summary.best:
            source.remarks.append(f"Its best score is not inherited: it is of {summary.monitor}, not of {monitor}.")
        source.summary = replace(summary, monitor=None, mode=None, scored=False, best=None)
    if source.remarks:
        log.warning("%s: %s", source.location, " ".join(source.remarks))
    return source


def _candidates(store: Store, which: str | int, opener: Opener) -> Iterator[Candidate]:
    """What was asked for, and then whatever may stand in for it if it is damaged."""
    found = find_own(store) or opener.find(foreign_at(store))
    if isinstance(found, Checkpoint):
        yield partial(open_checkpoint, found)
    elif isinstance(found, Listing):
        yield from _in_run(found, which)
    elif isinstance(found, ForeignRun):
        chosen = found.select(which)
        log.info("Reading %s", chosen.location)
        yield lambda: chosen
        if which == "last":
            yield from (partial(_chosen_in, item, which) for item in found.newest_first(without=chosen.location))
    else:
        yield partial(_chosen_in, found, which, store.split()[1])


def _in_run(run: Listing, which: str | int, chances: int = 3) -> Iterator[Candidate]:
    chosen, earlier = run.select(which), []
    if which == "last" or (which == "release" and not chosen.manifest.scored):
        earlier = [item for item in run.fallbacks() if item.order < chosen.order]
        for problem in run.unreadable_after(chosen.order):
            log.warning("%s. Using the checkpoint before.", problem)
    yield partial(open_checkpoint, chosen)
    if not is_gone(chosen):
        yield from (partial(open_checkpoint, checkpoint) for checkpoint in earlier)
    elif chances and not isinstance(which, int):  # a live writer has replaced it
        yield from _in_run(Listing.read(run.store), which, chances - 1)


def _chosen_in(source: Source, which: str | int, name: str = "") -> Source:
    """A file that was named is the one to read, unless the best or a step was asked for in so many words."""
    if isinstance(which, int) and which != source.summary.step:
        raise NotFoundError(f"{source.location} is one checkpoint, at step {source.summary.step} and not {which}.")
    return best_of(source) if which == "best" and source.summary.best and name != BEST else source
