"""Lazy tensors whose elements lie, uncompressed, at known places in one foreign file."""

import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ckptmgr.engine.boxes import Box
from ckptmgr.engine.lazy import LazyTensor, ReadRequest
from ckptmgr.engine.tensors import as_tensor, copy_all
from ckptmgr.errors import DamagedError
from ckptmgr.interop.files.foreign import ForeignFile
from ckptmgr.run.checkpoint import Scratch
from ckptmgr.storage import ALIGNMENT, Bytes
from ckptmgr.threads import parallel_map

READ_BYTES = 16 << 20
_GAP = 64 << 10  # reading past this much costs less than another request


@dataclass(eq=False)
class CrcRange:
    """A stretch of the file with a CRC-32, which is summed as its bytes go by."""

    position: int
    stop: int
    expected: int
    crc: int = 0
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def feed(self, start: int, data: Bytes) -> None:
        with self._lock:
            if start <= self.position < (stop := min(self.stop, start + len(data))):
                self.crc = zlib.crc32(memoryview(data)[self.position - start : stop - start], self.crc)
                self.position = stop


class Extent(NamedTuple):
    offset: int
    """Of the first element, in bytes."""
    strides: Sequence[int]
    within: CrcRange | None = None


class _ExtentRead(NamedTuple):
    first: int
    last: int
    extent: Extent
    dtype: torch.dtype
    target: Tensor


class Extents:
    """The origin of lazy tensors whose keys are `Extent`s."""

    def __init__(self, file: ForeignFile, scratch: Scratch | None = None, check: Callable[[], None] = lambda: None):
        """`check` is called before any read."""
        self._file, self._scratch, self._check = file, scratch or Scratch(), check
        self._checking = threading.Lock()

    def read(self, requests: Sequence[ReadRequest]) -> None:
        with self._checking:
            self._check()
        copies = sorted((copy for request in requests for copy in _copies(*request)), key=lambda copy: copy.first)
        parallel_map(self._read_in_turn, _jobs(copies), self._file.directory.threads)

    def _read_in_turn(self, spans: list[list[_ExtentRead]]) -> None:
        with self._scratch.borrow(READ_BYTES + 2 * ALIGNMENT) as buffer:
            for span in spans:
                self._read_span(span, buffer)
            for stretch in {copy.extent.within: None for span in spans for copy in span}:
                if stretch is None:
                    continue
                while (start := stretch.position) < stretch.stop:  # only part of it was wanted
                    stretch.feed(start, self._file.read(start, min(stretch.stop, start + READ_BYTES), buffer))
                if stretch.crc != stretch.expected:
                    raise DamagedError(f"{self._file} does not match its checksums")

    def _read_span(self, span: list[_ExtentRead], buffer: memoryview) -> None:
        start, stop = span[0].first // ALIGNMENT * ALIGNMENT, max(copy.last for copy in span)
        data = memoryview(self._file.read(start, stop, buffer if stop - start <= len(buffer) - ALIGNMENT else None))
        sources = []
        for first, last, extent, dtype, target in span:
            if extent.within:
                extent.within.feed(start, data)
            elements = as_tensor(data[first - start : last - start]).view(dtype)
            sources.append(elements.as_strided(target.shape, extent.strides))
        copy_all([copy.target for copy in span], sources)


def _copies(stored: LazyTensor, wanted: Box, target: Tensor) -> Iterator[_ExtentRead]:
    extent: Extent = stored.key
    width, strides = stored.dtype.itemsize, extent.strides
    # Rows of a transposed tensor interleave, so that cutting it would read the same bytes many times.
    outermost = [step for step, length in zip(strides, wanted.size, strict=True) if length > 1] or [0]
    for box in wanted.cut(READ_BYTES // width) if outermost[0] == max(outermost) else [wanted]:
        first = extent.offset + width * sum(index * step for index, step in zip(box.start, strides, strict=True))
        region = target if box == wanted else target.detach()[box.within(wanted)]
        yield _ExtentRead(first, first + width * reach(box.size, strides), extent, stored.dtype, region)


def reach(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from a tensor's first to its last."""
    return 1 + sum((length - 1) * step for length, step in zip(shape, strides, strict=True))


def _jobs(copies: list[_ExtentRead]) -> list[list[list[_ExtentRead]]]:
    """Spans of copies that one read serves. Those under one checksum go to one thread, in order."""
    jobs: list[list[list[_ExtentRead]]] = []
    for previous, copy in zip([None, *copies], copies, strict=False):
        if previous and copy.first - previous.last <= _GAP and copy.last - jobs[-1][-1][0].first <= READ_BYTES:
            jobs[-1][-1].append(copy)
        elif previous and copy.extent.within and copy.extent.within is previous.extent.within:
            jobs[-1].append([copy])
        else:
            jobs.append([[copy]])
    return jobs
