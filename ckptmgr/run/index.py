"""The tensor index: for each tensor, its global shape and the boxes stored for it."""

import itertools
import math
from collections import Counter
from operator import attrgetter
from typing import Annotated, NamedTuple

import msgspec

from ckptmgr.errors import DamagedError
from ckptmgr.run.checkpoint import Checkpoint
from ckptmgr.run.records import TENSORS, Count, FileName, parse

MAX_DIMENSIONS = 64
_MAX_SPLIT_DIMENSIONS = 8
_MAX_EXTENT = 2**58  # times the widest dtype, it still fits a 64-bit stride
Shape = Annotated[tuple[Count, ...], msgspec.Meta(max_length=MAX_DIMENSIONS)]


class DType(NamedTuple):
    size: int
    code: str
    """Its name in a safetensors header."""


# By torch's names. complex128 is a pair of F64 in the shard, since safetensors has no such type.
DTYPES = {
    "bool": DType(1, "BOOL"),
    **{f"int{bits}": DType(bits // 8, f"I{bits}") for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": DType(bits // 8, f"U{bits}") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": DType(bits // 8, f"F{bits}") for bits in (16, 32, 64)},
    "bfloat16": DType(2, "BF16"),
    "complex64": DType(8, "C64"),
    "complex128": DType(16, "F64"),
    "float8_e4m3fn": DType(1, "F8_E4M3"),
    "float8_e4m3fnuz": DType(1, "F8_E4M3FNUZ"),
    "float8_e5m2": DType(1, "F8_E5M2"),
    "float8_e5m2fnuz": DType(1, "F8_E5M2FNUZ"),
    "float8_e8m0fnu": DType(1, "F8_E8M0"),
    "float4_e2m1fn_x2": DType(1, "F4"),
}


class StoredBox(msgspec.Struct, frozen=True, array_like=True, gc=False):
    file: Count
    """A position in the part's list of shards."""
    offset: Count
    """In bytes, from the end of the shard's header."""
    start: Shape
    size: Shape


class TensorRecord(msgspec.Struct, array_like=True, gc=False):
    name: str
    dtype: str
    shape: Shape
    ranks: tuple[Count, ...] | None
    """Whose tensor this is, where ranks hold different ones under one name."""
    boxes: list[StoredBox]


class Shard(msgspec.Struct, frozen=True, array_like=True):
    name: FileName
    payload: Count
    """The file's size less its header."""


class Part(msgspec.Struct):
    name: str
    shards: list[Shard]
    tensors: list[TensorRecord]
    trees: list[Count]
    """The ranks whose state trees, taken together, name every tensor of this part."""


def state_file(rank: int) -> str:
    return f"state-{rank:05d}.json"


def read_index(checkpoint: Checkpoint) -> list[Part]:
    """The index, which is then known to describe no more bytes than the table of files lists."""
    where = f"{checkpoint.store}/{TENSORS}"
    parts = parse(checkpoint.read(checkpoint.file(TENSORS)), list[Part], where)
    shards = [shard for part in parts for shard in part.shards]
    if len({shard.name for shard in shards}) < len(shards) or any(
        not (header := checkpoint.file(shard.name).size - shard.payload) >= 0 or header % 16 for shard in shards
    ):
        raise DamagedError(f"{where} does not agree with the sizes of the shards")
    for part in parts:
        kinds = Counter(map(attrgetter("dtype", "shape"), part.tensors))
        if any(dtype not in DTYPES for dtype, _ in kinds):
            raise DamagedError(f"{where} names an unknown dtype")
        described = sum(count * math.prod(shape) * DTYPES[dtype].size for (dtype, shape), count in kinds.items())
        if described != sum(shard.payload for shard in part.shards):
            raise DamagedError(f"{where} does not describe the bytes that the shards hold")
        if any(0 in shape and math.prod(filter(None, shape)) > _MAX_EXTENT for _, shape in kinds):
            raise DamagedError(f"{where} gives an empty tensor a shape that no tensor can have")
    return parts


def is_sound(record: TensorRecord, shards: list[Shard]) -> bool:
    """Whether the boxes lie within their shards and cover the tensor exactly once."""
    shape, width = record.shape, DTYPES[record.dtype].size
    for box in record.boxes:
        offset, size = box.offset, box.size
        if box.file >= len(shards) or offset % width or offset + math.prod(size) * width > shards[box.file].payload:
            return False
        if not len(box.start) == len(size) == len(shape):
            return False
    if len(record.boxes) == 1:
        return size == shape and not any(box.start)
    split = [d for d in range(len(shape)) if any(box.start[d] or box.size[d] != shape[d] for box in record.boxes)]
    if len(split) > _MAX_SPLIT_DIMENSIONS or not record.boxes:
        return not record.boxes and 0 in shape
    # In an exact cover, the signed corners of the boxes cancel but for those of the whole.
    corners: Counter[tuple[int, ...]] = Counter()
    for weight, start, size in [(-1, (0,) * len(shape), shape), *((1, box.start, box.size) for box in record.boxes)]:
        for far in itertools.product((0, 1), repeat=len(split)):
            corner = tuple(start[d] + size[d] * end for d, end in zip(split, far, strict=True))
            corners[corner] += -weight if sum(far) % 2 else weight
    return not any(corners.values())
