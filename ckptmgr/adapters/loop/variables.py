"""The data of a plain loop, by the script's own names. A finished run never gets as far as handing it to us."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

_MOST_MEMBERS = 100


def script_variables() -> dict[str, Any]:
    """Those of the nearest caller outside this package that may be data."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("ckptmgr."):
        frame = frame.f_back
    return {name: value for name, value in _with_members({**frame.f_globals, **frame.f_locals}) if _may_be_data(value)}


def named_data(variables: Mapping[str, Any], loader: Any) -> dict[str, Any]:
    """The loader under its shortest name, or its dataset if the loader itself is made in the loop."""
    for wanted in (loader, getattr(loader, "dataset", loader)) if variables else ():
        if names := [name for name, value in variables.items() if value is wanted]:
            return {min(names, key=len): wanted}
    return {}


def _with_members(named: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in named.items():
        if isinstance(name, str) and not name.startswith("__"):
            yield name, value
            members: Mapping[Any, Any] = {}
            with suppress(AttributeError):
                members = value if type(value) is dict else object.__getattribute__(value, "__dict__")
            if len(members) <= _MOST_MEMBERS and not issubclass(type(value), type | type(sys)):
                yield from ((f"{name}.{key}", member) for key, member in members.items() if isinstance(key, str))


def _may_be_data(value: Any) -> bool:
    kind = type(value)
    return (hasattr(kind, "__iter__") or hasattr(kind, "__getitem__")) and not issubclass(kind, str | bytes)
