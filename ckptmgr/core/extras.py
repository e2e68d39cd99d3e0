"""The script's further objects, `extra` and `ckpt.state`: into a tree, and back."""

from collections import deque
from collections.abc import Mapping
from typing import Any

from torch import nn

from ckptmgr.core.stash import copied
from ckptmgr.core.state import TrainingState
from ckptmgr.engine.lazy import ReadBatch
from ckptmgr.errors import listed
from ckptmgr.interop.source import Tree
from ckptmgr.log import log
from ckptmgr.training import ddp, modules, rank_rng, rng
from ckptmgr.training import extra as kinds
from ckptmgr.training.untracked import UntrackedOptimizers


class Extras:
    def __init__(self, state: TrainingState, extra: Mapping[str, Any] | None) -> None:
        """`extra` is None under a framework that keeps the script's objects itself."""
        kinds.check_kinds(state.extra if extra is None else extra)
        self.state, self._is_used = state, extra is not None
        self._extra = state.extra = {} if extra is None else extra
        self.values: dict[str, Any] = {}
        """`ckpt.state`."""
        self.iterated: set[int] = set()
        """The ids of loaders whose position the adapter keeps, even if they are in `extra`."""
        self._defaults: dict[str, Any] | None = None
        self._untracked: UntrackedOptimizers | None = None
        self._made = rank_rng.fingerprints({k: v for k, v in self._extra.items() if isinstance(v, rng.GENERATORS)})

    @property
    def modules(self) -> dict[str, nn.Module]:
        return {key: item for key, item in self._extra.items() if isinstance(item, nn.Module)}

    def watch_optimizers(self) -> None:
        if self._is_used:
            self._untracked = UntrackedOptimizers(self.state.model, self.state.optimizers, self._extra.values())

    def close(self) -> None:
        if self._untracked:
            self._untracked.close()

    def warn_of_what_is_missing(self) -> None:
        """Objects that the optimizers show to exist, and that a resume would leave as the script makes them."""
        state, extra = self.state, self._extra.values()
        if not self._is_used:
            return
        scheduled = any("initial_lr" in group for tracked in state.optimizers for group in tracked.initial_groups)
        if scheduled and not state.schedulers and not any(hasattr(value, "optimizer") for value in extra):
            log.warning("The optimizer has a scheduler that the manager was not given. Pass it as scheduler=.")
        loose = {id(parameter) for parameter in state.loose_parameters.values() if parameter.ndim > 1}
        owned = (parameter for owner in (state.model, *self.modules.values()) for parameter in owner.parameters())
        if loose and loose.difference(map(id, extra), map(id, owned)):
            log.warning(
                "An optimizer trains a module outside the model. Put it in extra, or its buffers are not saved."
            )

    def complete(self, tree: Tree) -> None:
        if not self._is_used:
            return
        extra = {key: kinds.capture(value) for key, value in self._extra.items() if id(value) not in self.iterated}
        tree["extra"], tree["state"] = extra, self.values
        tree["loop"] |= {
            "iterated": [key for key in self._extra if key not in extra],
            "untracked_optimizers": self._untracked.names() if self._untracked else [],
            "made": self._made,
            "extra_modules": {
                key: modules.capture(item, item.named_modules())
                | {"ddp": ddp.capture(item), "frozen": modules.frozen(item)}
                for key, item in self.modules.items()
            },
        }

    def check(self, tree: Tree, where: str) -> None:
        for key in self._extra.keys() & tree.get("extra", {}).keys():
            kinds.check_fit(key, self._extra[key], tree["extra"][key], where)

    def warn_of_other_keys(self, stored: Tree, where: str) -> None:
        if odd := self._extra.keys() ^ {*stored.get("extra", {}), *stored.get("loop", {}).get("iterated", ())}:
            log.warning("extra has other keys than %s, so these are not restored: %s.", where, listed(sorted(odd)))

    def request(self, stored: Tree, reads: ReadBatch) -> Tree:
        own = rank_rng.left_alone(stored.get("loop", {}), self._made)
        saved = {key: value for key, value in stored.get("extra", {}).items() if key not in own}
        extra = {key: kinds.request(value, saved[key], reads) for key, value in self._extra.items() if key in saved}
        return Tree(extra=extra, state=reads.tree(stored.get("state", {}), self.values))

    def load(self, tree: Tree, *, replace: bool) -> None:
        for key, value in tree["extra"].items():
            kinds.restore(self._extra[key], value)
            self.state.weights.look_again()
        if self._defaults is None:  # what the script has set before its first restore, and the run does not have
            self._defaults = {} if replace else copied({k: v for k, v in self.values.items() if k not in tree["state"]})
        if replace:
            self.replace_values(copied(self._defaults) | tree["state"])
        else:
            self._fill(tree["state"])

    def replace_values(self, values: dict[str, Any]) -> None:
        for key in self.values.keys() - values.keys():
            del self.values[key]
        self._fill(values)

    def _fill(self, values: dict[str, Any]) -> None:
        self.values.update({key: _refilled(self.values.get(key), value) for key, value in values.items()})

    def stored_modules(self, loop: Mapping[str, Any]) -> list[tuple[nn.Module, dict[str, Any]]]:
        stored = loop.get("extra_modules", {})
        return [(module, stored[key]) for key, module in self.modules.items() if key in stored]


def _refilled(present: Any, stored: Any) -> Any:
    """The script may hold a container of `ckpt.state` by name, so it stays the same object."""
    if type(present) is not type(stored) or not isinstance(present, dict | list | set | deque):
        return stored
    if isinstance(present, dict):
        stored = {key: _refilled(present.get(key), value) for key, value in stored.items()}
    present.clear()
    (present.update if isinstance(present, dict | set) else present.extend)(stored)
    return present
