"""Where a plain loop is in its epochs and batches, and the way back there.

A loop cannot be entered in the middle. On a resume within an epoch, the code before its batches runs again from the
random state that it had, passes that were complete give nothing, and the saved state is then put back once more.
"""

import math
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from operator import is_
from typing import Any

import torch
from torch import nn
from torch.amp import GradScaler

from ckptmgr.adapters.loop.early_exit import EarlyExit
from ckptmgr.adapters.loop.variables import named_data
from ckptmgr.core import Adapter, Checkpointer, Counters, Optimizers, Options, ResumableLoader, State
from ckptmgr.interop.source import Tree
from ckptmgr.log import log
from ckptmgr.run import Checkpoint
from ckptmgr.storage import Location


@dataclass
class _Epoch:
    number: int
    origin: dict[str, Any]
    group_counts: list[int]
    first_step: int
    passes: int = 0
    """How many calls of `batches` came before `loader`, or have ended if there is none."""
    loader: ResumableLoader | None = None
    """The pass in progress, or the one that was left by `break`."""
    in_pass: bool = False
    step_at_fetch: int | None = None
    """Set from when a batch is handed out until the loop asks for the next."""
    scalers_at_fetch: list[object] = field(default_factory=list)
    is_cut: bool = False
    """Whether training has ended before the last batch."""
    is_abandoned: bool = False
    """Whether the script has rolled back in it."""
    has_kept_edits: bool = False

    def close_pass(self) -> None:
        if self.loader is not None:
            self.loader.finish()
            self.loader, self.passes = None, self.passes + 1


class Epochs(Adapter):
    def __init__(
        self,
        run: Location,
        model: nn.Module,
        options: Options,
        optimizers: Optimizers,
        ema: Any,
        extra: Mapping[str, Any],
    ) -> None:
        self._model, self._options, self._optimizers = model, options, optimizers
        self.has_boundaries = False
        """Whether the loop has shown that it will come to points where a save can be made."""
        self.variables: dict[str, Any] = {}
        """The script's, until its first pass has shown which of them is the data."""
        self._offset, self._last_epoch, self._batches = 0, -1, 0
        self._current: _Epoch | None = None
        self._restored: tuple[dict[str, Any], Counters] | None = None
        """Until the loop is back there."""
        self._passes_per_epoch = 1
        self._max_steps: int | None = None
        self._counted_by_epochs = self._passed_a_loop = self._is_advised = False
        self.core = Checkpointer(run, self, model, options, ema=ema, extra=extra)
        self._scalers = [item for item in (optimizers.scaler, *extra.values()) if isinstance(item, GradScaler)]
        self._early_exit = EarlyExit(self.core, self.flush)
        self.core.bind(optimizers)
        self.core.watch_loads(self._before_loading)

    @property
    def step(self) -> int:
        return self._offset + self._optimizers.steps

    def counters(self) -> Counters:
        return Counters(self._offset + self._optimizers.steps, self._last_epoch, self._batches)

    def save_state(self, tree: Tree) -> Tree:
        epoch, loop, stored = self._current, tree["loop"], self._stored_loop()
        loop["passes_per_epoch"] = self._passes_per_epoch
        if stored and "epoch" in stored:
            loop["epoch"] = stored["epoch"]
        elif epoch and epoch.number > self._last_epoch and (epoch.loader is not None or self.step > epoch.first_step):
            # A batch that was handed out, and has left neither a step nor a gradient, is still to be trained on.
            unused = (
                self._optimizers.counts_steps
                and self.step == epoch.step_at_fetch
                and not any(loop["gradients"])
                and all(map(is_, self._scaler_marks(), epoch.scalers_at_fetch, strict=True))
            )
            loop["epoch"] = {
                "origin": epoch.origin,
                "group_counts": epoch.group_counts,
                "passes": epoch.passes,
                "cursor": None if epoch.loader is None else epoch.loader.position(without_last=unused),
            }
        return tree

    def load_state(self, loop: dict[str, Any], at: Counters) -> None:
        self._restored, self._passes_per_epoch = (loop, at), loop.get("passes_per_epoch", 1)
        self._offset, self._last_epoch, self._passed_a_loop = at.step - self._optimizers.steps, at.epoch, False
        self._early_exit.forget()

    def group_counts(self, loop: Mapping[str, Any]) -> Sequence[int]:
        counts: Sequence[int] = loop.get("epoch", {}).get("group_counts", ())
        return counts

    def on_exit(self) -> None:
        if self.has_boundaries:
            in_a_batch = bool(self._current and self._current.step_at_fetch is not None)
            self._early_exit.finish_at_exit(self.step, in_a_batch=in_a_batch)

    def on_close(self) -> None:
        self._early_exit.forget()
        # A loader that is left to the garbage collector waits five seconds for each of its workers.
        self._current, self.variables = None, {}

    def _stored_loop(self) -> dict[str, Any] | None:
        """That of the checkpoint which the loop has yet to return to. One that drives itself never does."""
        if self._restored and not self._current and self.step != self._restored[1].step:
            self._restored = None
        return self._restored[0] if self._restored else None

    def _scaler_marks(self) -> list[object]:
        """Other objects after each update of a `GradScaler`, also of one that skipped the step."""
        return [vars(item).get("_per_optimizer_states") for item in self._scalers]

    @property
    def _in_a_batch(self) -> bool:
        return bool(self._current and self._current.in_pass)

    @property
    def is_training(self) -> bool:
        """Whether the script is inside `epochs` or `batches`."""
        return (self._counted_by_epochs or self._in_a_batch) and not self._early_exit.has_left

    @property
    def _batches_are_done(self) -> bool:
        """Whether the epoch has had as many whole passes as the one before."""
        epoch = self._current
        return bool(epoch and epoch.loader is None and epoch.passes >= max(self._passes_per_epoch, 1))

    def _count_epoch_if_done(self, *, leaving: bool = False) -> None:
        """A save after an epoch's last batches stands for the whole epoch, and so does one on `leaving` its loop."""
        if (epoch := self._current) and not (epoch.is_cut or epoch.is_abandoned):
            left = leaving and epoch.loader is None and (epoch.passes or self.step > epoch.first_step)
            if self._batches_are_done or left:
                self._last_epoch = max(self._last_epoch, epoch.number)

    def restore(self, which: str | int | None, data: Mapping[str, Any] | None = None) -> Checkpoint | None:
        core, epoch, step, is_training = self.core, self._current, self.step, self.is_training
        if which == "best":  # a new best is saved first
            self._count_epoch_if_done()
        found = core.load(which, eager=True)
        if core.state is not State.LOADED:
            return found
        if data is not None:
            core.check_trial(data)
        core.start()
        if not is_training:
            self._current, self._counted_by_epochs, self._max_steps = None, False, None
        elif epoch:
            is_untouched = (epoch.loader, epoch.passes, epoch.first_step) == (None, 0, step)
            if is_untouched and epoch.number == self._last_epoch + 1:
                self._start(epoch.number)
            else:
                epoch.is_abandoned, epoch.has_kept_edits = True, False
                core.replay()
        return found

    def _keep_edits(self, epoch: _Epoch) -> None:
        """What follows a rollback up to here is the script's answer to it. The rest of the epoch is not."""
        if not epoch.has_kept_edits and self.core.state is State.RESUMING:
            epoch.has_kept_edits = True
            self.core.keep_edits()

    def _leave_abandoned(self, epoch: _Epoch) -> None:
        self._keep_edits(epoch)
        self._current = None
        if self._restored and self.core.state is State.RESUMING:
            self.core.undo()
            self._offset = self._restored[1].step - self._optimizers.steps

    def report(self, metrics: Mapping[str, Any]) -> None:
        if self.is_training:  # then what was loaded is what the loop goes on with
            self.core.drop_stash(weights_only=True)
        self.core.report(metrics, within_epoch=self._in_a_batch or not self._current)
        # Nothing would tell us before the weights change.
        if self.core.best_pending and (
            not self.has_boundaries or (self._in_a_batch and not self._optimizers.counts_steps)
        ):
            self.core.save_best()

    def save(self, step: int | None, epoch: int | None, metrics: Mapping[str, Any] | None) -> None:
        self._offset += 0 if step is None else step - self.step
        self._last_epoch = self._last_epoch if epoch is None else epoch
        if metrics is not None:
            self.core.report(metrics, within_epoch=self._in_a_batch or not self._current, hold=bool(self._current))
        self._count_epoch_if_done()
        # A boundary that is about to come is the better place to stop.
        self.core.save(may_stop=not (self._in_a_batch or self._batches_are_done))

    def mark_step(self) -> None:
        if self._in_a_batch:  # the end of the batch is the boundary
            return
        self._offset += not self._optimizers.counts_steps
        self.has_boundaries = self._is_advised = True
        if not self._counted_by_epochs:
            self._early_exit.keep_alive()
        self._count_epoch_if_done()
        self.core.step_end()

    def flush(self) -> None:
        """Save what a loop has left unsaved, by `break` or by ending between two saves."""
        if self.has_boundaries and self.core.state is State.TRAINING:
            self._count_epoch_if_done(leaving=True)
            self.core.flush()
        else:
            self.core.wait()

    def _before_loading(self, by_load_weights: bool) -> None:
        """Weights that are loaded after a loop, as for a final test, are no part of the training."""
        if self.core.state is State.TRAINING and self.has_boundaries and not self._in_a_batch:
            # A save takes every rank, and often one alone loads. A loop that drives itself may load at every step.
            is_after = self._early_exit.has_left or (by_load_weights and not self._counted_by_epochs)
            if is_after and self.core.status.world_size == 1:
                self.flush()
            self._early_exit.stash_weights()

    def epochs(self, count: int | None, max_steps: int | None) -> Iterator[int]:
        core, self._max_steps = self.core, max_steps

        def is_done() -> bool:
            return core.declared_finished or self.counters().reaches(count, max_steps)

        core.hear_signals(True)
        if (stored := self._stored_loop()) is not None and is_done():
            if "epoch" not in stored and (count == self._last_epoch + 1 or self.step == max_steps):
                self._arrive(replayed=self._passed_a_loop)
            else:  # what follows this loop ran before the checkpoint was saved
                self._passed_a_loop = True
        while not is_done():
            self._counted_by_epochs = True
            self._start(number := self._last_epoch + 1)
            try:
                yield number
            except GeneratorExit:
                if self._current and self._current.is_abandoned:
                    self._leave_abandoned(self._current)
                self._early_exit.note()
                raise
            if not self._end(count):
                break
        self._counted_by_epochs, self._max_steps = False, None
        core.require_monitor(final=True)
        core.finish()
        core.hear_signals(False)

    def _start(self, number: int) -> None:
        core, stored = self.core, self._stored_loop()
        self.has_boundaries = True
        self._early_exit.forget()
        core.drop_stash()
        if stored is not None:
            position = stored.get("epoch")
            core.keep_edits()
            if position and (position["cursor"] or position["passes"]):
                core.replay()
                core.loaders.return_to(position["origin"])
            else:
                if position and not core.status.rank:
                    log.warning("Not bit for bit: epoch %d starts again, as it did not use ckpt.batches().", number)
                self._arrive(replayed=self._passed_a_loop)
            core.loaders.note_existing()
        self._current = _Epoch(number, core.loaders.rng_snapshot(), self._optimizers.group_counts, self.step)

    def _arrive(self, *, replayed: bool) -> None:
        """What the script has changed since the restore, such as a rate, is meant, unless it was `replayed`."""
        assert self._restored
        (stored, at), self._restored = self._restored, None
        self.core.arrive(replayed=replayed and bool(stored))
        self._offset = at.step - self._optimizers.steps

    def _end(self, count: int | None = None) -> bool:
        """Returns False if training has ended within the epoch."""
        core, epoch = self.core, self._current
        core.require("epochs", State.TRAINING, State.RESUMING)
        assert epoch
        if epoch.is_abandoned:
            self._leave_abandoned(epoch)
            return True
        if self._restored:
            self._arrive(replayed=True)
        epoch.close_pass()
        self._current, self.variables = None, {}
        if epoch.is_cut:
            core.drop_stash(weights_only=True)
            core.flush()
            return False
        if self._options.every_steps and self.step > epoch.first_step and not self._is_advised:
            self._is_advised = True
            log.warning("every_steps has no effect here: take the batches from ckpt.batches(), or call maybe_save().")
        self._passes_per_epoch, self._last_epoch = epoch.passes, epoch.number
        core.epoch_end(final=core.declared_finished or self.counters().reaches(count, self._max_steps))
        return True

    def _cut_short(self, epoch: _Epoch) -> None:
        """`max_steps` ends the epoch here. The rest of its code is no part of a run that is later given more steps."""
        if not epoch.is_cut:
            self.core.stash()
            epoch.is_cut = True

    def batches(self, loader: Any) -> Iterator[tuple[int, Any]]:
        if self._in_a_batch:  # a validation within the pass
            yield from enumerate(loader)
            return
        if not self._counted_by_epochs:  # then an epoch lasts until the next pass, and takes in its validation
            if self._current:
                self._end()
            self.core.hear_signals(True)
            self._start(self._last_epoch + 1)
            self._early_exit.keep_alive()
        epoch = self._current
        assert epoch
        if not (epoch.is_cut or epoch.is_abandoned):
            epoch.close_pass()
            if self._restored and epoch.passes < self._restored[0]["epoch"]["passes"]:
                epoch.passes += 1
                return
        if epoch.is_cut or epoch.is_abandoned or self.counters().reaches(None, self._max_steps):
            if not (torch.is_grad_enabled() and self._model.training):  # a validation
                yield from enumerate(loader)
            elif not epoch.is_abandoned:
                self._cut_short(epoch)
            return
        bar = loader if type(loader).__module__.startswith("tqdm") else None
        loader = loader if bar is None else bar.iterable
        self.core.note_data(named_data(self.variables, loader))
        resumable = epoch.loader = self._open(loader)
        batches: Any = resumable.remaining()
        if bar is not None:
            bar.iterable, bar.n, bar.last_print_n, batches = batches, resumable.batches, resumable.batches, bar
        epoch.in_pass, self.variables = True, {}
        try:
            is_whole = yield from self._pass(epoch, resumable, batches)
        except GeneratorExit:
            if not self._counted_by_epochs:
                self._early_exit.note(for_good=False)
            raise
        finally:
            epoch.in_pass = False
            if bar is not None:  # the script may use it again
                bar.iterable = loader
            resumable.release()
            if epoch.is_abandoned:
                (self._keep_edits if self._counted_by_epochs else self._leave_abandoned)(epoch)
        if is_whole:
            epoch.close_pass()

    def _pass(self, epoch: _Epoch, loader: ResumableLoader, batches: Any) -> Generator[tuple[int, Any], None, bool]:
        core, total, limit = self.core, loader.total, math.inf if self._max_steps is None else self._max_steps
        step = self.step
        for batch in batches:
            self._batches += 1
            epoch.step_at_fetch = before = step
            if self._scalers:
                epoch.scalers_at_fetch = self._scaler_marks()
            yield loader.batches - 1, batch
            if epoch.is_abandoned:
                return False
            self._offset += not self._optimizers.counts_steps
            step, epoch.step_at_fetch = self.step, None
            if step != before:
                if loader.batches != total and (step >= limit or core.declared_finished):
                    self._cut_short(epoch)
                    return False
                self._is_advised = True
                core.step_end(last_of_epoch=loader.batches == total)
        return True

    def _open(self, loader: Any) -> ResumableLoader:
        resumable, stored = self.core.track(loader), self._stored_loop()
        position = stored["epoch"]["cursor"] if stored else None
        if position:
            resumable.resume(position)
        if stored:
            self._arrive(replayed=True)
        return resumable if position else iter(resumable)
