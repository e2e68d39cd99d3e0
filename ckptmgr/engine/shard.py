"""One safetensors file as it is laid out in a host buffer."""

import itertools
from collections.abc import Iterator, Mapping

import msgspec
import numpy as np
import torch
from torch import Tensor

from ckptmgr.engine.boxes import Box
from ckptmgr.engine.plan import Piece
from ckptmgr.engine.tensors import TORCH_DTYPES, as_tensor, local_box
from ckptmgr.run.index import DTYPES
from ckptmgr.run.records import CHUNK, digest

# The bits of infinity. Whatever has these bits set in its exponent is not finite.
_INFINITY = {
    "float16": (2, 0x7C00),
    "bfloat16": (2, 0x7F80),
    "float32": (4, 0x7F80_0000),
    "float64": (8, 0x7FF0 << 48),
    "complex64": (4, 0x7F80_0000),
    "complex128": (8, 0x7FF0 << 48),
}


class ShardBuffer:
    def __init__(self, name: str, pieces: list[Piece], tensors: Mapping[str, Tensor]) -> None:
        self.name, self.pieces = name, pieces
        self.names = [piece.name for piece in pieces]
        self._slices: list[tuple[int, tuple[slice, ...]]] = []
        self._offsets = [0, *itertools.accumulate(piece.nbytes for piece in pieces)]
        entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
        for i, piece in enumerate(pieces):
            tensor = tensors[piece.name]
            if piece.box != (held := local_box(tensor)):
                self._slices.append((i, piece.box.within(held)))
            key = piece.name if piece.box.size == tensor.shape else f"{piece.name}{_describe(piece.box)}"
            entries[key] = header_entry(piece.dtype, piece.box.size, self._offsets[i], self._offsets[i + 1])
        self._header = safetensors_header(entries)
        self.size = len(self._header) + self._offsets[-1]
        self._runs = [
            (dtype, self._offsets[(run := list(positions))[0]], self._offsets[run[-1] + 1])
            for dtype, positions in itertools.groupby(range(len(pieces)), lambda i: pieces[i].dtype)
        ]
        self.data = memoryview(b"")
        self.views: list[Tensor] = []

    @torch.inference_mode(False)  # views made in that mode could not be written by a later save
    def place(self, buffer: memoryview) -> None:
        self.data = buffer[: self.size]
        self.data[: len(self._header)] = self._header
        payload = as_tensor(self.data)[len(self._header) :]
        typed = {dtype: payload[:stop].view(TORCH_DTYPES[dtype]) for dtype, _, stop in self._runs}
        self.views = [
            typed[piece.dtype].as_strided(
                piece.box.size, row_major(piece.box.size), (len(self._header) + offset) // DTYPES[piece.dtype].size
            )
            for piece, offset in zip(self.pieces, self._offsets, strict=False)
        ]

    def unplace(self) -> None:
        self.data, self.views = memoryview(b""), []

    def sources(self, shares: Mapping[str, Tensor]) -> list[Tensor]:
        """What to copy into `views`."""
        sources = list(map(shares.__getitem__, self.names))
        for i, index in self._slices:
            sources[i] = sources[i].detach()[index]
        return sources

    def scan(self, *, check_finite: bool) -> tuple[tuple[str, ...], bool]:
        """The hash of each chunk, and whether all is finite, checked while the chunk is still in the cache."""
        hashes, finite = [], True
        for start in range(0, self.size, CHUNK):
            hashes.append(digest(self.data[start : start + CHUNK]))
            for dtype, first, last in self._runs if check_finite and finite else ():
                run = self.data[max(start, len(self._header) + first) : min(start + CHUNK, len(self._header) + last)]
                finite = finite and (not run or dtype not in _INFINITY or _is_finite(run, dtype))
        return tuple(hashes), finite

    def flaws(self) -> Iterator[tuple[str, str]]:
        """`"nan"` or `"inf"`, and the name of each tensor that holds one."""
        payload = self.data[len(self._header) :]
        for piece, (start, stop) in zip(self.pieces, itertools.pairwise(self._offsets), strict=True):
            if piece.dtype in _INFINITY and stop > start and not _is_finite(payload[start:stop], piece.dtype):
                width, infinity = _INFINITY[piece.dtype]
                magnitudes = np.frombuffer(payload[start:stop], f"<u{width}") & (1 << (8 * width - 1)) - 1
                yield from [("nan", piece.name)] * bool((magnitudes > infinity).any())
                yield from [("inf", piece.name)] * bool((magnitudes == infinity).any())


def _is_finite(data: memoryview, dtype: str) -> bool:
    width, infinity = _INFINITY[dtype]
    # As signed integers the largest is the largest positive value, and as unsigned ones the largest negative value.
    positive, negative = (int(np.frombuffer(data, f"<{kind}{width}").max()) for kind in "iu")
    return positive < infinity and negative < infinity + (1 << (8 * width - 1))


def row_major(size: tuple[int, ...]) -> list[int]:
    strides = [1] * len(size)
    for dim in range(len(size) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * size[dim]
    return strides


def header_entry(dtype: str, shape: tuple[int, ...], start: int, stop: int) -> dict[str, object]:
    if dtype == "complex128":
        shape = (*shape, 2)
    elif dtype == "float4_e2m1fn_x2":  # safetensors counts the halves of each byte
        shape = (*shape[:-1], 2 * shape[-1]) if shape else (2,)
    return {"dtype": DTYPES[dtype].code, "shape": shape, "data_offsets": (start, stop)}


def safetensors_header(entries: Mapping[str, object]) -> bytes:
    """Padded so that the data starts on a cache line."""
    text = msgspec.json.encode(entries)
    text += b" " * (-(len(text) + 8) % 64)
    return len(text).to_bytes(8, "little") + text


def _describe(box: Box) -> str:
    return "[" + ",".join(f"{start}:{start + size}" for start, size in zip(*box, strict=True)) + "]"
