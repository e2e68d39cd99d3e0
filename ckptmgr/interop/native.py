"""Our own checkpoints as sources."""

from typing import Any, cast

import msgspec

from ckptmgr.engine.reading import Contents
from ckptmgr.errors import DamagedError
from ckptmgr.interop.source import Source, Tree
from ckptmgr.log import log
from ckptmgr.run import Checkpoint, Listing


def open_checkpoint(checkpoint: Checkpoint, rank: int | None = None) -> Source:
    """The state of one of the ranks that saved it or, by default, of all of them together."""
    contents = Contents(checkpoint)
    tree = _checked(contents.tree(rank or 0), checkpoint)
    unread = [other for other in contents.distinct_ranks if other != (rank or 0)]

    def widen() -> None:
        while unread:
            _merge(tree, _checked(contents.tree(unread.pop(0)), checkpoint))
        tree.get("loop", {}).pop("optimizer_shares", None)

    if rank is None:
        widen()
    weights = (record for part in contents.parts if part.name == "model" for record in part.tensors)
    if rank is None and any(record.ranks for record in weights):
        log.warning("The ranks that saved %s held different weights under one name. Using rank 0's.", checkpoint.store)

    def open_best() -> Source | None:
        best, parent = checkpoint.manifest.best, checkpoint.store.split()[0]
        if best is None:
            return None
        if best.order == checkpoint.order:
            return source
        beside = (item for item in Listing.read(parent).checkpoints if item.manifest.run == checkpoint.manifest.run)
        return next((open_checkpoint(item) for item in beside if item.order == best.order), None)

    source = Source(str(checkpoint.store), "ckptmgr checkpoint", tree, checkpoint.manifest, True, checkpoint)
    source.open_best, source.widen = open_best, widen
    return source


def _checked(tree: dict[str, Any], checkpoint: Checkpoint) -> Tree:
    try:
        msgspec.convert(tree, Tree)
        tree["model"]
    except (msgspec.ValidationError, KeyError) as error:
        raise DamagedError(f"{checkpoint.store} does not hold a training state: {error}") from error
    return cast(Tree, tree)


def _merge(tree: Tree, other: Tree) -> None:
    """Add what only `other` holds: a pipeline stage's weights, or a share of a partitioned optimizer."""
    tree["model"] = {**tree["model"], **other["model"], **tree["model"]}
    for key in ("ema", "scored"):
        if key in tree:
            tree[key] = {**tree[key], **other.get(key, {}), **tree[key]}
    pairs = zip(tree.get("optimizer", []), tree.get("parameter_names", []), strict=False)
    others = zip(other.get("optimizer", []), other.get("parameter_names", []), strict=False)
    for (optimizer, names), (more, more_names) in zip(pairs, others, strict=False):
        positions = {name: position for position, name in enumerate(names)}
        for group, more_group in zip(optimizer["param_groups"], more["param_groups"], strict=False):
            for position in more_group["params"]:
                if (name := more_names[position]) not in positions:
                    positions[name] = len(names)
                    names.append(name)
                    group["params"].append(positions[name])
                if position in more["state"]:
                    optimizer["state"].setdefault(positions[name], more["state"][position])
