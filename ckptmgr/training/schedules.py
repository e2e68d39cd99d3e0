"""The schedules as the script made them, and how one that differs from the run's takes over."""

import copy
import dis
import functools
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from types import FunctionType
from typing import Any

from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from ckptmgr.training.optimizers import TrackedOptimizer

_PROGRESS = {
    *("last_epoch", "_step_count", "_last_lr", "_is_initial", "_get_lr_called_within_step", "base_lrs"),
    *("best", "num_bad_epochs", "cooldown_counter", "T_cur", "T_i"),
}
"""What torch's schedulers hold besides their settings."""
_RATES = ("base_lrs", "_last_lr", "base_values")


def key_of(kind: str, number: int, group: int = 0) -> str:
    return kind + (f".{number}" if number else "") + (f".group{group}" if group else "")


def state_settings(state: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(state, Counter):
        yield name, sorted(state.elements())
    elif isinstance(state, Mapping):
        for key, value in state.items():
            if key not in _PROGRESS:
                yield from state_settings(value, f"{name}.{str(key).lstrip('_')}")
    elif isinstance(state, list) and any(isinstance(item, Mapping) for item in state):
        yield from state_settings(dict(enumerate(state)), name)
    else:
        yield name, state


def _family(scheduler: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    yield name, scheduler
    for number, inner in enumerate(getattr(scheduler, "_schedulers", ())):
        yield from _family(inner, f"{name}.schedulers.{number}")


def _bound_numbers(function: Any) -> dict[str, Any]:
    """Those of a rate function, which its scheduler's state leaves out."""
    bound = dict(function.keywords) if isinstance(function, functools.partial) else {}
    with suppress(AttributeError, ValueError):
        cells = (cell.cell_contents for cell in function.__closure__ or ())
        bound |= dict(zip(function.__code__.co_freevars, cells, strict=True))
    numbers = {name: value for name, value in bound.items() if type(value) in (int, float)}
    if isinstance(function, FunctionType):
        loads = (item for item in dis.get_instructions(function) if item.opname in ("LOAD_CONST", "LOAD_SMALL_INT"))
        numbers["constants"] = [item.argval for item in loads if type(item.argval) in (int, float)]
    return numbers


class Schedules:
    def __init__(self, optimizers: Sequence[TrackedOptimizer], schedulers: Sequence[Any]) -> None:
        self._optimizers, self._schedulers = optimizers, schedulers
        self._initial = [copy.deepcopy(scheduler.state_dict()) for scheduler in schedulers]
        # Only of torch's own can the settings be told from the progress once training has begun.
        self._are_new = not any(tracked.holder.state for tracked in optimizers)
        self._replayed: dict[object, tuple[list[Any], list[dict[str, Any]]]] = {}

    def settings(self) -> dict[str, Any]:
        found: dict[str, Any] = {"scheduler.class": None}
        for number, (scheduler, state) in enumerate(zip(self._schedulers, self._initial, strict=True)):
            key = key_of("scheduler", number)
            if isinstance(state, Mapping) and (self._are_new or type(scheduler).__module__.startswith("torch.")):
                found |= state_settings(state, key)
            for name, member in _family(scheduler, key):
                found[f"{name}.class"] = type(member).__name__
                for function in getattr(member, "lr_lambdas", ())[:1]:
                    found |= state_settings(_bound_numbers(function), name)
        return found

    def fits(self, number: int, changed: Collection[str]) -> bool:
        """Whether a scheduler can take its stored state."""
        return not any(key.endswith(".class") for key in _own_keys(changed, number))

    def take_over(self, stored: Sequence[Any], changed: Collection[str], epochs: int, steps: int) -> None:
        """Call once the run's state is loaded. Where settings have `changed`, the script's go on from here."""
        for number, tracked in enumerate(self._optimizers):
            mine = {i: item for i, item in enumerate(self._schedulers) if _optimizer_of(item) is tracked.optimizer}
            groups = list(zip(tracked.initial_groups, tracked.optimizer.param_groups, strict=False))
            edits = [
                [name for name in initial if f"{key_of('optimizer', number, position)}.{name}" in changed]
                for position, (initial, _) in enumerate(groups)
            ]
            rate = float(groups[0][1]["lr"])
            before = [group.get("initial_lr") for _, group in groups]
            for (initial, group), names in zip(groups, edits, strict=True):
                _update(group, {name: initial[name] for name in names if name != "lr"})
            rescheduled = any(_own_keys(changed, i) for i in mine or range(len(stored)))
            rescheduled |= bool(mine) and f"{key_of('optimizer', number)}.class" in changed
            lengthened = "length" in changed and any(map(_has_moved, mine.values()))
            has_other_rate = any(name.endswith(("lr", "momentum")) for names in edits for name in names)
            if not (rescheduled or lengthened or has_other_rate):
                continue
            counts = {i: _steps_between(self._initial[i], stored[i]) if i < len(stored) else 0 for i in mine}
            if "lr" in edits[0]:
                _scale_added_groups(tracked, mine.values(), float(before[0] or rate))
            if (mine or rescheduled) and all(map(_can_be_replayed, mine.values())):
                self._replay(tracked, {i: epochs if count is None else count for i, count in counts.items()})
                continue
            ratios = _scale_rates(groups, edits, before)
            for i, scheduler in mine.items():
                state, keys = scheduler.state_dict(), _own_keys(changed, i)
                edited = {key.removeprefix(key_of("scheduler", i)).split(".")[1] for key in keys}
                _scale(state, ratios)
                settings = {key: value for key, value in self._initial[i].items() if key.lstrip("_") in edited}
                scheduler.load_state_dict(state | settings)
                if hasattr(scheduler, "step_update"):  # timm's are told the time, and one of these is for its unit
                    scheduler.step(epochs)
                    scheduler.step_update(steps)

    def _replay(self, tracked: TrackedOptimizer, counts: Mapping[int, int]) -> None:
        """Most schedules have no formula for a given step, so they are run from their start."""
        schedulers, key = [self._schedulers[i] for i in counts], (id(tracked), *counts.items())
        present = [copy.deepcopy(scheduler.state_dict()) for scheduler in schedulers]
        if key not in self._replayed:
            self._replayed[key] = self._run(tracked, counts)
        states, groups = copy.deepcopy(self._replayed[key])
        for scheduler, state, old in zip(schedulers, states, present, strict=True):
            for name in _RATES:  # of groups that training has added
                state |= {name: state[name] + old[name][len(groups) :]} if name in state and name in old else {}
            scheduler.load_state_dict(state)
        live = tracked.optimizer.param_groups
        for group, initial, replayed in zip(live, tracked.initial_groups, groups, strict=False):
            moved = {name for name in initial if name.endswith("lr") or repr(replayed[name]) != repr(initial[name])}
            _update(group, {name: replayed[name] for name in moved})

    def _run(self, tracked: TrackedOptimizer, counts: Mapping[int, int]) -> tuple[list[Any], list[dict[str, Any]]]:
        optimizer, groups = tracked.optimizer, copy.deepcopy(tracked.initial_groups)
        live, optimizer.param_groups = optimizer.param_groups, groups
        try:
            for i in counts:
                self._schedulers[i].load_state_dict(copy.deepcopy(self._initial[i]))
            longest = max(counts.values(), default=0)
            # They warn of a step before the optimizer's, and some refuse one past their end.
            with warnings.catch_warnings(action="ignore"), suppress(ValueError):
                for tick in range(longest):
                    for i, count in counts.items():
                        if (tick + 1) * count // longest > tick * count // longest:
                            self._schedulers[i].step()
        finally:
            optimizer.param_groups = live
        return [copy.deepcopy(self._schedulers[i].state_dict()) for i in counts], groups


def _optimizer_of(scheduler: Any) -> Any:
    return getattr(scheduler, "optimizer", None)


def _own_keys(changed: Collection[str], number: int) -> list[str]:
    prefix = f"{key_of('scheduler', number)}."
    return [key for key in changed if key.startswith(prefix) and not key.removeprefix(prefix)[0].isdigit()]


def _position(state: Any) -> int | None:
    if not isinstance(state, Mapping):
        return None
    if "last_epoch" in state:
        return int(state["last_epoch"])
    return _position(next(iter(state.get("_schedulers", ())), None))


def _steps_between(initial: Any, stored: Any) -> int | None:
    first, last = _position(initial), _position(stored)
    return None if first is None or last is None else last - first


def _can_be_replayed(scheduler: Any) -> bool:
    members = (member for _, member in _family(scheduler))
    return all(isinstance(member, LRScheduler) and not isinstance(member, ReduceLROnPlateau) for member in members)


def _has_moved(scheduler: Any) -> bool:
    """Whether a rate function no longer gives the run's rate, as when it reads the length from a global."""
    return any(
        member.base_lrs[0] * member.lr_lambdas[0](member.last_epoch) != member.get_last_lr()[0]
        for _, member in _family(scheduler)
        if isinstance(member, LambdaLR) and member.last_epoch > 0
    )


def _update(group: dict[str, Any], values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        if hasattr(group.get(name), "fill_"):  # a compiled or captured step holds on to it
            group[name].fill_(float(value))
        else:
            group[name] = copy.deepcopy(value)


def _scale_added_groups(tracked: TrackedOptimizer, schedulers: Iterable[Any], old: float) -> None:
    """Those that training has added, as when layers are unfrozen, follow the first group's rate."""
    first, count = tracked.initial_groups[0], len(tracked.initial_groups)
    ratio = float(first.get("initial_lr", first["lr"])) / old if old else 1.0
    added = dict(enumerate(tracked.optimizer.param_groups[count:], count))
    for group in added.values():
        _update(group, {name: group[name] * ratio for name in ("lr", "initial_lr") if name in group})
    for scheduler in schedulers if added else ():
        _scale(state := scheduler.state_dict(), dict.fromkeys(added, ratio))
        scheduler.load_state_dict(state)


def _scale_rates(groups: Sequence[Any], edits: Sequence[list[str]], before: Sequence[Any]) -> dict[int, float]:
    ratios = {}
    for position, ((initial, group), names, old) in enumerate(zip(groups, edits, before, strict=True)):
        if "lr" in names:
            new = initial.get("initial_lr", initial["lr"])
            ratios[position] = float(new) / float(old) if old else 1.0
            _update(group, {"lr": group["lr"] * ratios[position], "initial_lr": new} if old else {"lr": new})
    return ratios


def _scale(state: dict[str, Any], ratios: Mapping[int, float]) -> None:
    for key in _RATES:
        if isinstance(state.get(key), list):
            state[key] = [rate * ratios.get(position, 1) for position, rate in enumerate(state[key])]
