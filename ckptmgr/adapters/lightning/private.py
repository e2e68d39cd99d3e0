"""Every private Lightning name that we rely on.

No public hook fires at a point where the loops' counters, validation and schedulers have all settled, and none sees
a resume in time. So a few methods are wrapped, on the instances of one trainer and for one call of it.
"""

import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, Callback, LearningRateFinder, Timer
from lightning.pytorch.core.saving import _load_state
from lightning.pytorch.loops.fit_loop import RestartStage
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.connectors.logger_connector.result import _Metadata, _ResultMetric, _Sync
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.migration.utils import _pl_migrate_checkpoint

from ckptmgr.core import ResumableLoader

Wrapper = Callable[..., Any]
"""Called with the original method, and then its arguments."""
_SUMS = ("value", "cumulated_batch_size", "_forward_cache", "has_reset", "_update_count")


@contextmanager
def wrapped(owner: Any, name: str, wrapper: Wrapper) -> Iterator[None]:
    own, original = vars(owner).get(name), getattr(owner, name)
    setattr(owner, name, lambda *arguments, **keywords: wrapper(original, *arguments, **keywords))
    try:
        yield
    finally:
        if own is None:
            delattr(owner, name)
        else:
            setattr(owner, name, own)


def instantiate(kind: type[LightningModule], checkpoint: dict[str, Any], strict: bool | None, **arguments: Any) -> Any:
    return _load_state(kind, _pl_migrate_checkpoint(checkpoint), strict, **arguments)


def is_trial(trainer: Any) -> bool:
    """Whether this fit is the Tuner's or a `fast_dev_run`."""
    finders = (LearningRateFinder, BatchSizeFinder)
    return bool(trainer.fast_dev_run) or any(
        isinstance(callback, finders) and callback._early_exit for callback in trainer.callbacks
    )


def is_asked_by_lightning() -> bool:
    """Whether the caller, a property, is being read to resolve `ckpt_path="best"`."""
    return sys._getframe(2).f_code.co_name == "_parse_ckpt_path"


def restart_clock(timer: Timer) -> None:
    timer._offset = 0


class _Followed(CombinedLoader):
    """Mixed into a combined loader, which then iterates each of its loaders through a cursor."""

    resumables: list[ResumableLoader]
    asleep: bool

    def __iter__(self) -> Any:
        loaders = self._flattened
        self._flattened = [_Asleep(resumable) for resumable in self.resumables] if self.asleep else self.resumables
        try:
            return super().__iter__()
        finally:
            self._flattened = loaders


class _Asleep:
    """Lightning iterates the loaders once before a resumed loop starts, which must not touch the data."""

    def __init__(self, resumable: ResumableLoader) -> None:
        self._cursor = resumable

    def __len__(self) -> int:
        return len(self._cursor)

    def __iter__(self) -> Iterator[Any]:
        return iter(())


@functools.cache
def _followed(kind: Any) -> Any:
    return kind if issubclass(kind, _Followed) else type(kind.__name__, (_Followed, kind), {})


class _Restored(_Metadata):
    """Lightning refuses a `self.log` whose arguments differ from the first. Not all can be stored, so the next wins."""

    def __eq__(self, other: Any) -> bool:
        self.__class__, self.__dict__ = type(other), dict(vars(other))
        return True


class Internals:
    def __init__(self, trainer: Trainer, callback: Callback) -> None:
        self._trainer: Any = trainer
        self._callback = callback
        self._connector: Any = trainer._checkpoint_connector
        self._fit_loop: Any = trainer.fit_loop
        self._epoch_loop = self._fit_loop.epoch_loop
        self._val_loop = self._epoch_loop.val_loop
        self._wrappers = ExitStack()

    def wrap(self, **wrappers: Wrapper) -> None:
        """Until `unwrap`."""
        self._wrappers.enter_context(self.wrapping(**wrappers))

    @contextmanager
    def wrapping(self, **wrappers: Wrapper) -> Iterator[None]:
        places = {
            "restore": (self._connector, "_restore_modules_and_callbacks"),
            "make_optimizers": (self._trainer.strategy, "setup_optimizers"),
            "before_running": (self._trainer._signal_connector, "register_signal_handlers"),
            "make_loaders": (self._fit_loop, "setup_data"),
            "loaders_made": (self._fit_loop, "_load_combined_loader_states"),
            "reset_fit": (self._fit_loop, "reset"),
            "train_start": (self._fit_loop, "on_run_start"),
            "epoch_start": (self._fit_loop, "on_advance_start"),
            "reset_epoch": (self._epoch_loop, "reset"),
            "batches_start": (self._epoch_loop, "on_run_start"),
            "validate": (self._val_loop, "run"),
            "val_batch": (self._val_loop, "_evaluation_step"),
            "val_end": (self._val_loop, "on_run_end"),
            "batch_end": (self._epoch_loop, "on_advance_end"),
            "epoch_end": (self._fit_loop, "on_advance_end"),
            "train_end": (self._fit_loop, "on_run_end"),
        }
        with ExitStack() as stack:
            for place, wrapper in wrappers.items():
                stack.enter_context(wrapped(*places[place], functools.partial(self._unless_tuning, wrapper)))
            yield

    def _unless_tuning(self, wrapper: Wrapper, original: Any, *arguments: Any, **keywords: Any) -> Any:
        """A finder takes the callbacks away while it runs the loop for its trials."""
        ours = self._callback in self._trainer.callbacks
        return wrapper(original, *arguments, **keywords) if ours else original(*arguments, **keywords)

    def unwrap(self) -> None:
        self._wrappers.close()

    def is_hpc_file(self, path: object) -> bool:
        return path is not None and SLURMEnvironment.detect() and path == self._connector._hpc_resume_path

    def dump(self, weights: dict[str, Any], optimizers: list[dict[str, Any]]) -> dict[str, Any]:
        """Lightning's checkpoint around our own state dicts, for which a strategy would gather the shards."""
        strategy, remaining = self._trainer.strategy, iter(optimizers)
        with (
            wrapped(strategy, "lightning_module_state_dict", lambda _: weights),
            wrapped(strategy, "optimizer_state", lambda _, optimizer: next(remaining)),
            torch.no_grad(),
        ):
            checkpoint: dict[str, Any] = self._connector.dump_checkpoint(False)
        return checkpoint

    def show_to_module(self, checkpoint: dict[str, Any]) -> None:
        call._call_lightning_module_hook(self._trainer, "on_load_checkpoint", checkpoint)

    def set_path(self, path: str | None) -> None:
        self._connector._ckpt_path = path

    def restore_callbacks(self, checkpoint: dict[str, Any]) -> None:
        self._restore(checkpoint, self._connector.restore_datamodule, self._connector.restore_callbacks)

    def restore_loops(self, checkpoint: dict[str, Any]) -> None:
        self._restore(checkpoint, self._connector.restore_precision_plugin_state, self._connector.restore_loops)

    def _restore(self, checkpoint: dict[str, Any], *steps: Callable[[], None]) -> None:
        self._connector._loaded_checkpoint = checkpoint
        try:
            for step in steps:
                step()
        finally:
            self._connector._loaded_checkpoint = {}

    @property
    def accumulating(self) -> bool:
        return bool(self._epoch_loop._should_accumulate())

    @property
    def stopping(self) -> bool:
        """Whether the fit ends after this batch or epoch for any other reason than the count of epochs."""
        trainer = self._trainer
        return bool(
            0 <= trainer.max_steps <= trainer.global_step or (trainer.should_stop and self._fit_loop._can_stop_early)
        )

    @property
    def has_nothing_to_train(self) -> bool:
        trainer = self._trainer
        return self.stopping or 0 <= trainer.max_epochs <= self._fit_loop.epoch_progress.current.processed

    @property
    def only_fits_batch_norm(self) -> bool:
        """In the extra epoch of `StochasticWeightAveraging`, which only its start can set up."""
        return bool(self._fit_loop._skip_backward)

    @property
    def on_last_batch(self) -> bool:
        return bool(self._epoch_loop._num_ready_batches_reached())

    @property
    def logger_step(self) -> int:
        return int(self._epoch_loop._batches_that_stepped)

    def validate_before_stopping(self) -> None:
        if self._epoch_loop._should_check_val_epoch():
            self._trainer.validating = True
            self._val_loop.run()
            self._trainer.training = True

    def latest_metrics(self) -> dict[str, Any]:
        """`callback_metrics` as it stands. It keeps old values, and each new one is another object."""
        return dict(self._trainer._logger_connector._callback_metrics)

    def training_names(self) -> set[str]:
        """The keys of `callback_metrics` that this epoch's batches have logged."""
        metas = [item.meta for item in self._epoch_loop._results.values() if not item.has_reset]
        return {name for meta in metas for name in (meta.name, meta.forked_name(True), meta.forked_name(False))}

    # The position of the loops

    @contextmanager
    def one_more_step(self) -> Iterator[None]:
        """Lightning does not enter a loop that has reached `max_steps`, though its last validation may be missing."""
        limit = self._epoch_loop.max_steps
        self._epoch_loop.max_steps += limit == self._trainer.global_step
        try:
            yield
        finally:
            self._epoch_loop.max_steps = limit

    def end_batch(self, fetcher: Any) -> None:
        self._epoch_loop.on_advance_end(fetcher)

    def skip_sanity_check(self) -> None:
        self._val_loop._restarting = True

    def forget_restart(self, saved: dict[str, Any]) -> None:
        """Our checkpoints are made where the counters have settled, so Lightning's repairs would only do harm."""
        for loop in (self._fit_loop, self._epoch_loop, self._val_loop):
            loop.on_iteration_done()
        if saved["val_loaded"] >= 0 and self._trainer.enable_validation:
            self._trainer.validating = True
            self._val_loop.setup_data()
            self._trainer.training = True
            self._val_loop._last_val_dl_reload_epoch = saved["val_loaded"]

    def skip_epoch_start(self, skip: bool) -> None:
        self._fit_loop._restart_stage = RestartStage.RESTARTED_MID_EPOCH if skip else RestartStage.NONE

    @property
    def validation_loaded(self) -> float:
        """The epoch in which the validation loaders were last made."""
        return float(self._val_loop._last_val_dl_reload_epoch)

    # The training data

    @property
    def has_loaders(self) -> bool:
        return self._fit_loop._combined_loader is not None

    @property
    def follows_loaders(self) -> bool:
        return isinstance(self._fit_loop._combined_loader, _Followed)

    def make_loaders(self) -> None:
        self._fit_loop.setup_data()

    def drop_loaders(self) -> None:
        """Lightning will then ask for them again."""
        self.stop_following()
        if self._fit_loop._data_fetcher is not None:
            self._fit_loop._data_fetcher.teardown()
        self._fit_loop._combined_loader = None

    @contextmanager
    def at_epoch(self, epoch: int) -> Iterator[None]:
        progress = self._fit_loop.epoch_progress.current
        present, progress.completed = progress.completed, epoch
        try:
            yield
        finally:
            progress.completed = present

    def follow_loaders(self, track: Callable[[Any], ResumableLoader], *, asleep: bool) -> list[ResumableLoader]:
        combined = self._fit_loop._combined_loader
        combined.__class__ = _followed(combined.__class__)
        combined.resumables, combined.asleep = [track(loader) for loader in combined.flattened], asleep
        return list(combined.resumables)

    def wake_loaders(self) -> None:
        self._fit_loop._combined_loader.asleep = False

    def stop_following(self) -> None:
        if isinstance(combined := self._fit_loop._combined_loader, _Followed):
            combined.__class__ = type(combined).__bases__[1]
            del combined.resumables

    def fetcher_state(self) -> tuple[dict[str, Any], list[Any]]:
        """Where the fetcher is, and the batch of each loader that it has fetched ahead, if it has."""
        fetcher, mode = self._fit_loop._data_fetcher, self._fit_loop._combined_loader._iterator
        state = {
            "fetched": fetcher.fetched,
            "done": fetcher.done,
            "index": mode._idx,
            "consumed": getattr(mode, "_consumed", []),
        }
        ahead = getattr(fetcher, "batches", None)
        return state, self._fit_loop._combined_loader._spec.flatten_up_to(ahead[0][0]) if ahead else []

    def resume_fetcher(self, state: dict[str, Any], ahead: list[Any], moved_by: int) -> None:
        """`moved_by` is how many batches further the position is since the batch size changed."""
        fetcher, combined = self._fit_loop._data_fetcher, self._fit_loop._combined_loader
        mode = combined._iterator
        mode.iterables, mode.iterators = combined.resumables, list(combined.resumables)
        mode._idx, mode._consumed = state["index"] + moved_by, list(state["consumed"])
        fetcher.fetched = state["fetched"] + moved_by
        fetcher.done = state["done"] if fetcher.length is None else fetcher.fetched >= fetcher.length
        fetcher.batches = [(combined._spec.unflatten(ahead), mode._idx - 1, 0)] if ahead else []
        self._epoch_loop.batch_progress.current.increment_by(moved_by)
        self._trainer._logger_connector._first_loop_iter = False  # or the next batch would reset the running sums

    # What `self.log` has added up

    def logged(self, *, within_epoch: bool) -> dict[str, Any]:
        sums = {}
        for key, item in self._epoch_loop._results.items() if within_epoch else ():
            meta = {field.name: getattr(item.meta, field.name) for field in dataclasses.fields(item.meta)}
            meta |= {
                "reduce_fx": item.meta.reduce_fx.__name__,
                "_sync": (item.meta.sync.should, item.meta.sync.rank_zero_only),
            }
            values = {
                name: vars(item)[name] for name in _SUMS if name in vars(item) and (item.is_tensor or name != "value")
            }
            sums[key] = {"meta": meta, "values": values}
        latest = self._trainer._logger_connector._callback_metrics
        return {
            "sums": sums,
            "latest": {key: value for key, value in latest.items() if isinstance(value, torch.Tensor)},
        }

    def restore_logged(self, logged: dict[str, Any]) -> None:
        strategy = self._trainer.strategy
        for key, saved in logged["sums"].items():
            should, rank_zero_only = saved["meta"].pop("_sync")
            meta, values = _Restored(**saved["meta"]), saved["values"]
            meta.sync = _Sync(strategy.reduce, should, rank_zero_only)
            item = self._epoch_loop._results[key] = _ResultMetric(meta, "value" in values)
            vars(item).update(values)
            if "value" not in values:
                item.value = self._trainer.lightning_module.get_submodule(meta.metric_attribute)
            item.to(strategy.root_device)
        self.restore_latest(logged)

    def restore_latest(self, logged: dict[str, Any]) -> None:
        self._trainer._logger_connector._callback_metrics.update(logged["latest"])
