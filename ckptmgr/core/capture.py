"""From the live state to a snapshot in host memory, while training waits as little as it can."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ckptmgr.core.scored_weights import ScoredWeights
from ckptmgr.core.state import TrainingState
from ckptmgr.engine.memory import collector_paused
from ckptmgr.engine.ranks import Channel
from ckptmgr.engine.snapshot import Snapshot
from ckptmgr.engine.staging import Staging
from ckptmgr.interop.source import Tree
from ckptmgr.options import Options
from ckptmgr.release import formats
from ckptmgr.run.records import WeightSet
from ckptmgr.threads import spawn
from ckptmgr.training import guard
from ckptmgr.training.soundness import Soundness


class Capture:
    def __init__(self, state: TrainingState, options: Options, channel: Channel) -> None:
        self._state, self._options, self._channel = state, options, channel
        self.scored, self.soundness = ScoredWeights(state, options.max_staging_bytes), Soundness()
        self.is_warm = self._is_watching = False
        self.default_weights: WeightSet = "live"
        """The set of the last snapshot to release, if no score says otherwise."""
        self._staging = Staging(channel, options.max_staging_bytes)
        self._warming: threading.Thread | None = None
        self._guarded: list[Optimizer] = []

    def watch_for_divergence(self, excused: list[str] | None) -> None:
        """See `Soundness.start`."""
        state, self._is_watching = self._state, True
        extra = {key: item.state_dict() for key, item in state.extra.items() if isinstance(item, nn.Module)}
        self.soundness.watch(state.extra)
        self.soundness.start(state.watched(state.weights.live(), extra), excused)

    def start(self, excused: list[str] | None, *, is_loaded: bool) -> None:
        """Without a load, the weights may have been trained by now, so what was excused at first stands."""
        self.scored.forget_unless(None)
        self.watch_for_divergence(sorted(self.soundness.excused) if self._is_watching and not is_loaded else excused)
        if not is_loaded:
            self.soundness.excuse_masks(self._state.weights.live())

    @collector_paused()
    def warm(self) -> None:
        """Plan and touch the buffers now, so that the first save is as quick as the others."""
        self._staging.plan(self._state.encode(self._state.tree())[1])
        self.is_warm, self._warming = True, spawn(partial(self._staging.allocate, touch=True))
        if self._staging.cuda:  # pinning would break a CUDA graph that the script captured meanwhile
            self._warming.join()

    @collector_paused()
    def snapshot(
        self,
        make_tree: Callable[[], Tree],
        scored: WeightSet,
        moved: set[str],
        *,
        best: bool,
        torn: bool,
        patience: float,
    ) -> Snapshot:
        """`moved` names the tensors of the `scored` set that have changed since. After a `torn` copy none overlaps."""
        state, overlap = self._state, self._options.overlap
        if overlap is None:  # the copy behind a device's next step is on by request only
            overlap = all(parameter.is_cpu for parameter in state.first_parameter())
        overlap = overlap and not torn
        if self._warming:
            self._warming.join()
        self.is_warm = True

        def encode() -> Any:
            tree = make_tree()
            self.default_weights = "ema" if (state.has_average if state.ema else "ema" in tree) else "live"
            stored = tree["ema" if scored == "ema" and "ema" in tree else "model"]
            if weights := self.scored.over(stored, scored, moved):
                tree["scored"] = weights
            self.soundness.note_new(state.watched(tree["model"], tree.get("extra", {})))
            tree["loop"]["excused"] = sorted(self.soundness.excused)
            if files := formats.describe(state.released):
                tree["files"] = files
            return state.encode(tree)

        encoded, groups = self._channel.together(encode)
        if overlap:
            state.defer(groups, averages=not best)
        self._guarded = [tracked.holder for tracked in state.optimizers if groups["optimizer"].deferred]
        return Snapshot(encoded, groups, self._staging, overlap=overlap, patience=patience)

    def take(self, snapshot: Snapshot) -> None:
        snapshot.take()
        for optimizer in self._guarded:
            guard.guard(optimizer, snapshot.wait_for_copy)

    def release_guards(self) -> None:
        while self._guarded:
            guard.release(self._guarded.pop())

    def close(self) -> None:
        self.scored.forget_unless(None)
        self._staging = Staging(self._channel, self._options.max_staging_bytes)
