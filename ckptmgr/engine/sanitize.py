"""Config and hyperparameters, made fit to store: no secrets, and type names in place of what cannot be saved."""

import dataclasses
import re
from argparse import Namespace
from collections.abc import Mapping
from enum import Enum
from types import SimpleNamespace
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf
from torch import Tensor

from ckptmgr.engine.lazy import LazyArray, LazyTensor
from ckptmgr.engine.tree import MAX_DEPTH, Encoder, type_name
from ckptmgr.errors import UnstorableError
from ckptmgr.redact import SECRET, is_secret_name, redact_command, redact_text

_OMITTED = "<omitted: "
_REFERENCE = re.compile(r"\$\{([\w.]+)\}")


def is_omitted(value: object) -> bool:
    """Whether `sanitize` took this, or some of it, out."""
    if isinstance(value, DictConfig | ListConfig):
        value = OmegaConf.to_container(value, resolve=False)
    if isinstance(value, Namespace | SimpleNamespace):
        value = vars(value)
    if isinstance(value, dict | list | tuple):
        return any(map(is_omitted, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and _OMITTED in value


def sanitize(value: Any) -> Any:
    return _clean(value, secret=False, parents=())


def _clean(value: Any, secret: bool, parents: tuple[int, ...]) -> Any:
    def inner(child: Any, key: object = "") -> Any:
        return _clean(child, secret or is_secret_name(str(key)), (*parents, id(value)))

    if value is None or type(value) in (bool, int, float) or isinstance(value, LazyTensor | LazyArray):
        return value
    if type(value) is str:
        is_reference = re.fullmatch(r"\$\{[^,]*\}", value)  # after a comma comes a default, which may be the secret
        is_marker = re.fullmatch(r"<\|?/?\w+\|?>|\[[A-Z]+\]", value)  # a token of a vocabulary
        return SECRET if secret and value and not (is_reference or is_marker) else redact_text(value)
    if id(value) in parents or len(parents) >= MAX_DEPTH // 2 or (secret and isinstance(value, bytes)):
        return f"{_OMITTED}{type_name(value)}>"
    if isinstance(value, DictConfig | ListConfig):
        return OmegaConf.create(inner(_self_contained(value)), flags={"allow_objects": True})
    if isinstance(value, Mapping):
        return {_clean(key, False, parents): inner(item, key) for key, item in value.items()}
    if isinstance(value, Namespace | SimpleNamespace):
        return (Namespace if isinstance(value, Namespace) else SimpleNamespace)(**inner(vars(value)))
    if type(value) in (list, tuple, set, frozenset):
        items = [inner(item) for item in value]
        return type(value)(redact_command(items) if all(type(item) is str for item in items) else items)
    if isinstance(value, Enum):
        return f"{_OMITTED}{type_name(value)}.{value.name}>"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        # Its fields still show when a setting has changed. The marker keeps it from being taken for the original.
        fields = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        return {"__type__": f"{_OMITTED}{type_name(value)}>", **inner(fields)}
    try:
        Encoder().encode(value, "")
    except UnstorableError:
        named = isinstance(value, type) or type(value).__name__ in ("function", "builtin_function_or_method")
        return f"{_OMITTED}{f'{value.__module__}.{value.__qualname__}' if named else type_name(value)}>"
    return value.detach() if isinstance(value, Tensor) else value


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
        return _clean(fill(node, depth + 1), is_secret_name(match[1]), ())

    def fill(node: Any, depth: int) -> Any:
        if isinstance(node, dict):
            return {key: fill(child, depth) for key, child in node.items()}
        if isinstance(node, list):
            return [fill(child, depth) for child in node]
        if not isinstance(node, str) or depth > 8:
            return node
        if match := _REFERENCE.fullmatch(node):
            return look_up(match, depth)
        return _REFERENCE.sub(lambda match: str(look_up(match, depth)), node)

    return fill(own, 0)
