"""The plan and the host buffers, which are made once and reused for as long as the state keeps its shape."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial

import torch
from torch import Tensor

from ckptmgr.engine.devices import HostBuffer, SideStream
from ckptmgr.engine.memory import default_budget
from ckptmgr.engine.plan import SHARD_BYTES, Holding, RankPlan, plan_part
from ckptmgr.engine.ranks import Channel
from ckptmgr.engine.shard import ShardBuffer
from ckptmgr.engine.tensors import DTYPE_NAMES, ORDINARY, content_hash, is_distributed, local, local_box, sample
from ckptmgr.engine.tree import check_storable
from ckptmgr.errors import UnstorableError
from ckptmgr.storage import padded


@dataclass
class Group:
    """Tensors that are treated alike, and get shards of their own."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    watched: bool = False
    """Whether the writer looks for values that are not finite."""
    deferred: bool = False
    """Nothing changes these before `Snapshot.wait_for_copy`, so they may be copied in the background."""
    synchronized: bool = False
    """Training keeps these alike on the ranks where they start alike, so each save compares only a sample."""
    form: object = None
    """If set, the same object only for as long as the tensors keep their names, shapes, dtypes and devices."""


class Layout:
    """This rank's shards of one group."""

    def __init__(self, signature: object, plan: RankPlan, index: bytes, tensors: Mapping[str, Tensor]) -> None:
        self.signature, self.index = signature, index
        self.shards = [ShardBuffer(name, pieces, tensors) for name, pieces in plan.shards.items()]
        self.size = sum(padded(shard.size) for shard in self.shards)
        self.distributed = any(map(is_distributed, tensors.values()))
        self.cuda = next((share.device for share in map(local, tensors.values()) if share.is_cuda), None)
        self.replicas = plan.replicas
        self._buffer: HostBuffer | None = None

    def allocate(self, *, touch: bool) -> None:
        if self._buffer is not None or not self.size:
            return
        self._buffer, offset = HostBuffer(self.size, self.cuda, touch=touch), 0
        for shard in self.shards:
            shard.place(self._buffer.data[offset:])
            offset += padded(shard.size)

    def release(self) -> None:
        self._buffer = None
        for shard in self.shards:
            shard.unplace()


class Staging:
    def __init__(self, channel: Channel, budget: int | None = None) -> None:
        self.channel = channel
        self._budget = budget
        self.shard_bytes = min(SHARD_BYTES, budget // 4) if budget else SHARD_BYTES
        self.layouts: dict[str, Layout] = {}
        self._signatures: dict[str, tuple[object, object]] = {}
        self._ring: HostBuffer | None = None
        self._stream: SideStream | None = None

    @cached_property
    def budget(self) -> int:
        """First asked for after a step, when training has taken the memory that it needs."""
        return self._budget or default_budget()

    @property
    def streaming(self) -> bool:
        """Whether the state is too large to be staged whole."""
        return sum(layout.size for layout in self.layouts.values()) > self.budget

    def plan(self, groups: Mapping[str, Group]) -> None:
        """Bring the layouts of these groups up to date. Every rank calls this, with the same group names."""
        signatures = {name: self._signature(name, group) for name, group in groups.items()}
        report = {name: self._replica_hashes(name, group, signatures[name]) for name, group in groups.items()}
        for name in self.channel.agree(report, _stale):
            self.layouts.pop(name, None)  # its buffer goes before the next is made
            held = self.channel.together(partial(self._holdings, groups[name]))
            index, plan = self.channel.exchange(held, partial(self._plan_for_ranks, name))
            self.layouts[name] = Layout(signatures[name], plan, index, groups[name].tensors)
        if self.streaming:
            for layout in self.layouts.values():
                layout.release()
        else:
            self._ring = None

    def _signature(self, name: str, group: Group) -> object:
        if group.form is None or name not in self._signatures or self._signatures[name][0] is not group.form:
            self._signatures[name] = group.form, _signature(group.tensors)
        return self._signatures[name][1]

    def _replica_hashes(self, name: str, group: Group, signature: object) -> dict[int, int] | None:
        """None if the layout no longer fits, or else the hashes that show whether replicas are still alike."""
        layout = self.layouts.get(name)
        if layout is None or (layout.signature is not signature and layout.signature != signature):
            return None
        hashes = {}
        for number, names in layout.replicas.items():
            shares = [local(group.tensors[name]) for name in (names[:1] + names[-1:] if group.synchronized else names)]
            hashes[number] = content_hash([sample(item, 1024) for item in shares] if group.synchronized else shares)
        return hashes

    def _holdings(self, group: Group) -> list[Holding]:
        holdings = []
        for name, tensor in group.tensors.items():
            check_storable(name, local(tensor))
            box, mesh, spanned = local_box(tensor), None, 1
            if is_distributed(tensor):
                spec = tensor._spec  # type: ignore[attr-defined]
                mesh, spanned = (content_hash([spec.mesh.mesh]), str(spec.placements)), spec.mesh.size()
                if local(tensor).shape != box.size and (box.volume or local(tensor).numel()):
                    raise UnstorableError(f"Cannot save {name}: its shard does not have the shape {list(box.size)}.")
            content = content_hash([local(tensor)]) if spanned < self.channel.size else None
            holdings.append(Holding(name, DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), box, mesh, content))
        return holdings

    def _plan_for_ranks(self, name: str, holdings: list[list[Holding]]) -> list[tuple[bytes, RankPlan]]:
        index, plans = plan_part(name, holdings, self.shard_bytes)
        return [(b"" if rank else index, plan) for rank, plan in enumerate(plans)]

    def allocate(self, *, touch: bool = False) -> list[memoryview]:
        """Give each shard its place or, if the state is too large, return the buffers that they take turns in.

        With `touch` the pages are faulted in, ahead of the first save.
        """
        if not self.streaming:
            for layout in self.layouts.values():
                layout.allocate(touch=touch)
            return []
        size = max(padded(shard.size) for layout in self.layouts.values() for shard in layout.shards)
        if self._ring is None or len(self._ring.data) < size:
            self._ring = None
            self._ring = HostBuffer(max(1, self.budget // size) * size, self.cuda, touch=touch)
        ring = self._ring.data
        return [ring[start : start + size] for start in range(0, len(ring) - size + 1, size)]

    @property
    def cuda(self) -> torch.device | None:
        return next((layout.cuda for layout in self.layouts.values() if layout.cuda), None)

    def side_stream(self) -> SideStream | None:
        device = self.cuda
        if device and (self._stream is None or self._stream.device != device):
            self._stream = SideStream(device)
        return self._stream if device else None


def _signature(tensors: dict[str, Tensor]) -> object:
    values = tensors.values()
    specs = [getattr(tensor, "_spec", None) for tensor in values if type(tensor) not in ORDINARY]
    on_cpu = next(iter(values)).is_cpu if values else None
    return list(tensors), [tensor.shape for tensor in values], [tensor.dtype for tensor in values], specs, on_cpu


def _stale(reports: list[dict[str, dict[int, int] | None]]) -> list[str]:
    """The groups whose layout no longer fits on some rank, or whose replicas have come to differ."""
    stale = []
    for name in reports[0]:
        hashes = {pair for report in reports for pair in (report[name] or {}).items()}
        if any(report[name] is None for report in reports) or len(hashes) > len(dict(hashes)):
            stale.append(name)
    return stale
