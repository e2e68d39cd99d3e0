"""One call of `fit`: Lightning's loops, told to the checkpointer as boundaries and reports."""

import weakref
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from lightning.pytorch.callbacks import EarlyStopping, ModelPruning, Timer, WeightAveraging
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason

from ckptmgr.adapters.lightning import private, pruned, swa
from ckptmgr.adapters.lightning.position import FitPosition
from ckptmgr.adapters.lightning.restoring import adapts_checkpoints, has_averaging, read_module
from ckptmgr.adapters.lightning.scoring import holding_scored_weights
from ckptmgr.core import changes, settings
from ckptmgr.core.checkpointer import Checkpointer, join_ranks
from ckptmgr.core.spec import Target
from ckptmgr.core.state import TrainingState
from ckptmgr.engine.lazy import ReadBatch
from ckptmgr.engine.memory import collector_paused
from ckptmgr.errors import CheckpointError, MismatchError, StorageError
from ckptmgr.interop.lightning_layout import from_lightning
from ckptmgr.interop.native import open_checkpoint
from ckptmgr.interop.source import Source, Tree
from ckptmgr.log import log
from ckptmgr.options import Options
from ckptmgr.run.records import Ending, Reason, WeightSet
from ckptmgr.training import rng
from ckptmgr.training.ema import EMA
from ckptmgr.training.optimizers import TrackedOptimizer
from ckptmgr.training.schedules import Schedules


class Fit:
    def __init__(
        self,
        trainer: Any,
        callback: Any,
        internals: private.Internals,
        position: FitPosition,
        state: TrainingState,
        target: Target,
        options: Options,
        metadata: dict[str, Any],
    ) -> None:
        self._trainer, self._callback, self._internals = trainer, callback, internals
        self.core = Checkpointer(
            target, options, metadata, join_ranks(options), state, position.loaders, self._complete
        )
        self._position, self.ema = position, state.ema if isinstance(state.ema, EMA) else None
        self.dumping = False
        self.stepped = False
        """Set when an optimizer steps, which `global_step` misses if the module goes around Lightning's wrapper."""
        self._validation_names: set[str] = set()
        self._validated_step = -1
        self._resumed: tuple[Source, dict[str, Any], Tree] | None = None
        self._averaged_step = 0
        self._validated = self._out_of_time = self._has_replaced = False
        self._over = False
        """Set when the fit stops within an epoch. Lightning then counts that epoch as done, which is not saved."""
        environment = trainer.strategy.__dict__.get("cluster_environment")
        if isinstance(environment, SLURMEnvironment):
            self.core.signals.requeue_on = environment.requeue_signal if environment.auto_requeue else None

    def restore_module(self) -> None:
        """Read and check everything. The optimizers and the loops take their share in `start`."""
        trainer = self._trainer
        stoppers = {item: item.patience for item in trainer.callbacks if isinstance(item, EarlyStopping)}
        with collector_paused(), self.core.state.weights.unchanging():
            self._resumed = self.core.restore(self._check, self._read)
        self._internals.set_path(parent.path if (parent := self.core.lease.parent) else None)
        if not self._resumed:
            return
        if pruned.is_pruning(trainer):
            pruned.apply_masks(trainer.lightning_module)
        self._internals.restore_callbacks(self._resumed[1])
        for stopper, patience in stoppers.items():
            if patience > stopper.patience and stopper.stopping_reason is EarlyStoppingReason.PATIENCE_EXHAUSTED:
                stopper.stopping_reason, stopper.stopped_epoch = EarlyStoppingReason.NOT_STOPPED, 0
            stopper.patience = patience
            trainer.should_stop |= stopper.stopping_reason is not EarlyStoppingReason.NOT_STOPPED
        for timer in self._expired_timers():  # it ended the last job, and this one gets as long again
            private.restart_clock(timer)

    def _expired_timers(self) -> list[Timer]:
        timers = [item for item in self._trainer.callbacks if isinstance(item, Timer)]
        return [timer for timer in timers if (left := timer.time_remaining()) is not None and left <= 0]

    def _check(self, source: Source) -> Tree:
        weights = self.core.state.weights
        if pruned.masked(source.tree["model"]):
            pruned.add_masks(self._trainer, weights.live(), source.tree["model"])
            weights.look_again()
        tree = self.core.state.aligned(source)
        if not adapts_checkpoints(self._trainer.lightning_module):
            self.core.state.check(tree, source.location)
        return tree

    def _read(self, source: Source) -> tuple[Source, dict[str, Any], Tree]:
        reads, state = ReadBatch(to_devices=True), self.core.state
        stored = self._check(source)
        rest = state.request_training(stored, reads, source.location)
        return source, *read_module(self._trainer, self._internals, state, source, stored, reads, rest)

    def start(self, optimizers: list[TrackedOptimizer], schedules: Schedules) -> None:
        """The model is on its device and the optimizers exist."""
        trainer, core, state = self._trainer, self.core, self.core.state
        state.optimizers, state.data_parallel, state.schedules = optimizers, trainer.strategy.model, schedules
        state.schedulers = _schedulers(trainer)
        core.resume_check.is_a_fit = True
        core.resume_check.set_limits(trainer.max_epochs, trainer.max_steps)
        core.resume_check.describe(
            state, hparams=trainer.lightning_module.hparams, datamodule=getattr(trainer.datamodule, "hparams", None)
        )
        with state.weights.unchanging():
            exact = self._restore_training(*self._resumed) if self._resumed else None
        if state.ema and not self._resumed:
            state.ema.reset()  # only now do all ranks hold the same weights
        self._resumed = None
        core.step, core.epoch, self._averaged_step = trainer.global_step, trainer.current_epoch - 1, trainer.global_step
        self._position.start(core, exact)
        if exact and self._internals.has_nothing_to_train and not self._position.has_open_batch:
            self._internals.make_loaders()
            core.resume_check.trial.note_data(self._position.fingerprints)
            core.resume_check.require_same_trial()
        core.begin()
        self._internals.wrap(
            validate=self._validate, batch_end=self._batch_end, epoch_end=self._epoch_end, train_end=self._train_end
        )

    def _restore_training(self, source: Source, checkpoint: dict[str, Any], tree: Tree) -> Tree | None:
        """Returns what an exact resume still needs, if the checkpoint allows one."""
        core, where = self.core, source.location
        is_own = "fit" in tree.get("loop", {})
        changed = core.check_settings(source)
        core.resume_check.announce(changed)
        tree |= Tree(optimizer=checkpoint.get("optimizer_states", []), scheduler=checkpoint.get("lr_schedulers", []))
        if core.state.lacks_moments(source.tree):  # it could not be known before the optimizers were made
            reads = ReadBatch(to_devices=True)
            tree["optimizer"] = core.state.request_training(core.state.aligned(source), reads, where)["optimizer"]
            reads.read()
        if not changes.replaces_optimizer(changed):
            changed |= self._match_optimizers(tree, where)
        self._internals.restore_loops(checkpoint)
        swa.resume_scheduler(self._trainer, self._internals)
        core.state.schedulers = _schedulers(self._trainer)
        core.state.load_training(tree, source, changed)
        core.loss = tree.get("loss")
        if is_own:
            return Tree(loop=tree["loop"], rng_state=tree["rng_state"])
        rng.restore(core.own_random_state(tree))
        return None

    def _match_optimizers(self, tree: Tree, where: str) -> set[str]:
        """Returns the settings that change if the run's optimizers, which training had replaced, are given up."""
        self._has_replaced = tree.get("loop", {}).get("fit", {}).get("replaced_optimizers", False)
        try:
            self.core.state.match(tree, where, whole=True)
        except MismatchError as error:
            if not self._has_replaced:
                raise
            if changes.is_allowed("optimizer.class", self.core.options.allowed):
                return {"optimizer.class"}
            raise MismatchError(
                f"{error} Training had replaced the optimizer. Have configure_optimizers make that one, or give "
                "allow_changes=['optimizer'] to go on without its state."
            ) from None
        return set()

    def _complete(self, tree: Tree) -> Tree:
        weights = self.core.state.weights
        self.dumping = True
        try:
            own = weights.wrapped(tree["model"]) if weights.is_wrapped else dict(tree["model"])
            dumped = from_lightning(self._internals.dump(own, tree["optimizer"]))
        finally:
            self.dumping = False
        dumped["model"] = weights.plainly(dumped["model"])
        if pruned.masked(tree["model"]) and not pruned.masked(dumped["model"]):
            dumped["scored"], dumped["model"] = dumped["model"], tree["model"]
        if "ema" in dumped:
            dumped["ema"] = weights.plainly(dumped["ema"])
        tree["loop"]["fit"] = self._position.capture() | {"replaced_optimizers": self._has_replaced}
        self.core.resume_check.trial.note_data(self._position.fingerprints)
        return tree | dumped

    def batch_done(self, outputs: Any) -> None:
        loss = outputs.get("loss") if isinstance(outputs, dict) else outputs
        if isinstance(loss, torch.Tensor) and loss.numel() == 1:
            # Lightning hands the hooks the loss divided by the number of batches to accumulate.
            scale = self._trainer.accumulate_grad_batches
            self.core.loss = loss.detach() * scale if scale > 1 else loss.detach()
            if not self._trainer.lightning_module.automatic_optimization:  # then it is the module's own tensor
                self.core.loss = self.core.loss.clone()
        if (ema := self.ema) and (self.stepped or self._trainer.global_step > self._averaged_step):
            self._averaged_step = self._trainer.global_step
            ema.update()

    def _validate(self, run: Callable[[], Any]) -> Any:
        trainer, core, ema = self._trainer, self.core, self.ema
        if trainer.sanity_checking:
            return run()
        if not (self._over or self._internals.only_fits_batch_norm):
            self._stop_if_signalled()
        before = self._internals.latest_metrics()
        hold = partial(core.capture.scored.hold, trainer.global_step, "live", with_buffers=False)
        scoring = holding_scored_weights(trainer.lightning_module, self._internals, hold)
        with (
            ema.applied() if ema else scoring if self._validated_weights == "live" and not self._over else nullcontext()
        ):
            outputs = run()
        if outputs and not self._over:
            metrics = _scalars(self._internals.latest_metrics(), since=before)
            core.step = self._validated_step = trainer.global_step
            self._validated = True
            self._validation_names |= metrics.keys()
            self._report(metrics, self._validated_weights, validation=True)
            core.scores.pending = core.ranks.training.agree(core.scores.pending, any)  # one rank alone may log
        return outputs

    @property
    def _validated_weights(self) -> WeightSet:
        return "ema" if self.core.state.ema or has_averaging(self._trainer) else "live"

    def _report(self, metrics: dict[str, Any], weights: WeightSet, *, validation: bool) -> None:
        self.core.scores.report(self.core.step, metrics, weights, validation=validation)

    def _batch_end(self, validate_if_due: Callable[[Any], None], fetcher: Any) -> None:
        trainer, core, internals = self._trainer, self.core, self._internals
        stepped, self._validated, self.stepped = self.stepped or trainer.global_step > core.step, False, False
        self._follow_new_optimizers()
        if internals.only_fits_batch_norm:
            validate_if_due(fetcher)
            return
        if last := internals.on_last_batch:  # the hooks that end an epoch may be slow too
            self._stop_if_signalled()
        # Lightning validates once more before it stops, which a run that was given more time would not have done.
        postponed = trainer.should_stop and not last and self._ran_out_of_time()
        trainer.should_stop &= not postponed
        validate_if_due(fetcher)
        trainer.should_stop |= postponed
        core.step, core.unsaved = trainer.global_step, True
        if last and not (core.scores.pending and self._epoch_end_changes_weights()):
            return
        if internals.stopping and not last:
            core.flush(Reason.END)
            self._over = True
            if postponed and not self._validated:
                internals.validate_before_stopping()
        elif stepped or self._validated or not (trainer.optimizers or internals.accumulating):
            core.step_boundary()
        if self._validated and str(core.scores.monitor).startswith("val"):  # another may be logged as the epoch ends
            core.require_monitor()
        self._announce()

    def _stop_if_signalled(self) -> None:
        """Before a validation, which a resume then makes up for."""
        self.core.step = self._trainer.global_step
        with self._position.before_batch_end():
            self.core.stop_if_signalled()

    def _follow_new_optimizers(self) -> None:
        """A resume finds those of `configure_optimizers`, which can take the state of their own kind only."""
        state, trainer = self.core.state, self._trainer
        if [tracked.optimizer for tracked in state.optimizers] != trainer.optimizers:
            for tracked in state.optimizers:
                tracked.close()
            state.optimizers = [TrackedOptimizer(optimizer, self.note_step) for optimizer in trainer.optimizers]
            self._has_replaced = True
            self.core.resume_check.note_classes(settings.describe(state.optimizers))
        if state.schedulers != (schedulers := _schedulers(trainer)):
            state.schedulers = schedulers
            if not swa.averager(trainer):
                self.core.resume_check.note_classes(settings.as_text(Schedules([], schedulers).settings()))

    def note_step(self) -> None:
        self.stepped = True

    def _ran_out_of_time(self) -> bool:
        self._out_of_time = bool(self._trainer.strategy.broadcast(bool(self._expired_timers())))
        return self._out_of_time

    def _epoch_end_changes_weights(self) -> bool:
        """A new best is then captured before the hooks. Otherwise it shares the save at the end of the epoch."""
        if pruned.is_pruning(self._trainer):
            return True
        callbacks = (item for item in self._trainer.callbacks if isinstance(item, WeightAveraging))
        return any(item.should_update(epoch_idx=self._trainer.current_epoch) for item in callbacks)

    def _epoch_end(self, fire_hooks: Callable[[], None]) -> None:
        trainer, core = self._trainer, self.core
        of_batches, before = self._internals.training_names(), self._internals.latest_metrics()
        fire_hooks()
        if self._over:
            return
        self._follow_new_optimizers()
        self._position.finish_epoch()
        core.step, core.epoch = trainer.global_step, trainer.current_epoch - 1
        latest = self._internals.latest_metrics()
        metrics = _scalars(latest, since=before) | _scalars(
            {name: latest[name] for name in of_batches & latest.keys()}, since={}
        )
        for name in sorted(metrics.keys() - self._validation_names):
            # A hook may log what the validation just before it has worked out.
            derived = self._validated_step == core.step and name not in of_batches and not name.startswith("train")
            self._report({name: metrics[name]}, self._validated_weights if derived else "live", validation=False)
        self._report({}, "live", validation=not trainer.enable_validation)
        if trainer.should_stop:
            self._ran_out_of_time()
        core.epoch_boundary()
        self._announce()

    def _train_end(self, fire_hooks: Callable[[], None]) -> None:
        """Before the hooks, in which weight averaging overwrites the live weights, and scripts start a test."""
        if not self._over:
            self.core.flush(Reason.END)
        self.core.require_sound()
        if not (self._over or self._out_of_time):
            self._save_final_weights()
        self._announce()
        self.finish()
        fire_hooks()

    def _save_final_weights(self) -> None:
        core = self.core
        if final := swa.final_weights(self._trainer, core.state.weights):
            self._position.arrive()
            core.scores.withdraw()
            core.capture.scored.hold_final(core.step, final)
            core.save(Reason.END)
            core.wait()

    def _announce(self) -> None:
        """Loggers hear of a checkpoint on the training thread, and only after its commit."""
        while self.core.saver.commits:
            _, event = self.core.saver.commits.popleft()
            costs = {"stall_seconds": event.stall, "write_seconds": event.seconds, "bytes_written": event.written}
            for logger in self._trainer.loggers if self._trainer.is_global_zero else ():
                logger.log_metrics(
                    {f"checkpoint/{key}": value for key, value in costs.items()}, self._internals.logger_step - 1
                )
                logger.after_save_checkpoint(weakref.proxy(self._callback))

    def finish_without_training(self) -> None:
        """For a run that had finished already. The module and the metrics end up as that run left them."""
        core, parent = self.core, self.core.lease.parent
        self._position.restore_metrics()
        if parent and self._trainer.is_global_zero:
            log.info("The run has already finished, after %d epochs and %d steps.", core.epoch + 1, core.step)
        if parent and parent.manifest.weights != "final":  # the process may have died just before that save
            self._save_final_weights()
        self.finish()
        for callback in self._trainer.callbacks if parent else ():
            if isinstance(callback, WeightAveraging | ModelPruning):
                callback.on_train_end(self._trainer, self._trainer.lightning_module)
        if (last := core.saver.last) and last.manifest.weights == "final":
            core.state.initialise(open_checkpoint(last))

    def finish(self) -> None:
        trainer, core = self._trainer, self.core
        complete = 0 <= trainer.max_steps <= trainer.global_step or (
            not self._over and 0 <= trainer.max_epochs <= trainer.current_epoch
        )
        interrupted = self._out_of_time and not complete
        core.end(Ending.MAX_TIME if interrupted else Ending.FINISHED if complete else Ending.STOPPED_EARLY)
        try:
            if self._callback.publish and not interrupted and core.saver.last:
                core.publish()
        except StorageError:
            raise
        except CheckpointError as error:  # the run is safe, and the script may have more to do
            log.error("Nothing was published: %s", error)
        core.close()


def _schedulers(trainer: Any) -> list[Any]:
    return [config.scheduler for config in trainer.lr_scheduler_configs]


def _scalars(metrics: dict[str, Any], *, since: dict[str, Any]) -> dict[str, Any]:
    fresh = {name: value for name, value in metrics.items() if value is not since.get(name)}
    return {
        name: value
        for name, value in fresh.items()
        if isinstance(value, int | float) or (torch.is_tensor(value) and value.numel() == 1)
    }
