"""Reading a checkpoint: its state as lazy trees, and any box of any tensor, checked and in parallel."""

import math
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor

from ckptmgr.engine.boxes import Box
from ckptmgr.engine.lazy import LazyTensor, Request
from ckptmgr.engine.shard import row_major
from ckptmgr.engine.tensors import TORCH_DTYPES, as_tensor, copy_all, is_dense, move
from ckptmgr.engine.tree import decode
from ckptmgr.errors import DamagedError
from ckptmgr.run.checkpoint import Checkpoint, Scratch
from ckptmgr.run.index import is_sound, read_index, state_file
from ckptmgr.run.records import CHUNK, TENSORS, File, parse
from ckptmgr.storage import LocalStore
from ckptmgr.threads import parallel_map


class _Copy(NamedTuple):
    """Bytes `first` to `last` of a shard span what `target` needs."""

    first: int
    last: int
    stored: LazyTensor
    strides: list[int]
    target: Tensor


class _Move(NamedTuple):
    """Bytes `first` to `last` of a shard go to `address` just as they lie."""

    first: int
    last: int
    address: int


_Need = _Copy | _Move


class Reader:
    def __init__(self, checkpoint: Checkpoint) -> None:
        # With the sizes confirmed, the index cannot make anyone allocate more than the files hold.
        if problems := checkpoint.damage(read=False):
            raise DamagedError("; ".join(problems[:5]))
        self.checkpoint = checkpoint
        self.parts = read_index(checkpoint)
        self._payload_starts = {
            shard.name: checkpoint.file(shard.name).size - shard.payload for part in self.parts for shard in part.shards
        }
        self.scratch = Scratch()
        self._converting = threading.Lock()  # such copies have threads of their own, or a device that may take none
        self._tensors = [
            LazyTensor(self, (part, record), TORCH_DTYPES[record.dtype], record.shape)
            for part in self.parts
            for record in part.tensors
        ]

    @property
    def distinct_ranks(self) -> list[int]:
        """The ranks whose trees, taken together, name every tensor."""
        return sorted({0, *(rank for part in self.parts for rank in part.trees)})

    def tree(self, rank: int) -> dict[str, Any]:
        name = state_file(rank)
        where = f"{self.checkpoint.store}/{name}"
        tensors = {
            record.name: tensor
            for tensor in self._tensors
            if (record := tensor.key[1]).ranks is None or rank in record.ranks
        }
        tree = decode(parse(self.checkpoint.read(self.checkpoint.file(name)), dict[str, Any], where), tensors, where)
        if not isinstance(tree, dict):
            raise DamagedError(f"{where} does not hold a dict")
        return tree

    def read(self, requests: Sequence[Request]) -> None:
        needs: dict[str, list[_Need]] = defaultdict(list)
        for stored, wanted, target in requests:
            self._locate(stored, wanted, target, needs)
        # A disk is read a chunk at a time, which stays in the cache and faults few pages in. A request costs more.
        store = self.checkpoint.store
        spans = [
            (self.checkpoint.file(name), span)
            for name, in_shard in needs.items()
            for span in _spans(in_shard, by_chunk=isinstance(store, LocalStore))
        ]
        parallel_map(lambda job: self._read_span(*job), spans, store.threads)

    def _locate(self, stored: LazyTensor, wanted: Box, target: Tensor, needs: dict[str, list[_Need]]) -> None:
        part, record = stored.key
        if not is_sound(record, part.shards):
            raise DamagedError(f"{self.checkpoint.store}/{TENSORS} does not describe {record.name} soundly")
        width = stored.dtype.itemsize
        for entry in record.boxes:
            shard = part.shards[entry.file]
            first = self._payload_starts[shard.name] + entry.offset
            if (entry.start, entry.size) == wanted:
                region, extent = target, math.prod(entry.size)
            elif common := (box := Box(entry.start, entry.size)).overlap(wanted):
                strides = row_major(box.size)
                first += width * sum(at.start * step for at, step in zip(common.within(box), strides, strict=True))
                extent = 1 + sum((length - 1) * step for length, step in zip(common.size, strides, strict=True))
                region = target.detach()[common.within(wanted)]
            else:
                continue
            last = first + extent * width
            if region.dtype == stored.dtype and is_dense(region) and region.nbytes == last - first:
                needs[shard.name].append(_Move(first, last, region.data_ptr()))
            else:
                needs[shard.name].append(_Copy(first, last, stored, row_major(entry.size), region))

    def _read_span(self, file: File, needs: list[_Need]) -> None:
        start = needs[0].first // CHUNK * CHUNK
        stop = min(file.size, -(-max(map(attrgetter("last"), needs)) // CHUNK) * CHUNK)
        with self.scratch.borrow(stop - start) as buffer:
            data = self.checkpoint.read(file, start, stop, buffer)
            raw = as_tensor(data)
            origin, copies = raw.data_ptr() - start, []
            for need in needs:
                if isinstance(need, _Move):
                    move(need.address, origin + need.first, need.last - need.first)
                else:
                    copies.append(need)
            dtypes = {copy.stored.dtype for copy in copies}
            typed = {dtype: raw[: len(raw) - len(raw) % dtype.itemsize].view(dtype) for dtype in dtypes}
            sources = [
                typed[stored.dtype].as_strided(target.shape, strides, (first - start) // stored.dtype.itemsize)
                for first, _, stored, strides, target in copies
            ]
            with self._converting:
                copy_all([copy.target for copy in copies], sources)


def _spans(needs: list[_Need], *, by_chunk: bool) -> list[list[_Need]]:
    """Group needs into reads, so that no chunk is read twice or for nothing. With `by_chunk`, into the smallest."""
    spans: list[list[_Need]] = []
    reached = -1
    for need in sorted(_cut_at_chunks(needs) if by_chunk else needs, key=attrgetter("first")):
        if need.first // CHUNK + by_chunk > reached:
            spans.append([])
        spans[-1].append(need)
        reached = max(reached, -(-need.last // CHUNK))
    return spans


def _cut_at_chunks(needs: list[_Need]) -> Iterator[_Need]:
    for need in needs:
        while isinstance(need, _Move) and (edge := (need.first // CHUNK + 1) * CHUNK) < need.last:
            yield _Move(need.first, edge, need.address)
            need = _Move(edge, need.last, need.address + edge - need.first)
        yield need
