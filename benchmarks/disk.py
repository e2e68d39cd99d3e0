"""The page cache, and what the disk can do with nothing in its way. Linux only."""

import mmap
import os
import time
from concurrent.futures import ThreadPoolExecutor

_FILE_BYTES = 32 << 20
_THREADS = 4


def _descriptors(path):
    for item in [*path.rglob("*"), path]:
        descriptor = os.open(item, os.O_RDONLY)
        try:
            yield descriptor
        finally:
            os.close(descriptor)


def sync_files(path):
    """For the peers that leave their files in the page cache."""
    for descriptor in _descriptors(path):
        os.fsync(descriptor)


def forget_files(path):
    for descriptor in _descriptors(path):
        os.fsync(descriptor)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def raw_seconds(directory, size):
    """To write and sync this many bytes, and to read them, by direct I/O from warm buffers."""
    count = -(-size // _FILE_BYTES)
    buffers = [mmap.mmap(-1, _FILE_BYTES, mmap.MAP_PRIVATE) for _ in range(_THREADS)]
    for buffer in buffers:
        buffer.madvise(mmap.MADV_HUGEPAGE)
        buffer.write(os.urandom(1 << 20) * (_FILE_BYTES >> 20))

    def direct(path, flags):
        return os.open(path, flags | os.O_DIRECT, 0o600)

    def write(number):
        with open(directory / str(number), "xb", buffering=0, opener=direct) as file:
            file.write(buffers[number % _THREADS])
            os.fsync(file.fileno())

    def read(number):
        with open(directory / str(number), "rb", buffering=0, opener=direct) as file:
            file.readinto(buffers[number % _THREADS])

    def timed(transfer):
        began = time.perf_counter()
        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(transfer, range(count)))
        return (time.perf_counter() - began) * size / (count * _FILE_BYTES)

    return {"durable": timed(write), "restore": timed(read)}
