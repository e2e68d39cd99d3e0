"""Optimizers that train a model without its manager's knowing, as one made in place of another does."""

import functools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from ckptmgr.log import log
from ckptmgr.training.optimizers import TrackedOptimizer

_watchers: list[weakref.ref[UntrackedOptimizers]] = []


@functools.cache
def _watch_all_optimizers() -> None:
    def before_step(optimizer: Optimizer, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            for reference in _watchers:
                if watcher := reference():
                    watcher.note(optimizer)

    register_optimizer_step_pre_hook(before_step)


class UntrackedOptimizers:
    def __init__(self, model: nn.Module, tracked: list[TrackedOptimizer], others: Iterable[Any]) -> None:
        """An optimizer is saved if one of the `tracked`, or of the `others`, is it or holds it."""
        self._model, self._tracked = model, tracked
        self._saved = [*(item.optimizer for item in tracked), *others]
        self._seen: weakref.WeakKeyDictionary[Optimizer, int | None] = weakref.WeakKeyDictionary()
        """For each stranger, the count of the tracked steps when it last stepped."""
        self._own = {id(item.optimizer) for item in tracked}
        self._has_warned = False
        if tracked:
            _watch_all_optimizers()
            _watchers[:] = [reference for reference in (*_watchers, weakref.ref(self)) if reference()]

    def close(self) -> None:
        _watchers[:] = [reference for reference in _watchers if reference() not in (self, None)]

    def note(self, optimizer: Optimizer) -> None:
        if id(optimizer) in self._own:
            return
        if optimizer not in self._seen:
            trained = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
            is_saved = any(item is optimizer for item in _within(self._saved, 2))
            is_stranger = not is_saved and not trained.isdisjoint(map(id, self._model.parameters()))
            self._seen[optimizer] = 0 if is_stranger else None
        if self._seen[optimizer] is not None:
            self._seen[optimizer] = self._steps()

    def _steps(self) -> int:
        return sum(item.steps for item in self._tracked)

    def names(self) -> list[str]:
        """Of those that a resume would miss: they have taken over, or have state that outlasts a warm-up."""
        strangers = ((item, steps) for item, steps in self._seen.items() if steps is not None)
        names = sorted(
            type(item).__name__ for item, steps in strangers if (item.state and steps) or steps == self._steps()
        )
        if names and not self._has_warned:
            self._has_warned = True
            log.warning(
                "The manager was not given the %s that trains the model, so a resume will be refused.", names[0]
            )
        return names


def _within(values: Iterable[Any], depth: int) -> Iterator[Any]:
    for value in values:
        yield value
        if depth:
            is_list = isinstance(value, list | tuple) and len(value) < 100
            yield from _within(value if is_list else list(getattr(value, "__dict__", {}).values()), depth - 1)
