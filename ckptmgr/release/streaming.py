"""Writing a file of any size through a few buffers, hashed on its way, and reading it back."""

import hashlib
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np

from ckptmgr.errors import StorageError
from ckptmgr.run.checkpoint import Scratch
from ckptmgr.run.provenance import Checksum
from ckptmgr.run.records import CHUNK, digest
from ckptmgr.storage import Bytes, Store, Write, aligned_buffer
from ckptmgr.threads import parallel_map, spawn

Producer = Callable[[Write], object]
"""Passes a file's bytes, in order, to the function that it is given."""
Check = Callable[[Checksum], None]
"""Raises if what was written is not what was meant."""
_BLOCK = 2 * CHUNK
_BLOCKS = 5


class FileDigest(NamedTuple):
    checksum: Checksum
    blocks: list[str]
    """A fast hash of each block, for reading back in parallel."""


def constant(data: bytes) -> Producer:
    return lambda write: write(data)


def open_file(store: Store | None, name: str) -> AbstractContextManager[Write]:
    """With no store, nothing is kept."""
    return store.stream(name) if store else nullcontext(lambda _: None)


def pump(produce: Producer, sink: Write) -> FileDigest:
    """Produce, hash and write at the same time, each on its own thread."""
    free, to_hash, to_write = (SimpleQueue[memoryview]() for _ in range(3))
    memory, end = aligned_buffer(_BLOCKS * _BLOCK), memoryview(b"")
    for start in range(0, len(memory), _BLOCK):
        free.put(memory[start : start + _BLOCK])
    sha256, blocks = hashlib.sha256(), list[str]()
    errors: list[BaseException] = []
    block, filled, size = free.get(), 0, 0

    def stage(source: SimpleQueue[memoryview], action: Write, target: SimpleQueue[memoryview]) -> None:
        while item := source.get():
            try:
                if not errors:
                    action(item)
            except BaseException as error:
                errors.append(error)
            target.put(item)
        target.put(end)

    def hash_block(item: Bytes) -> None:
        sha256.update(item)
        blocks.append(digest(item))

    def write(data: Bytes) -> None:
        nonlocal block, filled, size
        rest = np.frombuffer(data, np.uint8)  # NumPy copies outside the GIL
        while len(rest):
            if errors:
                raise errors[0]
            count = min(len(rest), _BLOCK - filled)
            np.frombuffer(block, np.uint8, count, filled)[:] = rest[:count]
            rest, filled, size = rest[count:], filled + count, size + count
            if filled == _BLOCK:
                to_hash.put(block)
                block, filled = free.get(), 0

    threads = [spawn(lambda: stage(to_hash, hash_block, to_write)), spawn(lambda: stage(to_write, sink, free))]
    try:
        produce(write)
        to_hash.put(block[:filled])
    except BaseException as error:
        errors.append(error)
    to_hash.put(end)
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]  # the first is the cause: torch.save turns a failed write into an error of its own
    return FileDigest(Checksum(size, sha256.hexdigest()), blocks)


def write_file(store: Store | None, name: str, produce: Producer) -> FileDigest:
    with open_file(store, name) as sink:
        return pump(produce, sink)


def write_verified(directory: Store, name: str, produce: Producer, check: Check = lambda _: None) -> FileDigest:
    """Write a new file and read it back. After a failure it is gone."""
    directory.create()
    try:
        written = write_file(directory, name, produce)
        check(written.checksum)
        read_back(directory, {name: written})
    except BaseException:
        with suppress(Exception):
            directory.remove(name)
        raise
    return written


def read_back(store: Store, files: Mapping[str, FileDigest]) -> None:
    sizes, scratch = store.list(), Scratch()

    def require(sound: bool, name: str) -> None:
        if not sound:
            raise StorageError(f"{store}/{name} does not read back as it was written, so it was not released.")

    def check(job: tuple[str, int]) -> None:
        name, position = job
        start, written = position * _BLOCK, files[name]
        with scratch.borrow(_BLOCK) as buffer:
            data = store.read(name, start, min(start + _BLOCK, written.checksum.size), buffer)
            require(digest(data) == written.blocks[position], name)

    for name, written in files.items():
        require(sizes.get(name) == written.checksum.size, name)
    jobs = [(name, position) for name, written in files.items() for position in range(len(written.blocks))]
    parallel_map(check, jobs, store.threads)
