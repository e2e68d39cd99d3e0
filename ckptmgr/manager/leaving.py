"""The time between the end of a plain loop and the manager's closing, when the last of the training is still unsaved.

A script that stops early often loads its best weights next, for a final test. Saving as the loop is left would avoid
the trouble, but a generator cannot tell `break` from an exception, after which nothing new may be saved.
"""

import weakref
from collections.abc import Callable
from typing import Any

from ckptmgr.engine.weights import announce_loading, before_loading, unwrapped
from ckptmgr.log import log
from ckptmgr.manager.core import Checkpointer


class Leaving:
    def __init__(self, core: Checkpointer, flush: Callable[[], None]) -> None:
        self._core, self._model = core, unwrapped(core.state.model)
        self._left_with: tuple[int, dict[str, list[bytes]]] | None = None
        self._hook: Any = None
        if core.ranks.size == 1:  # a save takes every rank, and often one alone loads
            method = weakref.WeakMethod(flush)
            before_loading[self._model] = lambda: (method() or (lambda: None))()
        core.on_close.append(self.forget)

    @property
    def has_left(self) -> bool:
        return self._left_with is not None

    def note(self) -> None:
        """Call when the loop over the epochs is left by `break`, `return` or an exception."""
        if not self._core.closed:
            self.forget()
            self._left_with = self._steps(), self._core.state.weight_norms()
            self._hook = self._model.register_load_state_dict_pre_hook(announce_loading)

    def forget(self) -> None:
        if self._hook:
            self._hook.remove()
        self._left_with = self._hook = None

    def _steps(self) -> int:
        return sum(tracked.steps for tracked in self._core.state.optimizers)

    def lost_the_weights(self) -> bool:
        """Whether something other than training has changed them since. Every rank calls this."""
        core, left_with = self._core, self._left_with
        if left_with is None:
            return False
        applied = core.state.ema and core.state.ema.set_aside is not None
        (steps, norms), now = left_with, core.state.weight_norms()
        changed = not applied and steps == self._steps() and norms.keys() == now.keys() and norms != now
        if not core.ranks.training.agree(changed, any):
            return False
        if core.unsaved and not core.ranks.rank:
            log.warning(
                "The weights have changed since the loop was left, so its last epoch is not saved. "
                "Call ckpt.save() before changing them."
            )
        return True
