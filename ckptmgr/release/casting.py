"""Weights as a stream of bytes: read in batches, cast, and checked for NaN and overflow."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property

import torch
from torch import Tensor

from ckptmgr.engine.boxes import Box
from ckptmgr.engine.lazy import Stored, pack_boxes, read_boxes
from ckptmgr.engine.shard import row_major
from ckptmgr.engine.tensors import as_tensor, copy_all, raw_bytes
from ckptmgr.errors import CheckpointError, listed
from ckptmgr.release.quantized import FLOATS, find_quantized
from ckptmgr.run.checkpoint import Progress
from ckptmgr.storage import Bytes, Write, aligned_buffer

BATCH_BYTES = 32 << 20
Batch = list[tuple[str, Box, int]]


class CastOverflowError(CheckpointError):
    """A finite value became infinite. After `Cast.spare_overflowing`, none does."""


class Cast:
    def __init__(
        self,
        tensors: Mapping[str, Stored],
        dtypes: Mapping[str, torch.dtype],
        where: str,
        *,
        diverged: bool = False,
        progress: Progress | None = None,
    ) -> None:
        """Masks and observers hold infinities on purpose, so those are refused only in a `diverged` checkpoint."""
        self.tensors = tensors
        self.dtypes = {name: dtypes.get(name, tensor.dtype) for name, tensor in tensors.items()}
        self.spared: list[str] = []
        self._where, self._diverged, self._progress = where, diverged, progress
        self._buffers = aligned_buffer(BATCH_BYTES), aligned_buffer(BATCH_BYTES)

    def nbytes(self, name: str) -> int:
        return math.prod(self.tensors[name].shape) * self.dtypes[name].itemsize

    def ordered(self, names: Iterable[str]) -> list[str]:
        """Wide dtypes first, which aligns every tensor without padding, and equal ones together, for full batches."""
        return sorted(names, key=lambda name: (-self.dtypes[name].itemsize, *map(str, self._route(name))))

    def write(self, names: Iterable[str], write: Write) -> None:
        for batch in self._batches(names):
            values, overflowing = self._convert(batch)
            if overflowing:
                raise CastOverflowError(listed(overflowing))
            write(raw_bytes(values))
            if self._progress:
                self._progress(values.nbytes)

    def gather(self) -> dict[str, Tensor]:
        """Every tensor in one buffer, each with a storage of its own, since torch saves a view's whole storage."""
        names = self.ordered(self.tensors)
        rest = memory = aligned_buffer(sum(map(self.nbytes, names)))

        def append(data: Bytes) -> None:
            nonlocal rest
            copy_all([as_tensor(rest[: len(data)])], [as_tensor(data)])
            rest = rest[len(data) :]

        self.write(names, append)
        tensors = {}
        for name in names:
            dtype, size = self.dtypes[name], self.nbytes(name)
            flat = torch.frombuffer(memory[:size], dtype=dtype) if size else torch.empty(0, dtype=dtype)
            tensors[name], memory = flat.view(self.tensors[name].shape), memory[size:]
        return tensors

    def spare_overflowing(self) -> None:
        """Find every tensor that its new dtype cannot hold, and leave it in its own."""
        changing = self.ordered(name for name, tensor in self.tensors.items() if self.dtypes[name] != tensor.dtype)
        found = {name for batch in self._batches(changing) for name in self._convert(batch)[1]}
        self.spared = [name for name in self.tensors if name in found]
        self.dtypes |= {name: self.tensors[name].dtype for name in found}

    def _route(self, name: str) -> tuple[torch.dtype, torch.dtype]:
        return self.dtypes[name], self.tensors[name].dtype

    def _batches(self, names: Iterable[str]) -> Iterator[Batch]:
        for route, group in itertools.groupby(names, self._route):
            width = max(dtype.itemsize for dtype in route)
            yield from pack_boxes(((name, self.tensors[name].shape, width) for name in group), BATCH_BYTES)

    def _convert(self, batch: Batch) -> tuple[Tensor, list[str]]:
        """The values in their new dtype, which last until the next batch, and the tensors that overflowed."""
        new, old = self._route(batch[0][0])
        offsets = [0, *itertools.accumulate(box.volume for _, box, _ in batch)]
        before = as_tensor(self._buffers[0]).view(old)[: offsets[-1]]
        read_boxes(
            (self.tensors[name], box, before.as_strided(box.size, row_major(box.size), offset))
            for (name, box, _), offset in zip(batch, offsets, strict=False)
        )
        after = before if new == old else as_tensor(self._buffers[1]).view(new)[: len(before)].copy_(before)
        if _surely_finite(after):
            return after, []
        spans = [(name, slice(*span)) for (name, *_), span in zip(batch, itertools.pairwise(offsets), strict=True)]
        suspects = [(name, span) for name, span in spans if not _surely_finite(after[span])]
        suspects = [(name, span) for name, span in suspects if name not in self._disguised]
        self._refuse("NaN", [name for name, span in suspects if after[span].isnan().any()])
        if self._diverged and old in FLOATS:
            self._refuse("infinities", [name for name, span in suspects if before[span].isinf().any()])
        if new == old:
            return after, []
        return after, [name for name, span in suspects if (after[span].isinf() & before[span].isfinite()).any()]

    @cached_property
    def _disguised(self) -> set[str]:
        """Packed bytes that are stored as floats, among which any pattern is valid."""
        return {name for name in find_quantized(self.tensors).codes if self.tensors[name].dtype in FLOATS}

    def _refuse(self, what: str, names: list[str]) -> None:
        if names:
            raise CheckpointError(
                f"{self._where} has {what} in {listed(dict.fromkeys(names))}, so nothing was released. "
                "Choose a checkpoint from before the training diverged."
            )


def _surely_finite(values: Tensor) -> bool:
    if values.dtype in FLOATS:
        return all(math.isfinite(bound) for bound in torch.aminmax(values))
    return values.dtype == torch.float4_e2m1fn_x2 or not (values.is_floating_point() or values.is_complex())
