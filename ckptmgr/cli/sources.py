"""Opening sources for the commands, which is where torch comes in."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from ckptmgr.cli.arguments import parse_storage
from ckptmgr.errors import NotFoundError
from ckptmgr.storage import Store, reporting

if TYPE_CHECKING:
    from ckptmgr.interop.source import Source

Result = TypeVar("Result")


def require(store: Store) -> Store:
    """Answers a mistyped path at once, before torch is imported."""
    parent, name = store.split()
    with reporting(f"list {store}"):
        if not store.list() and parent.list().get(name) is None:
            raise NotFoundError(f"There is nothing at {store}.")
    return store


def use(
    store: Store,
    action: Callable[["Source"], Result],
    storage: str | None,
    allow_pickle: bool,
    which: str | int = "last",
) -> Result:
    require(store)
    from ckptmgr.interop.resolve import use_source

    return use_source(store.url, action, which, storage_options=parse_storage(storage), allow_pickle=allow_pickle)
