"""Weights and optimizer states as other programs save them, brought into the tree's layout."""

import re
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ckptmgr.engine.lazy import LazyTensor, Stored, materialize
from ckptmgr.errors import FormatError, listed
from ckptmgr.interop.source import Tree

_WRAPPER = re.compile(r"(?<![^.])(?:_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_COUNTER = "num_batches_tracked"


def is_state_dict(value: Any) -> bool:
    """Whether it holds tensors by name, and nothing else but modules' extra state."""
    return (
        isinstance(value, Mapping)
        and all(isinstance(name, str) for name in value)
        and all(isinstance(item, Stored) or name.endswith(("_extra_state", "dtype")) for name, item in value.items())
    )


def weights_in(value: Any) -> Mapping[str, Any] | None:
    """Of a state dict, a pickled module, or an average that keeps its own under `module`."""
    if isinstance(value, nn.Module):
        return value.state_dict()
    if isinstance(value, Mapping) and isinstance(value.get("module"), Mapping):
        value = value["module"]
    holds_tensors = isinstance(value, Mapping) and any(isinstance(item, Stored) for item in value.values())
    return value if holds_tensors and all(isinstance(name, str) for name in value) else None


def plain_weights(weights: Mapping[str, Any], where: str, *, parallel: bool) -> dict[str, Any]:
    """Without the levels that wrappers add. With `parallel`, a `module.` before every name is taken for one."""
    if empty := [name for name, value in weights.items() if isinstance(value, Tensor) and value.is_meta]:
        raise FormatError(f"{where} has no values for {listed(empty)}, which were on the meta device.")
    names = [_WRAPPER.sub("", name) for name in weights]
    while parallel and names and all(name.startswith("module.") for name in names):
        names = [name.removeprefix("module.") for name in names]
    return dict(zip(names, weights.values(), strict=True))


def under_live_names(stored: Mapping[str, Any], live: Mapping[str, Any]) -> dict[str, Any]:
    """With the names that only the model can tell. `live` holds its parameters themselves."""
    if live.keys() == (renamed := {f"module.{name}": value for name, value in stored.items()}).keys():
        return renamed  # a reader took the model's only child for a DataParallel wrapper
    # Before torch 0.4.1 a batch norm did not count its batches.
    norms = [name.removesuffix(_COUNTER) for name in live if name.endswith(_COUNTER) and name not in stored]
    stored = {**stored, **{norm + _COUNTER: torch.tensor(0) for norm in norms if f"{norm}running_mean" in stored}}
    # A safetensors file has tied weights under one of their names.
    by_parameter = {id(live[name]): value for name, value in stored.items() if isinstance(live.get(name), Tensor)}
    return {name: by_parameter[id(value)] for name, value in live.items() if id(value) in by_parameter} | dict(stored)


def is_optimizer(value: Any) -> bool:
    groups = value.get("param_groups") if isinstance(value, dict) else None
    return (
        isinstance(groups, list)
        and all(isinstance(group, dict) and isinstance(group.get("params"), list) for group in groups)
        and all(isinstance(key, int | str) for group in groups for key in group["params"])
        and isinstance(value.get("state", {}), dict)
    )


def set_optimizers(tree: Tree, optimizers: list[dict[str, Any]]) -> None:
    """With parameters as numbers. DCP keys their state by name, or by their numbers as text."""
    tree["optimizer"], names = [], []
    for optimizer in optimizers:
        keys = [key for group in optimizer["param_groups"] for key in group["params"]]
        numbers = {str(key): key if isinstance(key, int) else position for position, key in enumerate(keys)}
        groups = [
            {**group, "params": [numbers[str(key)] for key in group["params"]]} for group in optimizer["param_groups"]
        ]
        state = {numbers.get(str(key), key): value for key, value in optimizer.get("state", {}).items()}
        tree["optimizer"].append({**optimizer, "state": state, "param_groups": groups})
        names.append([_WRAPPER.sub("", str(key)) for key in keys])
    if names and all(name in tree["model"] for each in names for name in each):
        tree["parameter_names"] = names


def finite_number(value: Any) -> float | None:
    """A number, or a tensor that holds one."""
    if getattr(value, "shape", None) in ((), (1,)):
        value = (materialize(value) if isinstance(value, LazyTensor) else value).item()
    is_number = isinstance(value, int | float | np.number) and not isinstance(value, bool)
    return float(value) if is_number and abs(value) <= sys.float_info.max else None


def whole_number(value: Any, least: int = 0) -> int | None:
    number = finite_number(value)
    return int(number) if number is not None and number.is_integer() and least <= number < 2**63 else None
