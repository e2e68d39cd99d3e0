"""The objects that a plain loop hands to its manager: into a tree, and back."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.amp import GradScaler

from ckptmgr.core import changes
from ckptmgr.core.checkpointer import Checkpointer
from ckptmgr.engine.lazy import ReadBatch
from ckptmgr.errors import listed
from ckptmgr.interop.source import Source, Tree
from ckptmgr.log import log
from ckptmgr.training import ddp, modules, rank_rng, rng
from ckptmgr.training import extra as extras
from ckptmgr.training.untracked import UntrackedOptimizers


@dataclass
class Restored:
    """What a restore leaves for the loop, which has yet to reach the checkpoint's position."""

    source: Source
    loop: dict[str, Any]
    random_state: dict[str, Any]
    changed: set[str]
    fingerprint: list[Any] | None
    schedulers: list[Any]


class Objects:
    def __init__(self, core: Checkpointer, extra: Mapping[str, Any]) -> None:
        self._core, self._extra = core, extra
        self.own: dict[str, Any] = {}
        """The user's `ckpt.state`."""
        self.iterated: set[int] = set()
        """The ids of loaders that have a cursor, which restores them even if they are in `extra`."""
        self.counts_steps = any(tracked.counts_steps for tracked in core.state.optimizers)
        self._untracked = UntrackedOptimizers(core.state.model, core.state.optimizers, extra.values())
        core.on_close.append(self._untracked.close)
        self._offset = 0
        self._made = rank_rng.fingerprints({k: item for k, item in extra.items() if isinstance(item, rng.GENERATORS)})

    @property
    def step(self) -> int:
        return self._offset + max([0, *(tracked.steps for tracked in self._core.state.optimizers)])

    @step.setter
    def step(self, step: int) -> None:
        self._offset += step - self.step

    def scaler_marks(self) -> list[object]:
        """Other objects after each update of a `GradScaler`, also of one that skipped the step."""
        scalers = (self._core.state.scaler, *self._extra.values())
        return [vars(item).get("_per_optimizer_states") for item in scalers if isinstance(item, GradScaler)]

    def warn_of_what_is_missing(self) -> None:
        """Objects that the optimizers show to exist, and that a resume would leave as the script makes them."""
        state, extra = self._core.state, self._extra.values()
        scheduled = any("initial_lr" in group for tracked in state.optimizers for group in tracked.initial_groups)
        if scheduled and not state.schedulers and not any(hasattr(value, "optimizer") for value in extra):
            log.warning("The optimizer has a scheduler that the manager was not given. Pass it as scheduler=.")
        loose_parameters = {id(parameter) for parameter in state.loose_parameters.values() if parameter.ndim > 1} - set(
            map(id, extra)
        )
        owners = [state.model, *(value for value in extra if isinstance(value, nn.Module))]
        if loose_parameters and loose_parameters.difference(
            id(parameter) for owner in owners for parameter in owner.parameters()
        ):
            log.warning(
                "An optimizer trains a module outside the model. Put it in extra, or its buffers are not saved."
            )

    def complete(self, tree: Tree) -> None:
        extra = {key: value for key, value in self._extra.items() if id(value) not in self.iterated}
        tree["extra"] = {key: extras.capture(value) for key, value in extra.items()}
        tree["state"] = self.own
        tree["loop"]["iterated"] = [key for key in self._extra if key not in extra]
        tree["loop"]["untracked_optimizers"] = self._untracked.names()
        tree["loop"]["made"] = self._made
        tree["loop"]["extra_modules"] = {
            key: modules.capture(value, value.named_modules())
            | {"ddp": ddp.capture(value), "frozen": modules.frozen(value)}
            for key, value in extra.items()
            if isinstance(value, nn.Module)
        }

    def restore(self) -> Restored | None:
        found = self._core.restore(self._check, self._read)
        if found is None:
            return None
        source, tree, changed = found
        loop = tree.get("loop", {})
        self._core.resume_check.announce(changed)
        # Groups that the interrupted epoch added before its batches will be added by the script again.
        self._core.state.load_training(tree, source, changed, loop.get("epoch", {}).get("group_counts", ()))
        self._load_own(tree, source, modes=False)
        fingerprint = self._core.state.fingerprint() if "epoch" in loop else None
        return Restored(
            source, loop, self._core.own_random_state(tree), changed, fingerprint, tree.get("scheduler", [])
        )

    def follow_length(self, restored: Restored) -> None:
        """Call once the loop's limits are known, which they may not have been at the restore."""
        changed, at = self._core.resume_check.check_again(), restored.source.summary
        if changed != restored.changed:
            restored.changed = changed
            self._core.state.schedules.take_over(restored.schedulers, changed, at.epoch + 1, at.step)

    def restore_again(self, restored: Restored) -> None:
        """Undo what the loop has done a second time on its way back to the checkpoint's position."""
        state = self._core.state
        if state.fingerprint() != restored.fingerprint:
            _, tree, _ = self._read(restored.source)
            state.load_training(tree, restored.source, restored.changed)
        else:
            stored, reads = state.aligned(restored.source), ReadBatch(to_devices=True)
            tree = state.request_small(stored, reads) | self._request_own(stored, reads)
            tree["optimizer"] = [{"param_groups": reads.tree(item["param_groups"])} for item in stored["optimizer"]]
            reads.read()
            state.load_small(tree, restored.source, restored.changed)
        self._load_own(tree, restored.source, modes=True)

    def restore_modes(self, loop: Mapping[str, Any]) -> None:
        """Which layers are frozen or in eval mode. The script may have set them up anew since the restore."""
        self._core.state.load_frozen(loop)
        modules.restore_modes(self._core.state.model, loop["modules"])
        for module, captured in self._extra_modules(loop):
            modules.restore_modes(module, captured)
            modules.restore_frozen(module, set(captured["frozen"]))

    def _extra_modules(self, loop: Mapping[str, Any]) -> list[tuple[nn.Module, dict[str, Any]]]:
        pairs = ((self._extra.get(key), captured) for key, captured in loop.get("extra_modules", {}).items())
        return [(module, captured) for module, captured in pairs if isinstance(module, nn.Module)]

    def _check(self, source: Source) -> tuple[Tree, set[str]]:
        core, tree = self._core, self._core.state.aligned(source)
        core.state.check(tree, source.location)
        for key in self._extra.keys() & tree.get("extra", {}).keys():
            extras.check_fit(key, self._extra[key], tree["extra"][key], source.location)
        return tree, core.check_settings(source)

    def _read(self, source: Source) -> tuple[Source, Tree, set[str]]:
        state, where, reads = self._core.state, source.location, ReadBatch(to_devices=True)
        stored, changed = self._check(source)
        weights = state.request_weights(stored, reads)
        tree = state.request_training(stored, reads, where, in_place=not changes.replaces_optimizer(changed))
        tree |= self._request_own(stored, reads)
        reads.read()
        state.finish_weights(stored, weights)
        if odd := self._extra.keys() ^ {*stored.get("extra", {}), *stored.get("loop", {}).get("iterated", ())}:
            log.warning("extra has other keys than %s, so these are not restored: %s.", where, listed(sorted(odd)))
        return source, tree, changed

    def _request_own(self, stored: Tree, reads: ReadBatch) -> Tree:
        own = rank_rng.left_alone(stored.get("loop", {}), self._made)
        saved = {key: value for key, value in stored.get("extra", {}).items() if key not in own}
        extra = {key: extras.request(value, saved[key], reads) for key, value in self._extra.items() if key in saved}
        return Tree(extra=extra, state=reads.tree(stored.get("state", {}), self.own))

    def _load_own(self, tree: Tree, source: Source, *, modes: bool) -> None:
        core = self._core
        for key, value in tree["extra"].items():
            extras.restore(self._extra[key], value)
            core.state.weights.look_again()
        self.own.update({key: _refilled(self.own.get(key), value) for key, value in tree["state"].items()})
        core.loss = tree.get("loss")
        if loop := tree.get("loop"):
            core.state.load_loop(loop)
            core.loaders.load(loop["loaders"])
            for module, captured in self._extra_modules(loop):
                modules.restore_metrics(module, captured)
                ddp.restore(module, captured["ddp"])
            if modes:
                self.restore_modes(loop)
        self.step = source.summary.step
        rng.restore(core.own_random_state(tree))


def _refilled(present: Any, stored: Any) -> Any:
    """The script may hold a container of `ckpt.state` by name, so it stays the same object."""
    if type(present) is not type(stored) or not isinstance(present, dict | list | set | deque):
        return stored
    if isinstance(present, dict):
        stored = {key: _refilled(present.get(key), value) for key, value in stored.items()}
    present.clear()
    (present.update if isinstance(present, dict | set) else present.extend)(stored)
    return present
