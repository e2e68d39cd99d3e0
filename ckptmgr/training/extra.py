"""The user's `extra` objects: tensors, arrays, generators, and anything with a state dict."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ckptmgr.engine.lazy import ReadBatch
from ckptmgr.engine.tree import type_name
from ckptmgr.engine.weights import misfits, refuse_misfits
from ckptmgr.errors import OptionError
from ckptmgr.training import rng, stateful
from ckptmgr.training.resumable_loader import is_stateful


def check_kinds(extra: object) -> None:
    if not isinstance(extra, Mapping) or not all(isinstance(key, str) for key in extra):
        raise OptionError("extra must be a dict from names to objects.")
    for key, value in extra.items():
        if not (is_stateful(value) or isinstance(value, (Tensor, np.ndarray, *rng.GENERATORS))):
            raise OptionError(
                f"extra[{key!r}] is a {type_name(value)}, which cannot be restored in place. Give a tensor, an array, "
                "a generator or an object with state_dict and load_state_dict, or keep plain values in ckpt.state."
            )


def capture(value: Any) -> Any:
    if isinstance(value, rng.GENERATORS):
        return rng.get_state(value)
    return value.state_dict() if is_stateful(value) else value


def check_fit(key: str, value: Any, stored: Any, where: str) -> None:
    if isinstance(value, nn.Module) and isinstance(stored, Mapping):
        refuse_misfits(misfits(stored, value.state_dict()), where, f"module extra[{key!r}]")
    elif isinstance(value, np.ndarray) and value.shape != getattr(stored, "shape", None):
        refuse_misfits({"reshaped": [key]}, where, "array in extra")


def request(value: Any, stored: Any, reads: ReadBatch) -> Any:
    return reads.tree(stored, capture(value) if isinstance(value, nn.Module | Tensor) else None)


def restore(value: Any, state: Any) -> None:
    if isinstance(value, rng.GENERATORS):
        rng.set_state(value, state)
    elif isinstance(value, np.ndarray):
        value[...] = state
    elif not isinstance(value, Tensor):
        stateful.load(value, state)
    elif value.shape == state.shape:
        with torch.no_grad():
            value.copy_(state)
    else:
        value.data = state.to(value.device)
