"""One call of `fit`: Lightning's loops, told to the checkpointer as boundaries and reports."""

import weakref
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from lightning.pytorch.callbacks import EarlyStopping, ModelPruning, Timer, WeightAveraging
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason

from ckptmgr.adapters.lightning import private, pruned, swa
from ckptmgr.adapters.lightning.position import FitPosition
from ckptmgr.adapters.lightning.restoring import ModuleHooks
from ckptmgr.adapters.lightning.scoring import holding_scored_weights
from ckptmgr.core import EMA, Adapter, Checkpointer, Counters, Ending, Optimizers, Options, Target, WeightSet
from ckptmgr.errors import CheckpointError, StorageError
from ckptmgr.interop.lightning_layout import from_lightning
from ckptmgr.interop.source import Source, Tree
from ckptmgr.log import log


class Fit(ModuleHooks, Adapter):
    def __init__(
        self,
        trainer: Any,
        callback: Any,
        internals: private.Internals,
        position: FitPosition,
        target: Target,
        options: Options,
        ema: EMA | None,
        network: str,
    ) -> None:
        super().__init__(trainer, internals)
        self._callback, self._position, self.ema = callback, position, ema
        self.dumping = False
        self._resumed: dict[str, Any] = {}
        self._last_epoch, self._batches = -1, 0
        self._stepped_at = self._averaged_at = (0, 0)
        self._validation_names: set[str] = set()
        self._validated_step = -1
        self._validated = self._out_of_time = False
        self._over = False
        """Set when the fit stops within an epoch. Lightning then counts that epoch as done, which is not saved."""
        slurm = trainer.strategy.__dict__.get("cluster_environment")
        requeue: dict[str, Any] = {}
        if isinstance(slurm, SLURMEnvironment):
            requeue["requeue_signal"] = slurm.requeue_signal if slurm.auto_requeue else None
        self.core = Checkpointer(
            target,
            self,
            trainer.lightning_module,
            options,
            ema=ema,
            network=network,
            loaders=position.loaders,
            **requeue,
        )
        self.weights = self.core.weights

    def counters(self) -> Counters:
        return Counters(self._trainer.global_step, self._last_epoch, self._batches)

    @property
    def _progress(self) -> tuple[int, int]:
        """`global_step` misses a step if the module goes around Lightning's wrapper."""
        return self._trainer.global_step, self.core.updates

    def can_resume(self, loop: Mapping[str, Any]) -> bool:
        return "fit" in loop

    def load_state(self, loop: dict[str, Any], at: Counters) -> None:
        self._resumed = loop

    def after_load(self, source: Source) -> None:
        trainer = self._trainer
        stoppers = {item: item.patience for item in trainer.callbacks if isinstance(item, EarlyStopping)}
        self._internals.set_path(source.checkpoint.path if source.checkpoint else None)
        if pruned.is_pruning(trainer):
            pruned.apply_masks(trainer.lightning_module)
        super().after_load(source)
        source.tree["optimizer"] = self._checkpoint.get("optimizer_states", [])
        source.tree["scheduler"] = self._checkpoint.get("lr_schedulers", [])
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

    def start(self, optimizers: Optimizers) -> None:
        """The model is on its device and the optimizers exist."""
        trainer, core, internals = self._trainer, self.core, self._internals
        if checkpoint := self._checkpoint:
            internals.restore_loops(checkpoint)
            swa.resume_scheduler(trainer, internals)
        self._checkpoint, self._bound = {}, (list(trainer.optimizers), schedulers(trainer))
        core.set_length(trainer.max_epochs, trainer.max_steps)
        configs = {
            "hparams": trainer.lightning_module.hparams,
            "datamodule": getattr(trainer.datamodule, "hparams", None),
        }
        core.bind(optimizers, schedulers=schedulers(trainer), wrapper=trainer.strategy.model, **configs)
        if self.ema and not checkpoint:
            self.ema.reset()  # only now do all ranks hold the same weights
        self._last_epoch = trainer.current_epoch - 1
        self._stepped_at = self._averaged_at = self._progress
        resumed, self._resumed = self._resumed, {}
        self._position.start(core, resumed)
        if resumed and internals.has_nothing_to_train and not self._position.has_open_batch:
            internals.make_loaders()
            core.check_trial(self._position.data, idle=True)
        core.start()
        if not resumed:
            core.arrive()
        internals.wrap(
            validate=self._validate, batch_end=self._batch_end, epoch_end=self._epoch_end, train_end=self._train_end
        )

    def save_state(self, tree: Tree) -> Tree:
        weights = self.weights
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
        tree["loop"]["fit"] = self._position.capture()
        return tree | dumped

    def batch_done(self, outputs: Any) -> None:
        loss = outputs.get("loss") if isinstance(outputs, dict) else outputs
        if isinstance(loss, torch.Tensor) and loss.numel() == 1:
            # Lightning hands the hooks the loss divided by the number of batches to accumulate.
            scale = self._trainer.accumulate_grad_batches
            loss = loss.detach() * scale if scale > 1 else loss.detach()
            # Under manual optimization it is the module's own tensor.
            self.core.note_loss(loss if self._trainer.lightning_module.automatic_optimization else loss.clone())
        if self.ema and self._averaged_at != self._progress:
            self._averaged_at = self._progress
            self.ema.update()

    def _validate(self, run: Callable[[], Any]) -> Any:
        trainer, core, ema = self._trainer, self.core, self.ema
        if trainer.sanity_checking:
            return run()
        if not (self._over or self._internals.only_fits_batch_norm):
            self._stop_if_signalled()
        before = self._internals.latest_metrics()
        scoring = holding_scored_weights(trainer.lightning_module, self._internals, core.hold_scored)
        with (
            ema.applied() if ema else scoring if self._validated_weights == "live" and not self._over else nullcontext()
        ):
            outputs = run()
        if outputs and not self._over:
            metrics = _scalars(self._internals.latest_metrics(), since=before)
            self._validated, self._validated_step = True, trainer.global_step
            self._validation_names |= metrics.keys()
            core.report_for(self._validated_weights, metrics, validation=True)
        return outputs

    @property
    def _validated_weights(self) -> WeightSet:
        return "ema" if self.ema or self.keeps_average else "live"

    def _batch_end(self, validate_if_due: Callable[[Any], None], fetcher: Any) -> None:
        trainer, core, internals = self._trainer, self.core, self._internals
        before, self._stepped_at, self._validated = self._stepped_at, self._progress, False
        stepped = before != self._stepped_at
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
        self._batches += 1
        if last and not (core.best_pending and self._epoch_end_changes_weights()):
            return
        if internals.stopping and not last:
            core.flush()
            self._over = True
            if postponed and not self._validated:
                internals.validate_before_stopping()
        elif stepped or self._validated or not (trainer.optimizers or internals.accumulating):
            core.step_end()
        if self._validated and str(core.status.monitor).startswith("val"):  # another may be logged as the epoch ends
            core.require_monitor()
        self._announce()

    def _stop_if_signalled(self) -> None:
        """Before a validation, which a resume then makes up for."""
        with self._position.before_batch_end():
            self.core.stop_if_signalled()

    def _follow_new_optimizers(self) -> None:
        """A resume finds those of `configure_optimizers`, which can take the state of their own kind only."""
        trainer = self._trainer
        if self._bound != (trainer.optimizers, schedulers(trainer)):
            self._bound = list(trainer.optimizers), schedulers(trainer)
            self.core.rebind(*self._bound, repeats=bool(swa.averager(trainer)))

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
        self._last_epoch = trainer.current_epoch - 1
        latest = self._internals.latest_metrics()
        metrics = _scalars(latest, since=before) | _scalars(
            {name: latest[name] for name in of_batches & latest.keys()}, since={}
        )
        for name in sorted(metrics.keys() - self._validation_names):
            # A hook may log what the validation just before it has worked out.
            derived = (
                self._validated_step == trainer.global_step and name not in of_batches and not name.startswith("train")
            )
            core.report_for(self._validated_weights if derived else "live", {name: metrics[name]}, validation=False)
        core.report_for("live", {}, validation=not trainer.enable_validation)
        if trainer.should_stop:
            self._ran_out_of_time()
        core.epoch_end()
        self._announce()

    def _train_end(self, fire_hooks: Callable[[], None]) -> None:
        """Before the hooks, in which weight averaging overwrites the live weights, and scripts start a test."""
        self.core.flush()
        self.core.require_result()
        if not (self._over or self._out_of_time):
            self._save_final_weights()
        self._announce()
        self.finish()
        fire_hooks()

    def _save_final_weights(self) -> None:
        if final := swa.final_weights(self._trainer, self.weights):
            self._position.arrive()
            self.core.save_final(final)

    def _announce(self) -> None:
        """Loggers hear of a checkpoint on the training thread, and only after its commit."""
        for event in self.core.new_commits():
            costs = {"stall_seconds": event.stall, "write_seconds": event.seconds, "bytes_written": event.written}
            for logger in self._trainer.loggers if self._trainer.is_global_zero else ():
                logger.log_metrics(
                    {f"checkpoint/{key}": value for key, value in costs.items()}, self._internals.logger_step - 1
                )
                logger.after_save_checkpoint(weakref.proxy(self._callback))

    def finish_without_training(self) -> None:
        """For a run that had finished already. The module and the metrics end up as that run left them."""
        core, parent = self.core, self.core.status.parent
        self._position.restore_metrics()
        if parent and parent.manifest.weights != "final":  # the process may have died just before that save
            self._save_final_weights()
        self.finish()
        for callback in self._trainer.callbacks if parent else ():
            if isinstance(callback, WeightAveraging | ModelPruning):
                callback.on_train_end(self._trainer, self._trainer.lightning_module)
        core.load_final()

    def finish(self) -> None:
        trainer, core = self._trainer, self.core
        complete = 0 <= trainer.max_steps <= trainer.global_step or (
            not self._over and 0 <= trainer.max_epochs <= trainer.current_epoch
        )
        interrupted = self._out_of_time and not complete
        core.finish(Ending.MAX_TIME if interrupted else Ending.FINISHED if complete else Ending.STOPPED_EARLY)
        try:
            if self._callback.publish and not interrupted and core.status.last:
                core.publish()
        except StorageError:
            raise
        except CheckpointError as error:  # the run is safe, and the script may have more to do
            log.error("Nothing was published: %s", error)
        core.close()


def schedulers(trainer: Any) -> list[Any]:
    return [config.scheduler for config in trainer.lr_scheduler_configs]


def _scalars(metrics: dict[str, Any], *, since: dict[str, Any]) -> dict[str, Any]:
    fresh = {name: value for name, value in metrics.items() if value is not since.get(name)}
    return {
        name: value
        for name, value in fresh.items()
        if isinstance(value, int | float) or (torch.is_tensor(value) and value.numel() == 1)
    }
