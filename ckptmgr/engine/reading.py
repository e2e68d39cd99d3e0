"""Reading a checkpoint: its state as lazy trees, and any box of any tensor, checked and in parallel."""

import math
import os
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
from torch import Tensor

from ckptmgr.engine.boxes import Box
from ckptmgr.engine.lazy import LazyTensor, ReadRequest
from ckptmgr.engine.shard import row_major
from ckptmgr.engine.tensors import TORCH_DTYPES, as_tensor, copy_all, is_dense, move
from ckptmgr.engine.tree import decode
from ckptmgr.errors import DamagedError
from ckptmgr.run.checkpoint import Checkpoint, Scratch
from ckptmgr.run.index import Shard, TensorRecord, is_sound, read_index, state_file
from ckptmgr.run.records import CHUNK, TENSORS, File, parse
from ckptmgr.storage import Bytes, LocalStore
from ckptmgr.threads import pipeline

_MOST_BUFFERS, _BUFFERED_BYTES = 12, 200 << 20
_MOST_THREADS = min(max((os.cpu_count() or 1) // 2, 1), 4)
_REQUEST_BYTES = 3 * CHUNK
_BYTES_PER_BUFFER = 48 << 20  # fresh pages cost more than a short read from a disk
_BYTES_PER_THREAD = 64 << 20  # with less, passing the GIL around costs more than the thread gains


class _Copy(msgspec.Struct, gc=False):
    """Bytes `first` to `last` of a shard span what `target` needs."""

    first: int
    last: int
    stored: LazyTensor
    strides: list[int]
    target: Tensor


class _Move(msgspec.Struct, gc=False):
    """Bytes `first` to `last` of a shard go to `address` just as they lie."""

    first: int
    last: int
    address: int


_Need = _Copy | _Move


class _Key(msgspec.Struct, gc=False):
    shards: list[Shard]
    record: TensorRecord


class _Span(NamedTuple):
    """Whole chunks of one file, which one read fetches."""

    file: File
    start: int
    stop: int
    needs: list[_Need]


class Contents:
    """A checkpoint's trees. They share their lazy tensors."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, reader = checkpoint, Reader(checkpoint)
        self.parts = reader.parts
        self._tensors = [
            LazyTensor(reader, _Key(part.shards, record), TORCH_DTYPES[record.dtype], record.shape)
            for part in self.parts
            for record in part.tensors
        ]

    @property
    def distinct_ranks(self) -> list[int]:
        """The ranks whose trees, taken together, name every tensor."""
        return sorted({0, *(rank for part in self.parts for rank in part.trees)})

    def tree(self, rank: int) -> dict[str, Any]:
        checkpoint, name = self._checkpoint, state_file(rank)
        where = f"{checkpoint.store}/{name}"
        tensors = {
            record.name: tensor
            for tensor in self._tensors
            if (record := tensor.key.record).ranks is None or rank in record.ranks
        }
        tree = decode(parse(checkpoint.read(checkpoint.file(name)), dict[str, Any], where), tensors, where)
        if not isinstance(tree, dict):
            raise DamagedError(f"{where} does not hold a dict")
        return tree


class Reader:
    """The origin of a checkpoint's lazy tensors."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        # With the sizes confirmed, the index cannot make anyone allocate more than the files hold.
        if problems := checkpoint.damage(read=False):
            raise DamagedError("; ".join(problems[:5]))
        self.checkpoint = checkpoint
        self.parts = read_index(checkpoint)
        self._payload_starts = {
            shard.name: checkpoint.file(shard.name).size - shard.payload for part in self.parts for shard in part.shards
        }
        self.scratch, self._bytes_read = Scratch(), 0
        self._converting = threading.Lock()  # such copies have threads of their own, or a device that may take none

    def read(self, requests: Sequence[ReadRequest]) -> None:
        # A disk is read a chunk at a time, which stays in the cache and faults few pages in. A request costs more.
        store = self.checkpoint.store
        is_local = isinstance(store, LocalStore)
        spans = [
            span
            for name, needs in self._locate(requests).items()
            for span in _spans(self.checkpoint.file(name), needs, CHUNK if is_local else _REQUEST_BYTES)
        ]
        sizes = [span.stop - span.start for span in spans]
        self._bytes_read += sum(sizes)  # the buffers are kept, so many short reads count as one long one
        buffers = min(_MOST_BUFFERS, 1 + self._bytes_read // _BYTES_PER_BUFFER) if is_local else store.threads
        buffers = min(buffers, max(2, _BUFFERED_BYTES // max(sizes, default=1)))
        readers = min(buffers, _MOST_BUFFERS // 2) if is_local else buffers
        copiers = min(1 + self._bytes_read // _BYTES_PER_THREAD, _MOST_THREADS)
        pipeline(self._fetch, self._scatter, spans, makers=readers, users=copiers, ahead=buffers)

    def _locate(self, requests: Sequence[ReadRequest]) -> dict[str, list[_Need]]:
        needs: dict[str, list[_Need]] = defaultdict(list)
        for stored, wanted, target in requests:
            shards, record = stored.key.shards, stored.key.record
            if not is_sound(record, shards):
                raise DamagedError(f"{self.checkpoint.store}/{TENSORS} does not describe {record.name} soundly")
            width = stored.dtype.itemsize
            for entry in record.boxes:
                name = shards[entry.file].name
                first = self._payload_starts[name] + entry.offset
                if (entry.start, entry.size) == wanted:
                    region, extent = target, math.prod(entry.size)
                elif common := (box := Box(entry.start, entry.size)).overlap(wanted):
                    strides = row_major(box.size)
                    first += width * sum(at.start * step for at, step in zip(common.within(box), strides, strict=True))
                    extent = 1 + sum((length - 1) * step for length, step in zip(common.size, strides, strict=True))
                    region = target.detach()[common.within(wanted)]
                else:
                    continue
                size = extent * width
                if region.dtype is stored.dtype and is_dense(region) and region.nbytes == size:
                    needs[name].append(_Move(first, first + size, region.data_ptr()))
                else:
                    needs[name].append(_Copy(first, first + size, stored, row_major(entry.size), region))
        return needs

    def _fetch(self, span: _Span) -> tuple[memoryview, Bytes]:
        buffer = self.scratch.take(span.stop - span.start)
        return buffer, self.checkpoint.read_unchecked(span.file, span.start, span.stop, buffer)

    def _scatter(self, span: _Span, fetched: tuple[memoryview, Bytes]) -> None:
        buffer, data = fetched
        self.checkpoint.check(span.file, span.start, span.stop, data)
        raw = as_tensor(data)
        origin, copies = raw.data_ptr() - span.start, []
        for need in span.needs:
            if isinstance(need, _Move):
                move(need.address, origin + need.first, need.last - need.first)
            else:
                copies.append(need)
        dtypes = {copy.stored.dtype for copy in copies}
        typed = {dtype: raw[: len(raw) - len(raw) % dtype.itemsize].view(dtype) for dtype in dtypes}
        sources = [
            typed[dtype := copy.stored.dtype].as_strided(
                copy.target.shape, copy.strides, (copy.first - span.start) // dtype.itemsize
            )
            for copy in copies
        ]
        with self._converting:
            copy_all([copy.target for copy in copies], sources)
        self.scratch.give_back(buffer)


def _spans(file: File, needs: list[_Need], unit: int) -> Iterator[_Span]:
    """Group needs into reads, of at most `unit` bytes where they can be cut. No chunk is read twice or for nothing."""
    group: list[_Need] = []
    start = reached = 0
    for need in sorted(_cut(needs, unit), key=attrgetter("first")):
        if need.first >= reached:  # it shares no chunk with the group
            skips_a_chunk, is_full = need.first >= reached + CHUNK, reached % unit == 0
            if group and (skips_a_chunk or is_full):
                yield _Span(file, start, reached, group)
                group = []
            if not group:
                start = need.first // CHUNK * CHUNK
        group.append(need)
        if need.last > reached:
            reached = -(-need.last // CHUNK) * CHUNK
    yield _Span(file, start, min(reached, file.size), group)


def _cut(needs: list[_Need], unit: int) -> Iterator[_Need]:
    for need in needs:
        while (edge := (need.first // unit + 1) * unit) < need.last and isinstance(need, _Move):
            yield _Move(need.first, edge, need.address)
            need = _Move(edge, need.last, need.address + edge - need.first)
        yield need
