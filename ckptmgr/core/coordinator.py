"""Saving at a boundary: the ranks agree, the state is captured, and the writer takes over."""

import shlex
import time
from contextlib import suppress

from msgspec.structs import replace

from ckptmgr.core.adapter import Counters
from ckptmgr.core.context import Context
from ckptmgr.core.metrics import BestTracker
from ckptmgr.core.policy import SavePolicy
from ckptmgr.core.saver import Save, Saver
from ckptmgr.core.scored_weights import Changes, agreed
from ckptmgr.core.stash import Stash
from ckptmgr.errors import CheckpointError, DivergedError, OptionError, RankError, StorageError, listed
from ckptmgr.interop.source import Tree
from ckptmgr.log import log
from ckptmgr.run.records import Best, Ending, Reason
from ckptmgr.training.launchers import requeue
from ckptmgr.training.signals import overlook_dead_workers

_SLOW_STEP = 2.0
"""Seconds. Beside such a step a wait for the other ranks costs nothing, and a stop cannot afford a second one."""


def _go_ahead(reports: list[tuple[int, bool, Changes]]) -> tuple[bool, set[str]]:
    """The step names the checkpoint's directory, so ranks that disagree about it would write to different ones."""
    if len(steps := {step for step, _, _ in reports}) > 1:
        raise RankError(f"The ranks are at different steps ({listed(sorted(steps))}), and must all take the same.")
    return all(room for _, room, _ in reports), agreed([changes for _, _, changes in reports])


def _any_of_each(reports: list[tuple[bool, bool]]) -> list[bool]:
    return list(map(any, zip(*reports, strict=True)))


class Coordinator:
    """The saves that follow one start. A rollback makes a new one. Every rank makes the same calls."""

    def __init__(self, context: Context, tracker: BestTracker, at: Counters) -> None:
        self._context, self._channel, self._counters = context, context.ranks.training, context.adapter.counters
        self.tracker, self.policy = tracker, SavePolicy(context.options, at)
        self.saver = Saver(context.lease, context.ranks.writing)
        self.stash: Stash | None = None
        """What every save stores in place of the live state, until training goes on."""
        self.stashed_weights: Stash | None = None
        """The same, for `flush` alone."""
        self.ended: Ending | None = None
        self._recorded: tuple[Ending, int] | None = None
        self._refused_step: int | None = None
        """The step of the newest save that a store in trouble kept from being captured."""
        self._ballot_is_stale = self._has_requeued = False
        if parent := context.lease.parent:
            self.saver.last, self.saver.best = parent, (best := tracker.inherit(parent.manifest))
            self.saver.best_path = context.lease.path_of(best.order) if best else None

    @property
    def progress(self) -> tuple[int, int]:
        return self._counters().step, self._context.state.steps

    def update_best(self, *, within_epoch: bool = False) -> Best | None:
        """The new best, if what has been reported earns one."""
        saver, tracker, at = self.saver, self.tracker, self._counters()
        self._context.ranks.meet()
        if saver.save and saver.save.best:
            tracker.to_beat = self._channel.lead(lambda: saver.score_to_beat)
        followed = tracker.monitor
        best = tracker.update(at.step, at.epoch + 1 + within_epoch)
        if followed not in (None, tracker.monitor):
            self._channel.together(saver.drain)
            saver.best = saver.best_path = None
        return best

    def boundary(self, step: int, best: Best | None, *, due: bool, must: bool = False, may_wait: bool = False) -> int:
        """Save if that is called for. Returns the signal to stop for, or 0."""
        context, saver, policy = self._context, self.saver, self.policy
        policy.has_changed, self.stashed_weights, signal = True, None, context.signals.received
        wishes = [signal, time.monotonic() >= policy.deadline, *saver.condition()]
        urgent = context.launcher.lap(saver.seconds) > _SLOW_STEP or may_wait or bool(signal)
        signal, overdue, gave_up, busy, lost, diverged = context.ranks.vote(wishes, urgent=urgent)
        context.capture.scored.forget_unless(step)
        if self._ballot_is_stale:  # it was cast before the last save
            overdue, busy, lost, self._ballot_is_stale = False, True, False, False
        if signal:
            self.save_for_signal(signal, best)
            return 0 if may_wait else signal  # what follows the batches may not bear a resume that gives it none
        if gave_up:
            raise saver.error()
        if diverged and context.options.on_divergence == "stop":
            self.flush(policy.pending or Reason.STEP, best)
            self.require_sound()
            return 0
        if not busy and (lost or overdue):
            policy.pending = policy.pending or (Reason.RETRY if lost else Reason.CLOCK)
        if best or must or due or (policy.pending and not busy and not may_wait):
            self.save(policy.pending or Reason.BEST, best=best, must=must)
            context.launcher.lap(0)
        return 0

    def save(self, reason: Reason, *, best: Best | None = None, must: bool = True) -> None:
        """Capture the state and hand it to the writer. If the store is in trouble, the save may stay pending."""
        began, at = time.perf_counter(), self._counters()
        channel, saver, tracker, capture = self._channel, self.saver, self.tracker, self._context.capture
        self.policy.pending, self._refused_step = reason, at.step
        room = channel.together(lambda: saver.make_room(must=must or bool(best), best=bool(best)))
        if self.stash and self.stash.progress != self.progress:
            self.stash = None
        weights = tracker.scored_set(at.step, "ema" if self._context.state.has_average else "live")
        room, moved = channel.agree((at.step, room, capture.scored.changes(at.step, weights, self.stash)), _go_ahead)
        if not room:
            return
        tracker.to_beat = best.value if best else saver.best.value if saver.best else None
        self.release_guards()
        patience = saver.streaming_patience
        snapshot = capture.snapshot(self._tree, weights, moved, best=bool(best), torn=saver.torn, patience=patience)
        summary = tracker.summary(at.step, at.epoch, capture.default_weights)
        if moved:
            summary = replace(summary, weights="final" if capture.scored.are_final else "scored")
        events, tracker.events = tracker.events, []
        if saver.lost and saver.save:
            events = saver.save.events + events
        save = Save(snapshot, summary, reason, best, began, events, capture.soundness.counts)
        self.policy.note_save(at)
        self._refused_step, self._ballot_is_stale = None, channel.size > 1
        try:
            if snapshot.streaming:  # only the writer can make room
                saver.submit(save)
            capture.take(snapshot)
            if not snapshot.streaming:
                saver.submit(save)
        finally:
            save.stall = time.perf_counter() - began
            save.taken.set()
        if best and reason != Reason.RETRY and channel.agree(snapshot.streaming, any):
            with suppress(StorageError):  # no copy is kept, so only now can a failed best be written again
                self.wait()

    def _tree(self) -> Tree:
        context = self._context
        tree = self.stash.apply(context.tree()) if self.stash else context.tree()
        tree["loop"] |= {"borrowed_best": self.tracker.imported, "finished": context.completion.is_declared}
        context.check.complete(tree)
        return tree

    def save_on_request(self, best: Best | None) -> None:
        saver = self.saver
        gave_up, had_diverged = self._channel.agree((saver.gave_up, bool(saver.flaws)), _any_of_each)
        if gave_up:
            raise saver.error()
        self.policy.count_steps(self._counters().step)
        self.save(Reason.REQUEST, best=best)
        if had_diverged and self._context.options.on_divergence == "stop":
            self.wait()
            self.require_sound()
        self.require_monitor()

    def save_best(self, *, within_a_step: bool = False) -> None:
        if best := self.update_best(within_epoch=within_a_step):
            self.save(Reason.WITHIN_A_STEP if within_a_step else Reason.BEST, best=best)
            if within_a_step:  # that one is no place to resume from
                self.policy.pending = Reason.STEP

    def save_for_signal(self, signal: int, best: Best | None) -> None:
        """After this the launcher may kill the job."""
        overlook_dead_workers()
        self._context.signals.received, self.policy.has_changed = signal, True
        self.flush(Reason.SIGNAL, best)
        self.requeue_after(signal)

    def requeue_after(self, signal: int) -> None:
        if signal == self._context.signals.requeue_on and not self._has_requeued:
            self._has_requeued = True
            self._channel.lead(self._context.lease.drain_mirror)
            self._channel.lead(requeue)

    def flush(self, reason: Reason, best: Best | None = None) -> None:
        """Make the present state durable."""
        best = best or self.update_best()
        if best or self.policy.is_unsaved(self._counters()) or self._is_lost():
            self.save(reason, best=best)
        self.wait()

    def _is_lost(self) -> bool:
        self._channel.together(self.saver.drain)
        return self.saver.lost

    def wait(self) -> None:
        channel, saver = self._channel, self.saver
        lost = saver.save if self._is_lost() else None
        step = self._refused_step if self._refused_step is not None else lost.summary.step if lost else None
        # If the unsaved state is still here, it is tried once more.
        if step is not None and step == self._counters().step and not (lost and channel.agree(saver.torn, any)):
            self.save(
                self.policy.pending or Reason.RETRY, best=lost.best if lost and lost.summary.step == step else None
            )
            channel.together(saver.drain)
        if saver.lost or self._refused_step is not None:
            raise saver.error()

    def require_monitor(self, *, final: bool = False) -> None:
        if complaint := self.tracker.complaint(final=final):
            self.flush(Reason.MONITOR)
            raise OptionError(f"{complaint} The run is saved: correct the name and start it again.")

    def require_sound(self, *, unless_asked_for: bool = False) -> None:
        """Call when all is committed. A script that has seen the divergence may have asked for one save of it."""
        saver, last = self.saver, self.saver.last
        excused = unless_asked_for and saver.diverged_saves == 1 and saver.save and saver.save.reason == Reason.REQUEST
        if saver.flaws and self._context.options.on_divergence == "stop" and not excused:
            sound = last is not None and not last.diverged
            safe = f"The newest sound checkpoint is at step {last.step}" if last and sound else "No checkpoint is sound"
            self.ended = Ending.DIVERGED
            raise DivergedError(
                f"Training has diverged: step {self._counters().step} has {saver.flaws}. {safe}. Change what caused it "
                f"and start again{'' if sound else ' in another directory'}, or give on_divergence='warn' to train on."
            )

    def record_end(self, reason: Ending) -> None:
        step = self._counters().step
        if self._recorded != (reason, step) or self.tracker.events:
            self._recorded, events, self.tracker.events = (reason, step), self.tracker.events, []
            self._context.lease.record_end(reason, step, events)

    def end(self, *, may_save: bool) -> None:
        """Leave the run and its mirror complete. After a stop signal, exit."""
        context, channel = self._context, self._channel
        signal = channel.agree(context.signals.received, max)
        if may_save:
            self.wait()
        self.record_end(self.ended or (Ending.SIGNAL if signal else Ending.CLOSED))
        channel.lead(context.lease.drain_mirror)
        if self.ended is None:
            self.requeue_after(signal)
        if signal:
            if not channel.rank and self.ended != Ending.FINISHED:
                where = shlex.quote(str(context.lease.store))
                log.info("Stopped by a signal at step %d. To go on: ckptmgr resume %s", self._counters().step, where)
            raise SystemExit(128 + signal)

    def end_after_failure(self) -> None:
        """The other ranks may be anywhere, so nothing is asked of them."""
        try:
            if not self.saver.gave_up:
                self.saver.drain()
                self.record_end(Ending.DIVERGED if self.ended == Ending.DIVERGED else Ending.ERROR)
                self._context.lease.drain_mirror()
        except CheckpointError as error:
            log.error("%s", error)

    def release_guards(self) -> None:
        self.wait_for_copy()
        self._context.capture.release_guards()

    def wait_for_copy(self) -> None:
        if self.saver.save:
            self.saver.save.snapshot.wait_for_copy()

    def close(self) -> None:
        """Let go of the save in flight, and of its memory."""
        saver = self.saver
        saver.close()
        self.stash = self.stashed_weights = None
        if saver.save:
            saver.save.snapshot.give_up_on_the_store()
        self.release_guards()
        if saver.save and saver.save.done.wait(1):
            saver.save = None
