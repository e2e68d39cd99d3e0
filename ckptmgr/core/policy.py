"""When a save is due. Nothing here reads, writes or asks another rank."""

import math
import time

from ckptmgr.core.adapter import Counters
from ckptmgr.options import Options
from ckptmgr.run.records import Reason


class SavePolicy:
    def __init__(self, options: Options, at: Counters) -> None:
        self._options = options
        self._counted_step = at.step
        self.note_save(at)

    def note_save(self, at: Counters) -> None:
        self.pending: Reason | None = None
        """Why a save is owed."""
        self.has_changed = False
        """Set when there is something to save that the counters may not show."""
        self.deadline = time.monotonic() + (self._options.every_minutes or math.inf) * 60
        self._saved = at

    def is_unsaved(self, at: Counters) -> bool:
        return bool(self.pending) or self.has_changed or at != self._saved

    def count_steps(self, step: int) -> bool:
        """Several optimizers may take a step each in one batch, so a multiple can be passed without being met."""
        before, self._counted_step = self._counted_step, step
        for every in (self._options.every_steps, self._options.keep_every_steps):
            if every and step // every > before // every:
                self.pending = Reason.STEP
                return True
        return False

    def count_epoch(self, at: Counters, *, final: bool) -> bool:
        self.count_steps(at.step)
        if final or (self._options.every_epochs and (at.epoch + 1) % self._options.every_epochs == 0):
            self.pending = Reason.END if final else Reason.EPOCH
        return self.pending is not None
