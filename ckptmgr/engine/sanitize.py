"""Config and hyperparameters, made fit to store: no secrets, and type names in place of what cannot be saved."""

import dataclasses
import re
from argparse import Namespace
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np
from omegaconf import DictConfig, ListConfig, OmegaConf
from torch import Tensor

from ckptmgr.engine.lazy import LazyArray, LazyTensor, map_children
from ckptmgr.engine.tree import MAX_DEPTH, Encoder, type_name
from ckptmgr.errors import UnstorableError
from ckptmgr.redact import SECRET, Redactor, redactor
from ckptmgr.secrecy import is_named_secret, is_secret_name

_OMITTED = "<omitted: "
_REFERENCE = re.compile(r"\$\{([\w.]+)\}")


def is_omitted(value: object) -> bool:
    """Whether `sanitize` took this, or some of it, out."""
    if isinstance(value, DictConfig | ListConfig):
        value = OmegaConf.to_container(value, resolve=False)
    if isinstance(value, Namespace | SimpleNamespace):
        value = vars(value)
    if isinstance(value, dict | list | tuple | set | frozenset | deque):
        return any(map(is_omitted, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and _OMITTED in value


def sanitize(value: Any) -> Any:
    cleaned = (cleaner := _Cleaner(redactor())).clean(value)
    # What one name has shown to be a secret is a secret under every other.
    return _Cleaner(cleaner.hider.knowing(cleaner.found)).clean(value) if cleaner.found else cleaned


def secrets_in(value: Any) -> set[str]:
    """The values that their names show to be secrets."""
    (cleaner := _Cleaner(redactor())).clean(value)
    return cleaner.found


class _Cleaner:
    def __init__(self, hider: Redactor) -> None:
        self.hider, self.found = hider, set[str]()

    def clean(self, value: Any, name: str = "", within: str = "", parents: tuple[int, ...] = ()) -> Any:
        """`within` is the name of a secret, such as `credentials`, that the value is part of."""
        if value is None or type(value) in (bool, float) or isinstance(value, LazyTensor | LazyArray):
            return value
        if type(value) in (int, str):
            if is_named_secret(name, value):
                self.found.add(str(value))
                return SECRET
            return self.hider.value(within, value) if type(value) is str else value
        within = name if is_secret_name(name) else within

        def inner(child: Any, key: object = name) -> Any:
            return self.clean(child, str(key), within, (*parents, id(value)))

        if id(value) in parents or len(parents) >= MAX_DEPTH // 2:
            return f"{_OMITTED}{type_name(value)}>"
        if isinstance(value, DictConfig | ListConfig):
            return OmegaConf.create(inner(_self_contained(value)), flags={"allow_objects": True})
        if isinstance(value, Mapping):
            keys = (self.hider.key(key) if type(key) is str else self.clean(key, parents=parents) for key in value)
            return {key: inner(item, key) for key, item in zip(keys, value.values(), strict=True)}
        if isinstance(value, Namespace | SimpleNamespace):
            return (Namespace if isinstance(value, Namespace) else SimpleNamespace)(**inner(vars(value)))
        if type(value) in (list, tuple, set, frozenset, deque):
            items = [inner(item) for item in value]
            if all(type(item) is str for item in items) and any(item[:1] == "-" for item in items):
                items = self.hider.command(items)
            return deque(items, value.maxlen) if type(value) is deque else type(value)(items)
        if isinstance(value, Enum):
            return f"{_OMITTED}{type_name(value)}.{value.name}>"
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            # Its fields still show when a setting has changed. The marker keeps it from being taken for the original.
            fields = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
            return {"__type__": f"{_OMITTED}{type_name(value)}>", **inner(fields)}
        # Other types hold text too, and keep their type unless there is a secret in it.
        if isinstance(value, PurePath) and (text := self.hider.text(str(value))) != str(value):
            return text
        if isinstance(value, bytes | bytearray) and inner(text := value.decode("latin-1")) != text:
            return SECRET
        is_array_of_text = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "US"
        if is_array_of_text and (cleaned := inner(value.tolist())) != value.tolist():
            return cleaned
        return _storable(value)


def _storable(value: Any) -> Any:
    """A named tuple is never stored, since its fields have not been looked at."""
    if not (isinstance(value, tuple) and hasattr(value, "_fields")):
        with suppress(UnstorableError):
            Encoder().encode(value, "")
            return value.detach() if isinstance(value, Tensor) else value
    named = isinstance(value, type) or type(value).__name__ in ("function", "builtin_function_or_method")
    return f"{_OMITTED}{f'{value.__module__}.{value.__qualname__}' if named else type_name(value)}>"


def _self_contained(config: DictConfig | ListConfig) -> Any:
    """As plain containers. References to the rest of a larger config are filled in, but no resolver is ever run."""
    root = config._get_root()
    own = OmegaConf.to_container(config, resolve=False)
    if root is config:
        return own
    whole = OmegaConf.to_container(root, resolve=False)

    def look_up(match: re.Match[str], depth: int) -> Any:
        node: Any = whole
        try:
            for key in match[1].split("."):
                node = node[int(key) if isinstance(node, list) else key]
        except LookupError, TypeError, ValueError:
            return match[0]
        return _Cleaner(redactor()).clean(fill(node, depth + 1), match[1])

    def fill(node: Any, depth: int) -> Any:
        if isinstance(node, dict | list):
            return map_children(node, lambda _, child: fill(child, depth))
        if not isinstance(node, str) or depth > 8:
            return node
        if match := _REFERENCE.fullmatch(node):
            return look_up(match, depth)
        return _REFERENCE.sub(lambda match: str(look_up(match, depth)), node)

    return fill(own, 0)
