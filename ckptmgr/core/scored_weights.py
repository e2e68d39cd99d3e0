"""The weights that earned a score, kept apart if the script has others in place by the time of the save."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

from ckptmgr.core.stash import Stash
from ckptmgr.core.state import TrainingState
from ckptmgr.engine.tensors import is_distributed
from ckptmgr.errors import OptionError
from ckptmgr.run.records import WeightSet
from ckptmgr.training.weight_copies import changed_since, copy_of


class Changes(NamedTuple):
    """One rank's view of what has changed since the score."""

    names: set[str]
    is_missing: bool
    """Whether this rank holds a part of the model that no other does, and was not told of the score."""


def agreed(views: list[Changes]) -> set[str]:
    names = set[str]().union(*(view.names for view in views))
    if names and any(view.is_missing for view in views):
        raise OptionError(
            "The weights have changed since they were scored, and each rank holds only a part of them. "
            "Call report on every rank."
        )
    return names


class ScoredWeights:
    def __init__(self, state: TrainingState, budget: int | None) -> None:
        self._state, self._budget = state, budget
        self._step, self.are_final = -1, False
        self._copies: dict[WeightSet, dict[str, Any]] = {}
        self._with_buffers, self._is_reshaped = True, False

    def hold(self, step: int, weights: WeightSet, *, with_buffers: bool = True) -> None:
        """Unless `with_buffers`, later changes to buffers alone belong to the scored weights, as a calibration does."""
        self.forget_unless(step)
        self._copies.pop(weights, None)
        self._step, self._with_buffers = step, with_buffers
        self._copies[weights] = copy_of(self._state.weights_of(weights), self._budget)

    def hold_final(self, step: int, weights: Mapping[str, Any]) -> None:
        """For the weights that training is about to end with, and that nothing has scored."""
        self._step, self._with_buffers, self._copies = step, True, {"live": dict(weights)}
        self.are_final = True

    def forget_unless(self, step: int | None) -> None:
        if self._copies and step != self._step:
            self._copies = {}

    def changes(self, step: int, weights: WeightSet, stash: Stash | None) -> Changes:
        self.forget_unless(step)
        state = self._state
        if weights not in self._copies:
            return Changes(set(), bool(state.elsewhere) or any(map(is_distributed, state.first_parameter())))
        present = (stash and stash.weights.get(weights)) or state.weights_of(weights)
        names = changed_since(self._copies[weights], present)
        self._is_reshaped = present.keys() != self._copies[weights].keys()
        names |= set(itertools.islice(present, 1) if self.are_final else ())
        counts = self._with_buffers or not names.isdisjoint(state.weights.survey().parameters)
        return Changes(names if counts else set(), False)

    def over(self, stored: Mapping[str, Any], weights: WeightSet, names: set[str]) -> dict[str, Any] | None:
        """`stored` as it was scored. It shares the tensors that have not changed, so they are written once."""
        if not names or (copy := self._copies.get(weights)) is None:
            return None
        if self._is_reshaped:
            return copy
        return {name: copy[name] if name in names and name in copy else value for name, value in stored.items()}
