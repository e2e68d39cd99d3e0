"""Telling a manager that other weights are about to be loaded into a module that it saves."""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from ckptmgr.engine.weights import unwrapped

_listeners: dict[int, weakref.WeakMethod[Callable[[bool], None]]] = {}
"""By the id of a module, which its listener keeps alive. The hash of a metric changes with its state."""
_stock_load = nn.Module.load_state_dict


def announce_loading(module: nn.Module, *, ours: bool = True) -> None:
    if (reference := _listeners.get(id(unwrapped(module)))) and (listener := reference()):
        listener(ours)


@functools.wraps(_stock_load)
def _announcing_load(module: nn.Module, *arguments: Any, **keywords: Any) -> Any:
    announce_loading(module, ours=False)
    return _stock_load(module, *arguments, **keywords)


def listen(modules: Iterable[nn.Module], listener: Callable[[bool], None]) -> None:
    """`listener` is a method, and is told whether the load is by `load_weights`.

    The class is wrapped, because a hook on a module would end up in the script's copies and pickles of it.
    """
    _listeners.update(dict.fromkeys(map(id, map(unwrapped, modules)), weakref.WeakMethod(listener)))
    if nn.Module.load_state_dict is _stock_load:
        nn.Module.load_state_dict = _announcing_load  # type: ignore[method-assign,assignment]


def stop_listening(listener: Callable[[bool], None]) -> None:
    for key in [key for key, reference in _listeners.items() if reference() in (listener, None)]:
        del _listeners[key]
    if not _listeners and nn.Module.load_state_dict is _announcing_load:
        nn.Module.load_state_dict = _stock_load  # type: ignore[method-assign]
