"""The optimizers, schedulers and scaler that an adapter hands to the core."""

from typing import Any

from ckptmgr.errors import OptionError
from ckptmgr.training.optimizers import TrackedOptimizer
from ckptmgr.training.resumable_loader import is_stateful
from ckptmgr.training.schedules import Schedules


class Optimizers:
    """Make it while they are as the script made them: a resume compares those settings with the run's."""

    def __init__(self, optimizer: Any = None, scheduler: Any = None, scaler: Any = None) -> None:
        """`optimizer` and `scheduler` are each one, a list or None."""
        self.schedulers, self.scaler = as_list(scheduler), scaler
        for item in as_list(optimizer):
            if not hasattr(item, "param_groups"):
                raise OptionError(f"optimizer must be a torch optimizer or a list of them, not {type(item).__name__}.")
        for item in [*self.schedulers, *([] if scaler is None else [scaler])]:
            if not is_stateful(item):
                raise OptionError(f"A scheduler or scaler needs state_dict and load_state_dict, unlike {item!r}.")
        self._tracked = list(map(TrackedOptimizer, as_list(optimizer)))
        self._schedules = Schedules(self._tracked, self.schedulers)
        self.counts_steps = any(tracked.counts_steps for tracked in self._tracked)
        """False if none of them has torch's step hooks."""

    @property
    def steps(self) -> int:
        """Those of the optimizer that has made most."""
        most = 0
        for tracked in self._tracked:
            if tracked.steps > most:
                most = tracked.steps
        return most

    @property
    def group_counts(self) -> list[int]:
        """How many parameter groups each optimizer has."""
        return [len(tracked.optimizer.param_groups) for tracked in self._tracked]


def as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
