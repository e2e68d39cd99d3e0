"""The state at one moment, on its way into the host buffer."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import attrgetter
from queue import Empty, SimpleQueue
from typing import Any

import torch
from torch import Tensor

from ckptmgr.engine.shard import ShardBuffer
from ckptmgr.engine.staging import Group, Staging
from ckptmgr.engine.tensors import copy_all, copy_with_torch, local
from ckptmgr.errors import CheckpointError

_version_of = attrgetter("_version")


class SpoiledError(CheckpointError):
    """The snapshot does not hold the state at the call, and must not be written again."""


@dataclass(eq=False)
class Staged:
    shard: ShardBuffer
    watched: bool
    shares: Mapping[str, Tensor]
    versions: list[int] | None = None
    slot: memoryview | None = None
    copied: threading.Event = field(default_factory=threading.Event)

    def present_versions(self) -> list[int]:
        return list(map(_version_of, map(self.shares.__getitem__, self.shard.names)))


class Snapshot:
    """Construct it, call `take` from the training thread, and read `contents` from any other.

    It lives in the staging buffers, so it must be finished with before the next one is made.
    """

    def __init__(self, tree: Any, groups: Mapping[str, Group], staging: Staging, *, overlap: bool = False) -> None:
        staging.plan(groups)
        self.tree = tree
        self.index = [staging.layouts[name].index for name in groups]
        self.streaming = staging.streaming
        self.spoiled: str | None = None
        self.waited = 0.0
        """Seconds that training has waited for the background copy."""
        self._staging, self._stream = staging, staging.side_stream()
        self._free: SimpleQueue[memoryview] = SimpleQueue()
        self._now: list[Staged] = []
        later: list[Staged] = []
        if self._stream:
            self._stream.follow_compute()
        for name, group in groups.items():
            layout, shares = staging.layouts[name], group.tensors
            if layout.distributed:
                shares = {key: local(tensor) for key, tensor in shares.items()}
            guarded, cloned = group.deferred and not self.streaming, None
            if not self.streaming:
                layout.allocate()
                if overlap and layout.cuda and self._stream and not guarded:
                    cloned = self._stream.clone_if_room({key: shares[key] for s in layout.shards for key in s.names})
            for shard in layout.shards:
                item = Staged(shard, group.watched, cloned or shares)
                item.versions = item.present_versions() if guarded else None
                (later if guarded or cloned else self._now).append(item)
        self.shards = [*self._now, *later]
        self._later = deque(later)
        self._in_background = threading.Lock()
        self._settled = not later

    @property
    def repeatable(self) -> bool:
        return not self.streaming and not self.spoiled

    def take(self) -> None:
        """Copy what anyone may change next."""
        for item in self._now:
            self._copy(item, copy_with_torch if torch.get_num_threads() > 1 else copy_all)

    def stream(self, patience: float, share: float = 1.0) -> None:
        """In place of `take`, for a state larger than the budget: copy each shard as the writer frees a buffer."""
        for slot in self._staging.ring(share):
            self._free.put(slot)
        try:
            for item in self._now:
                item.slot = self._free.get(timeout=patience)
                if self.spoiled:
                    return
                item.shard.place(item.slot)
                self._copy(item)
        except Empty:
            self.spoil("the store stalled while the state was being streamed to it")
        except BaseException as error:
            self.spoil(f"the copy was cut short by {type(error).__name__}")
            raise

    def spoil(self, reason: str) -> None:
        """Release whoever waits for this snapshot, in either direction."""
        self.spoiled = self.spoiled or reason
        self._free.put(memoryview(b""))
        for item in self.shards:
            item.copied.set()

    def copy_deferred(self) -> None:
        """For the one background thread."""
        with self._in_background:
            self._copy_what_is_left()

    def _copy_what_is_left(self) -> None:
        while not self.spoiled:
            try:
                item = self._later.popleft()
            except IndexError:
                return
            try:
                self._copy(item)
            except BaseException as error:
                self.spoil(f"{type(error).__name__} while it was being copied: {error}")
                if not isinstance(error, Exception):
                    raise

    def wait_for_copy(self) -> None:
        """Call before changing a deferred tensor. The caller joins in, rather than stand idle."""
        if self._settled:
            return
        began = time.perf_counter()
        self._copy_what_is_left()
        with self._in_background:  # even a spoiled copy must end, or it would run into the next snapshot
            self._settled = True
        self.waited += time.perf_counter() - began

    def _copy(self, item: Staged, copy: Callable[[list[Tensor], list[Tensor]], None] = copy_all) -> None:
        shard = item.shard
        (self._stream.copy if self._stream else copy)(shard.views, shard.sources(item.shares))
        if item.versions is not None and item.versions != item.present_versions():
            self.spoil("optimizer or EMA state was changed while it was being copied")
        item.shares = {}
        item.copied.set()

    @contextmanager
    def contents(self, item: Staged) -> Iterator[ShardBuffer]:
        item.copied.wait()
        if self.spoiled:
            raise SpoiledError(self.spoiled)
        try:
            yield item.shard
        except BaseException as error:
            if self.streaming:
                self.spoil(str(error))
            raise
        if item.slot is not None:
            item.shard.unplace()
            self._free.put(item.slot)
