"""The state as it was where a loop stopped training, for a save that comes after more of the script has run."""

import copy
from collections.abc import Collection
from typing import Any

from torch import Tensor

from ckptmgr.engine.lazy import map_children
from ckptmgr.interop.source import Tree
from ckptmgr.training.weight_copies import copy_of


class Stash:
    """It holds the weights, the optimizers' groups and these `keys`. Only a step would change the moments."""

    def __init__(self, tree: Tree, progress: object, budget: int | None, keys: Collection[str]) -> None:
        self.progress = progress
        """The stash is of no use once this has changed."""
        self.weights = {"live": copy_of(tree["model"], budget)}
        self._groups = [copied(state.get("param_groups")) for state in tree["optimizer"]]
        self._rest: Any = {key: copied(value) for key, value in tree.items() if key in keys and key != "ema"}
        if "ema" in keys and "ema" in tree:
            self._rest["ema"] = self.weights["ema"] = copy_of(tree["ema"], budget)

    @classmethod
    def of_all(cls, tree: Tree, progress: object, budget: int | None) -> Stash:
        keys = ("loop", "rng_state", "scheduler", "scaler", "extra", "state", "ema", "ema_updates")
        return cls(tree, progress, budget, keys)

    def apply(self, tree: Tree) -> Tree:
        pairs = zip(tree["optimizer"], self._groups, strict=True)
        optimizers = [state | {"param_groups": groups} if groups else state for state, groups in pairs]
        stashed: Tree = tree | self._rest | Tree(model=self.weights["live"], optimizer=optimizers)
        return stashed | Tree(loop=dict(stashed["loop"]), extra=tree.get("extra", {}) | stashed.get("extra", {}))


def copied(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone()
    mapped = map_children(value, lambda _, child: copied(child))
    return copy.copy(value) if mapped is value else mapped
