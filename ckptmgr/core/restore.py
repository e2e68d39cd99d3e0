"""The one way from a checkpoint back into a training.

It has three phases, because a framework may load weights before it makes optimizers, and a loop runs code of its own
before it is back at its batch: `read` for the weights, `apply` for the optimizers, and `arrive` for the rest.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ckptmgr.core import changes
from ckptmgr.core.adapter import Counters
from ckptmgr.core.context import Context
from ckptmgr.core.loading import check_weights, finish_weights, request_weights
from ckptmgr.core.metrics import BestTracker
from ckptmgr.core.spec import ResumeRequest
from ckptmgr.core.stash import copied
from ckptmgr.engine.lazy import ReadBatch
from ckptmgr.errors import MismatchError
from ckptmgr.interop.source import Source, Tree
from ckptmgr.log import log
from ckptmgr.run.records import Reason
from ckptmgr.training import ddp, modules, rank_rng, rng
from ckptmgr.training.ema import EMA
from ckptmgr.training.optimizers import EXECUTION


class Restore:
    source: Source
    at: Counters

    def __init__(self, context: Context, *, is_bound: bool, is_rollback: bool) -> None:
        """`is_bound` if the optimizers exist. A rollback comes after a start, so it has training's traces to remove."""
        self._context, self._state, self._is_bound, self.is_rollback = context, context.state, is_bound, is_rollback
        self.tracker = BestTracker(context.options, context.ranks.training)
        self.has_written = self.is_eager = self.has_arrived = self._is_resharded = False
        self.excused: list[str] | None = None
        """See `Soundness.start`."""
        self.loop: dict[str, Any] = {}
        """Empty if the adapter cannot go on from the stored one."""
        self._tree = Tree()
        self._changed: set[str] = set()
        self._stream = 0
        self._fingerprint: list[Any] | None = None
        self._edits: tuple[list[Any], list[Any], dict[str, Any]] | None = None

    def read(self, request: ResumeRequest | None) -> bool:
        """Choose a checkpoint, check it and read it. False on a fresh run."""
        context, state, channel = self._context, self._state, self._context.ranks.training
        self._stream = rank_rng.own_stream(state.model, channel)
        state.elsewhere = channel.exchange(tuple(state.weights.live()), _held_elsewhere)
        if found := context.lease.restore(request, self._check, self._read_candidate, self._initialise):
            context.adapter.after_load(replace(self.source, tree=self._tree))
        return found

    def _initialise(self, source: Source) -> None:
        self.has_written = True
        self._state.initialise(source)

    def _read_candidate(self, source: Source) -> None:
        context, loop, summary = self._context, source.tree.get("loop", {}), source.summary
        self.source, self.at = source, Counters(summary.step, summary.epoch)
        self.tracker.imported = loop.get("borrowed_best", True) or getattr(summary, "reason", "") == Reason.IMPORT
        self._is_resharded = getattr(summary, "world_size", context.ranks.size) != context.ranks.size
        self.excused = None if self._is_resharded else loop.get("excused")
        if loop and self._is_resharded and self._stream:
            rank_rng.branch(loop, self._stream)
        self.has_written |= context.ranks.size > 1  # another rank may get further than this one
        self._read(context.adapter.group_counts(loop))
        context.extras.warn_of_other_keys(source.tree, source.location)

    def _check(self, source: Source) -> Tree:
        context, state = self._context, self._state
        stored = check_weights(state, context.adapter, source)
        context.extras.check(stored, source.location)
        if self._is_bound:
            self._check_settings(source)
        return stored

    def _check_settings(self, source: Source) -> None:
        is_comparable = self._context.adapter.can_resume(source.tree.get("loop", {}))
        self._changed = self._context.check.check(source, self.tracker.changes(source.summary), is_comparable)

    def _read(self, group_counts: Sequence[int] = ()) -> None:
        context, state, source, reads = self._context, self._state, self.source, ReadBatch(to_devices=True)
        if self.is_rollback:
            counts = group_counts or [len(item["param_groups"]) for item in source.tree.get("optimizer", ())]
            for tracked, count in zip(state.optimizers, counts, strict=False):
                self.has_written |= tracked.drop_groups(count)
        stored = self._check(source)
        if isinstance(state.ema, EMA):
            state.ema._end_applied()
        tree = request_weights(state, context.adapter, source, stored, reads)
        in_place = not changes.replaces_optimizer(self._changed)
        tree |= state.request_training(stored, reads, source.location, in_place=in_place)
        tree |= context.extras.request(stored, reads)
        self.has_written = True
        reads.read()
        finish_weights(state, context.adapter, replace(source, tree=tree), stored)
        self._tree = tree

    def apply(self, *, eager: bool) -> None:
        """Load the optimizers and the script's objects, and if `eager` the loop's state too. Then tell the adapter."""
        context, state, source = self._context, self._state, self.source
        if not self._is_bound:
            self._is_bound = True
            self._check_settings(source)
            if state.lacks_moments(source.tree):  # it could not be known before the optimizers were made
                reads = ReadBatch(to_devices=True)
                stored = state.request_training(state.aligned(source), reads, source.location)
                self._tree["optimizer"] = stored["optimizer"]
                reads.read()
            self._match_optimizers()
        context.check.announce(self._changed)
        self._load_training(context.adapter.group_counts(source.tree.get("loop", {})))
        self.is_eager = eager
        if eager:
            self._load_loop()
            self._fingerprint = (
                state.fingerprint() if self.is_rollback or rank_rng.is_within_a_pass(self.loop) else None
            )
        context.adapter.load_state(self.loop, self.at)

    def _match_optimizers(self) -> None:
        state, tree = self._state, self._tree
        state.has_replaced_optimizers = tree.get("loop", {}).get("replaced_optimizers", False)
        try:
            if not changes.replaces_optimizer(self._changed):
                state.match(tree, self.source.location, whole=True)
        except MismatchError as error:
            if not state.has_replaced_optimizers:
                raise
            if not changes.is_allowed("optimizer.class", self._context.options.allowed):
                raise MismatchError(
                    f"{error} Training had replaced the optimizer. Have configure_optimizers make that one, or give "
                    "allow_changes=['optimizer'] to go on without its state."
                ) from None
            self._changed.add("optimizer.class")

    def _load_training(self, group_counts: Sequence[int] = (), *, small: bool = False) -> None:
        """Afterwards nothing here holds the optimizers' tensors, which would keep them from being guarded."""
        context, tree = self._context, self._tree
        if small:
            self._state.load_small(tree, self.source, self._changed)
        else:
            self._state.load_training(tree, self.source, self._changed, group_counts)
        context.extras.load(tree, replace=self.is_rollback)
        self._state.loss, loop = tree.get("loss"), tree.get("loop", {})
        self.loop = loop if context.adapter.can_resume(loop) else {}
        self._tree = Tree(rng_state=tree.get("rng_state") or {}, scheduler=tree.get("scheduler", []))

    def _load_loop(self) -> None:
        """What the script's own code may disturb before it is back at its batch."""
        if self.is_rollback:
            for module in (self._state.model, *self._context.extras.modules.values()):
                module.zero_grad()
            for parameter in self._state.loose_parameters.values():
                parameter.grad = None
            getattr(self._state.scaler, "_per_optimizer_states", {}).clear()  # it may have unscaled those
        if loop := self.loop:
            self._state.load_loop(loop)
            self._context.loaders.load(loop["loaders"])
            for module, stored in self._context.extras.stored_modules(loop):
                modules.restore_metrics(module, stored)
                ddp.restore(module, stored["ddp"])
        self._load_rng()

    def _load_rng(self) -> None:
        """The state that this rank saved or, if the ranks have changed, a stream of its own."""
        state = self._tree["rng_state"]
        rng.restore(rng.branched(state, self._stream) if state and self._is_resharded and self._stream else state)

    def follow_length(self) -> None:
        """For a length of training that was not known at the restore."""
        if (changed := self._context.check.check_again()) != self._changed:
            self._changed = changed
            self._state.schedules.take_over(self._tree["scheduler"], changed, self.at.epoch + 1, self.at.step)

    def keep_edits(self) -> None:
        """After a rollback, what the script has made of these is meant: it is how a spike is avoided."""
        state = self._state
        if self.is_rollback:
            groups = [tracked.optimizer.param_groups for tracked in state.optimizers]
            settings = [
                [{key: item for key, item in group.items() if key not in EXECUTION} for group in its] for its in groups
            ]
            schedulers = [scheduler.state_dict() for scheduler in state.schedulers]
            self._edits = copied((settings, schedulers, self._context.extras.values))

    def undo(self, *, is_back: bool) -> None:
        """Put back what has changed since `apply`. Unless the loop `is_back`, its replay is still to come."""
        state, extras = self._state, self._context.extras
        counts = () if is_back else self._context.adapter.group_counts(self.loop)
        if not is_back or state.fingerprint() != self._fingerprint:
            self._read(counts)
            self._load_training(counts)
        else:
            stored, reads = state.aligned(self.source), ReadBatch(to_devices=True)
            self._tree = state.request_small(stored, reads) | extras.request(stored, reads)
            self._tree["optimizer"] = [
                {"param_groups": reads.tree(item["param_groups"])} for item in stored["optimizer"]
            ]
            reads.read()
            self._load_training(small=True)
        self._load_loop()
        if self._edits:
            settings, schedulers, values = copied(self._edits)
            for tracked, groups in zip(state.optimizers, settings, strict=True):
                tracked.load_groups({"param_groups": groups}, {}, len(tracked.optimizer.param_groups))
            for scheduler, edited in zip(state.schedulers, schedulers, strict=True):
                scheduler.load_state_dict(edited)
            extras.replace_values(values)

    def arrive(self, *, replayed: bool) -> None:
        context, state, self.has_arrived = self._context, self._state, True
        if replayed:
            self.undo(is_back=True)
        elif not self.is_eager:
            self._load_loop()
        if loop := self.loop:
            state.load_frozen(loop)
            modules.restore_modes(state.model, loop["modules"])
            for module, stored in context.extras.stored_modules(loop):
                modules.restore_modes(module, stored)
                modules.restore_frozen(module, set(stored["frozen"]))
            if not self.is_eager:
                context.loaders.note_existing()
            context.loaders.check_iterators(loop["open_iterators"])
        self._load_rng()

    def announce(self) -> None:
        parent, ranks = self._context.lease.parent, self._context.ranks
        assert parent
        log.info("Resuming %s from step %d.", self._context.lease.store, parent.step)
        loop = self.source.tree.get("loop", {})
        if loop and self._is_resharded and not rank_rng.is_within_a_pass(loop):  # within a pass, its loader tells
            log.warning(
                "Not bit for bit: the world size went from %d to %d. The data goes on with a new pass.",
                *(parent.manifest.world_size, ranks.size),
            )
        if not self._context.adapter.can_resume(loop) and rank_rng.is_within_a_pass(loop):
            log.warning("Not bit for bit: another kind of loop saved that checkpoint, so its epoch starts again.")
        if parent.manifest.reason == Reason.WITHIN_A_STEP:
            log.warning("Not bit for bit: that checkpoint was saved in the middle of a step, as a new best.")


def _held_elsewhere(names: list[tuple[str, ...]]) -> list[set[str]]:
    stages = set(names)
    everything = set().union(*stages)
    rest = {stage: everything.difference(stage) for stage in stages}
    return [rest[stage] for stage in names]
