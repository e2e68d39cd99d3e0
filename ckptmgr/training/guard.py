"""Keeping an optimizer's state unchanged while it is being copied in the background."""

import itertools
import sys
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ckptmgr.engine.tensors import ORDINARY, local

# References as `_most_references` counts them, to something that one container holds.
_SOLE_OWNER = max(map(sys.getrefcount, [object()]))
_probe = torch.empty(1, device="cpu")
_UNHELD_STORAGE = max(map(sys.getrefcount, [_probe.untyped_storage()]))
_is_tensor = type.__instancecheck__.__get__(Tensor)  # adds no reference of its own, and runs no Python


_waits: weakref.WeakKeyDictionary[Optimizer, Callable[[], None]] = weakref.WeakKeyDictionary()


def guard(optimizer: Optimizer, wait: Callable[[], None]) -> None:
    """The first access to its state will `wait`. The class does the watching, so that no object changes its type.

    torch's optimizers touch their state only after the closure, so under Lightning too the copy overlaps the backward.
    """
    _waits[optimizer] = wait
    type(optimizer).__getattribute__ = _watching_attributes  # type: ignore[method-assign,assignment]


def release(optimizer: Optimizer) -> None:
    """Not done by the first access, which may be a compiler's: that would not expect the class to change."""
    if _waits and (wait := _waits.get(optimizer)):
        wait()
        del _waits[optimizer]
        if type(optimizer) not in map(type, _waits):
            del type(optimizer).__getattribute__


def _watching_attributes(optimizer: Optimizer, name: str) -> Any:
    if name in ("state", "__dict__") and (wait := _waits.get(optimizer)):
        wait()
    return object.__getattribute__(optimizer, name)


def can_be_guarded(optimizer: Optimizer) -> bool:
    """Whether every way to the optimizer's tensors leads through `optimizer.state`, but for one that the save holds."""
    stock = type(optimizer).__module__.split(".")[:2] == ["torch", "optim"] and type(optimizer) is not torch.optim.LBFGS
    if not stock or any(group.get("capturable") or group.get("differentiable") for group in optimizer.param_groups):
        return False
    if (
        _most_references(vars(optimizer)[name] for name in ["state"]) > _SOLE_OWNER
        or _most_references(map(vars, [optimizer])) > _SOLE_OWNER
    ):
        return False
    entries = optimizer.state.values()
    if _most_references(entries) > _SOLE_OWNER:
        return False
    tensors = list(_tensors(entries))
    return _most_references(tensors) <= _SOLE_OWNER + 2 and not has_aliases(tensors)  # this list, and the save


def belong_to(tensors: Collection[Tensor], optimizers: Iterable[Optimizer]) -> bool:
    """Whether they are all of these optimizers' state. A hook may have put others into the state dict."""
    entries = itertools.chain.from_iterable(optimizer.state.values() for optimizer in optimizers)
    own = list(itertools.chain.from_iterable(map(dict.values, entries)))
    in_order = len(own) == len(tensors) and all(map(is_, own, tensors, strict=True))
    return in_order or set(map(id, own)).issuperset(map(id, tensors))


def _tensors(entries: Collection[dict[str, Any]]) -> Iterator[Tensor]:
    return filter(_is_tensor, itertools.chain.from_iterable(map(dict.values, entries)))


def _most_references(values: Any) -> int:
    return max(map(sys.getrefcount, values), default=0)


def has_aliases(tensors: Collection[Tensor]) -> bool:
    """Whether a weak reference, another tensor or an array leads to the memory of one of these."""
    if any(map(weakref.getweakrefcount, tensors)):
        return True
    internals: Any = torch._C
    shares = tensors if set(map(type, tensors)) <= {*ORDINARY} else list(map(local, tensors))
    counts = map(internals._storage_Use_Count, map(internals._storage_address, shares))
    # A storage's Python object counts as a user once anybody has asked for it, whether or not they still hold it.
    storages = list(map(Tensor.untyped_storage, itertools.compress(shares, map((1).__lt__, counts))))
    users = map(internals._storage_Use_Count, map(attrgetter("_cdata"), storages))
    return (
        max(users, default=0) > 2
        or _most_references(storages) > _UNHELD_STORAGE
        or any(map(weakref.getweakrefcount, storages))
    )
