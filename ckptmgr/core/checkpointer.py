"""When to save and what to restore, for the manager and the callback alike."""

import shlex
import time
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from ckptmgr.core.capture import Capture
from ckptmgr.core.lease import RunLease
from ckptmgr.core.metrics import BestTracker, as_number
from ckptmgr.core.resume_check import ResumeCheck
from ckptmgr.core.saver import Save, Saver
from ckptmgr.core.scored_weights import Changes, agreed
from ckptmgr.core.spec import Target
from ckptmgr.core.stash import Stash
from ckptmgr.core.state import TrainingState
from ckptmgr.engine.ranks import Ranks
from ckptmgr.engine.sanitize import sanitize
from ckptmgr.errors import CheckpointError, DivergedError, OptionError, RankError, StorageError, listed
from ckptmgr.interop.source import Source, Tree
from ckptmgr.log import log
from ckptmgr.options import Options
from ckptmgr.release import publish
from ckptmgr.run.records import Best, Ending, Reason, WeightSet
from ckptmgr.training import rank_rng, rng
from ckptmgr.training.launchers import Launcher, requeue
from ckptmgr.training.loaders import Loaders
from ckptmgr.training.signals import StopSignals, overlook_dead_workers

_SLOW_STEP = 2.0
"""Seconds. Beside such a step a wait for the other ranks costs nothing, and a stop cannot afford a second one."""


def join_ranks(options: Options) -> Ranks:
    # A rank that is retrying a write may keep the others waiting for its longest pause, and for the write itself.
    return Ranks(write_timeout=options.retry_minutes * 60 + 180)


def _held_elsewhere(names: list[tuple[str, ...]]) -> list[set[str]]:
    stages = set(names)
    everything = set().union(*stages)
    rest = {stage: everything.difference(stage) for stage in stages}
    return [rest[stage] for stage in names]


def _go_ahead(reports: list[tuple[int, bool, Changes]]) -> tuple[bool, set[str]]:
    """The step names the checkpoint's directory, so ranks that disagree about it would write to different ones."""
    if len(steps := {step for step, _, _ in reports}) > 1:
        raise RankError(f"The ranks are at different steps ({listed(sorted(steps))}), and must all take the same.")
    return all(room for _, room, _ in reports), agreed([changes for _, _, changes in reports])


def _any_of_each(reports: list[tuple[bool, bool]]) -> list[bool]:
    return list(map(any, zip(*reports, strict=True)))


class Checkpointer:
    """Its owner keeps `step` and `epoch` up to date and tells it of each boundary. Every rank makes the same calls."""

    def __init__(
        self,
        target: Target,
        options: Options,
        metadata: dict[str, Any],
        ranks: Ranks,
        state: TrainingState,
        loaders: Loaders,
        complete: Callable[[Tree], Tree],
    ) -> None:
        """`complete` adds the owner's own state to the tree of each save."""
        self.options, self.ranks, self.state, self._complete = options, ranks, state, complete
        self.step, self.epoch = 0, -1
        self.loss: Any = None
        self.unsaved = False
        """Whether training has gone on since the last save."""
        self.closed = self.restored = self.steps_are_seen = False
        self.declared_finished = False
        self.stash: Stash | None = None
        self.resume_check = ResumeCheck(target, state.model, options, ranks.training)
        self.capture = Capture(state, options, ranks.training)
        self._excused: list[str] | None = None
        self.on_close: list[Callable[[], None]] = []
        self.scores = BestTracker(options, ranks.training)
        self.signals, self.loaders = StopSignals(), loaders
        loaders.script.splits.allow_changes = options.allowed is True or "data" in (options.allowed or ())
        self._constants = Tree(metadata=metadata, config=sanitize(options.config))
        self._pending: Reason | None = None
        self._refused_step: int | None = None
        """The step of the newest save that a store in trouble kept from being captured."""
        self._counted_step = self._stream = 0
        self._resharded_between_passes = False
        self._saved_at = time.monotonic()
        self._launcher, self._requeued = Launcher(target.launch.command, speaks=not ranks.rank), False
        self._ballot_is_stale = False
        self.ended: Ending | None = None
        self._recorded: tuple[Ending, int] | None = None
        try:
            self.lease = RunLease(target, options, ranks.training)
        except BaseException:
            ranks.close()
            raise
        self.saver = Saver(self.lease, ranks.writing)
        reference = weakref.ref(self)

        def before_update() -> None:  # the optimizer must not keep a dropped manager, and so its lock, alive
            if (alive := reference()) and alive.scores.pending:
                alive._save_best_within_a_step()

        def wait_for_copy() -> None:
            if (alive := reference()) and alive.saver.save:
                alive.saver.save.snapshot.wait_for_copy()

        self.before_update, self._wait_for_copy = before_update, wait_for_copy

    def restore[Result](self, check: Callable[[Source], object], read: Callable[[Source], Result]) -> Result | None:
        """See `RunLease.restore`."""

        def read_and_note(source: Source) -> Result:
            loop = source.tree.get("loop", {})
            self.scores.imported = (
                loop.get("borrowed_best", True) or getattr(source.summary, "reason", "") == Reason.IMPORT
            )
            resharded = bool(loop) and getattr(source.summary, "world_size", 1) != self.ranks.size
            self._resharded_between_passes = resharded and not rank_rng.is_within_a_pass(loop)
            self._excused = None if resharded else loop.get("excused")
            if resharded and self._stream:
                rank_rng.branch(loop, self._stream)
            return read(source)

        self._excused = None
        self._stream = rank_rng.own_stream(self.state.model, self.ranks.training)
        self.state.elsewhere = self.ranks.training.exchange(tuple(self.state.weights.live()), _held_elsewhere)
        result = self.lease.restore(check, read_and_note, self.state.initialise)
        self.restored = True
        if parent := self.lease.parent:
            self.step, self.epoch, self.saver.last = parent.step, parent.epoch, parent
        return result

    @property
    def progress(self) -> tuple[int, int]:
        return self.step, self.state.steps

    def check_settings(self, source: Source) -> set[str]:
        return self.resume_check.check(source, self.scores.changes(source.summary))

    def note_untrained(self) -> None:
        """For a script that may save without a restore, by when its weights may have diverged."""
        if self.lease.generation == 1:
            self.capture.watch_for_divergence(None)
            self._excused = sorted(self.capture.soundness.excused)

    def begin(self) -> None:
        """Call once the resume is known to fit, or before the first save."""
        self.lease.begin(restored=self.restored)
        if parent := self.lease.parent:
            self.saver.best = best = self.scores.inherit(parent.manifest)
            self.saver.best_path = self.lease.path_of(best.order) if best else None
            if not self.ranks.rank:
                log.info("Resuming %s from step %d.", self.lease.store, parent.step)
                if self._resharded_between_passes:  # within a pass, its cursor tells
                    log.warning(
                        "Not bit for bit: the world size went from %d to %d. The data goes on with a new pass.",
                        *(parent.manifest.world_size, self.ranks.size),
                    )
                if parent.manifest.reason == Reason.WITHIN_A_STEP:
                    log.warning("Not bit for bit: that checkpoint was saved in the middle of a step, as a new best.")
        if not self.ranks.rank:
            self.resume_check.trial.note_start(self.lease.writer.start.run)
        self.capture.watch_for_divergence(self._excused)
        if not self.restored:
            self.capture.soundness.excuse_masks(self.state.weights.live())
        if self.state.ema:
            self.state.ema.before_change, self.state.ema.before_update = self._wait_for_copy, self.before_update
        self._counted_step, self._saved_at = self.step if self.restored else 0, time.monotonic()
        self.signals.listen()
        self._launcher.begin(self.signals.requeue_on)
        self.loaders.watch()

    def own_random_state(self, tree: Tree) -> dict[str, Any]:
        """The state that this rank saved or, if the ranks have changed, a stream of its own."""
        state, parent = tree.get("rng_state") or {}, self.lease.parent
        resharded = parent and parent.manifest.world_size != self.ranks.size
        return rng.branched(state, self._stream) if state and resharded and self._stream else state

    def report(self, metrics: Mapping[str, Any], weights: WeightSet, *, validation: bool | None = None) -> None:
        if not isinstance(metrics, Mapping):
            raise OptionError(f"Metrics are a dict such as {{'val/loss': 0.3}}, not a {type(metrics).__name__}.")
        self.scores.report(self.step, metrics, weights, validation=validation)
        if "loss" in metrics:
            self.loss = as_number("loss", metrics["loss"])

    def step_boundary(self, *, last_of_epoch: bool = False) -> None:
        """On an epoch's last batch, a save by count or clock and a stop are left to the end of the epoch."""
        self.steps_are_seen = True
        due = self._count_steps() and not last_of_epoch
        self._boundary(
            self._update_best(self.epoch + 2) if self.scores.pending else None, due=due, may_wait=last_of_epoch
        )
        if not self.capture.is_warm:
            self.loaders.script.look_again()
            self.capture.warm()

    def epoch_boundary(self, *, final: bool = False) -> None:
        """`epoch` is the one that has just ended."""
        self._count_steps()
        if final or (self.options.every_epochs and (self.epoch + 1) % self.options.every_epochs == 0):
            self._pending = Reason.END if final else Reason.EPOCH
        self._boundary(self._update_best(self.epoch + 1), due=self._pending is not None, must=final)
        self.require_monitor()

    def _count_steps(self) -> bool:
        """Several optimizers may take a step each in one batch, so a multiple can be passed without being met."""
        step, before, self._counted_step = self.step, self._counted_step, self.step
        for every in (self.options.every_steps, self.options.keep_every_steps):
            if every and step // every > before // every:
                self._pending = Reason.STEP
                return True
        return False

    def _update_best(self, epoch: int) -> Best | None:
        self.ranks.meet()
        if self.saver.save and self.saver.save.best:
            self.scores.to_beat = self.ranks.training.lead(lambda: self.saver.score_to_beat)
        followed = self.scores.monitor
        best = self.scores.update(self.step, epoch)
        if followed not in (None, self.scores.monitor):
            self.ranks.training.together(self.saver.drain)
            self.saver.best = self.saver.best_path = None
        return best

    def _boundary(self, best: Best | None, *, due: bool, must: bool = False, may_wait: bool = False) -> None:
        self.unsaved = True
        saver, minutes = self.saver, self.options.every_minutes
        overdue = minutes is not None and time.monotonic() - self._saved_at >= minutes * 60
        wishes = [self.signals.received, saver.gave_up, overdue, saver.busy, saver.lost, bool(saver.flaws)]
        urgent = self._launcher.lap(saver.seconds) > _SLOW_STEP or may_wait or bool(self.signals.received)
        signal, gave_up, overdue_anywhere, busy, lost, diverged = self.ranks.vote(wishes, urgent=urgent)
        self.capture.scored.forget_unless(self.step)
        if self._ballot_is_stale:  # it was cast before the last save
            overdue_anywhere, busy, lost, self._ballot_is_stale = False, True, False, False
        if signal and may_wait:  # what follows the batches may not bear a resume that gives it none
            self._secure(signal, best)
            return
        if signal:
            self._stop(signal, best)
        if gave_up:
            raise saver.error()
        if diverged and self.options.on_divergence == "stop":
            self.flush(self._pending or Reason.STEP, best)
            self.require_sound()
            return
        if not busy and (lost or overdue_anywhere):
            self._pending = self._pending or (Reason.RETRY if lost else Reason.CLOCK)
        if best or must or due or (self._pending and not busy and not may_wait):
            self.save(self._pending or Reason.BEST, best=best, must=must)
            self._launcher.lap(0)

    def require_sound(self, *, unless_asked_for: bool = False) -> None:
        """Call when all is committed. A script that has seen the divergence may have asked for one save of it."""
        save = self.saver.save
        excused = unless_asked_for and self.saver.diverged_saves == 1 and save and save.reason == Reason.REQUEST
        if self.saver.flaws and self.options.on_divergence == "stop" and not excused:
            last = self.saver.last
            sound = last is not None and not last.diverged
            safe = f"The newest sound checkpoint is at step {last.step}" if last and sound else "No checkpoint is sound"
            self.end(Ending.DIVERGED)
            raise DivergedError(
                f"Training has diverged: step {self.step} has {self.saver.flaws}. {safe}. Change what caused it and "
                f"start again{'' if sound else ' in another directory'}, or give on_divergence='warn' to train on."
            )

    def stop_if_signalled(self, best: Best | None = None) -> None:
        """A boundary for stops alone. It waits for every rank, so it is for the eve of something slow."""
        self._launcher.lap(self.saver.seconds)
        if signal := self.ranks.training.agree(self.signals.received, max):
            self._stop(signal, best)

    def _save_best_within_a_step(self) -> None:
        if best := self._update_best(self.epoch + 2):
            self.save(Reason.WITHIN_A_STEP, best=best)
            self._pending, self.unsaved = Reason.STEP, True

    def save(self, reason: Reason, *, best: Best | None = None, must: bool = True) -> None:
        """Capture the state and hand it to the writer. If the store is in trouble, the save may stay owed."""
        began = time.perf_counter()
        channel, saver, capture = self.ranks.training, self.saver, self.capture
        self._pending, self._refused_step = reason, self.step
        room = channel.together(lambda: saver.make_room(must=must or bool(best), best=bool(best)))
        if self.stash and self.stash.progress != self.progress:
            self.stash = None
        weights = self.scores.scored_set(self.step, "ema" if self.state.has_average else "live")
        room, moved = channel.agree(
            (self.step, room, capture.scored.changes(self.step, weights, self.stash)), _go_ahead
        )
        if not room:
            return
        self.scores.to_beat = best.value if best else saver.best.value if saver.best else None
        self._release_guards()
        patience = saver.streaming_patience
        snapshot = capture.snapshot(
            self._tree_to_save, weights, moved, best=bool(best), torn=saver.torn, patience=patience
        )
        summary = self.scores.summary(self.step, self.epoch, capture.default_weights)
        if moved:
            summary = replace(summary, weights="final" if capture.scored.are_final else "scored")
        events, self.scores.events = self.scores.events, []
        if saver.lost and saver.save:
            events = saver.save.events + events
        save = Save(snapshot, summary, reason, best, began, events, capture.soundness.counts)
        self._pending, self._refused_step, self.unsaved = None, None, False
        self._saved_at, self._ballot_is_stale = time.monotonic(), self.ranks.size > 1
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

    def _tree_to_save(self) -> Tree:
        tree = self.tree()
        tree["loop"] |= {"borrowed_best": self.scores.imported, "finished": self.declared_finished}
        self.resume_check.complete(tree)
        return tree

    def tree(self) -> Tree:
        """The state to resume from. Its tensors are the live ones."""
        tree = self.state.tree()
        tree["loop"] |= {"loaders": self.loaders.state(), "open_iterators": self.loaders.open_iterators()}
        tree = self._complete(tree | self._constants | Tree(rng_state=rng.capture()))
        if self.loss is not None:
            tree["loss"] = float(self.loss)
        return self.stash.apply(tree) if self.stash else tree

    def _release_guards(self) -> None:
        if self.saver.save:
            self.saver.save.snapshot.wait_for_copy()
        self.capture.release_guards()

    def save_now(self, reason: Reason, *, may_stop: bool) -> None:
        """A save that was asked for. It judges what has been reported, and acts on a stop signal."""
        best = self._update_best(self.epoch + 1)
        if may_stop:
            self.stop_if_signalled(best)
        gave_up, had_diverged = self.ranks.training.agree((self.saver.gave_up, bool(self.saver.flaws)), _any_of_each)
        if gave_up:
            raise self.saver.error()
        self._counted_step = self.step
        self.save(reason, best=best)
        if had_diverged and self.options.on_divergence == "stop":
            self.wait()
            self.require_sound()
        self.require_monitor()

    def save_best(self) -> None:
        if self.scores.pending and (best := self._update_best(self.epoch + 1)):
            self.save(Reason.BEST, best=best)

    def require_monitor(self, *, final: bool = False) -> None:
        if complaint := self.scores.complaint(final=final):
            self.flush(Reason.MONITOR)
            raise OptionError(f"{complaint} The run is saved: correct the name and start it again.")

    def flush(self, reason: Reason, best: Best | None = None) -> None:
        """Make the present state durable."""
        best = best or self._update_best(self.epoch + 1)
        if best or self.unsaved or self._pending or self._is_lost():
            self.save(reason, best=best)
        self.wait()

    def _is_lost(self) -> bool:
        self.ranks.training.together(self.saver.drain)
        return self.saver.lost

    def wait(self) -> None:
        channel, saver = self.ranks.training, self.saver
        channel.together(saver.drain)
        lost = saver.save if saver.lost else None
        step = self._refused_step if self._refused_step is not None else lost.summary.step if lost else None
        if step == self.step and not (lost and channel.agree(saver.torn, any)):  # the unsaved state is still here
            self.save(self._pending or Reason.RETRY, best=lost.best if lost and lost.summary.step == step else None)
            channel.together(saver.drain)
        if saver.lost or self._refused_step is not None:
            raise saver.error()

    def _secure(self, signal: int, best: Best | None) -> None:
        """After this the launcher may kill the job."""
        overlook_dead_workers()
        self.signals.received = signal
        self.unsaved = True
        self.flush(Reason.SIGNAL, best)
        self._requeue_after(signal)

    def _requeue_after(self, signal: int) -> None:
        if signal == self.signals.requeue_on and not self._requeued:
            self._requeued = True
            self.ranks.training.lead(self.lease.drain_mirror)
            self.ranks.training.lead(requeue)

    def _stop(self, signal: int, best: Best | None) -> None:
        self._secure(signal, best)
        self.end(Ending.SIGNAL)
        self.close()

    def end(self, reason: Ending | None) -> None:
        self.ended = reason
        if reason == Ending.FINISHED:  # a script that never closes its manager may go on to its next trial
            self._record_end(reason)

    def _record_end(self, reason: Ending) -> None:
        if self._recorded != (reason, self.step) or self.scores.events:
            self._recorded, events, self.scores.events = (reason, self.step), self.scores.events, []
            self.lease.record_end(reason, self.step, events)

    def publish(self, destination: Any = None, **options: Any) -> str:
        options.setdefault("storage_options", self.options.storage_options)
        action = partial(publish, self.lease.store.url, destination, **options)
        return action() if self.closed else self.ranks.training.lead(action)

    def close(self, *, failed: bool = False) -> None:
        """Finish the save in flight and let go of the run. After a stop signal, exit.

        Once training has `failed` the other ranks may be anywhere, so nothing is asked of them.
        """
        if self.closed:
            return
        self.closed = True
        with ExitStack() as cleanup:
            for action in (self.ranks.close, self.lease.close, self.state.close, self._free_memory, *self.on_close):
                cleanup.callback(action)
            cleanup.callback(self.loaders.unwatch)
            cleanup.callback(self.signals.stop_listening)
            if failed:
                self._close_after_failure()
                return
            signal = self.ranks.training.agree(self.signals.received, max)
            self.wait()
            self._record_end(self.ended or (Ending.SIGNAL if signal else Ending.CLOSED))
            self.ranks.training.lead(self.lease.drain_mirror)
            if self.ended is None:
                self._requeue_after(signal)
        if signal:
            if not self.ranks.rank and self.ended != Ending.FINISHED:
                where = shlex.quote(str(self.lease.store))
                log.info("Stopped by a signal at step %d. To go on: ckptmgr resume %s", self.step, where)
            raise SystemExit(128 + signal)

    def _close_after_failure(self) -> None:
        try:
            if not self.saver.gave_up:
                self.saver.drain()
                self._record_end(Ending.DIVERGED if self.ended == Ending.DIVERGED else Ending.ERROR)
                self.lease.drain_mirror()
        except CheckpointError as error:
            log.error("%s", error)

    def _free_memory(self) -> None:
        self.saver.close()
        self.stash = None
        if self.saver.save:
            self.saver.save.snapshot.give_up_on_the_store()
        self._release_guards()
        if self.saver.save and self.saver.save.done.wait(1):
            self.saver.save = None
        self.capture.free()
