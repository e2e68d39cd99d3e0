"""What differs between two sources. Weights pass through in batches, so memory does not grow with the model."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ckptmgr.engine.lazy import Stored, pack_boxes, read_boxes
from ckptmgr.engine.tensors import as_tensor, raw_bytes
from ckptmgr.interop.inventory import dotted, dtype_name, settings
from ckptmgr.interop.source import Source
from ckptmgr.run.checkpoint import Progress
from ckptmgr.storage import aligned_buffer

BATCH_BYTES = 64 << 20
_SLICE = 1 << 15  # few enough elements to stay in the cache, and for torch to wake no other thread


@dataclass
class TensorChange:
    """How far one tensor moved. Where a value that is not finite came or went, the distances are infinite."""

    name: str
    is_integer: bool = False
    norm: float = 0.0
    """The length of the first tensor."""
    distance: float = 0.0
    largest: float = 0.0
    """The largest change of one element."""
    changed: bool = False

    @property
    def relative(self) -> float:
        return self.distance / self.norm if self.norm else math.inf if self.distance else 0.0

    def add(self, a: Tensor, b: Tensor) -> None:
        """Take in one more piece of each, as flat tensors."""
        self.changed = self.changed or (a.dtype == b.dtype and not np.array_equal(raw_bytes(a), raw_bytes(b)))
        for start in range(0, len(a), _SLICE):
            before, after = (_doubles(piece[start : start + _SLICE]) for piece in (a, b))
            step = after - before
            distance = float(torch.linalg.vector_norm(step))
            if not math.isfinite(distance):
                same = (before == after) | (before.isnan() & after.isnan())
                step = step.masked_fill(same, 0).abs().nan_to_num(math.inf, math.inf)
                before, distance = before.masked_fill(~before.isfinite(), 0), float(torch.linalg.vector_norm(step))
            self.norm = math.hypot(self.norm, float(torch.linalg.vector_norm(before)))
            if distance:
                self.distance, self.changed = math.hypot(self.distance, distance), True
                self.largest = max(self.largest, float(step.abs().max()))


@dataclass
class Difference:
    settings: dict[str, dict[str, Any]]
    """For each dotted key that differs, its value under `"a"` and under `"b"`, where it has one."""
    added: dict[str, list[int]]
    removed: dict[str, list[int]]
    reshaped: dict[str, tuple[list[int], list[int]]]
    retyped: dict[str, tuple[str, str]]
    compared: list[TensorChange]
    """The tensors of one name and shape in both."""

    @property
    def moved(self) -> list[TensorChange]:
        """The furthest first, relative to its length. Counters and tensors that began at zero would always lead."""

        def rank(item: TensorChange) -> tuple[float, ...]:
            return math.isfinite(item.distance), item.is_integer, not item.norm, -item.relative, -item.distance

        return sorted((item for item in self.compared if item.changed), key=rank)


def compare(a: Source, b: Source, *, live: bool, progress: Progress) -> Difference:
    """Of the weights that each would release or, with `live`, of those being trained."""
    first, second = (_weights(source, live) for source in (a, b))
    shapes_a, shapes_b = ({name: list(item.shape) for name, item in weights.items()} for weights in (first, second))
    common = [name for name in first if name in second]
    dtypes = {name: (dtype_name(first[name]), dtype_name(second[name])) for name in common}
    return Difference(
        settings=_changed_settings(*(dict(dotted(settings(source))) for source in (a, b))),
        added={name: shape for name, shape in shapes_b.items() if name not in first},
        removed={name: shape for name, shape in shapes_a.items() if name not in second},
        reshaped={name: (shapes_a[name], shapes_b[name]) for name in common if shapes_a[name] != shapes_b[name]},
        retyped={name: pair for name, pair in dtypes.items() if pair[0] != pair[1]},
        compared=_measure({n: (first[n], second[n]) for n in common if shapes_a[n] == shapes_b[n]}, progress),
    )


def _weights(source: Source, live: bool) -> dict[str, Stored]:
    weights = source.in_network(source.tree["model"]) if live else source.released_weights()
    return {name: value for name, value in weights.items() if isinstance(value, Stored)}


def _changed_settings(a: dict[str, Any], b: dict[str, Any]) -> dict[str, dict[str, Any]]:
    sides = {key: {side: values[key] for side, values in (("a", a), ("b", b)) if key in values} for key in a | b}
    # By their text, since NaN differs from itself and True equals 1.
    return {key: pair for key, pair in sides.items() if len(pair) == 1 or repr(pair["a"]) != repr(pair["b"])}


def _measure(pairs: Mapping[str, tuple[Stored, Stored]], progress: Progress) -> list[TensorChange]:
    changes = {name: TensorChange(name, "int" in dtype_name(pair[0])) for name, pair in pairs.items()}
    buffers = [aligned_buffer(BATCH_BYTES) for _ in range(2)]
    sized = ((name, a.shape, max(a.dtype.itemsize, b.dtype.itemsize)) for name, (a, b) in pairs.items())
    for batch in pack_boxes(sized, BATCH_BYTES, 64):
        requests = []
        for name, box, offset in batch:
            for stored, buffer in zip(pairs[name], buffers, strict=True):
                room = as_tensor(buffer[offset : offset + box.volume * stored.dtype.itemsize])
                requests.append((stored, box, room.view(stored.dtype).view(box.size)))
        read_boxes(requests)
        for (name, _, _), (_, _, a), (_, _, b) in zip(batch, requests[::2], requests[1::2], strict=True):
            changes[name].add(a.view(-1), b.view(-1))
        progress(sum(target.nbytes for _, _, target in requests))
    return list(changes.values())


def _doubles(tensor: Tensor) -> Tensor:
    if tensor.dtype == torch.float4_e2m1fn_x2:  # torch cannot unpack it
        tensor = tensor.view(torch.uint8)
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)
