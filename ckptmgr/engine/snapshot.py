"""The state at one moment, on its way into the host buffer."""

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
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

Copy = Callable[[list[Tensor], list[Tensor]], None]
_version_of = attrgetter("_version")


class InvalidSnapshotError(CheckpointError):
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
    """Construct it, call `take` from the training thread, and read each shard from any other, in order.

    It lives in the staging buffers, so it must be finished with before the next one is made. A state larger than those
    is `streaming`: each shard waits for a buffer that the writer has freed, for at most `patience` seconds.
    """

    def __init__(
        self, tree: Any, groups: Mapping[str, Group], staging: Staging, *, overlap: bool = False, patience: float = 3600
    ) -> None:
        staging.plan(groups)
        self.tree = tree
        self.index = [staging.layouts[name].index for name in groups]
        self.streaming = staging.streaming
        self.spoiled: str | None = None
        self.torn = False
        """Whether it is the copy in the background that has failed, and not the store."""
        self.waited = 0.0
        """Seconds that training has waited for the background copy."""
        self._stream, self._patience = staging.side_stream(), patience
        self._free: SimpleQueue[memoryview] = SimpleQueue()
        for slot in staging.allocate():
            self._free.put(slot)
        self._now: list[Staged] = []
        later: list[Staged] = []
        if self._stream:
            self._stream.follow_compute()
        for name, group in groups.items():
            layout, shares, cloned = staging.layouts[name], group.tensors, None
            if layout.distributed:
                shares = {key: local(tensor) for key, tensor in shares.items()}
            if overlap and layout.cuda and self._stream and not group.deferred:
                cloned = self._stream.clone_if_room({key: shares[key] for s in layout.shards for key in s.names})
            for shard in layout.shards:
                item = Staged(shard, group.watched, cloned or shares)
                item.versions = item.present_versions() if group.deferred else None
                (later if group.deferred or cloned else self._now).append(item)
        self.shards = [*self._now, *later]
        self._later = deque(later)
        self._taken, self._in_background = threading.Event(), threading.Lock()
        self._settled = not later

    @property
    def repeatable(self) -> bool:
        return not self.streaming and not self.spoiled

    def take(self, *, alone: bool = False) -> None:
        """Copy what anyone may change next. A thread other than the training's does so `alone`."""
        copy = copy_all if alone or torch.get_num_threads() == 1 else copy_with_torch
        try:
            for item in self._now:
                self._stage(item, copy)
        except BaseException as error:
            self.spoil(f"the copy was cut short by {type(error).__name__}")
            raise
        self._taken.set()

    def spoil(self, reason: str, *, torn: bool = False) -> None:
        """Release whoever waits for this snapshot, in either direction."""
        if not self.spoiled:
            self.torn, self.spoiled = torn, reason
        self._free.put(memoryview(b""))
        self._taken.set()
        for item in self.shards:
            item.copied.set()

    def give_up_on_the_store(self) -> None:
        """Spoil a snapshot whose copy cannot end until the store has made room."""
        if self.streaming and not all(item.copied.is_set() for item in self.shards):
            self.spoil("it was interrupted while the state was being streamed")

    def copy_deferred(self) -> None:
        """For the one background thread."""
        self._taken.wait()  # the writer frees buffers in order, so they must be filled in order
        with self._in_background:
            self._copy_what_is_left()

    def _copy_what_is_left(self) -> None:
        while not self.spoiled:
            try:
                item = self._later.popleft()
            except IndexError:
                return
            try:
                self._stage(item, copy_all)
            except Exception as error:
                self.spoil(f"{type(error).__name__} while it was being copied: {error}", torn=True)
            except BaseException:
                self.spoil("it was interrupted while the state was being copied")
                raise

    def wait_for_copy(self) -> None:
        """Call before changing a deferred tensor. The caller joins in, unless the shards must take turns."""
        if self._settled or not self._taken.is_set():  # a signal handler may call in the middle of `take`
            return
        began = time.perf_counter()
        try:
            if not self.streaming:
                self._copy_what_is_left()
            with self._in_background:  # even a spoiled copy must end, or it would run into the next snapshot
                self._copy_what_is_left()
        except BaseException:
            self.give_up_on_the_store()
            raise
        if self.spoiled:
            for item in self.shards:
                item.shares = {}  # or the next save would take these references for the script's
        self._settled = True
        self.waited += time.perf_counter() - began

    def _stage(self, item: Staged, copy: Copy) -> None:
        if self.streaming and not self.spoiled:
            try:
                item.slot = self._free.get(timeout=self._patience)
            except Empty:
                self.spoil("the store stalled while the state was being streamed to it")
        if self.spoiled:
            return
        if item.slot is not None:
            item.shard.place(item.slot)
        self._copy(item, copy)

    def _copy(self, item: Staged, copy: Copy) -> None:
        shard = item.shard
        (self._stream.copy if self._stream else copy)(shard.views, shard.sources(item.shares))
        if item.versions is not None and item.versions != item.present_versions():
            self.spoil("optimizer or EMA state was changed while it was being copied", torn=True)
        item.shares = {}
        item.copied.set()

    def contents(self, item: Staged) -> ShardBuffer:
        """The shard, once it has been copied."""
        item.copied.wait()
        if self.spoiled:
            raise InvalidSnapshotError(self.spoiled)
        return item.shard

    def release(self, item: Staged) -> None:
        """Call once the shard has been written."""
        if item.slot is not None:
            item.shard.unplace()
            self._free.put(item.slot)
