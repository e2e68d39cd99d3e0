"""What `convert` adds to a foreign file under one key, so that reading the file back loses nothing."""

from typing import Any

import msgspec
from msgspec.structs import replace

from ckptmgr.errors import DamagedError
from ckptmgr.interop.source import Source, Tree
from ckptmgr.run.records import RunSummary

ROUNDTRIP_KEY = "ckptmgr"


def pack(source: Source, *parts: str) -> dict[str, Any]:
    """The summary, and those parts of the tree that the other format has no place for."""
    fields = {name: getattr(source.summary, name) for name in RunSummary.__struct_fields__}
    tree = {name: value for name, value in source.tree.items() if name in parts}
    return {"standing": msgspec.to_builtins(RunSummary(**fields)), "tree": tree}


def unpack(roundtrip: Any, source: Source) -> None:
    try:
        summary = msgspec.convert(roundtrip["standing"], RunSummary)
        msgspec.convert(roundtrip["tree"], Tree)
    except (msgspec.ValidationError, KeyError, TypeError) as error:
        where = f"The key {ROUNDTRIP_KEY} of {source.location}"
        raise DamagedError(f"{where} is not what convert writes: {error}") from error
    source.tree.update(roundtrip["tree"])
    source.summary = replace(summary, best=summary.best and replace(summary.best, order=None))
    source.open_best = lambda: source if source.holds_best else None
