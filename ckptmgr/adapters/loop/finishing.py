"""Whether a plain loop's run is finished, and whether a start that trains nothing is the one that finished it."""

from ckptmgr.adapters.loop.epochs import Epochs
from ckptmgr.adapters.loop.objects import Objects, Restored
from ckptmgr.core.checkpointer import Checkpointer
from ckptmgr.run.records import Ending


class Finishing:
    def __init__(self, core: Checkpointer, objects: Objects, epochs: Epochs) -> None:
        self._core, self._objects, self._epochs = core, objects, epochs
        self.restored: Restored | None = None
        self._knows_limits = self._is_idle = self._may_be_idle = False

    @property
    def _untrained(self) -> Restored | None:
        """What was restored, for as long as no step has been made since."""
        restored = self.restored
        at = restored and restored.source.summary
        return restored if at and (self._objects.step, self._core.epoch) == (at.step, at.epoch) else None

    def take_up_limits(self, count: int | None, max_steps: int | None) -> None:
        core, variables = self._core, self._epochs.variables
        core.declared_finished = False
        if (restored := self._untrained) is None or variables is None:
            return
        if not self._knows_limits:
            self._knows_limits = True
            self._objects.follow_length(restored)
        core.declared_finished = bool(restored.loop.get("finished")) and not core.resume_check.lengths_changed
        if self._epochs.is_done(count, max_steps) and 0 not in (count, max_steps):  # 0 asks for no training
            names = [key.removeprefix("data.") for key in restored.loop.get("trial", ()) if key.startswith("data.")]
            core.resume_check.trial.note_data(variables.fingerprints(names))
            self._is_idle = True
            # Any other loop than the one that finished the run may be followed by one that trains.
            if core.resume_check.stored_limits == (count, max_steps):
                self.require_same_trial()
        # A script that has stopped early may leave its loop again at once.
        self._may_be_idle = not self._epochs.is_done(count, max_steps) and core.resume_check.stored_limits == (
            count,
            max_steps,
        )

    def require_same_trial(self) -> None:
        if (self._is_idle or self._may_be_idle) and self._untrained:
            self._core.resume_check.require_same_trial(is_finished=self._is_idle)
        self._is_idle = self._may_be_idle = False

    def declare(self) -> None:
        core = self._core
        if (restored := self._untrained) and restored.loop.get("finished"):
            self._is_idle = True
            self.require_same_trial()
        elif not core.declared_finished and core.ended != Ending.FINISHED:
            core.unsaved = self._epochs.has_boundaries = True
        core.declared_finished = True
