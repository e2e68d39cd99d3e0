"""Where a plain loop is in its epochs and batches, and the way back there.

A loop cannot be entered in the middle. On a resume within an epoch, the code before its batches runs again from the
random state that it had, passes that were complete give nothing, and the saved state is then put back once more.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import is_
from typing import Any

import torch

from ckptmgr.adapters.loop.early_exit import EarlyExit
from ckptmgr.adapters.loop.objects import Objects, Restored
from ckptmgr.adapters.loop.variables import Variables
from ckptmgr.core.checkpointer import Checkpointer
from ckptmgr.core.stash import Stash
from ckptmgr.errors import CheckpointError
from ckptmgr.interop.source import Tree
from ckptmgr.log import log
from ckptmgr.run.records import Ending, Reason
from ckptmgr.training import rng
from ckptmgr.training.loaders import is_ordinary, length
from ckptmgr.training.resumable_loader import ResumableLoader


@dataclass
class _Epoch:
    number: int
    origin: dict[str, Any]
    group_counts: list[int]
    first_step: int
    passes: int = 0
    """How many calls of `batches` came before `resumable`, or have ended if there is none."""
    resumable: ResumableLoader | None = None
    """The pass in progress, or the one that was left by `break`."""
    in_pass: bool = False
    step_at_fetch: int | None = None
    """Set from when a batch is handed out until the loop asks for the next."""
    scalers_at_fetch: list[object] = field(default_factory=list)

    def close_pass(self) -> None:
        if self.resumable is not None:
            self.resumable.finish()
            self.resumable, self.passes = None, self.passes + 1


class Epochs:
    def __init__(self, core: Checkpointer, objects: Objects, leaving: EarlyExit) -> None:
        self._core, self._objects, self._early_exit = core, objects, leaving
        self.has_boundaries = False
        """Whether the loop has shown that it will come to points where a save can be made."""
        self._current: _Epoch | None = None
        self._restored: Restored | None = None
        self._passes_per_epoch = 1
        self._counted_by_epochs = self._passed_a_loop = self._warned = self._is_cut = False
        self._max_steps: int | None = None
        self.variables: Variables | None = None
        """The script's, until its first pass has shown which of them is the data."""
        core.on_close.append(self._let_go)

    def _let_go(self) -> None:
        """A loader that is left to the garbage collector waits five seconds for each of its workers."""
        self._current = self.variables = None

    def resume(self, restored: Restored | None) -> None:
        self._restored = restored
        self._passes_per_epoch = restored.loop.get("passes_per_epoch", 1) if restored else 1

    def up_to_date(self) -> Checkpointer:
        """The checkpointer, told of the steps made since it was last asked for."""
        core = self._core
        if core.closed:
            raise CheckpointError(f"The manager of {core.lease.store} has been closed.")
        core.step = self._objects.step
        if self._restored and not self._current and core.step != self._restored.source.summary.step:
            core.loaders.check_iterators(self._restored.loop.get("open_iterators", []))
            self._restored = None  # the loop drives itself
        return core

    @property
    def replaying(self) -> bool:
        """Whether the loop is going over what the checkpoint has already counted."""
        return bool(self._restored and self._current)

    @property
    def is_running(self) -> bool:
        return self._counted_by_epochs or self.in_a_batch

    @property
    def in_a_batch(self) -> bool:
        return bool(self._current and self._current.in_pass)

    @property
    def in_an_epoch(self) -> bool:
        return self._current is not None

    @property
    def was_left_in_a_batch(self) -> bool:
        return bool(self._current and self._current.step_at_fetch is not None)

    @property
    def batches_are_done(self) -> bool:
        """Whether the epoch has had as many whole passes as the one before."""
        epoch = self._current
        return bool(epoch and epoch.resumable is None and epoch.passes >= max(self._passes_per_epoch, 1))

    def count_epoch_if_done(self, *, leaving: bool = False) -> None:
        """A save after an epoch's last batches stands for the whole epoch, and so does one on `leaving` its loop."""
        epoch, core = self._current, self._core
        left = leaving and epoch and epoch.resumable is None and (epoch.passes or core.step > epoch.first_step)
        if epoch and (self.batches_are_done or left) and core.epoch < epoch.number and not self._is_cut:
            core.epoch, core.unsaved = epoch.number, True

    def complete(self, tree: Tree) -> None:
        epoch, loop = self._current, tree["loop"]
        loop["passes_per_epoch"] = self._passes_per_epoch
        if self._restored and "epoch" in self._restored.loop:
            loop["epoch"] = self._restored.loop["epoch"]
        elif (
            epoch
            and epoch.number > self._core.epoch
            and (epoch.resumable is not None or self._core.step > epoch.first_step)
        ):
            # A batch that was handed out, and has left neither a step nor a gradient, is still to be trained on.
            unused = (
                self._objects.counts_steps
                and self._core.step == epoch.step_at_fetch
                and not any(loop["gradients"])
                and all(map(is_, self._objects.scaler_marks(), epoch.scalers_at_fetch, strict=True))
            )
            position = None if epoch.resumable is None else epoch.resumable.position(without_last=unused)
            loop["epoch"] = {
                "origin": epoch.origin,
                "group_counts": epoch.group_counts,
                "passes": epoch.passes,
                "cursor": position,
            }

    def is_done(self, count: int | None, max_steps: int | None) -> bool:
        core = self._core
        return core.declared_finished or _reaches(core.epoch + 1, count) or _reaches(self._objects.step, max_steps)

    def epochs(self, count: int | None, max_steps: int | None) -> Iterator[int]:
        core, self._max_steps = self.up_to_date(), max_steps
        core.signals.listen()
        core.end(None)
        if (restored := self._restored) and self.is_done(count, max_steps):
            if not core.ranks.rank:
                log.info("The run has already finished, after %d epochs and %d steps.", core.epoch + 1, core.step)
            if "epoch" not in restored.loop and (count == core.epoch + 1 or core.step == max_steps):
                self._arrive_between_epochs(restored)
            else:  # what follows this loop ran before the checkpoint was saved
                self._passed_a_loop = True
        number = core.epoch + 1
        while not (core.declared_finished or _reaches(number, count) or _reaches(self._objects.step, max_steps)):
            self._counted_by_epochs = True
            self._early_exit.forget()
            self._start(number)
            try:
                yield number
            except GeneratorExit:
                self._early_exit.note(self._objects.step)
                raise
            number += 1
            self._end(final=_reaches(number, count) or _reaches(self._objects.step, max_steps))
        self._counted_by_epochs, self._max_steps = False, None
        core.require_monitor(final=True)
        core.wait()  # a script may end without close(), and must still hear of a failure
        core.require_sound()
        core.end(Ending.FINISHED)
        core.signals.stop_listening()

    def _cut_short(self) -> None:
        """`max_steps` ends the epoch here. The rest of its code is no part of a run that is later given more steps."""
        core = self._core
        if not self._is_cut:
            keys = ("loop", "rng_state", "scheduler", "scaler", "extra", "state", "ema", "ema_updates")
            core.stash = Stash(core.tree(), core.progress, core.options.max_staging_bytes, keys)
            self._is_cut = core.unsaved = True

    def _start(self, number: int) -> None:
        core, restored = self._core, self._restored
        self.has_boundaries, self._is_cut, core.stash = True, False, None
        if restored:
            position = restored.loop.get("epoch")
            if position and (position["cursor"] or position["passes"]):
                core.loaders.return_to(position["origin"])
            else:
                if position and not core.ranks.rank:
                    log.warning("Not bit for bit: epoch %d starts again, as it did not use ckpt.batches().", number)
                self._arrive_between_epochs(restored)
            core.loaders.note_existing()
        groups = [len(tracked.optimizer.param_groups) for tracked in core.state.optimizers]
        self._current = _Epoch(number, core.loaders.rng_snapshot(), groups, core.step)

    def _end(self, *, final: bool = False) -> None:
        core, epoch = self.up_to_date(), self._current
        assert epoch
        if self._restored:
            self._arrive(self._restored)
        epoch.close_pass()
        self.variables = self._early_exit.stash = None
        if self._is_cut:
            self._current = None
            core.flush(Reason.END)
            return
        if core.options.every_steps and core.step > epoch.first_step and not (core.steps_are_seen or self._warned):
            self._warned = True
            log.warning("every_steps has no effect here: take the batches from ckpt.batches(), or call maybe_save().")
        self._current, self._passes_per_epoch, core.epoch = None, epoch.passes, epoch.number
        core.epoch_boundary(final=final or core.declared_finished)

    def batches(self, loader: Any) -> Iterator[tuple[int, Any]]:
        core, objects = self.up_to_date(), self._objects
        if self.in_a_batch:  # a validation within the pass
            yield from enumerate(loader)
            return
        if not self._counted_by_epochs:  # then an epoch lasts until the next pass, and takes in its validation
            if self._current:
                self._end()
            core.signals.listen()
            self._early_exit.forget()
            self._early_exit.keep_alive()
            self._start(core.epoch + 1)
        epoch = self._current
        assert epoch
        if not self._is_cut:
            epoch.close_pass()
        if self._restored and epoch.passes < self._restored.loop["epoch"]["passes"]:
            epoch.passes += 1
            return
        if self._is_cut or _reaches(objects.step, self._max_steps):
            if torch.is_grad_enabled() and core.state.model.training:
                self._cut_short()
            else:  # a validation
                yield from enumerate(loader)
            return
        bar = loader if type(loader).__module__.startswith("tqdm") else None
        loader = loader if bar is None else bar.iterable
        if self.variables:
            core.resume_check.trial.note_data(self.variables.fingerprints(self.variables.names_of(loader)))
            self.variables = None
        resumable = epoch.resumable = self._open_loader(loader)
        batches: Any = resumable.remaining()
        if bar is not None:
            bar.iterable, bar.n, bar.last_print_n, batches = batches, resumable.batches, resumable.batches, bar
        total, epoch.in_pass = length(resumable), True
        try:
            for batch in batches:
                epoch.step_at_fetch, epoch.scalers_at_fetch, core.unsaved = objects.step, objects.scaler_marks(), True
                yield resumable.batches - 1, batch
                if not objects.counts_steps:
                    objects.step += 1
                before, epoch.step_at_fetch = epoch.step_at_fetch, None
                if self.up_to_date().step != before:
                    if resumable.batches != total and (core.declared_finished or _reaches(core.step, self._max_steps)):
                        self._cut_short()
                        return
                    self._early_exit.stash = None
                    core.step_boundary(last_of_epoch=resumable.batches == total)
        except GeneratorExit:
            if not self._counted_by_epochs:
                self._early_exit.note(objects.step, for_good=False)
            raise
        finally:
            epoch.in_pass = False
            if bar is not None:  # the script may use it again
                bar.iterable = loader
            resumable.release()
        epoch.close_pass()

    def _open_loader(self, loader: Any) -> ResumableLoader:
        core, restored = self._core, self._restored
        if is_ordinary(loader):
            self._objects.iterated.add(id(loader))
        resumable = ResumableLoader(loader, core.loaders, core.ranks.size)
        position = restored.loop["epoch"]["cursor"] if restored else None
        if position and (difference := resumable.resume(position)) and not core.ranks.rank:
            log.warning("Not bit for bit: %s.", difference)
        if restored:
            self._arrive(restored)
        return resumable if position else iter(resumable)

    def _arrive(self, restored: Restored) -> None:
        self._restored = None
        with self._core.state.weights.unchanging():
            self._objects.restore_again(restored)
        self._early_exit.stash = None  # those loads were our own
        self._core.loaders.check_iterators(restored.loop.get("open_iterators", []))

    def _arrive_between_epochs(self, restored: Restored) -> None:
        """What the script has changed since the restore, such as a rate, is meant, unless an earlier loop led here."""
        if self._passed_a_loop and restored.loop:
            self._arrive(restored)
            return
        self._restored = None
        if restored.loop:
            self._objects.restore_modes(restored.loop)
            self._core.loaders.check_iterators(restored.loop["open_iterators"])
        rng.restore(restored.random_state)


def _reaches(count: int, limit: int | None) -> bool:
    return limit is not None and count >= limit
