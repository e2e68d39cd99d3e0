"""When the number of ranks has changed, all start from rank 0's state, but must not go on with its random streams.

A generator that the script seeds as it seeded rank 0's is meant to be shared, and takes that state. Any other is left
as the script made it.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from ckptmgr.engine.lazy import materialize
from ckptmgr.run.records import digest
from ckptmgr.training import rng


def fingerprints(generators: Mapping[str, Any]) -> dict[str, str]:
    """Take them before the generators are used or restored, and store them as `made`."""
    return {name: digest(repr(rng.get_state(generator)).encode()) for name, generator in generators.items()}


def left_alone(stored: Mapping[str, Any], made: Mapping[str, str]) -> set[str]:
    """The generators whose stored state is another rank's own."""
    theirs = stored.get("made", {}) if stored.get("borrowed") else {}
    return {name for name, fingerprint in theirs.items() if made.get(name) != fingerprint}


def borrow(loop: dict[str, Any], rank: int) -> None:
    """Make rank 0's stored loop this rank's."""
    loop["borrowed"] = True
    moments = list(_with_keys(loop, {"rng", "loaders"}))
    for moment in moments:  # the workers take their seeds from it
        moment["rng"] = rng.branched(materialize(moment["rng"]), rank)
    for holder in (loop, *moments):
        for state in holder["loaders"].values():
            state.pop("workers", None)
            state["borrowed"] = True


def is_within_a_pass(loop: dict[str, Any]) -> bool:
    return any(_with_keys(loop, {"batches", "shape", "origin"}))


def _with_keys(value: Any, keys: set[str]) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict) and keys <= value.keys():
        yield value
    elif isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _with_keys(child, keys)
