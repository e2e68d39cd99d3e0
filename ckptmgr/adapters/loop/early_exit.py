"""The time between the end of a plain loop and the manager's closing, when the last of the training is still unsaved.

A script that stops early often loads its best weights next, for a final test, and may never close the manager. The
loop's end is no place to save: the script may go on with the same epoch, or be on its way out with an exception.
"""

import dis
import inspect
import multiprocessing
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from ckptmgr.core import Checkpointer, State
from ckptmgr.errors import CheckpointError
from ckptmgr.run.history import STARTS
from ckptmgr.storage import reporting

_unsaved: dict[EarlyExit, None] = {}
"""Those that must live until the process exits, even if the script drops their managers."""
_managers: Counter[str] = Counter()
"""For each run, how many managers this process has made."""


def settle_earlier_managers() -> None:
    """Otherwise each trial of a sweep would keep its model, and a retry would find its run locked."""
    while _unsaved:
        early_exit, _ = _unsaved.popitem()
        if early_exit.on_purpose:
            early_exit.flush()


class EarlyExit:
    def __init__(self, core: Checkpointer, flush: Callable[[], None]) -> None:
        self._core, self.flush = core, flush
        url = core.status.store.url
        _managers[url] += 1
        self._number = _managers[url]
        self.has_left = self.on_purpose = False

    def keep_alive(self) -> None:
        _unsaved[self] = None

    def note(self, *, for_good: bool = True) -> None:
        """Call when a loop is left by `break`, `return` or an exception. One over batches may not be `for_good`."""
        if self._core.state is State.CLOSED:
            return
        self.forget()
        self.has_left, self.on_purpose = for_good, _is_left_by_a_statement()
        if self.on_purpose or self._core.best_pending:
            self.keep_alive()
        if for_good:
            self.stash_weights()

    def stash_weights(self) -> None:
        with suppress(Exception):  # the device may be full or broken, and that is the script's error to see
            self._core.stash(weights_only=True)

    def finish_at_exit(self, step: int, *, in_a_batch: bool) -> None:
        """Save what is unsaved if the state is whole, and otherwise raise, unless the process is failing anyway."""
        status = self._core.status
        store, is_alone = status.store, status.world_size == 1
        if step == status.saved_step and not (self._core.best_pending and is_alone):
            return
        with reporting(f"list {store}"):
            if _managers[store.url] != self._number or not (store / STARTS).list():  # taken up again, or deleted
                return
        if (hasattr(sys, "last_exc") or status.signal) and not (self.on_purpose and is_alone):
            return
        # multiprocessing leaves no trace of an exception.
        if not self.on_purpose and (in_a_batch or multiprocessing.parent_process()):
            raise CheckpointError(
                f"The script has ended at step {step}, and {store} is saved up to step {status.saved_step}. "
                "Use the manager in a with block, or call its close()."
            )
        self.flush()

    def forget(self) -> None:
        self.has_left = self.on_purpose = False
        self._core.drop_stash(weights_only=True)
        _unsaved.pop(self, None)


def _is_left_by_a_statement() -> bool:
    """A generator is closed alike in every case, but only `break` and `return` pop it by an instruction of theirs."""
    frame = sys._getframe(2)
    while frame.f_code.co_flags & inspect.CO_GENERATOR and frame.f_back:
        frame = frame.f_back
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("POP_TOP", "POP_ITER")
