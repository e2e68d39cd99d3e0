"""`CheckpointManager`, for training loops of your own."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from types import TracebackType
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ckptmgr.adapters.loop.early_exit import EarlyExit, settle_earlier_managers
from ckptmgr.adapters.loop.epochs import Epochs
from ckptmgr.adapters.loop.finishing import Finishing
from ckptmgr.adapters.loop.objects import Objects
from ckptmgr.adapters.loop.variables import Variables
from ckptmgr.config import read_config
from ckptmgr.core import exit_code
from ckptmgr.core.checkpointer import Checkpointer, join_ranks
from ckptmgr.core.spec import RunSpec
from ckptmgr.core.state import TrainingState
from ckptmgr.engine import load_hooks
from ckptmgr.engine.memory import collector_paused
from ckptmgr.engine.weights import unwrapped
from ckptmgr.errors import OptionError
from ckptmgr.interop.source import Tree
from ckptmgr.options import Options
from ckptmgr.run import Checkpoint
from ckptmgr.run.records import Ending, Reason, WeightSet
from ckptmgr.schema import checked_metadata
from ckptmgr.storage import Location
from ckptmgr.training import extra as extras
from ckptmgr.training.ema import EMA
from ckptmgr.training.foreign_ema import ForeignEMA, averaged_model
from ckptmgr.training.loaders import Loaders
from ckptmgr.training.optimizers import TrackedOptimizer
from ckptmgr.training.resumable_loader import is_stateful
from ckptmgr.training.schedules import Schedules


class CheckpointManager:
    """Saves and restores the objects that it is given. docs/loops.md shows how, and docs/options.md lists `options`."""

    def __init__(
        self,
        directory: Location,
        *,
        model: nn.Module,
        optimizer: Any = None,
        scheduler: Any = None,
        scaler: Any = None,
        ema: Any = None,
        extra: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        Options.check_names(options)
        parsed = Options(**options)
        metadata = checked_metadata(parsed.metadata)
        extra = {} if extra is None else extra
        extras.check_kinds(extra)
        state = _training_state(model, optimizer, scheduler, scaler, ema)
        state.extra = extra
        settle_earlier_managers()
        spec = RunSpec(directory or "")
        target = spec.target(spec.directory(parsed) or "", parsed)
        loaders = Loaders(model=unwrapped(model), extra=extra)
        self._core = core = Checkpointer(target, parsed, metadata, join_ranks(parsed), state, loaders, self._complete)
        before_step = (
            partial(_before_step, core.before_update, state.ema)
            if isinstance(state.ema, ForeignEMA)
            else core.before_update
        )
        state.optimizers = [TrackedOptimizer(item, before_step) for item in _with_bases(optimizer)]
        state.schedules = Schedules(state.optimizers, state.schedulers)
        core.resume_check.describe(state)
        self._objects = Objects(core, extra)
        self._early_exit = EarlyExit(core, self._flush)
        self._epochs = Epochs(core, self._objects, self._early_exit)
        self._finishing = Finishing(core, self._objects, self._epochs)
        self._begun = False
        core.note_untrained()
        load_hooks.listen(
            [model, *(item for item in extra.values() if isinstance(item, nn.Module))], self._before_loading
        )
        core.on_close.append(partial(load_hooks.stop_listening, self._before_loading))
        at_exit = weakref.WeakMethod(self._flush_at_exit)
        exit_code.at_exit(lambda: (at_exit() or (lambda: None))())

    @classmethod
    def from_config(cls, config: Any, *overrides: str, **arguments: Any) -> CheckpointManager:
        """From a YAML file, a dict or a DictConfig, with overrides such as `"keep_last=5"`."""
        arguments = {**read_config(config, overrides), **arguments}
        if not arguments.get("directory"):
            raise OptionError("The config names no directory. Add one to it, or give directory=.")
        return cls(**arguments)

    def __enter__(self) -> CheckpointManager:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
        else:
            self._core.close(failed=True)

    @property
    def directory(self) -> str:
        return self._core.lease.store.url

    @property
    def step(self) -> int:
        """Optimizer steps so far."""
        return self._objects.step

    @property
    def state(self) -> dict[str, Any]:
        """Yours to fill with plain values and tensors. It is saved and restored."""
        return self._objects.own

    @state.setter
    def state(self, state: dict[str, Any]) -> None:
        self._objects.own = state

    def restore(self) -> Checkpoint | None:
        """Put everything back as the run left it. Returns the checkpoint, or None on a fresh run."""
        return self._restore(lambda: None)

    def _restore(self, check: Callable[[], None]) -> Checkpoint | None:
        """`check` may refuse the start before the run has a record of it."""
        self._epochs.up_to_date()
        if not self._begun:
            with collector_paused(), self._core.state.weights.unchanging():
                self._finishing.restored = restored = self._objects.restore()
                self._epochs.resume(restored)
                check()
                self._running()
        return self._core.lease.parent

    def _running(self) -> Checkpointer:
        core = self._epochs.up_to_date()
        if not self._begun:
            core.begin()
            if not core.ranks.rank:
                self._objects.warn_of_what_is_missing()
            self._begun = True
        return core

    def _complete(self, tree: Tree) -> Tree:
        self._objects.complete(tree)
        self._epochs.complete(tree)
        return tree

    def epochs(self, n: int | None, max_steps: int | None = None) -> Iterator[int]:
        """Restore, and then give the epochs from where the run stopped, until there are `n` or `max_steps` are made."""
        if n is not None or max_steps is None:
            _require_whole("The number of epochs", n, 0)
        if max_steps is not None:
            _require_whole("max_steps", max_steps, 0)
        self._core.resume_check.set_limits(n, max_steps)
        self._epochs.variables = Variables()
        if self._begun:
            self._finishing.take_up_limits(n, max_steps)
        self._restore(partial(self._finishing.take_up_limits, n, max_steps))
        return self._epochs.epochs(n, max_steps)

    def finish(self) -> None:
        """Mark the run as finished, as after early stopping. A loop ends at its next boundary."""
        self._running()
        self._finishing.declare()
        if not self._epochs.is_running or self._early_exit.has_left:
            self._conclude()

    def batches[Batch](self, loader: Iterable[Batch]) -> Iterator[tuple[int, Batch]]:
        """`enumerate(loader)`, from where the run stopped. There is a boundary after each batch that made a step."""
        self.restore()
        return self._epochs.batches(loader)

    def report(self, metrics: Mapping[str, Any]) -> None:
        """Score the weights that the model holds now: the average inside `ema.applied()`, otherwise its own."""
        epochs = self._epochs
        if epochs.replaying:
            return
        core = self._running()
        if epochs.is_running and not self._early_exit.has_left:  # then what was loaded is what the loop goes on with
            self._early_exit.stash = None
        self._hold(metrics, self._report(metrics))
        # Nothing would tell us before the weights change.
        if core.scores.pending and (
            not epochs.has_boundaries or (epochs.in_a_batch and not self._objects.counts_steps)
        ):
            core.save_best()

    def _report(self, metrics: Mapping[str, Any]) -> WeightSet:
        core, ema = self._core, self._core.state.ema
        weights: WeightSet = "ema" if ema and ema.set_aside is not None else "live"
        if isinstance(ema, ForeignEMA) and isinstance(metrics, Mapping):
            monitor = core.scores.monitor or core.options.default_monitor([*core.scores.names, *metrics])
            weights = ema.scored_by(metrics, monitor)
            if monitor and ema.has_namesake(monitor) and core.scores.reassign(core.step, monitor):
                core.capture.scored.hold(core.step, "live")
        core.report(metrics, weights)
        return weights

    def _hold(self, metrics: Mapping[str, Any], weights: WeightSet, *, saving: bool = False) -> None:
        """The script may change them before this step's last save. Our own average tells us before it changes."""
        core, epochs = self._core, self._epochs
        within_epoch = epochs.in_a_batch or not epochs.in_an_epoch
        if weights == "ema" and isinstance(core.state.ema, EMA) and not core.stash:
            return
        if not core.scores.is_worth_a_copy(metrics, weights, within_epoch=within_epoch):
            return
        if saving and not core.stash:
            core.capture.scored.forget_unless(None)
        else:
            core.capture.scored.hold(core.step, weights)

    def save(
        self, step: int | None = None, metrics: Mapping[str, Any] | None = None, *, epoch: int | None = None
    ) -> None:
        """Save now, and return once training may go on. `step` and `epoch` (the last finished one) set the counts."""
        if self._epochs.replaying:
            return
        if step is not None:
            self._objects.step = _require_whole("step", step, 0)
        core = self._running()
        if epoch is not None:
            core.epoch = _require_whole("epoch", epoch, -1)
        if metrics is not None:
            self._hold(metrics, self._report(metrics), saving=not self._epochs.in_an_epoch)
        self._epochs.count_epoch_if_done()
        self._early_exit.stash = None
        # A boundary that is about to come is the better place to stop.
        core.save_now(Reason.REQUEST, may_stop=not (self._epochs.in_a_batch or self._epochs.batches_are_done))

    def maybe_save(self) -> None:
        """Call after an optimizer step: saves if a save is due, and acts on a stop signal."""
        if self._epochs.in_a_batch or self._epochs.replaying:  # the end of the batch is the boundary
            return
        if not self._objects.counts_steps:
            self._objects.step += 1
        core = self._running()
        self._epochs.has_boundaries, self._early_exit.stash = True, None
        if not self._epochs.is_running:
            self._early_exit.keep_alive()
        self._epochs.count_epoch_if_done()
        core.step_boundary()

    def wait(self) -> None:
        """Return once everything saved is durable, or raise."""
        if not self._core.closed:
            self._epochs.up_to_date().wait()

    def _flush(self) -> None:
        """Save what a loop has left unsaved, by `break` or by ending between two saves."""
        core = self._epochs.up_to_date()
        if not self._epochs.has_boundaries or self._epochs.replaying:
            core.wait()
            return
        self._epochs.count_epoch_if_done(leaving=True)
        core.unsaved |= core.saver.save is not None and core.saver.save.summary.step != core.step
        if isinstance(core.state.ema, ForeignEMA):
            core.unsaved |= core.ranks.training.agree(core.state.ema.take_calibration(), any)
        cut, core.stash = core.stash, core.stash or self._early_exit.stash
        try:
            core.flush(Reason.END)
        finally:
            core.stash = cut

    def _conclude(self, *, closing: bool = False) -> None:
        self._finishing.require_same_trial()
        self._flush()
        self._core.require_sound(unless_asked_for=closing)
        if self._core.declared_finished:
            self._core.end(Ending.FINISHED)

    def _flush_at_exit(self) -> None:
        """For a script that has ended without closing the manager."""
        if self._epochs.has_boundaries and not self._core.closed:
            self._epochs.up_to_date()
            self._early_exit.finish_at_exit(in_a_batch=self._epochs.was_left_in_a_batch)

    def _before_loading(self, by_load_weights: bool) -> None:
        """Weights that are loaded after a loop, as for a final test, are no part of the training."""
        epochs, leaving = self._epochs, self._early_exit
        if self._core.closed or not epochs.has_boundaries or epochs.replaying or epochs.in_a_batch:
            return
        # A save takes every rank, and often one alone loads. A loop that drives itself may load at every step.
        if epochs.up_to_date().ranks.size == 1 and (leaving.has_left or (by_load_weights and not epochs.is_running)):
            self._flush()
        leaving.hold_on()

    def publish(self, destination: Location | None = None, **options: Any) -> str:
        """Save what is unsaved, and release the best weights as `ckptmgr.publish` does. Returns where they went."""
        if not self._core.closed:
            self._conclude()
        return self._core.publish(destination, **options)

    def close(self) -> None:
        """Save what is unsaved, wait until it is durable, and let go of the run."""
        if not self._core.closed:
            try:
                self._conclude(closing=True)
            except BaseException:
                self._core.close(failed=True)
                raise
            self._core.close()


def _before_step(before_update: Callable[[], None], ema: ForeignEMA) -> None:
    before_update()
    ema.forget_evaluations()


def _require_whole(name: str, value: Any, least: int) -> int:
    if not hasattr(value, "__index__") or value < least:
        raise OptionError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return int(value)


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _with_bases(optimizer: Any) -> list[Any]:
    """SAM and its kind step through an optimizer of their own, whose state they leave out of theirs."""
    given = _as_list(optimizer)
    bases = [getattr(item, "base_optimizer", None) for item in given]
    return given + [base for base in bases if isinstance(base, Optimizer) and base not in given]


def _training_state(model: nn.Module, optimizer: Any, scheduler: Any, scaler: Any, ema: Any) -> TrainingState:
    if not isinstance(model, nn.Module):
        raise OptionError(f"model must be a torch.nn.Module, not {type(model).__name__}. More modules go in extra.")
    if (inner := averaged_model(ema, model)) is not None:
        ema = ForeignEMA(ema, inner, model)
    elif ema is not None and not (isinstance(ema, EMA) and unwrapped(ema.model) is unwrapped(model)):
        raise OptionError(
            "ema must be a ckptmgr.EMA, an AveragedModel or one of timm's ModelEma classes, and of this model. "
            "Any other average goes in extra."
        )
    for item in _as_list(optimizer):
        if not hasattr(item, "param_groups"):
            raise OptionError(f"optimizer must be a torch optimizer or a list of them, not {type(item).__name__}.")
    for item in [*_as_list(scheduler), *([] if scaler is None else [scaler])]:
        if not is_stateful(item):
            raise OptionError(f"A scheduler or scaler needs state_dict and load_state_dict, unlike {item!r}.")
    state = TrainingState(model, ema)
    state.schedulers, state.scaler = _as_list(scheduler), scaler
    return state
