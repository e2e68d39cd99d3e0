"""The one way from a path or URL to a source."""

from collections.abc import Callable, Iterator
from functools import partial

from msgspec.structs import replace

from ckptmgr.errors import DamagedError, NotFoundError, OptionError
from ckptmgr.interop.files import ForeignFile
from ckptmgr.interop.flat_file import BEST
from ckptmgr.interop.folders import Folder, best_of
from ckptmgr.interop.foreign import Opener, listing
from ckptmgr.interop.native import open_checkpoint
from ckptmgr.interop.source import Source
from ckptmgr.log import log
from ckptmgr.run import Checkpoint, Listing, Run
from ckptmgr.run.checkpoint import PRUNED
from ckptmgr.run.listing import enclosing_checkpoint
from ckptmgr.run.records import FILES, MANIFEST, TENSORS
from ckptmgr.run.verifying import is_gone
from ckptmgr.storage import Location, StorageOptions, Store, open_store

SourceLike = Location | Run | Checkpoint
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
    candidates = _candidates(store_of(source, storage_options), which, Opener(allow_pickle, monitor))
    candidate = next(candidates)
    while True:
        try:
            return action(_introduced(candidate(), monitor))
        except DamagedError as error:
            if (earlier := next(candidates, None)) is None:
                raise
            log.warning("%s. Using %s.", error, "a newer one" if PRUNED in str(error) else "the checkpoint before")
            candidate = earlier


def store_of(source: SourceLike, storage_options: StorageOptions) -> Store:
    return source.store if isinstance(source, Run | Checkpoint) else open_store(source, storage_options)


def _introduced(source: Source, monitor: str | None) -> Source:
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
    if (file := ForeignFile.at(store)) and file.name != MANIFEST:
        return iter([lambda: _chosen_in(opener.file(file), which, file.name)])
    sizes = {} if file else listing(store)
    try:
        if checkpoint := enclosing_checkpoint(store):
            return iter([partial(open_checkpoint, checkpoint)])
    except DamagedError:
        if file or FILES in sizes or TENSORS in sizes:  # other tools write a `manifest.json` too
            raise
    run = Listing.read(store)
    if run.checkpoints or run.unreadable or run.start:
        return _in_run(run, which)
    if whole := opener.directory(store, sizes):
        return iter([partial(_chosen_in, whole, which)])
    if folder := Folder.find(store, sizes, opener):
        return _in_folder(folder, which)
    raise NotFoundError(f"There is no run or checkpoint at {store}.")


def _in_folder(folder: Folder, which: str | int) -> Iterator[Candidate]:
    chosen = folder.select(which)
    log.info("Reading %s", chosen.location)
    yield lambda: chosen
    if which == "last":
        yield from (partial(_chosen_in, item, which) for item in folder.newest_first(without=chosen.location))


def _in_run(run: Listing, which: str | int, chances: int = 3) -> Iterator[Candidate]:
    chosen, earlier = run.select(which), []
    if which == "last" or (which == "release" and not chosen.manifest.scored):
        earlier = [item for item in reversed(run.current) if item.order < chosen.order and not item.diverged]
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
