"""`LibreCheckpoint`, the Lightning callback."""

import os
import shlex
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Unpack

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, SingleDeviceStrategy

from ckptmgr.adapters.lightning import last, private
from ckptmgr.adapters.lightning.fit import Fit, schedulers
from ckptmgr.adapters.lightning.position import FitPosition
from ckptmgr.adapters.lightning.restoring import convert_precision, has_averaging, load_for_inference, network_prefix
from ckptmgr.config import read_config
from ckptmgr.core import EMA, Optimizers, Options, RunSpec, State, ema_settings, run_name
from ckptmgr.errors import DamagedError, NotFoundError, OptionError
from ckptmgr.interop.resolve import use_source
from ckptmgr.log import log
from ckptmgr.options import OptionKeywords
from ckptmgr.run import Checkpoint, Listing
from ckptmgr.schema import checked_metadata
from ckptmgr.storage import open_store

_STRATEGIES = (SingleDeviceStrategy, DDPStrategy, ModelParallelStrategy)


class _Chosen(str):
    """A path that remembers whether it was asked for as `"best"` or `"last"`, which Lightning does not pass on."""

    word: str
    run: str | None

    def __new__(cls, path: str, word: str, run: str | None = None) -> _Chosen:
        chosen = super().__new__(cls, path)
        chosen.word, chosen.run = word, run
        return chosen


class LibreCheckpoint(ModelCheckpoint):
    """Takes the place of `ModelCheckpoint`: saves a fit in the run at `directory`, resumes it, and releases the best.

    `ema` is the decay of an average to keep, `network` the part of the module to release, and `publish` whether to
    release at the end. docs/reference/options.md explains the options.
    """

    # It is a subclass because Lightning asks no other kind of callback for `ckpt_path="last"`.

    def __init__(
        self,
        directory: str | os.PathLike[str] | None = None,
        *,
        ema: float | Mapping[str, float] | None = None,
        network: Any = None,
        publish: bool = True,
        **options: Unpack[OptionKeywords],
    ) -> None:
        self.options = Options.of(options)
        self._fit: Fit | None = None
        self._undo: list[ExitStack] = []
        """For each call of the trainer that is running, since a hook of one may start another."""
        self._run: str | None = None
        super().__init__(monitor=self.options.monitor)
        self.mode = self.options.direction(self.monitor) if self.monitor else self.mode
        self._metadata = checked_metadata(self.options.metadata)
        self._ema, self._network, self.publish = ema_settings(ema), network, publish
        if not isinstance(publish, bool):
            raise OptionError(f"publish must be True or False, not {publish!r}.")
        self._spec = RunSpec(directory)
        self._name, self._has_fitted = run_name(self._spec.launch), False
        self._wants_last = False
        self.dirpath = self._run = self._spec.directory(self.options)

    @classmethod
    def from_config(cls, config: Any, *overrides: str, **arguments: Any) -> LibreCheckpoint:
        """From a YAML file, a dict or a DictConfig, with overrides such as `"keep_last=5"`."""
        return cls(**{**read_config(config, overrides, callback=True), **arguments})

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_fit": None, "_undo": []}

    @cached_property
    def state_key(self) -> str:
        """Lightning asks for it at every hook."""
        return super().state_key

    @property
    def directory(self) -> str | None:
        """The run's directory. If none was named, it is known once `fit` has started."""
        return self._run

    @property
    def ema(self) -> EMA | None:
        """The average of the fit that is running."""
        return self._fit.ema if self._fit else None

    def _select(self, which: str) -> Checkpoint | None:
        with suppress(NotFoundError, DamagedError):
            return (
                Listing.read(open_store(self._run, self.options.storage_options)).select(which) if self._run else None
            )
        return None

    @property
    def best_model_path(self) -> str:
        """The committed checkpoint that `publish` would release, or an empty string."""
        if self._fit:
            scored = (status := self._fit.core.status).is_scored
            path = status.best_path or ("" if scored else self.last_model_path)
        else:
            found = self._select("release")
            if found and found.manifest.scored and found.manifest.weights == "final":
                found = self._select("best")
            scored, path = bool(found and found.manifest.scored), found.path if found else ""
        return _Chosen(path, "best" if scored else "last") if private.is_asked_by_lightning() else path

    @best_model_path.setter
    def best_model_path(self, path: str) -> None:
        """A process that spawned the ranks learns of their run only through this."""
        if path and not self._run:
            self.dirpath = self._run = open_store(path, self.options.storage_options).split()[0].url

    @property
    def last_model_path(self) -> str:
        """The newest committed checkpoint, or an empty string."""
        found = self._fit.core.status.last if self._fit else self._select("last")
        return found.path if found else ""

    @last_model_path.setter
    def last_model_path(self, path: str) -> None:
        """It follows from the run."""

    @property
    def best_model_score(self) -> torch.Tensor | None:
        """The monitored metric of the best checkpoint."""
        best = self._fit.core.status.best if self._fit else (found := self._select("best")) and found.manifest.best
        return torch.tensor(best.value) if best else None

    @best_model_score.setter
    def best_model_score(self, score: torch.Tensor | None) -> None:
        """It follows from the run."""

    def _find_last_checkpoints(self, trainer: Trainer) -> set[str]:
        # Lightning opens the result without our storage options, so it gets a path that exists everywhere.
        self._wants_last = trainer.state.fn == "fit"
        if self._run or trainer.state.fn == "fit":
            return {_Chosen(os.curdir, "last")}
        if run := last.newest_run(last.default_directory(trainer, self.options.storage_options)):
            return {_Chosen(os.curdir, "last", run)}
        raise NotFoundError("There is no last checkpoint: this LibreCheckpoint names no run, and has not trained.")

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not isinstance(trainer, Trainer):
            raise OptionError(
                "LibreCheckpoint works with the lightning package. In place of `import pytorch_lightning as pl`, "
                "write `import lightning.pytorch as pl`, in every file of the project."
            )
        if stage == "fit":
            self._let_go(everything=True)
        self._undo.append(undo := ExitStack())
        if stage == "fit" and private.is_trial(trainer):
            return
        if not isinstance(trainer.strategy, _STRATEGIES) or "DeepSpeed" in type(trainer.strategy).__name__:
            raise OptionError(
                f"LibreCheckpoint cannot save under {type(trainer.strategy).__name__}. "
                "Use 'ddp', 'ddp_spawn' or, for a sharded model, ModelParallelStrategy with fully_shard."
            )
        internals = private.Internals(trainer, self)
        undo.callback(internals.unwrap)
        if stage != "fit":
            internals.wrap(restore=partial(self._restore_for_inference, trainer, internals))
            return
        if self._ema and has_averaging(trainer):
            raise OptionError("ema= and a WeightAveraging callback would both keep an average. Give only one of them.")
        if sum(isinstance(callback, LibreCheckpoint) for callback in trainer.checkpoint_callbacks) > 1:
            raise OptionError("A trainer takes one LibreCheckpoint. For a second location, give it mirror=.")
        if self._run is None:
            self._choose_directory(trainer, newest=self._wants_last)
        self._wants_last = False
        position, made = FitPosition(trainer, internals), list[Optimizers]()
        undo.callback(position.close)
        undo.callback(self._close_fit)

        def track(make_optimizers: Callable[[Trainer], None], trainer: Trainer) -> None:
            make_optimizers(trainer)
            made[:] = [Optimizers(trainer.optimizers, schedulers(trainer))]

        def start(_lightnings_signal_handlers: object) -> None:
            if self._fit and trainer.state.fn == "fit":
                self._fit.start(made[0] if made else Optimizers())

        def restore(stock: Callable[..., None], *arguments: Any) -> None:
            if trainer.state.fn == "fit":
                self._open_run(trainer, internals, position, *arguments)
            else:
                stock(*arguments)

        internals.wrap(restore=restore, make_optimizers=track, before_running=start)

    def _choose_directory(self, trainer: Trainer, *, newest: bool = False) -> None:
        root = last.default_directory(trainer, self.options.storage_options)
        own = root / self._name
        found = last.newest_run(root) if newest and not Listing.read(own).checkpoints else None
        self.dirpath = self._run = trainer.strategy.broadcast(found or own.url)

    def _last_of_stock_callback(self, trainer: Trainer) -> str | None:
        """A script that has changed its callback goes on from the `last.ckpt` that it had."""
        options = self.options.storage_options
        run = open_store(self._run or "", options)
        if self._spec.named or Listing.read(run).checkpoints:
            return last.last_file(run, options)
        return last.last_file(last.stock_directory(trainer, options), options)

    def _open_run(
        self,
        trainer: Trainer,
        internals: private.Internals,
        position: FitPosition,
        path: Any = None,
        weights_only: bool | None = None,
    ) -> None:
        start = path.word if isinstance(path, _Chosen) else None if internals.is_hpc_file(path) else path
        if self._has_fitted and not self._spec.named and start not in ("best", "last"):
            self._spec = RunSpec(None)  # like Lightning, a second fit goes on from memory, as another run
            self._name, self._run = run_name(self._spec.launch), self._spec.directory(self.options)
            if self._run is None:
                self._choose_directory(trainer)
        self.dirpath = self._run = trainer.strategy.broadcast(self._run)
        assert self._run
        self._has_fitted = True
        if start == "last":
            start = trainer.strategy.broadcast(self._last_of_stock_callback(trainer)) or start
        module = trainer.lightning_module
        convert_precision(trainer)
        network = network_prefix(module, self._network, has_schema="schema_version" in self._metadata)
        ema = EMA(module, **self._ema) if self._ema else None
        options = replace(self.options, allow_pickle=True) if weights_only is False else self.options
        hyperparameters = [getattr(owner, "hparams", None) for owner in (module, getattr(trainer, "datamodule", None))]
        target = self._spec.target(options, self._run, start, hyperparameters)
        self._fit = Fit(trainer, self, internals, position, target, options, ema, network)
        internals.set_path(None)
        parent = self._fit.core.load()
        if trainer.is_global_zero and not self._spec.named and not parent:
            log.info(
                "Saving to %s. To continue this run: ckptmgr resume %s", target.store, shlex.quote(str(target.store))
            )

    def _restore_for_inference(
        self,
        trainer: Trainer,
        internals: private.Internals,
        stock: Callable[..., None],
        path: Any = None,
        weights_only: bool | None = None,
    ) -> None:
        if path is None or internals.is_hpc_file(path):
            internals.set_path(None)
        elif os.fspath(path).endswith(".ckpt"):
            stock(path, weights_only)
        else:
            options = self.options.storage_options
            is_last = isinstance(path, _Chosen) and path.word == "last"
            run = (path.run or self._run) if is_last else None
            use_source(
                (run and last.last_file(open_store(run, options), options)) or run or path,
                partial(load_for_inference, trainer, internals),
                "last" if is_last else "release",
                storage_options=options,
                allow_pickle=self.options.allow_pickle or weights_only is False,
            )

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._fit:
            self._fit.batch_done(outputs)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """A file from `trainer.save_checkpoint` holds the average as Lightning's own WeightAveraging would put it."""
        if self._fit and not self._fit.dumping and (ema := self.ema):
            weights, own = self._fit.weights, checkpoint["state_dict"]
            checkpoint["current_model_state"] = {**own, **weights.wrapped(ema.set_aside or {})}
            checkpoint["state_dict"] = {**own, **weights.wrapped(ema.state_dict()["ema"])}
            checkpoint["averaging_state"] = {"n_averaged": torch.tensor(ema.updates)}

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit and self._fit.core.state is not State.CLOSED:
            self._fit.finish_without_training()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._let_go()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._let_go()

    def _let_go(self, *, everything: bool = False) -> None:
        while self._undo:
            self._undo.pop().close()
            if not everything:
                return

    def _close_fit(self) -> None:
        fit, self._fit = self._fit, None
        if fit:
            fit.core.close(failed=True)

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """All that it needs is in the manifests."""

    def _save_nothing(self, *_: Any, **__: Any) -> None:
        """ModelCheckpoint would save here."""

    on_train_start = on_train_epoch_end = on_validation_end = on_train_end = _save_nothing
