"""The host buffer, and copies to it from a CUDA device."""

import ctypes
import weakref
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ckptmgr.engine.tensors import as_tensor, copy_all
from ckptmgr.log import log
from ckptmgr.storage import aligned_buffer
from ckptmgr.threads import spawn

_HEADROOM = 1 << 30
_FOR_EVERY_DEVICE = 1


def has_room(device: torch.device, size: int) -> bool:
    """Whether so many bytes fit twice over in memory that training has never asked for."""
    if device.type != "cuda":
        return False
    given_back = torch.cuda.max_memory_reserved(device) - torch.cuda.memory_reserved(device)
    return torch.cuda.mem_get_info(device)[0] - given_back >= 2 * size + _HEADROOM


class HostBuffer:
    def __init__(self, size: int, cuda: torch.device | None, *, touch: bool) -> None:
        self.data = aligned_buffer(size)
        if touch:
            ctypes.memset(as_tensor(self.data).data_ptr(), 0, size)
        if cuda:  # CUDA keeps a thread's last error, and torch would raise it at the training's next kernel
            spawn(lambda: self._pin(self.data, cuda)).join()

    def _pin(self, buffer: memoryview, device: torch.device) -> None:
        """Page-lock it for as long as this lives. Unlike torch's pinned allocator, this does not round the size up."""
        torch.cuda.set_device(device)
        runtime, address = torch.cuda.cudart(), as_tensor(buffer).data_ptr()
        if int(runtime.cudaHostRegister(address, len(buffer), _FOR_EVERY_DEVICE)):
            log.warning("Could not pin %d MB of host memory, so saves will copy more slowly.", len(buffer) >> 20)
        else:
            weakref.finalize(self, lambda _: runtime.cudaHostUnregister(address), buffer).atexit = False


class SideStream:
    """Copies what the compute stream has produced so far, without holding that stream up."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device)

    def follow_compute(self) -> None:
        self._stream.wait_stream(torch.cuda.current_stream(self.device))

    def copy(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        # A new thread starts on device 0, and returning to its stream would make a context there.
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            copy_all(targets, sources, non_blocking=self._covers(sources))
        self._stream.synchronize()

    def _covers(self, tensors: Iterable[Tensor]) -> bool:
        """A model that spans several devices has tensors whose copies this stream knows nothing of."""
        return {tensor.get_device() for tensor in tensors} <= {-1, self.device.index}

    def clone_if_room(self, tensors: dict[str, Tensor]) -> dict[str, Tensor] | None:
        size = sum(tensor.nbytes for tensor in tensors.values())
        if not has_room(self.device, size) or not self._covers(tensors.values()):
            return None
        # Allocated under this stream, the copies take no block that the training's allocator has cached.
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream), torch.no_grad():
            try:
                clones = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
            except torch.OutOfMemoryError:
                return None
        self._stream.synchronize()
        return clones
