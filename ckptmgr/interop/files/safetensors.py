"""One safetensors file. Its library reads local files only, and no part of a tensor without mapping the whole."""

import math
from collections.abc import Callable
from typing import Any

import msgspec

from ckptmgr.engine.lazy import LazyTensor
from ckptmgr.engine.shard import row_major
from ckptmgr.engine.tensors import TORCH_DTYPES
from ckptmgr.errors import DamagedError, FormatError
from ckptmgr.interop.files.extents import Extent, Extents
from ckptmgr.interop.files.foreign import ForeignFile
from ckptmgr.run.checkpoint import Scratch
from ckptmgr.run.index import DTYPES, Shape
from ckptmgr.run.records import Count, parse

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_BY_CODE = {kind.code: TORCH_DTYPES[name] for name, kind in DTYPES.items() if name != "complex128"}


class _Entry(msgspec.Struct):
    dtype: str
    shape: Shape
    data_offsets: tuple[Count, Count]


def is_safetensors(head: bytes) -> bool:
    return int.from_bytes(head[:8], "little") <= _MAX_HEADER_BYTES and head[8:9] == b"{"


def read_safetensors(
    file: ForeignFile, scratch: Scratch | None = None, check: Callable[[], None] = lambda: None
) -> tuple[dict[str, Any], dict[str, str]]:
    """The lazy tensors, and the notes in the header."""
    head = file.head()
    if not is_safetensors(head):
        raise file.truncated() if len(head) <= 8 else DamagedError(f"{file} is not a safetensors file")
    start = 8 + int.from_bytes(head[:8], "little")
    if start > file.size:
        raise file.truncated()
    header = parse(file.read(8, start), dict[str, msgspec.Raw], f"The header of {file}")
    notes = parse(header.pop("__metadata__", b"null"), dict[str, str] | None, f"The header of {file}") or {}  # type: ignore[arg-type]
    if "DCP_SHARDING_INFO" in notes:
        raise FormatError(f"{file} holds one rank's slices of its tensors. Consolidate the checkpoint first.")
    entries = {name: parse(raw, _Entry, f"The entry {name} of {file}") for name, raw in header.items()}
    origin, tensors, reached = Extents(file, scratch, check), {}, 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        if entry.dtype not in _BY_CODE:
            raise FormatError(f"{file} stores {name} as {entry.dtype}, which torch has no dtype for.")
        dtype, shape = _BY_CODE[entry.dtype], entry.shape
        if entry.dtype == "F4" and shape:  # the header counts the halves of each byte
            shape = (*shape[:-1], shape[-1] // 2)
        tensors[name] = LazyTensor(origin, Extent(start + reached, row_major(shape)), dtype, shape)
        if entry.data_offsets != (reached, reached := reached + math.prod(shape) * dtype.itemsize):
            raise DamagedError(f"The header of {file} does not describe {name} soundly")
    if start + reached > file.size:
        raise file.truncated(start + reached)
    if start + reached < file.size:
        raise DamagedError(f"{file} has {file.size - start - reached} bytes after its last tensor")
    # `save_model` and a release leave tied names out, and note them in the header.
    tied = {name: kept for name, kept in notes.items() if kept in tensors and name not in tensors}
    tied = {name: kept for name, kept in tied.items() if name not in ("format", "ckptmgr")}
    return {name: tensors[tied.get(name, name)] for name in (*entries, *tied)}, notes
