"""What an adapter calls: each call is checked against the state, and handed to the part that does the work."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from ckptmgr.core import exit_code, settings
from ckptmgr.core.adapter import Adapter, Counters
from ckptmgr.core.context import Context
from ckptmgr.core.coordinator import Coordinator
from ckptmgr.core.extras import Extras
from ckptmgr.core.lifecycle import State
from ckptmgr.core.metrics import BestTracker, as_number
from ckptmgr.core.optimizers import Optimizers
from ckptmgr.core.reporting import report_live_model
from ckptmgr.core.restore import Restore
from ckptmgr.core.spec import ResumeRequest, RunSpec, Target
from ckptmgr.core.stash import Stash
from ckptmgr.core.state import TrainingState
from ckptmgr.engine import load_hooks
from ckptmgr.engine.memory import collector_paused
from ckptmgr.engine.weights import Weights
from ckptmgr.errors import StateError
from ckptmgr.interop.native import open_checkpoint
from ckptmgr.interop.source import Tree
from ckptmgr.log import log
from ckptmgr.options import Options
from ckptmgr.release import publish
from ckptmgr.run import Checkpoint
from ckptmgr.run.records import Best, Ending, Event, Reason, WeightSet
from ckptmgr.storage import Location, Store
from ckptmgr.training.foreign_ema import ForeignEMA
from ckptmgr.training.loaders import Loaders, is_ordinary
from ckptmgr.training.optimizers import TrackedOptimizer
from ckptmgr.training.resumable_loader import ResumableLoader
from ckptmgr.training.schedules import Schedules
from ckptmgr.training.signals import WARNING_SIGNAL

_STARTED = (State.RESUMING, State.TRAINING)


class Status(NamedTuple):
    """How a run stands at one moment."""

    store: Store
    rank: int
    world_size: int
    parent: Checkpoint | None
    """The checkpoint that was restored."""
    last: Checkpoint | None
    """The newest that is committed."""
    saved_step: int
    """That of the newest save, which may still be on its way."""
    monitor: str | None
    is_scored: bool
    best: Best | None
    best_path: str | None
    signal: int
    """The stop signal that this process has received, or 0."""


class Checkpointer:
    """Saves and restores one run for one adapter. Every rank makes the same calls."""

    def __init__(
        self,
        run: Location | Target,
        adapter: Adapter,
        model: nn.Module,
        options: Options,
        *,
        ema: Any = None,
        extra: Mapping[str, Any] | None = None,
        network: str = "",
        loaders: Loaders | None = None,
        requeue_signal: int | None = WARNING_SIGNAL,
    ) -> None:
        """Lock the run. `network` is the prefix of the weights to release."""
        extras = Extras(TrainingState(model, ema, network), extra)
        target = run if isinstance(run, Target) else RunSpec(run or "").target(options)
        self._context = context = Context(target, adapter, options, extras, loaders, requeue_signal)
        self._state = State.OPEN
        self._saves = Coordinator(context, BestTracker(options, context.ranks.training), Counters())
        self._restore: Restore | None = None
        """From a load that has found a checkpoint, until the next step."""
        self._is_bound = self._has_trained = False
        self._cleanup = [adapter.on_close]

    @property
    def state(self) -> State:
        """Which calls are allowed now."""
        return self._state

    @property
    def status(self) -> Status:
        """How the run stands now."""
        lease, ranks, saver, tracker = self._context.lease, self._context.ranks, self._saves.saver, self._saves.tracker
        newest = saver.save.summary if saver.save else lease.parent
        return Status(
            *(lease.store, ranks.rank, ranks.size, lease.parent, saver.last or lease.parent),
            *(newest.step if newest else 0, tracker.monitor, tracker.scored, saver.best, saver.best_path),
            self._context.signals.received,
        )

    @property
    def best_pending(self) -> bool:
        """Whether the monitored metric has been reported since the last boundary."""
        return self._saves.tracker.pending

    @property
    def declared_finished(self) -> bool:
        """Whether `declare_finished` was called, now or before the checkpoint was saved."""
        return self._context.completion.is_declared

    @property
    def updates(self) -> int:
        """How often any optimizer has begun a step in this process."""
        return self._context.state.updates

    @property
    def weights(self) -> Weights:
        """The model's, under names that carry no wrapper's prefix."""
        return self._context.state.weights

    @property
    def loaders(self) -> Loaders:
        """The state of every loader, and of the generators around them."""
        return self._context.loaders

    @property
    def user_state(self) -> dict[str, Any]:
        """The script's own values. They are saved if `extra` was given."""
        return self._context.extras.values

    def set_user_state(self, values: dict[str, Any]) -> None:
        """Put another dict in the place of `user_state`."""
        self._context.extras.values = values

    def require(self, call: str, *states: State) -> None:
        """Raise unless in one of `states`. An adapter uses this to have its own methods named in the error."""
        if self._state not in states:
            state, where = self._state, self._context.lease.store
            raise StateError(f"{call}() is not allowed in the state {state.name} of {where}: {state.value}.")

    def bind(
        self, optimizers: Optimizers, *, schedulers: list[Any] | None = None, wrapper: Any = None, **configs: Any
    ) -> None:
        """Hand over the optimizers, before or after `load`. A resume also compares each of the `configs`.

        `schedulers` take the place of those that were made first. `wrapper` is the DDP around the model.
        """
        self.require("bind", State.OPEN, State.LOADED)
        context, state = self._context, self._context.state
        state.schedules, state.scaler = optimizers._schedules, optimizers.scaler
        state.data_parallel = state.model if wrapper is None else wrapper
        state.schedulers = optimizers.schedulers if schedulers is None else schedulers
        state.watch(optimizers._tracked, _weakly(self._before_update))
        context.check.describe(state, **configs)
        context.extras.watch_optimizers()
        self._is_bound = True
        if self._restore:
            with self._overwriting(then=State.LOADED):
                self._restore.apply(eager=False)
        elif self._state is State.OPEN and context.lease.generation == 1:
            context.capture.watch_for_divergence(None)  # the script may save without a load, when it has diverged

    def rebind(self, optimizers: list[Any], schedulers: list[Any], *, repeats: bool = False) -> None:
        """Training has replaced some of them. If a resume `repeats` that for the schedulers, it is no change."""
        state, check = self._context.state, self._context.check
        if [tracked.optimizer for tracked in state.optimizers] != optimizers:
            state.watch(list(map(TrackedOptimizer, optimizers)), _weakly(self._before_update))
            state.has_replaced_optimizers = True
            check.note_classes(settings.describe(state.optimizers))
        if state.schedulers != schedulers and not repeats:
            check.note_classes(settings.as_text(Schedules([], schedulers).settings()))
        state.schedulers = schedulers

    def _before_update(self) -> None:
        if self._saves.tracker.pending:
            self._saves.save_best(within_a_step=True)

    def set_length(self, epochs: int | None, steps: int | None = None) -> None:
        """Say how long training is to be, which decides what a changed schedule or a finished run means."""
        completion = self._context.completion
        self._context.check.set_limits(epochs, steps)
        if completion.length is None and self._is_bound and (restore := self._unmoved()):
            restore.follow_length()
        completion.length, completion.is_declared, self._saves.ended = (epochs, steps), False, None

    def load(self, which: str | int | None = None, *, eager: bool = False) -> Checkpoint | None:
        """Choose a checkpoint, verify it and put it in place. Returns None on a fresh run. `start` must follow.

        With `eager`, gradients, data and random state are set at once too, for a loop that may never call `arrive`.
        """
        self.require("load", State.OPEN, State.LOADED, State.BROKEN, *_STARTED)
        context, before, request = self._context, self._state, ResumeRequest.of_restore(which)
        if is_rollback := context.lease.begun:
            self._has_trained |= self._unmoved() is None
            context.ranks.meet()
            if which == "best" and before is State.TRAINING:
                self._saves.save_best()
            context.ranks.training.together(self._saves.saver.drain)
            self._saves.release_guards()
            if which in (None, "last") and not (self.status.last or context.adapter.counters() != Counters()):
                return None
        restore = Restore(context, is_bound=self._is_bound, is_rollback=is_rollback)
        try:
            with collector_paused(), self._overwriting(then=State.LOADED):
                self._restore = restore if restore.read(request) else None
                if is_rollback:
                    context.loaders.rewind()
                if self._restore and self._is_bound:
                    restore.apply(eager=eager)
        except BaseException:
            self._state = State.BROKEN if restore.has_written else before
            raise
        return context.lease.parent

    @contextmanager
    def _overwriting(self, *, then: State) -> Iterator[None]:
        self._state = State.BROKEN
        with self._context.state.weights.unchanging():
            yield
        self._state = then

    def _unmoved(self) -> Restore | None:
        """The restore, for as long as the loop is at the checkpoint."""
        restore = self._restore
        return restore if restore and self._context.adapter.counters()[:2] == restore.at[:2] else None

    def note_data(self, data: Mapping[str, Any]) -> None:
        """Name the loaders or datasets that this start trains on, so that the next trial can be told from a rerun."""
        self._context.check.trial.note_data(data)

    def check_trial(self, data: Mapping[str, Any], *, idle: bool = False) -> None:
        """After `load`, refuse a start that would train nothing, unless it is the one that finished the run.

        `data` is as for `note_data`. Give `idle` if the loop will train nothing, whatever its length.
        """
        if (restore := self._unmoved()) and not self._has_trained:
            at, context = restore.at, self._context
            if context.completion.review(restore.loop, at, data, idle=idle) and not context.ranks.rank:
                log.info("The run has already finished, after %d epochs and %d steps.", at.epoch + 1, at.step)

    def start(self) -> None:
        """Take the run over and record the start. From OPEN that needs an unused run."""
        self.require("start", State.OPEN, State.LOADED)
        context, restore, ema = self._context, self._restore, self._context.state.ema
        is_first, is_loaded = not context.lease.begun, self._state is State.LOADED
        context.lease.begin(restored=is_loaded)
        self._saves.close()
        at = context.adapter.counters() if is_loaded else Counters()
        self._saves = Coordinator(context, restore.tracker if restore else self._saves.tracker, at)
        context.capture.start(restore.excused if restore else None, is_loaded=is_loaded)
        if ema:
            ema.before_change, ema.before_update = _weakly(self._saves.wait_for_copy), _weakly(self._before_update)
        if not context.ranks.rank:
            context.check.trial.note_start(context.lease.writer.start.run)
            if restore:
                restore.announce()
        if is_first:
            context.signals.listen()
            context.launcher.begin(context.signals.requeue_on)
            context.loaders.watch()
            if not context.ranks.rank:
                context.extras.warn_of_what_is_missing()
        else:
            context.completion.is_declared = False
            context.ranks.vote([context.signals.received])  # the last votes were on what has been rolled back
        exit_code.at_exit(_weakly(self._at_exit))
        self._state = State.RESUMING if restore and not restore.is_eager else State.TRAINING

    def replay(self) -> None:
        """After an eager load: the loop now runs code that the checkpoint has behind it. Reports are ignored."""
        self.require("replay", *_STARTED)
        self._state = State.RESUMING

    def keep_edits(self) -> None:
        """After a rollback, let the optimizers' settings, the schedulers and `user_state` outlast the replay."""
        if self._restore:
            self._restore.keep_edits()

    def undo(self) -> None:
        """End a replay that did not lead to the checkpoint's position, and put everything back as `load` left it."""
        self.require("undo", State.RESUMING)
        with self._overwriting(then=State.TRAINING):
            self._context.loaders.rewind()
            if self._restore:
                self._restore.undo(is_back=False)

    def arrive(self, *, replayed: bool = False) -> None:
        """The loop is back at the checkpoint's position. If it has `replayed` code, what that changed is undone."""
        self.require("arrive", *_STARTED)
        with self._overwriting(then=State.TRAINING):
            if self._restore:
                self._restore.arrive(replayed=replayed)
        self._saves.stashed_weights = None

    def track(self, loader: Any) -> ResumableLoader:
        """Wrap any iterable of batches, so that its position can be saved and returned to."""
        if is_ordinary(loader):
            self._context.extras.iterated.add(id(loader))
        return ResumableLoader(loader, self._context.loaders, self._context.ranks.size)

    def _training(self, call: str) -> Counters:
        if self._state is not State.TRAINING:
            self.require(call)
        at, restore = self._context.adapter.counters(), self._restore
        if restore and at.step != restore.at.step:
            if not restore.has_arrived:  # the loop drives itself
                self._context.loaders.check_iterators(restore.loop.get("open_iterators", []))
            self._restore = None
        return at

    def report(self, metrics: Mapping[str, Any], *, within_epoch: bool = False, hold: bool = True) -> None:
        """Score the weights that the model holds now. Without `hold`, a save must follow before they change."""
        if self._state is not State.RESUMING:
            step = self._training("report").step
            report_live_model(self._context, self._saves, step, metrics, within_epoch=within_epoch, hold=hold)
            if "loss" in metrics:
                self.note_loss(as_number("loss", metrics["loss"]))

    def report_for(self, weights: WeightSet, metrics: Mapping[str, Any], *, validation: bool) -> None:
        """Like `report`, for a framework that knows which weights were scored, and calls `hold_scored` itself."""
        tracker = self._saves.tracker
        tracker.report(self._training("report_for").step, metrics, weights, validation=validation)
        if validation:  # one rank alone may have the metric
            tracker.pending = self._context.ranks.training.agree(tracker.pending, any)

    def hold_scored(self) -> None:
        """Copy the parameters that are being scored, in case the script swaps others in before the save."""
        self._context.capture.scored.hold(self._context.adapter.counters().step, "live", with_buffers=False)

    def note_loss(self, loss: Any) -> None:
        """The training loss to store with the next checkpoint: a number, or a tensor that nothing will change."""
        self._context.state.loss = loss

    def step_end(self, *, last_of_epoch: bool = False) -> None:
        """A boundary after an optimizer step. On an epoch's last batch, a due save and a stop wait for `epoch_end`."""
        step, saves = self._training("step_end").step, self._saves
        due = saves.policy.count_steps(step) and not last_of_epoch
        best = saves.update_best(within_epoch=True) if saves.tracker.pending else None
        if saves.boundary(step, best, due=due, may_wait=last_of_epoch):
            self._stop()
        if not self._context.capture.is_warm:
            self._context.loaders.script.look_again()
            self._context.capture.warm()

    def epoch_end(self, *, final: bool = False) -> None:
        """A boundary after an epoch, which the counters already show as ended. The `final` one is always saved."""
        at, saves = self._training("epoch_end"), self._saves
        due = saves.policy.count_epoch(at, final=final)
        if saves.boundary(at.step, saves.update_best(), due=due, must=final):
            self._stop()
        saves.require_monitor()

    def stop_if_signalled(self) -> None:
        """A boundary for stops alone, before something slow such as a validation. It waits for every rank."""
        self._training("stop_if_signalled")
        self._stop_if_signalled(None)

    def _stop_if_signalled(self, best: Best | None) -> None:
        self._context.launcher.lap(self._saves.saver.seconds)
        if signal := self._context.ranks.training.agree(self._context.signals.received, max):
            self._saves.save_for_signal(signal, best)
            self._stop()

    def _stop(self) -> None:
        self._saves.ended = Ending.SIGNAL
        self.close()

    def hear_signals(self, hear: bool) -> None:
        """`start` turns this on. While it is off, as after the loop, a stop signal acts as it would without us."""
        (self._context.signals.listen if hear else self._context.signals.stop_listening)()

    def save(self, *, may_stop: bool = True) -> None:
        """Save now. If it `may_stop`, a stop signal is acted on too."""
        self._training("save")
        self._saves.stashed_weights, best = None, self._saves.update_best()
        if may_stop:
            self._stop_if_signalled(best)
        self._saves.save_on_request(best)

    def save_best(self) -> None:
        """Save now if a report has earned a new best, for a loop that has no boundary before the weights change."""
        self._training("save_best")
        self._saves.save_best()

    def save_final(self, weights: Mapping[str, Any]) -> None:
        """Save the weights that training is about to end with, and that nothing has scored, as those to release."""
        self._saves.tracker.withdraw()
        self._context.capture.scored.hold_final(self._training("save_final").step, weights)
        self._saves.save(Reason.END)
        self._saves.wait()

    def load_final(self) -> None:
        """Give the model the weights of `save_final`, if the run has ended with such."""
        if (last := self.status.last) and last.manifest.weights == "final":
            self._context.state.initialise(open_checkpoint(last))

    def stash(self, *, weights_only: bool = False) -> None:
        """Until the next step, saves store the state as it is now. Stashed weights alone count only for `flush`."""
        context, saves, budget = self._context, self._saves, self._context.options.max_staging_bytes
        if not weights_only:
            saves.stash, saves.policy.has_changed = Stash.of_all(context.tree(), saves.progress, budget), True
        elif saves.stashed_weights is None or saves.stashed_weights.progress != saves.progress:
            modules = {key: item.state_dict() for key, item in context.extras.modules.items()}
            saves.stashed_weights = Stash(context.state.tree() | Tree(extra=modules), saves.progress, budget, ["extra"])

    def drop_stash(self, *, weights_only: bool = False) -> None:
        """Let saves store the live state again."""
        self._saves.stashed_weights = None
        self._saves.stash = self._saves.stash if weights_only else None

    def watch_loads(self, listener: Callable[[bool], None]) -> None:
        """Call a method before the script loads weights into a saved module. Its argument: if by `load_weights`."""
        load_hooks.listen([self._context.state.model, *self._context.extras.modules.values()], listener)
        self._cleanup.append(partial(load_hooks.stop_listening, listener))

    def wait(self) -> None:
        """Return once everything saved is durable, or raise."""
        if self._state is State.TRAINING:
            self._saves.wait()

    def flush(self) -> None:
        """Save what is unsaved, and wait."""
        context, saves, ema = self._context, self._saves, self._context.state.ema
        if self._state is not State.TRAINING:
            return
        if isinstance(ema, ForeignEMA):
            saves.policy.has_changed |= context.ranks.training.agree(ema.take_calibration(), any)
        stash, saves.stash = saves.stash, saves.stash or saves.stashed_weights
        try:
            saves.flush(Reason.END)
        finally:
            saves.stash = stash

    def require_monitor(self, *, final: bool = False) -> None:
        """Raise if a validation, or at the `final` call any report, has gone by without the monitored metric."""
        self._saves.require_monitor(final=final)

    def require_result(self, *, closing: bool = False) -> None:
        """After `flush`, raise if the run has diverged, or if this start has trained nothing and is another trial."""
        if self._unmoved() and not self._has_trained:
            self._context.completion.confirm()
        self._saves.require_sound(unless_asked_for=closing)

    def declare_finished(self) -> None:
        """The script stops early. From the next save on, a new start trains nothing until the length changes."""
        completion, restore = self._context.completion, self._unmoved()
        if restore and restore.loop.get("finished") and not self._has_trained:
            completion.confirm(is_finished=True)
        elif not completion.is_declared and self._saves.ended != Ending.FINISHED:
            self._saves.policy.has_changed = True
        completion.is_declared = True

    def finish(self, reason: Ending = Ending.FINISHED) -> None:
        """Training is over: save what is unsaved, wait, and record why. A run that has diverged raises."""
        self.require("finish", *_STARTED)
        self.flush()
        self._saves.require_sound()
        self._saves.ended = reason
        if reason == Ending.FINISHED:  # a script that never closes its manager may go on to its next trial
            self._saves.record_end(reason)

    def new_commits(self) -> Iterator[Event]:
        """The saves that have become durable since the last call, for loggers."""
        while self._saves.saver.commits:
            yield self._saves.saver.commits.popleft()[1]

    def publish(self, destination: Location | None = None, **options: Any) -> str:
        """Release the best committed weights, as `ckptmgr.publish` does."""
        options.setdefault("storage_options", self._context.options.storage_options)
        action = partial(publish, self._context.lease.store.url, destination, **options)
        return action() if self._state is State.CLOSED else self._context.ranks.training.lead(action)

    def _at_exit(self) -> None:
        if self._state is State.TRAINING:
            self._context.adapter.on_exit()

    def close(self, *, failed: bool = False) -> None:
        """Finish the save in flight and let go of the run. After a stop signal, exit, unless training has `failed`."""
        context, saves = self._context, self._saves
        if self._state is State.CLOSED:
            return
        before, self._state, self._restore = self._state, State.CLOSED, None
        with ExitStack() as cleanup:
            for part in (context.ranks, context.lease, context.state, context.capture, saves, context.extras):
                cleanup.callback(part.close)
            for action in (*self._cleanup, context.loaders.unwatch, context.signals.stop_listening):
                cleanup.callback(action)
            if failed or before is State.BROKEN:
                saves.end_after_failure()
            else:
                saves.end(may_save=before is State.TRAINING)


def _weakly(method: Callable[[], None]) -> Callable[[], None]:
    """An optimizer or an exit hook must not keep a dropped manager, and so its lock, alive."""
    owner, function = weakref.ref(method.__self__), method.__func__  # type: ignore[attr-defined]
    return lambda: function(alive) if (alive := owner()) else None
