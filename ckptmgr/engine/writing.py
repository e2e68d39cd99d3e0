"""Writing one rank's files of a checkpoint."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from operator import call
from typing import Any, NamedTuple

import msgspec

from ckptmgr.engine.ranks import Channel
from ckptmgr.engine.snapshot import Snapshot, Staged
from ckptmgr.engine.staging import Group, Staging
from ckptmgr.engine.tree import Encoder
from ckptmgr.errors import UnstorableError
from ckptmgr.run.checkpoint import Scratch
from ckptmgr.run.index import state_file
from ckptmgr.run.records import CHUNK, MAX_FILE_BYTES, TENSORS, File, digest
from ckptmgr.storage import Bytes, LocalStore, Store
from ckptmgr.threads import pipeline, spawn

_REUSE_FROM = 256 << 10
_WRITERS = 8  # some wait for a sync, and the rest keep the disk busy
_HASHERS = min(1 + (os.cpu_count() or 1) // 4, 4)


@dataclass
class Written:
    files: list[File]
    flaws: list[tuple[str, str]]
    """See `ShardBuffer.flaws`."""
    sent: int
    """Bytes written, which leaves out the files that were reused."""


@dataclass
class Earlier:
    """A checkpoint whose unchanged files may be reused."""

    store: Store
    files: set[File]


class _Hashed(NamedTuple):
    file: File
    data: Bytes
    flaws: Sequence[tuple[str, str]] = ()
    item: Staged | None = None


def write_snapshot(
    snapshot: Snapshot,
    directory: Store,
    rank: int = 0,
    earlier: Earlier | None = None,
    progress: Callable[[], None] = lambda: None,
) -> Written:
    scratch, results = Scratch(), list[Written]()

    def hash_shard(item: Staged) -> _Hashed:
        shard = snapshot.contents(item)
        hashes, finite = shard.scan(check_finite=item.watched)
        return _Hashed(File(shard.name, shard.size, hashes), shard.data, () if finite else list(shard.flaws()), item)

    def hash_json(name: str, value: Any) -> _Hashed:
        data = msgspec.json.encode(value)
        if len(data) > MAX_FILE_BYTES:
            raise UnstorableError(f"{name} would be over 1 GiB. Keep large state in tensors or NumPy arrays.")
        return _Hashed(File.of(name, data), data)

    @_spoiling(snapshot)  # at once, since the other writers may be waiting for this one's buffer
    def store(_: object, hashed: _Hashed) -> None:
        file = hashed.file
        reused = earlier is not None and reuse_file(file, earlier, directory, scratch)
        if not reused:
            directory.write(file.name, hashed.data)
        progress()
        if hashed.item:
            snapshot.release(hashed.item)
        results.append(Written([file], list(hashed.flaws), 0 if reused else file.size))

    jobs = [partial(hash_shard, item) for item in snapshot.shards]
    # The small files go second, where their syncs hide behind the shards'.
    jobs.insert(1, partial(hash_json, state_file(rank), snapshot.tree))
    if rank == 0:
        jobs.insert(1, partial(hash_json, TENSORS, [msgspec.Raw(part) for part in snapshot.index]))
    with _spoiling(snapshot):
        directory.create()
        pipeline(call, store, jobs, makers=_HASHERS, users=max(directory.threads, _WRITERS), ahead=len(jobs))
    files = [file for result in results for file in result.files]
    return Written(files, [flaw for result in results for flaw in result.flaws], sum(result.sent for result in results))


@contextmanager
def _spoiling(snapshot: Snapshot) -> Iterator[None]:
    """A streamed snapshot cannot be written again, so whoever is filling it need not go on after an error."""
    try:
        yield
    except BaseException as error:
        if snapshot.streaming:
            snapshot.spoil(str(error))
        raise


def reuse_file(file: File, earlier: Earlier, directory: Store, scratch: Scratch) -> bool:
    if file.size < _REUSE_FROM or file not in earlier.files:
        return False
    try:
        # A link would hand damage on for ever, and reading is cheap here.
        if isinstance(directory, LocalStore) and not _is_intact(file, earlier.store, scratch):
            return False
        directory.duplicate(file.name, earlier.store)
    except OSError, NotImplementedError:  # it is gone, or the store cannot link or copy
        return False
    return True


def _is_intact(file: File, store: Store, scratch: Scratch) -> bool:
    with scratch.borrow(CHUNK) as buffer:
        chunks = (store.read(file.name, start, start + CHUNK, buffer) for start in range(0, file.size, CHUNK))
        return store.size(file.name) == file.size and tuple(map(digest, chunks)) == file.hashes


def write_tree(tree: dict[str, Any], directory: Store) -> Written:
    """Write a tree of real tensors from this process alone, through a small buffer, and return when it is done."""
    encoded, encoder = {}, Encoder()
    groups: dict[str, Group] = {}
    for key, value in tree.items():
        known = len(encoder.tensors)
        encoded[key] = encoder.encode(value, key)
        part = key if key in ("model", "ema", "optimizer") else "other"
        groups.setdefault(part, Group()).tensors.update(list(encoder.tensors.items())[known:])
    snapshot = Snapshot(encoded, groups, Staging(Channel(None), 256 << 20))
    if snapshot.streaming:
        spawn(partial(snapshot.take, alone=True))
    else:
        snapshot.take()
    return write_snapshot(snapshot, directory)
