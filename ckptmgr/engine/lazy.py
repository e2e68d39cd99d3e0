"""Tensors that have not been read yet, so that a reader fetches only what it needs, straight to where it is needed."""

import copy
import math
from argparse import Namespace
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Protocol

import msgspec
import numpy as np
import torch
from torch import Tensor

from ckptmgr.engine.boxes import Box
from ckptmgr.engine.tensors import CHANNELS_LAST, ORDINARY, copy_all, local, local_box, on_huge_pages, whole_box

ATOMS = frozenset({str, int, float, bool, type(None)})


class LazyTensor(msgspec.Struct, eq=False, gc=False):
    """One object stands for one stored tensor, so tied names share it. Its origin must not hold on to it."""

    origin: Origin
    key: Any
    """Whatever `origin` finds it by."""
    dtype: torch.dtype
    shape: tuple[int, ...]
    device: str = "cpu"
    """The kind of device that it was saved from."""
    channels_last: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def empty(self, device: torch.device | str = "cpu") -> Tensor:
        formats = CHANNELS_LAST if self.channels_last else {}
        layout = formats.get(len(self.shape), torch.contiguous_format)
        return on_huge_pages(torch.empty(self.shape, dtype=self.dtype, device=device, memory_format=layout))

    def empty_like(self, live: Tensor) -> Tensor:
        """With the device, strides and sharding of `live`."""
        return on_huge_pages(torch.empty_like(live, dtype=self.dtype, requires_grad=False))


@dataclass(eq=False, slots=True)
class LazyArray:
    """A NumPy array, stored as its bytes."""

    data: LazyTensor
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


Stored = Tensor | LazyTensor
ReadRequest = tuple[LazyTensor, Box, Tensor]
"""Read this box of the stored tensor into this ordinary tensor of the box's size, casting to its dtype."""


class Origin(Protocol):
    def read(self, requests: Sequence[ReadRequest]) -> None: ...


def fill(pairs: Iterable[tuple[Stored, Tensor]]) -> None:
    """Read each stored tensor into a target of its shape. A DTensor takes only this rank's share."""
    read_boxes(
        (stored, whole_box(stored.shape), target)
        if type(target) in ORDINARY
        else (stored, local_box(target), local(target))
        for stored, target in pairs
    )


def read_boxes(requests: Iterable[tuple[Stored, Box, Tensor]]) -> None:
    by_origin: dict[Origin, list[ReadRequest]] = defaultdict(list)
    for stored, box, target in requests:
        if not target.numel():
            continue
        if isinstance(stored, LazyTensor):
            by_origin[stored.origin].append((stored, box, target))
        else:
            copy_all([target], [stored[box.within(Box.whole(stored.shape))]])
    for origin, wanted in by_origin.items():
        if torch.cuda.is_initialized():  # the threads that read know nothing of the work queued on the caller's stream
            for device in {target.device for _, _, target in wanted if target.is_cuda}:
                torch.cuda.current_stream(device).synchronize()
        origin.read(wanted)


def pack_boxes[Key](
    tensors: Iterable[tuple[Key, Sequence[int], int]], limit: int, alignment: int = 1
) -> Iterator[list[tuple[Key, Box, int]]]:
    """Cut tensors, each a key, a shape and an element size, into batches of boxes that fit `limit` bytes together.

    Each box comes with its tensor's key and its offset in those bytes.
    """
    batch: list[tuple[Key, Box, int]] = []
    used = 0
    for key, shape, width in tensors:
        for box in Box.whole(tuple(shape)).cut(limit // width) if all(shape) else ():
            if used + box.volume * width > limit:
                yield batch
                batch, used = [], 0
            batch.append((key, box, used))
            used += -(-box.volume * width // alignment) * alignment
    if batch:
        yield batch


class ReadBatch:
    """Turns lazy trees into real ones, whose tensors hold their values after one parallel `read`."""

    def __init__(self, *, to_devices: bool = False) -> None:
        """With `to_devices`, a tensor saved from an accelerator returns to it, if there is one."""
        accelerator = torch.accelerator.current_accelerator(check_available=True) if to_devices else None
        self._accelerator = accelerator.type if accelerator else None
        self._pairs: dict[int, tuple[Stored, Tensor]] = {}
        self._made: dict[LazyTensor | LazyArray, Any] = {}

    def into(self, stored: Stored, target: Tensor) -> Tensor:
        self._pairs[id(target)] = (stored, target)
        return target

    def tree(self, value: Any, like: Any = None) -> Any:
        """`like` is live state of the same structure, whose tensors lend their devices, strides and sharding."""
        if type(value) in ATOMS:
            return value
        if isinstance(value, LazyTensor):
            if value not in self._made:
                if isinstance(like, Tensor) and not torch.nn.parameter.is_lazy(like) and like.shape == value.shape:
                    target = value.empty_like(like)
                else:
                    target = value.empty(value.device if value.device == self._accelerator else "cpu")
                self._made[value] = self.into(value, target)
            return self._made[value]
        if isinstance(value, LazyArray):
            if value not in self._made:
                self._made[value] = self.tree(value.data).numpy().view(value.dtype).reshape(value.shape)
            return self._made[value]
        if type(value) in (set, bytearray, np.ndarray):  # the lazy tree may be read again
            return value.copy()
        if type(value) in (list, tuple) and ATOMS.issuperset(map(type, value)):
            return value[:]
        return map_children(value, lambda key, child: self.tree(child, _child(like, key)))

    def read(self) -> None:
        pairs, self._pairs = self._pairs, {}
        fill(pairs.values())


def materialize(tree: Any) -> Any:
    """A copy of the tree with every lazy tensor read to the CPU."""
    reads = ReadBatch()
    result = reads.tree(tree)
    reads.read()
    return result


def map_children(value: Any, function: Callable[[Any, Any], Any]) -> Any:
    """A container of the same type holding `function(key, child)`. Any other value is returned as it is."""
    if isinstance(value, dict):
        result = copy.copy(value)
        for key, child in value.items():
            result[key] = function(key, child)
        return result
    if type(value) in (list, tuple):
        return type(value)(function(i, child) for i, child in enumerate(value))
    if type(value) is deque:
        return deque((function(i, child) for i, child in enumerate(value)), value.maxlen)
    if type(value) in (Namespace, SimpleNamespace):
        return type(value)(**map_children(vars(value), function))
    return value


def _child(container: Any, key: Any) -> Any:
    if isinstance(container, dict):
        return container.get(key)
    in_range = isinstance(container, list | tuple) and isinstance(key, int) and 0 <= key < len(container)
    return container[key] if in_range else None
