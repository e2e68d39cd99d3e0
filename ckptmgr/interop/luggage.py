"""What `convert` adds to a foreign file under one key, so that reading the file back loses nothing."""

from typing import Any

import msgspec
from msgspec.structs import replace

from ckptmgr.errors import DamagedError
from ckptmgr.interop.source import Source, Tree
from ckptmgr.run.records import Standing

LUGGAGE = "ckptmgr"


def pack(source: Source, *parts: str) -> dict[str, Any]:
    """The standing, and those parts of the tree that the other format has no place for."""
    fields = {name: getattr(source.standing, name) for name in Standing.__struct_fields__}
    tree = {name: value for name, value in source.tree.items() if name in parts}
    return {"standing": msgspec.to_builtins(Standing(**fields)), "tree": tree}


def unpack(luggage: Any, source: Source) -> None:
    try:
        standing = msgspec.convert(luggage["standing"], Standing)
        msgspec.convert(luggage["tree"], Tree)
    except (msgspec.ValidationError, KeyError, TypeError) as error:
        raise DamagedError(f"The key {LUGGAGE} of {source.location} is not what convert writes: {error}") from error
    source.tree.update(luggage["tree"])
    source.standing = replace(standing, best=standing.best and replace(standing.best, order=None))
    source.open_best = lambda: source if source.holds_best else None
