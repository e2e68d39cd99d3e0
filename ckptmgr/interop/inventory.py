"""What a source holds, told without reading its tensors."""

from argparse import Namespace
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np
from omegaconf import DictConfig, ListConfig, OmegaConf
from torch import Tensor

from ckptmgr.engine.lazy import LazyArray, LazyTensor, Stored
from ckptmgr.engine.sanitize import sanitize
from ckptmgr.interop.source import Source


def tensors_by_part(source: Source) -> dict[str, dict[str, Stored]]:
    """Every tensor, under the key of the training state that holds it. Tied names share one object."""
    tree: dict[str, Any] = dict(source.tree)
    if optimizers := tree.get("optimizer"):
        names: list[list[str]] = [*tree.get("parameter_names", []), *[[]] * len(optimizers)]
        states = [_by_name(optimizer, known) for optimizer, known in zip(optimizers, names, strict=False)]
        tree["optimizer"] = states if len(states) > 1 else states[0]
    parts = {part: dict(tensors_in(value)) for part, value in tree.items()}
    return {part: tensors for part, tensors in parts.items() if tensors}


def settings(source: Source) -> dict[str, dict[str, Any]]:
    """Metadata, config and hyperparameters as plain values without secrets. No `${...}` is evaluated."""
    tree = source.tree
    hyperparameters = tree.get("lightning", {}).get("hyper_parameters")
    found = {"metadata": tree.get("metadata"), "config": tree.get("config"), "hyperparameters": hyperparameters}
    plain = {section: _plain(sanitize(value)) for section, value in found.items() if value is not None}
    return {section: value if isinstance(value, dict) else {"": value} for section, value in plain.items() if value}


def dotted(mapping: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in mapping.items():
        if isinstance(value, dict) and value:
            yield from dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def dtype_name(tensor: Stored | LazyArray) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def as_container(value: Any) -> Any:
    """A config or a namespace as the dict or list that it stands for."""
    if isinstance(value, DictConfig | ListConfig):
        return OmegaConf.to_container(value, resolve=False)
    return vars(value) if isinstance(value, Namespace | SimpleNamespace) else value


def _by_name(optimizer: dict[str, Any], names: list[str]) -> dict[str, Any]:
    by_position = dict(enumerate(names))
    state = {by_position.get(position, position): value for position, value in optimizer.get("state", {}).items()}
    return {**state, **{key: value for key, value in optimizer.items() if key != "state"}}


def tensors_in(value: Any, path: str = "") -> Iterator[tuple[str, Stored]]:
    if isinstance(value, LazyArray):
        yield path, value.data
    elif isinstance(value, Tensor | LazyTensor):
        yield path, value
    elif isinstance(value, Namespace | SimpleNamespace):
        yield from tensors_in(vars(value), path)
    elif isinstance(value, dict | list | tuple | deque):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            if not isinstance(child, int | float | str):
                yield from tensors_in(child, f"{path}/{key}" if path else str(key))


def _plain(value: Any) -> Any:
    if isinstance(value := as_container(value), set | frozenset):
        value = sorted(value, key=repr)
    elif isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _plain(child) for key, child in value.items()}
    if isinstance(value, list | tuple | deque):
        return [_plain(child) for child in value]
    if isinstance(value, Tensor | LazyTensor | LazyArray):
        return f"<{dtype_name(value)} {list(value.shape)}>"
    if value is None or isinstance(value, bool | int | float | str):
        return value
    return str(value) if isinstance(value, PurePath) else repr(value)
