"""The state as it was where a loop stopped training, for a save that comes after more of the script has run."""

import copy
from collections.abc import Collection
from typing import Any

from torch import Tensor

from ckptmgr.engine.lazy import map_children
from ckptmgr.interop.source import Tree
from ckptmgr.training.holding import copy_of


class Pin:
    """It holds the weights, the optimizers' groups and these `keys`. Only a step would change the moments."""

    def __init__(self, tree: Tree, steps: int, budget: int | None, keys: Collection[str] = ()) -> None:
        self.steps = steps
        self.weights = copy_of(tree["model"], budget)
        self._groups = [_copied(state.get("param_groups")) for state in tree["optimizer"]]
        self._small: Any = {key: _copied(value) for key, value in tree.items() if key in keys}

    def apply(self, tree: Tree) -> Tree:
        pairs = zip(tree["optimizer"], self._groups, strict=True)
        optimizers = [state | {"param_groups": groups} if groups else state for state, groups in pairs]
        pinned = tree | self._small | Tree(model=self.weights, optimizer=optimizers)
        return pinned | Tree(loop=dict(pinned["loop"]))  # type: ignore[no-any-return]


def _copied(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone()
    mapped = map_children(value, lambda _, child: _copied(child))
    return copy.copy(value) if mapped is value else mapped
