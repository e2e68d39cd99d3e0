"""Tensors as memory: which box of a tensor this rank holds, and copying and allocating at full speed."""

import ctypes
import functools
import math
import mmap
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
lazy from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from ckptmgr.engine.boxes import Box
from ckptmgr.errors import UnstorableError
from ckptmgr.run.index import DTYPES
from ckptmgr.storage import Bytes

TORCH_DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in DTYPES}
DTYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}
ORDINARY = (Tensor, torch.nn.Parameter)
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_LARGE = 128 << 10
_HUGE_PAGE = 2 << 20
whole_box = functools.lru_cache(maxsize=4096)(Box.whole)
_move_with_gil = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ctypes.cast(ctypes.memmove, ctypes.c_void_p).value or 0
)


def is_distributed(tensor: Tensor) -> bool:
    """Whether it is a DTensor, without importing that package into programs that have none."""
    module = type(tensor) not in ORDINARY and sys.modules.get("torch.distributed.tensor")
    return bool(module) and isinstance(tensor, module.DTensor)  # type: ignore[union-attr]


def local(tensor: Tensor) -> Tensor:
    """This rank's share, in the same memory."""
    return tensor._local_tensor if is_distributed(tensor) else tensor  # type: ignore[attr-defined]


def local_box(tensor: Tensor) -> Box:
    return _box_of(tensor._spec) if is_distributed(tensor) else whole_box(tensor.shape)  # type: ignore[attr-defined]


@functools.lru_cache(maxsize=4096)
def _box_of(spec: Any) -> Box:
    if any(placement.is_partial() for placement in spec.placements):
        raise UnstorableError("A DTensor with a Partial placement cannot be saved. Redistribute it first.")
    dims = [getattr(placement, "dim", None) for placement in spec.placements]
    for i, placement in enumerate(spec.placements):
        # FSDP's strided shards of a tensor-parallel weight are whole boxes, because later placements split it first.
        later_splits = math.prod(spec.mesh.size(j) for j in range(i + 1, len(dims)) if dims[j] == dims[i])
        if getattr(placement, "split_factor", later_splits) != later_splits:
            raise UnstorableError("A DTensor with interleaved shards cannot be saved or loaded. Redistribute it first.")
    if spec.mesh.get_coordinate() is None:
        return Box((0,) * len(spec.shape), (0,) * len(spec.shape))
    size, start = compute_local_shape_and_global_offset(spec.shape, spec.mesh, spec.placements)
    return Box(tuple(start), tuple(size))


def as_tensor(data: Bytes) -> Tensor:
    """The bytes in place, which the caller keeps alive. torch warns about buffers that are read-only."""
    address = np.frombuffer(data, np.uint8).ctypes.data
    return torch.frombuffer((ctypes.c_char * len(data)).from_address(address), dtype=torch.uint8)


def raw_bytes(tensor: Tensor) -> memoryview:
    """A tensor's elements in row-major order, in place if it is dense and on the CPU."""
    return _flat_bytes(tensor.detach().cpu()).numpy().data


def content_hash(tensors: Sequence[Tensor]) -> int:
    hasher = xxhash.xxh3_128()
    for tensor in tensors:
        hasher.update(_in_place(tensor) if is_dense(tensor) else raw_bytes(tensor))
    return hasher.intdigest()


def sample(tensor: Tensor, most: int) -> Tensor:
    """Some evenly spaced elements."""
    flat = tensor.detach().reshape(-1)
    return flat[:: len(flat) // most + 1]


def have_same_bits(first: Tensor, second: Tensor) -> bool:
    """Of this rank's shares."""
    first, second = local(first), local(second)
    if first.shape != second.shape or first.dtype is not second.dtype:
        return False
    if is_dense(first) and is_dense(second) and sys.platform != "win32":
        size, addresses = ctypes.c_size_t(first.nbytes), map(ctypes.c_void_p, (first.data_ptr(), second.data_ptr()))
        return not _libc().memcmp(*addresses, size)
    return torch.equal(*(_flat_bytes(tensor.to(first.device)) for tensor in (first, second)))


def _flat_bytes(tensor: Tensor) -> Tensor:
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def _in_place(tensor: Tensor) -> Any:
    return (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())


def is_dense(tensor: Tensor) -> bool:
    """Whether its memory is its values, in row-major order."""
    return (
        type(tensor) in ORDINARY
        and tensor.is_cpu
        and tensor.is_contiguous()
        and not (tensor.is_conj() or tensor.is_neg())
    )


def move(target: int, source: int, size: int) -> None:
    """Copy between addresses. For a few bytes, passing the GIL around would cost more than the copy."""
    (_move_with_gil if size < _LARGE else ctypes.memmove)(target, source, size)


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor], *, non_blocking: bool = False) -> None:
    """Copy tensors of equal shapes on this thread alone, outside the GIL.

    torch would give each thread that copies a large tensor an OpenMP team, which then spins against the training.
    """
    batched_targets, batched_sources = [], []
    for target, source in zip(targets, sources, strict=True):
        if target.nbytes >= _LARGE and target.dtype == source.dtype and is_dense(target) and is_dense(source):
            ctypes.memmove(target.data_ptr(), source.data_ptr(), min(target.nbytes, source.nbytes))
        else:
            batched_targets.append(target)
            batched_sources.append(source)
    copy_with_torch(batched_targets, batched_sources, non_blocking=non_blocking)


def copy_with_torch(targets: list[Tensor], sources: list[Tensor], *, non_blocking: bool = False) -> None:
    """For the training thread, whose OpenMP team is awake already."""
    if targets:
        with torch.no_grad():
            torch._foreach_copy_(targets, sources, non_blocking=non_blocking)


def on_huge_pages(tensor: Tensor) -> Tensor:
    """Ask for huge pages under a tensor that has just been allocated. Faulting in small ones costs more than a read."""
    share = local(tensor)
    if sys.platform == "linux" and share.is_cpu and share.nbytes >= _HUGE_PAGE:
        start = share.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(share.nbytes), mmap.MADV_HUGEPAGE)
    return tensor


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
