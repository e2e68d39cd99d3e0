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

from torch import nn

from ckptmgr.core.checkpointer import Checkpointer
from ckptmgr.core.stash import Stash
from ckptmgr.errors import CheckpointError
from ckptmgr.interop.source import Tree
from ckptmgr.run.history import STARTS
from ckptmgr.storage import reporting

_unsaved: dict[EarlyExit, None] = {}
"""Those that must live until the process exits, even if the script drops their managers."""
_managers: Counter[str] = Counter()
"""For each run, how many managers this process has made."""


def settle_earlier_managers() -> None:
    """Otherwise each trial of a sweep would keep its model, and a retry would find its run locked."""
    while _unsaved:
        leaving, _ = _unsaved.popitem()
        if leaving.on_purpose:
            leaving.flush()


class EarlyExit:
    def __init__(self, core: Checkpointer, flush: Callable[[], None]) -> None:
        self._core, self.flush = core, flush
        _managers[core.lease.store.url] += 1
        self._number = _managers[core.lease.store.url]
        self.has_left = self.on_purpose = False
        self.stash: Stash | None = None
        core.on_close.append(self.forget)

    def keep_alive(self) -> None:
        _unsaved[self] = None

    def note(self, step: int, *, for_good: bool = True) -> None:
        """Call when a loop is left by `break`, `return` or an exception. One over batches may not be `for_good`."""
        core = self._core
        if core.closed:
            return
        self.forget()
        core.step = step
        self.has_left, self.on_purpose = for_good, _is_left_by_a_statement()
        if self.on_purpose or core.scores.pending:
            self.keep_alive()
        if for_good:
            self.hold_on()

    def hold_on(self) -> None:
        """Keep the weights as they are for the last save, unless they have been kept since the last step."""
        core, state = self._core, self._core.state
        if self.stash is None or self.stash.progress != core.progress:
            with suppress(Exception):  # the device may be full or broken, and that is the script's error to see
                modules = {key: item.state_dict() for key, item in state.extra.items() if isinstance(item, nn.Module)}
                self.stash = Stash(
                    state.tree() | Tree(extra=modules), core.progress, core.options.max_staging_bytes, ["extra"]
                )

    def finish_at_exit(self, *, in_a_batch: bool) -> None:
        """Save what is unsaved if the state is whole, and otherwise raise, unless the process is failing anyway."""
        core, store = self._core, self._core.lease.store
        newest = core.saver.save.summary if core.saver.save else core.lease.parent
        saved = newest.step if newest else 0
        if core.step == saved and not (core.scores.pending and core.ranks.size == 1):
            return
        with reporting(f"list {store}"):
            if _managers[store.url] != self._number or not (store / STARTS).list():  # taken up again, or deleted
                return
        has_failed = hasattr(sys, "last_exc") or bool(core.signals.received)
        if has_failed and not (self.on_purpose and core.ranks.size == 1):
            return
        # multiprocessing leaves no trace of an exception.
        if not self.on_purpose and (in_a_batch or multiprocessing.parent_process()):
            raise CheckpointError(
                f"The script has ended at step {core.step}, and {store} is saved up to step {saved}. "
                "Use the manager in a with block, or call its close()."
            )
        self.flush()

    def forget(self) -> None:
        self.has_left = self.on_purpose = False
        self.stash = None
        _unsaved.pop(self, None)


def _is_left_by_a_statement() -> bool:
    """A generator is closed alike in every case, but only `break` and `return` pop it by an instruction of theirs."""
    frame = sys._getframe(2)
    while frame.f_code.co_flags & inspect.CO_GENERATOR and frame.f_back:
        frame = frame.f_back
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("POP_TOP", "POP_ITER")
