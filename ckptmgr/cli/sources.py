"""From an argument to the run, checkpoint or other source that it names. Only opening a source imports torch."""

import re
from collections.abc import Callable
from typing import Any

import msgspec

from ckptmgr.errors import NotFoundError, OptionError, listed
from ckptmgr.run import Checkpoint, Listing
from ckptmgr.run.history import STARTS
from ckptmgr.run.listing import file_size, find_own
from ckptmgr.storage import Store, open_store, reporting
lazy from ckptmgr.interop.resolve import use_source
lazy from ckptmgr.interop.source import Source


def parse_storage(text: str | None) -> dict[str, Any] | None:
    try:
        return msgspec.json.decode(text, type=dict[str, Any]) if text else None
    except ValueError as error:  # the text itself may hold a secret
        raise OptionError(f"Storage options must be a JSON object, such as '{{\"anon\": true}}': {error}.") from None


def parse_step(text: str) -> int | None:
    """Also with the commas that the commands print."""
    return int(text.replace(",", "")) if re.fullmatch(r"[0-9]{1,18}|[0-9]{1,3}(,[0-9]{3}){1,5}", text) else None


def parse_which(text: str) -> str | int:
    step = parse_step(text)
    if step is None and text not in ("last", "best", "release"):
        raise OptionError(f"Choose last, best or a step, not {text!r}.")
    return text if step is None else step


def store_at(location: str, storage: str | None) -> Store:
    if not location:  # an unset shell variable must not stand for the current directory
        raise OptionError("The path is empty. For the current directory, give a dot.")
    return open_store(location, parse_storage(storage))


def run_around(checkpoint: Checkpoint) -> Listing | None:
    """None for one that was copied out of its run, whose neighbours are then not looked at."""
    parent = checkpoint.store.split()[0]
    with reporting(f"list {parent}"):
        listing = Listing.read(parent) if (parent / STARTS).list() else None
    return listing if listing and checkpoint in listing.checkpoints else None


def refuse_directory_of_runs(store: Store) -> None:
    if file_size(store) is not None:
        return
    with reporting(f"list {store}"):
        inside = sorted(name for name, size in store.list().items() if size is None)[:100]
        if runs := [name for name in inside if (store / name / STARTS).list()]:
            raise NotFoundError(f"{store} is not a run, but holds these: {listed(runs)}.")


def read_run(store: Store) -> Listing:
    listing = Listing.read(store)
    if not listing.is_run:
        refuse_directory_of_runs(store)
        raise NotFoundError(f"There is no ckptmgr run at {store}.")
    return listing


def require(store: Store) -> Store:
    """Answers a mistyped path at once, before torch is imported."""
    with reporting(f"list {store}"):
        if file_size(store) is None and not store.list():
            raise NotFoundError(f"There is nothing at {store}.")
    return store


def own(store: Store, which: str | None = None) -> Checkpoint | Listing | None:
    """The checkpoint or the run that is there, or what `which` chooses from that run. None for any other source."""
    found = find_own(require(store))
    if which and not isinstance(found, Listing):
        raise OptionError(f"--which chooses from a run, and {store} is not one.")
    return found.select(parse_which(which)) if which and isinstance(found, Listing) else found


def use[Result](
    store: Store, action: Callable[[Source], Result], allow_pickle: bool, which: str | int = "last"
) -> Result:
    require(store)
    return use_source(store, action, which, allow_pickle=allow_pickle)
