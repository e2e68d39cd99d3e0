"""The objects that a plain loop hands to its manager: into a tree, and back."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from ckptmgr.engine.lazy import Loader
from ckptmgr.errors import listed
from ckptmgr.interop.source import Source, Tree
from ckptmgr.log import log
from ckptmgr.manager import settings
from ckptmgr.manager.core import Checkpointer
from ckptmgr.training import borrowing, ddp, modules, rng
from ckptmgr.training import extra as extras


@dataclass
class Restored:
    """What a restore leaves for the loop, which has yet to reach the checkpoint's position."""

    source: Source
    loop: dict[str, Any]
    random_state: dict[str, Any]
    changed: set[str]
    versions: list[int]


class Objects:
    def __init__(self, core: Checkpointer, extra: Mapping[str, Any]) -> None:
        self._core, self._extra = core, extra
        self.own: dict[str, Any] = {}
        """The user's `ckpt.state`."""
        self.iterated: set[int] = set()
        """The ids of loaders that have a cursor, which restores them even if they are in `extra`."""
        self.counts_steps = any(tracked.counts_steps for tracked in core.state.optimizers)
        self._offset = 0
        self._made = borrowing.fingerprints({k: item for k, item in extra.items() if isinstance(item, rng.GENERATORS)})

    @property
    def step(self) -> int:
        return self._offset + max([0, *(tracked.steps for tracked in self._core.state.optimizers)])

    @step.setter
    def step(self, step: int) -> None:
        self._offset += step - self.step

    def complete(self, tree: Tree) -> None:
        extra = {key: value for key, value in self._extra.items() if id(value) not in self.iterated}
        tree["extra"] = {key: extras.capture(value) for key, value in extra.items()}
        tree["state"] = self.own
        tree["loop"]["iterated"] = [key for key in self._extra if key not in extra]
        tree["loop"]["made"] = self._made
        tree["loop"]["extra_modules"] = {
            key: modules.capture(value) | {"ddp": ddp.capture(value)}
            for key, value in extra.items()
            if isinstance(value, nn.Module)
        }

    def restore(self) -> Restored | None:
        found = self._core.restore(self._check, self._read)
        if found is None:
            return None
        source, tree, changed = found
        loop = tree.get("loop", {})
        # Groups that the interrupted epoch added before its batches will be added by the script again.
        self._core.state.load_training(tree, source.location, changed, loop.get("epoch", {}).get("group_counts", ()))
        self._load_own(tree, source, modes=False)
        return Restored(source, loop, self._core.own_random_state(tree), changed, self._versions())

    def restore_again(self, restored: Restored) -> None:
        """Undo what the loop has done a second time on its way back to the checkpoint's position."""
        state, where = self._core.state, restored.source.location
        stored, loader = state.aligned(restored.source), Loader(to_devices=True)
        weights = state.request_weights(stored, loader, where) if self._versions() != restored.versions else None
        tree = state.request_small(stored, loader) | self._request_own(stored, loader)
        tree["optimizer"] = [{"param_groups": loader.tree(item["param_groups"])} for item in stored["optimizer"]]
        loader.read()
        if weights:
            state.finish_weights(stored, weights)
        if not settings.replaces_optimizer(restored.changed):
            state.load_small(tree, where, restored.changed)
        self._load_own(tree, restored.source, modes=True)

    def _versions(self) -> list[int]:
        return [parameter._version for parameter in self._core.state.model.parameters()]

    def _check(self, source: Source) -> tuple[Tree, set[str]]:
        core, tree = self._core, self._core.state.aligned(source)
        core.state.check(tree, source.location)
        for key in self._extra.keys() & tree.get("extra", {}).keys():
            extras.check_fit(key, self._extra[key], tree["extra"][key], source.location)
        return tree, core.check_settings(source.standing, tree, source.location)

    def _read(self, source: Source) -> tuple[Source, Tree, set[str]]:
        state, where, loader = self._core.state, source.location, Loader(to_devices=True)
        with state.weights.unchanging():
            stored, changed = self._check(source)
            weights = state.request_weights(stored, loader, where)
            tree = state.request_training(stored, loader, where) | self._request_own(stored, loader)
        loader.read()
        state.finish_weights(stored, weights)
        if odd := self._extra.keys() ^ {*stored.get("extra", {}), *stored.get("loop", {}).get("iterated", ())}:
            log.warning("extra has other keys than %s, so these are not restored: %s.", where, listed(sorted(odd)))
        return source, tree, changed

    def _request_own(self, stored: Tree, loader: Loader) -> Tree:
        own = borrowing.left_alone(stored.get("loop", {}), self._made)
        saved = {key: value for key, value in stored.get("extra", {}).items() if key not in own}
        extra = {key: extras.request(value, saved[key], loader) for key, value in self._extra.items() if key in saved}
        return Tree(extra=extra, state=loader.tree(stored.get("state", {}), self.own))

    def _load_own(self, tree: Tree, source: Source, *, modes: bool) -> None:
        core = self._core
        for key, value in tree["extra"].items():
            extras.restore(self._extra[key], value)
        self.own.update(tree["state"])
        core.loss = tree.get("loss")
        if loop := tree.get("loop"):
            core.state.load_loop(loop, modes=modes)
            core.loaders.load(loop["loaders"])
            for key, captured in loop.get("extra_modules", {}).items():
                if isinstance(self._extra.get(key), nn.Module):
                    modules.restore_metrics(self._extra[key], captured)
                    ddp.restore(self._extra[key], captured["ddp"])
        self.step = source.standing.step
        rng.restore(core.own_random_state(tree))
