"""Writing one rank's files of a checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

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
from ckptmgr.threads import parallel_map, spawn

_REUSE_FROM = 256 << 10


@dataclass
class Written:
    files: list[File]
    finite: bool
    sent: int
    """Bytes written, which leaves out the files that were reused."""


@dataclass
class Earlier:
    """A checkpoint whose unchanged files may be reused."""

    store: Store
    files: set[File]


def write_snapshot(
    snapshot: Snapshot,
    directory: Store,
    rank: int = 0,
    earlier: Earlier | None = None,
    progress: Callable[[], None] = lambda: None,
) -> Written:
    scratch = Scratch()

    def store(file: File, data: Bytes, finite: bool = True) -> Written:
        reused = earlier is not None and reuse_file(file, earlier, directory, scratch)
        if not reused:
            directory.write(file.name, data)
        progress()
        return Written([file], finite, 0 if reused else file.size)

    def write_shard(item: Staged) -> Written:
        with snapshot.contents(item) as shard:
            hashes, finite = shard.scan(check_finite=item.watched)
            return store(File(shard.name, shard.size, hashes), shard.data, finite)

    def write_json(name: str, value: Any) -> Written:
        data = msgspec.json.encode(value)
        if len(data) > MAX_FILE_BYTES:
            raise UnstorableError(f"{name} would be over 1 GiB. Keep large state in tensors or NumPy arrays.")
        return store(File.of(name, data), data)

    jobs = [partial(write_shard, item) for item in snapshot.shards]
    # The small files go second, where their syncs hide behind the shards'.
    jobs.insert(1, partial(write_json, state_file(rank), snapshot.tree))
    if rank == 0:
        jobs.insert(1, partial(write_json, TENSORS, [msgspec.Raw(part) for part in snapshot.index]))
    try:
        directory.create()
        results = parallel_map(lambda job: job(), jobs, directory.threads)
    except Exception as error:
        if snapshot.streaming:
            snapshot.spoil(str(error))
        raise
    files = [file for result in results for file in result.files]
    return Written(files, all(result.finite for result in results), sum(result.sent for result in results))


def reuse_file(file: File, earlier: Earlier, directory: Store, scratch: Scratch) -> bool:
    if file.size < _REUSE_FROM or file not in earlier.files:
        return False
    try:
        # A link would hand damage on for ever, and reading is cheap here.
        if isinstance(directory, LocalStore) and not _is_intact(file, earlier.store, scratch):
            return False
        directory.duplicate(file.name, earlier.store)
    except (OSError, NotImplementedError):  # it is gone, or the store cannot link or copy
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
        spawn(partial(snapshot.stream, patience=3600))
    else:
        snapshot.take()
    return write_snapshot(snapshot, directory)
