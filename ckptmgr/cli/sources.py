"""Telling our own runs and checkpoints from other sources, and opening any, which is where torch comes in."""

from collections.abc import Callable

from ckptmgr.cli.arguments import is_run, parse_storage, parse_which
from ckptmgr.errors import NotFoundError, OptionError
from ckptmgr.run import Checkpoint, Listing
from ckptmgr.run.listing import enclosing_checkpoint
from ckptmgr.run.records import MANIFEST
from ckptmgr.run.transfer import file_size
from ckptmgr.storage import Store, reporting
lazy from ckptmgr.interop.resolve import use_source
lazy from ckptmgr.interop.source import Source


def require(store: Store) -> Store:
    """Answers a mistyped path at once, before torch is imported."""
    with reporting(f"list {store}"):
        if file_size(store) is None and not store.list():
            raise NotFoundError(f"There is nothing at {store}.")
    return store


def own(store: Store) -> Checkpoint | Listing | None:
    """The checkpoint or the run that is there. None for anything else that is."""
    if file_size(require(store)) is not None and store.split()[1] != MANIFEST:
        return None
    return enclosing_checkpoint(store) or (listing if is_run(listing := Listing.read(store)) else None)


def chosen(store: Store, which: str | None) -> Checkpoint | Listing | None:
    found = own(store)
    if which and not isinstance(found, Listing):
        raise OptionError(f"--which chooses from a run, and {store} is not one.")
    return found.select(parse_which(which)) if which and isinstance(found, Listing) else found


def use[Result](
    store: Store,
    action: Callable[[Source], Result],
    storage: str | None,
    allow_pickle: bool,
    which: str | int = "last",
) -> Result:
    require(store)

    return use_source(store.url, action, which, storage_options=parse_storage(storage), allow_pickle=allow_pickle)
