"""When the number of ranks has changed, all start from rank 0's state, but must not go on with its random streams.

A generator that the script seeds as it seeded rank 0's is meant to be shared, and takes that state. Any other is left
as the script made it.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ckptmgr.engine.lazy import materialize
from ckptmgr.engine.ranks import Channel
from ckptmgr.engine.tensors import is_distributed
from ckptmgr.run.records import digest
from ckptmgr.training import rng


def world_size() -> int:
    return torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1


def own_stream(model: nn.Module, channel: Channel) -> int:
    """This rank's number, but tensor-parallel ranks that were seeded alike share one: they must drop out alike."""
    mark = ("seed", torch.initial_seed()) if channel.size > 1 and _is_tensor_parallel(model) else ("rank", channel.rank)
    return channel.exchange(mark, lambda marks: [marks.index(mark) for mark in marks])


def _is_tensor_parallel(model: nn.Module) -> bool:
    by_fsdp = any(hasattr(module, "set_requires_gradient_sync") for module in model.modules())
    distributed: Any = filter(is_distributed, model.parameters())
    return any(sum(not placement.is_replicate() for placement in item.placements) > by_fsdp for item in distributed)


def fingerprints(generators: Mapping[str, Any]) -> dict[str, str]:
    """Take them before the generators are used or restored, and store them as `made`."""
    return {name: digest(repr(rng.get_state(generator)).encode()) for name, generator in generators.items()}


def left_alone(stored: Mapping[str, Any], made: Mapping[str, str]) -> set[str]:
    """The generators whose stored state is another rank's own."""
    theirs = stored.get("made", {}) if stored.get("borrowed") else {}
    return {name for name, fingerprint in theirs.items() if made.get(name) != fingerprint}


def branch(loop: dict[str, Any], stream: int) -> None:
    """Make rank 0's stored loop that of another stream."""
    loop["borrowed"] = True
    snapshots = list(_with_keys(loop, {"rng", "loaders"}))
    for snapshot in snapshots:  # the workers take their seeds from it
        snapshot["rng"] = rng.branched(materialize(snapshot["rng"]), stream)
    for holder in (loop, *snapshots):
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
