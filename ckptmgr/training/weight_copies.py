"""A copy of weights that the script may change before they are saved."""

import mmap
import tempfile
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ckptmgr.engine.devices import has_room
from ckptmgr.engine.memory import LEAST_BUDGET, default_budget
from ckptmgr.engine.tensors import ORDINARY, have_same_bits, raw_bytes


def copy_of(weights: Mapping[str, Any], budget: int | None) -> dict[str, Any]:
    """On their device if it has room, else in host memory, and in temporary files if they exceed the `budget`."""
    tensors = {id(value): value for value in weights.values() if isinstance(value, Tensor)}
    size = sum(tensor.nbytes for tensor in tensors.values() if type(tensor) in ORDINARY)
    spills = size > (budget or LEAST_BUDGET) and size > (budget or default_budget())
    devices = {tensor.device for tensor in tensors.values()}
    roomy = {device for device in devices if (not spills if device.type == "cpu" else has_room(device, size))}
    moved = {key: item for key, item in tensors.items() if type(item) in ORDINARY and item.device not in roomy}
    with torch.inference_mode(False), torch.no_grad():
        copies = _in_a_file(moved) if spills else {key: item.to("cpu", copy=True) for key, item in moved.items()}
        copies |= {key: tensor.clone() for key, tensor in tensors.items() if key not in copies}
    return {name: copies.get(id(value), value) for name, value in weights.items()}


def _in_a_file(tensors: Mapping[int, Tensor]) -> dict[int, Tensor]:
    """The kernel can take such memory back."""
    offsets = {}
    with tempfile.TemporaryFile() as file:
        for key, tensor in tensors.items():
            if tensor.numel():
                offsets[key] = file.tell()
                file.write(raw_bytes(tensor))
                file.write(bytes(-file.tell() % 16))
        file.flush()
        data = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8) if offsets else torch.empty(0)
    return {
        key: data[offset : offset + tensors[key].nbytes].view(tensors[key].dtype).view(tensors[key].shape)
        for key, offset in offsets.items()
    }


def changed_since(copy: Mapping[str, Any], weights: Mapping[str, Any]) -> set[str]:
    """The names that only one of the two has, and those of the tensors that differ."""
    return {*copy.keys() ^ weights.keys()} | {
        name
        for name, held in copy.items()
        if isinstance(held, Tensor) and isinstance(now := weights.get(name), Tensor) and not have_same_bits(held, now)
    }
