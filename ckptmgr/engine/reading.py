"""Reading a checkpoint: its state as lazy trees, and any box of any tensor, checked and in parallel."""

import math
import threading
from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor

from ckptmgr.engine.boxes import Box
from ckptmgr.engine.lazy import LazyTensor, Request
from ckptmgr.engine.shard import row_major
from ckptmgr.engine.tensors import TORCH_DTYPES, as_tensor, copy_all, copy_from_address, is_dense
from ckptmgr.engine.tree import decode
from ckptmgr.errors import DamagedError
from ckptmgr.run.checkpoint import Checkpoint, Scratch
from ckptmgr.run.index import is_sound, read_index, state_file
from ckptmgr.run.records import CHUNK, TENSORS, File, parse
from ckptmgr.threads import parallel_map


class _Copy(NamedTuple):
    """Bytes `first` to `last` of a shard span what `target` needs."""

    first: int
    last: int
    stored: LazyTensor
    strides: list[int] | None
    """None if those bytes are the target's, just as they lie."""
    target: Tensor


class Reader:
    def __init__(self, checkpoint: Checkpoint) -> None:
        # With the sizes confirmed, the index cannot make anyone allocate more than the files hold.
        if problems := checkpoint.damage(read=False):
            raise DamagedError("; ".join(problems[:5]))
        self.checkpoint = checkpoint
        self.parts = read_index(checkpoint)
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
        copies: dict[str, list[_Copy]] = defaultdict(list)
        for stored, wanted, target in requests:
            self._locate(stored, wanted, target, copies)
        spans = [
            (self.checkpoint.file(name), span)
            for name, wanted_copies in copies.items()
            for span in _spans(wanted_copies)
        ]
        parallel_map(lambda job: self._read_span(*job), spans, self.checkpoint.store.threads)

    def _locate(self, stored: LazyTensor, wanted: Box, target: Tensor, copies: dict[str, list[_Copy]]) -> None:
        part, record = stored.key
        if not is_sound(record, part.shards):
            raise DamagedError(f"{self.checkpoint.store}/{TENSORS} does not describe {record.name} soundly")
        width = stored.dtype.itemsize
        for entry in record.boxes:
            shard = part.shards[entry.file]
            first = self.checkpoint.file(shard.name).size - shard.payload + entry.offset
            if (entry.start, entry.size) == wanted:
                last = first + math.prod(entry.size) * width
                as_it_lies = target.dtype == stored.dtype and is_dense(target) and target.nbytes == last - first
                strides = None if as_it_lies else row_major(entry.size)
                copies[shard.name].append(_Copy(first, last, stored, strides, target))
            elif common := (box := Box(entry.start, entry.size)).overlap(wanted):
                strides = row_major(box.size)
                first += width * sum(
                    index.start * step for index, step in zip(common.within(box), strides, strict=True)
                )
                extent = 1 + sum((length - 1) * step for length, step in zip(common.size, strides, strict=True))
                region = target.detach()[common.within(wanted)]
                as_it_lies = region.dtype == stored.dtype and is_dense(region) and extent == common.volume
                copies[shard.name].append(
                    _Copy(first, first + extent * width, stored, None if as_it_lies else strides, region)
                )

    def _read_span(self, file: File, copies: list[_Copy]) -> None:
        start = copies[0].first // CHUNK * CHUNK
        stop = min(file.size, -(-max(copy.last for copy in copies) // CHUNK) * CHUNK)
        with self.scratch.borrow(stop - start) as buffer:
            data = self.checkpoint.read(file, start, stop, buffer)
            raw = as_tensor(data)
            origin, others = raw.data_ptr() - start, []
            for copy in copies:
                if copy.strides is None:
                    copy_from_address(copy.target, origin + copy.first)
                else:
                    others.append(copy)
            dtypes = {copy.stored.dtype for copy in others}
            typed = {dtype: raw[: len(raw) - len(raw) % dtype.itemsize].view(dtype) for dtype in dtypes}
            sources = [
                typed[stored.dtype].as_strided(target.shape, strides or (), (first - start) // stored.dtype.itemsize)
                for first, _, stored, strides, target in others
            ]
            with self._converting:
                copy_all([copy.target for copy in others], sources)


def _spans(copies: list[_Copy]) -> list[list[_Copy]]:
    """Group copies whose chunks touch, so that each group is one read and unwanted chunks are not read."""
    spans: list[list[_Copy]] = []
    reached = -1
    for copy in sorted(copies, key=attrgetter("first")):
        if copy.first // CHUNK > reached:
            spans.append([])
        spans[-1].append(copy)
        reached = max(reached, -(-copy.last // CHUNK))
    return spans
