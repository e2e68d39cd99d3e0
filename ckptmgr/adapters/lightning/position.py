"""Where a fit is in its loops and its data, and the way back there."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from lightning.pytorch.callbacks import ProgressBar
from torch.utils._pytree import tree_leaves

from ckptmgr.adapters.lightning.attributes import EpochAttributes
from ckptmgr.adapters.lightning.private import Internals
from ckptmgr.core import Checkpointer, Loaders, ResumableLoader
from ckptmgr.engine.tree import is_storable

_SEED = "PL_GLOBAL_SEED"  # the samplers that Lightning puts in take their seed from here


class FitPosition:
    """It is made before anything is restored, since `estimated_stepping_batches` makes the loaders early."""

    def __init__(self, trainer: Any, internals: Internals) -> None:
        self._trainer, self._internals = trainer, internals
        self.loaders = Loaders(
            model=trainer.lightning_module,
            datamodule=trainer.datamodule,
            callbacks={item.state_key: item for item in trainer.callbacks},
        )
        self.within_epoch = self._batch_is_open = False
        self._limit_lifted = ExitStack()
        self._core: Checkpointer
        self._saved: dict[str, Any] = {}
        """The position that the fit has yet to return to."""
        self._resumables: list[ResumableLoader] = []
        self._made: dict[str, Any] = {}
        """The epoch and the random state in which the training loaders were made."""
        self._attributes = EpochAttributes(trainer)
        self.loaders.watch()
        internals.wrap(make_loaders=self._make_loaders, loaders_made=self._follow_loaders)

    def start(self, core: Checkpointer, resumed: dict[str, Any]) -> None:
        """`resumed` is the loop of a checkpoint that the callback saved. Any other is left to Lightning's restart."""
        internals = self._internals
        if internals.has_loaders and (core.status.parent or not internals.follows_loaders):
            for loader in self._loaders:
                self.loaders.forget(loader)
            internals.drop_loaders()
        self._core, self._saved = core, resumed.get("fit", {})
        core.note_data(self.data)
        if resumed:
            self.loaders.start_over(resumed["loaders"])
            internals.skip_sanity_check()
            if self._saved.get("batch_is_open"):
                self._limit_lifted.enter_context(internals.one_more_step())
            os.environ.pop(_SEED, None)
            os.environ.update({_SEED: str(int(seed))} if (seed := self._saved["seed"]) is not None else {})
        internals.wrap(
            reset_fit=self._reset_fit,
            train_start=self._train_start,
            epoch_start=self._epoch_start,
            reset_epoch=self._reset_epoch,
            batches_start=self._batches_start,
        )

    def close(self) -> None:
        self._limit_lifted.close()
        for resumable in self._resumables:
            resumable.release()
        self.loaders.unwatch()
        self._internals.stop_following()

    @property
    def data(self) -> dict[str, Any]:
        """The training loaders, by number."""
        return {str(number): loader for number, loader in enumerate(self._loaders)}

    @property
    def _loaders(self) -> list[Any]:
        return [resumable.iterable for resumable in self._resumables]

    def capture(self) -> dict[str, Any]:
        saved = {
            "made": self._made,
            "val_loaded": self._internals.validation_loaded,
            "seed": os.environ.get(_SEED),
            "logged": self._internals.logged(within_epoch=self.within_epoch),
            "attributes": self._attributes.capture(self._loaders),
            "streams": [None if self.within_epoch else resumable.between_passes() for resumable in self._resumables],
        }
        if not self.within_epoch:
            return saved
        fetcher, ahead = self._internals.fetcher_state()
        # A batch that was fetched ahead comes back with a replay. Without one, it has to be stored.
        stored = (
            ahead
            if ahead and not all(resumable.replays for resumable in self._resumables) and is_storable(ahead)
            else None
        )
        resumables = [resumable.position() for resumable in self._resumables]
        data = {"fetcher": fetcher, "cursors": resumables, "is_ahead": bool(ahead), "ahead": stored}
        return saved | {"data": data, "batch_is_open": self._batch_is_open}

    @contextmanager
    def before_batch_end(self) -> Iterator[None]:
        """A save in this block has the batch's step, and not yet the validation and the counts that follow it."""
        self._batch_is_open = True
        try:
            yield
        finally:
            self._batch_is_open = False

    def arrive(self) -> None:
        if self._saved:
            self._internals.restore_logged(self._saved["logged"])
            self._core.arrive()
            self._saved = {}

    def restore_metrics(self) -> None:
        """For a fit that will not get as far as its loop."""
        if self._saved:
            self._internals.restore_latest(self._saved["logged"])

    @property
    def has_open_batch(self) -> bool:
        return bool(self._saved.get("batch_is_open"))

    def finish_epoch(self) -> None:
        self.within_epoch = False
        for resumable in self._resumables:
            resumable.finish()

    def _make_loaders(self, make_if_due: Callable[[], None]) -> None:
        before, stored = self._resumables, None if self._internals.has_loaders else self._saved.get("made")
        made = {"epoch": self._trainer.current_epoch} | self.loaders.before_making(stored)
        with self._internals.at_epoch(made["epoch"]):
            make_if_due()
        if self._resumables is not before:
            self._made = made
            if hasattr(self, "_core"):
                self._core.note_data(self.data)

    def _follow_loaders(self, load_their_states: Callable[[], None]) -> None:
        if not self._saved:
            load_their_states()
        if not self._resumables:
            self.loaders.start_over({})
        kept = set(map(id, tree_leaves(self._trainer.train_dataloader)))
        for loader in self._loaders:
            if id(loader) not in kept:
                self.loaders.forget(loader)
        self._resumables = []
        self._internals.stop_following()
        self._resumables = self._internals.follow_loaders(
            lambda loader: ResumableLoader(loader, self.loaders, self._trainer.world_size), asleep=bool(self._saved)
        )

    def _reset_fit(self, reset: Callable[[], None]) -> None:
        if self._saved:
            self._internals.forget_restart(self._saved)
        reset()

    def _train_start(self, fire_hooks: Callable[[], None]) -> None:
        with self.loaders.setting_up():
            fire_hooks()
        if self._saved:
            if "data" in self._saved:
                self._attributes.restore(self._saved["attributes"], self._loaders)
                self._internals.skip_epoch_start(True)
                return
            for resumable, state in zip(self._resumables, self._saved["streams"], strict=False):
                resumable.continue_from(state)
            self._internals.wake_loaders()
            self.arrive()

    def _epoch_start(self, fire_hooks: Callable[[], None]) -> None:
        with (
            nullcontext() if self._saved else self._attributes.taken_back(),
            self._attributes.watching(self._loaders),
        ):
            fire_hooks()
        if self._saved:
            self._internals.skip_epoch_start(False)
            for callback in self._trainer.callbacks:
                if isinstance(callback, ProgressBar):
                    callback.on_train_epoch_start(self._trainer, self._trainer.lightning_module)

    def _reset_epoch(self, reset: Callable[[], None]) -> None:
        if not self._saved:
            reset()

    def _batches_start(self, start: Callable[[Any], None], fetcher: Any) -> None:
        start(fetcher)
        self.within_epoch = True
        if not self._saved:
            return
        data, batch_is_open = self._saved["data"], self._saved.get("batch_is_open")
        replay = data["is_ahead"] and data["ahead"] is None
        pairs = list(zip(self._resumables, data["cursors"], strict=True))
        for resumable, position in pairs:
            resumable.resume(position, replay=replay)
        ahead = [resumable.last for resumable in self._resumables] if replay else data["ahead"] or []
        resumable, position = max(pairs, key=lambda pair: pair[1]["batches"])
        self._internals.wake_loaders()
        self._internals.resume_fetcher(data["fetcher"], ahead, resumable.batches - position["batches"])
        self.arrive()
        if batch_is_open:
            self._limit_lifted.close()
            self._internals.end_batch(fetcher)
