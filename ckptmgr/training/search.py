"""A bounded walk over what objects hold, which runs none of their code and names each thing by its path."""

import functools
import random
import site
import sys
import sysconfig
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePath
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
ARRAYS = (torch.Tensor, np.ndarray)
ATOMS = (bool, int, float, complex, str, bytes, type(None), np.generic, PurePath)
_DEPTH, _WIDTH, _BUDGET = 32, 64, 500_000
_INSTALLED = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *site.getsitepackages(),
    site.getusersitepackages(),
    f"{Path(__file__).parents[1]}/",
    "<frozen",
)
_FRAMEWORKS = {"torch", "torchdata", "numpy", "lightning", "ckptmgr", *sys.stdlib_module_names} - {"__main__"}
_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"_modules", "_forward_hooks", "_forward_pre_hooks"}
_EMPTY_IF_FALSE = {dict, OrderedDict, type(None)}

Edges = list[tuple[Any, Any, dict[Any, Any] | None]]


class Found(NamedTuple):
    path: str
    value: Any
    owner: Any
    """The nearest object above it that is no plain container."""
    holder: dict[Any, Any] | None
    """The dict that has it under `key`, if one does."""
    key: Any


def walk(
    *groups: Mapping[str, Any], code: bool = False, stop: Callable[[Any], bool] = lambda _: False
) -> Iterator[Found]:
    """Each group of roots in turn, nearest first. With `code`, then what closures, classes and their globals hold."""
    seen: dict[int, Any] = {}
    for roots in groups:
        yield from _walk(roots, seen, code, stop)


def _walk(roots: Mapping[str, Any], seen: dict[int, Any], code: bool, stop: Callable[[Any], bool]) -> Iterator[Found]:
    near, far = deque((Found(name, root, None, None, name), 0) for name, root in roots.items()), deque[Any]()
    budget = _BUDGET
    while near or far:
        found, depth = (near or far).popleft()
        value = found.value
        if id(value) in seen or _role(type(value)) == "nothing":
            continue
        seen[id(value)] = value
        yield found
        if depth >= _DEPTH or budget <= 0 or _role(type(value)) == "leaf" or stop(value):
            continue
        owner = found.owner if type(value) in (list, tuple, dict) else value
        for queue, edges in ((near, _held(value)), (far, _named_by_code(value) if code else [])):
            if not edges:
                continue
            budget -= len(edges)
            queue.extend(
                (Found(f"{found.path}.{key}", child, owner, holder, key), depth + 1)
                for key, child, holder in edges
                if _role(type(child)) != "nothing" and id(child) not in seen
            )


def _once_per_class[Result](function: Callable[[type], Result]) -> Callable[[type], Result]:
    """Unlike `functools.cache`, it keeps no class alive: one that a function defines may hold a whole model."""
    known: dict[int, Result] = {}

    @functools.wraps(function)
    def remembering(kind: type) -> Result:
        if id(kind) not in known:
            known[id(kind)] = function(kind)
            weakref.finalize(kind, known.pop, id(kind), None)
        return known[id(kind)]

    return remembering


@_once_per_class
def _role(kind: type) -> str:
    # A dataset may point back at Lightning's trainer, and through it at everything.
    is_trainer = any(base.__name__ == "Trainer" and package(base) == "lightning" for base in kind.__mro__)
    if issubclass(kind, ATOMS) or is_trainer or package(kind) in ("ckptmgr", "logging"):
        return "nothing"
    return "leaf" if issubclass(kind, (*ARRAYS, *GENERATORS, ModuleType)) else "branch"


def package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def attributes_of(value: Any) -> dict[str, Any]:
    """Without a word to its `__getattr__`."""
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError, TypeError:
        return {}
    return attributes if type(attributes) is dict else {}


def gives_items(value: Any) -> bool:
    """Whether it is a dataset, a sampler or a loader, rather than a container or an array."""
    kind = type(value)
    plain = issubclass(kind, (*ATOMS, *ARRAYS, Mapping, tuple, nn.Module)) or package(kind) in sys.stdlib_module_names
    return not plain and (hasattr(kind, "__getitem__") or hasattr(kind, "__iter__"))


def is_a_part(value: Any) -> bool:
    """Whether it makes or changes samples, rather than being one."""
    return gives_items(value) or callable(value) or issubclass(type(value), GENERATORS)


def _held(value: Any) -> Edges:
    kind = type(value)
    if kind in (MethodType, BuiltinMethodType):
        return [("self", value.__self__, None)]
    if issubclass(kind, functools.partial):
        return [(name, getattr(value, name), None) for name in ("func", "args", "keywords")]
    edges: Edges = []
    if issubclass(kind, dict) and _is_worth_a_look(dict.__len__(value), iter(dict.values(value))):
        edges += [(key, item, value) for key, item in list(dict.items(value)) if type(key) in (str, int)]
        if kind is OrderedDict:  # a module's hooks are numbered across the process
            edges = [edge if type(edge[0]) is str else (place, edge[1], None) for place, edge in enumerate(edges)]
    for base in (list, tuple):
        if issubclass(kind, base) and _is_worth_a_look(base.__len__(value), base.__iter__(value)):
            edges += [(key, item, None) for key, item in zip(range(_BUDGET), base.__iter__(value), strict=False)]
    for name in getattr(kind, "__slots__", ()):
        with suppress(AttributeError):
            edges += [] if name.startswith("__") else [(name, object.__getattribute__(value, name), None)]
    attributes = attributes_of(value)
    skipped: Collection[str] = ("state",) if issubclass(kind, torch.optim.Optimizer) else ("_iterator",)
    if issubclass(kind, nn.Module):
        skipped = _OF_EVERY_MODULE
    return edges + [
        (name, item, attributes)
        for name, item in list(attributes.items())
        if name not in skipped and (type(item) not in _EMPTY_IF_FALSE or item)
    ]


def _is_worth_a_look(size: int, items: Iterator[Any]) -> bool:
    """A long list is data, unless it is one of datasets, layers or the like."""
    return size <= _WIDTH or is_a_part(next(items))


def _named_by_code(value: Any) -> Edges:
    kind = type(value)
    if kind is MethodType:
        return [("function", value.__func__, None)]
    if kind is FunctionType:
        edges: Edges = [("defaults", value.__defaults__, None), ("keywords", value.__kwdefaults__, None)]
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # not assigned yet
                edges.append((name, cell.cell_contents, None))
        return edges + _globals(value.__code__, value.__globals__)
    if not issubclass(kind, type):
        return [] if is_of_a_framework(kind) else [("class", kind, None)]
    if is_of_a_framework(value):
        return []
    members = {name: item for name, item in vars(value).items() if name[:2] != "__" or type(item) is FunctionType}
    return [(name, _unbound(item), None) for name, item in members.items()] + [("bases", value.__bases__, None)]


def _unbound(member: Any) -> Any:
    if type(member) is property:
        return member.fget
    return member.__func__ if type(member) in (staticmethod, classmethod) else member


@_once_per_class
def is_of_a_framework(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return package(kind) in _FRAMEWORKS and (file is None or file.startswith(_INSTALLED))


def _is_the_scripts(code: CodeType) -> bool:
    return not code.co_filename.startswith(_INSTALLED)


def _globals(code: CodeType, namespace: dict[str, Any]) -> Edges:
    """Those that the code names, also as `module.name`. Of an installed library's, only generators."""
    names = _names(code)
    edges: Edges = [(name, namespace[name], namespace) for name in names if name in namespace]
    if not _is_the_scripts(code):
        return [edge for edge in edges if issubclass(type(edge[1]), GENERATORS)]
    spaces = [vars(item) for _, item, _ in edges if type(item) is ModuleType]
    own = [space for space in spaces if not (space.get("__file__") or "<frozen").startswith(_INSTALLED)]
    edges += [(name, space[name], space) for space in own for name in names if name in space]
    return [edge for edge in edges if _may_serve_training(edge[1])]


@functools.lru_cache(4096)
def _names(code: CodeType) -> list[str]:
    inner = (name for constant in code.co_consts if type(constant) is CodeType for name in _names(constant))
    return list(dict.fromkeys([*code.co_names, *inner]))


def _may_serve_training(value: Any) -> bool:
    """A script also holds clients, connections and the like, whose insides are none of our business."""
    kind = type(value)
    if issubclass(kind, (*ARRAYS, dict, list, tuple, range, SimpleNamespace)) or is_a_part(value):
        return True
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    return not (file.startswith(_INSTALLED) or is_of_a_framework(kind))


def variables(kinds: tuple[type, ...] | None = None) -> dict[str, Any]:
    """Those of the script's functions that have called us: the ones of these kinds, or all and the globals in use."""
    result: dict[str, Any] = {}
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if not _is_the_scripts(frame.f_code):
            continue
        function = frame.f_code.co_name
        for name, value in list(frame.f_locals.items()):
            if issubclass(type(value), kinds) if kinds else name[:2] != "__" and _may_serve_training(value):
                result.setdefault(f"script.{function}.{name}", value)
        if not kinds and frame.f_locals is not frame.f_globals:
            result |= {f"script.{function}:{name}": item for name, item, _ in _globals(frame.f_code, frame.f_globals)}
    return result
