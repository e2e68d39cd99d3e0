"""Whether a run is finished, and whether a start that trains nothing is the one that finished it."""

from collections.abc import Mapping
from typing import Any

from ckptmgr.core.adapter import Counters
from ckptmgr.core.resume_check import ResumeCheck


class Completion:
    def __init__(self, check: ResumeCheck) -> None:
        self._check = check
        self.is_declared = False
        """Whether the script has said that the run is finished, as after early stopping."""
        self.length: tuple[int | None, int | None] | None = None
        self._is_idle: bool | None = None
        """True if this start will train nothing, and False if it may turn out to. None once that has been checked."""

    def review(self, loop: Mapping[str, Any], at: Counters, data: Mapping[str, Any], *, idle: bool) -> bool:
        """For a start that has restored `loop`, and has trained nothing since. Returns whether the run is finished."""
        check, length = self._check, self.length or (None, None)
        self.is_declared = bool(loop.get("finished")) and not check.lengths_changed
        is_done, is_same_loop = idle or self.is_declared or at.reaches(*length), check.stored_limits == length
        if idle or (is_done and 0 not in length):  # 0 asks for no training
            check.trial.note_data(
                {name: item for name, item in data.items() if f"data.{name}" in loop.get("trial", ())}
            )
            self._is_idle = True
            if idle or is_same_loop:  # any other loop may be followed by one that trains
                self.confirm()
        elif not (is_done or self._is_idle):  # a script that has stopped early may leave its loop again at once
            self._is_idle = False if is_same_loop else None
        return is_done

    def confirm(self, *, is_finished: bool = False) -> None:
        """Call once it is certain that this start has trained nothing."""
        if is_finished or self._is_idle is not None:
            self._check.require_same_trial(is_finished=is_finished or bool(self._is_idle))
        self._is_idle = None
