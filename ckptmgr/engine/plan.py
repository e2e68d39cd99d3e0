"""Who writes which box to which shard: a pure function of what each rank holds."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import msgspec

from ckptmgr.engine.boxes import Box
from ckptmgr.errors import UnstorableError
from ckptmgr.run.index import DTYPES, Part, Shard, StoredBox, TensorRecord

SHARD_BYTES = 32 << 20
_SHARD_PIECES = 20_000
_PIECES_PER_REPLICA = 32  # replicas then differ by at most a sixteenth of their share
# Every replica reads every other's share, a whole chunk at a time, so many ranks do not divide a few bytes.
_FEW_REPLICAS, _LEAST_SHARE = 8, 1 << 20


class Holding(NamedTuple):
    """One rank's share of one tensor."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    box: Box
    mesh: Hashable
    """Equal on the ranks that make up one DTensor. None for a plain tensor."""
    content: int | None
    """The share's hash, if ranks outside the mesh might hold a copy of it."""


class Piece(NamedTuple):
    name: str
    dtype: str
    box: Box

    @property
    def nbytes(self) -> int:
        return self.box.volume * DTYPES[self.dtype].size


class RankPlan(NamedTuple):
    shards: dict[str, list[Piece]]
    replicas: dict[int, list[str]]
    """For each numbered set of ranks that this one is in, the tensors that only their hashes show to be alike."""


def plan_part(part: str, holdings: Sequence[Sequence[Holding]], shard_bytes: int) -> tuple[bytes, list[RankPlan]]:
    """The part's index, and each rank's plan."""
    holders: dict[tuple[str, str, tuple[int, ...], Hashable], dict[Box, list[int]]] = {}
    first_holder: dict[object, int] = {}
    # An optimizer numbers its parameters, so two pipeline stages use one name for the state of different ones.
    numbered = part == "optimizer"
    contents, copied = _contents_of_meshes(holdings)
    for rank, held in enumerate(holdings):
        for name, dtype, shape, box, mesh, content in held:
            identity = content if mesh is None else contents.get((name, mesh), mesh)
            if mesh is None:
                copied.add(name)
            holders.setdefault((name, dtype, shape, identity), {}).setdefault(box, []).append(rank)
            first_holder.setdefault((name, shape, identity) if numbered else name, rank)

    variants = Counter(name for name, *_ in holders)
    records = []
    shared: dict[tuple[int, ...], list[tuple[TensorRecord, Box]]] = defaultdict(list)
    for (name, dtype, shape, _), boxes in holders.items():
        if sum(box.volume for box in boxes) != math.prod(shape):
            raise UnstorableError(
                f"Cannot save {name}: the ranks' shards do not make up a tensor of the shape {list(shape)}. "
                "Every rank of its mesh must hold it, under this name and with this shape."
            )
        ranks = tuple(sorted(rank for group in boxes.values() for rank in group)) if variants[name] > 1 else None
        records.append(record := TensorRecord(name, dtype, shape, ranks, []))
        for box, group in boxes.items():
            shared[tuple(group)].append((record, box))

    plans = [RankPlan({}, {}) for _ in holdings]
    assigned: list[list[tuple[TensorRecord, Box]]] = [[] for _ in holdings]
    for number, (group_ranks, items) in enumerate(shared.items()):
        _divide(items, [assigned[rank] for rank in group_ranks], shard_bytes)
        if len(group_ranks) > 1 and (names := [record.name for record, _ in items if record.name in copied]):
            for rank in group_ranks:
                plans[rank].replicas[number] = names

    shards: list[Shard] = []
    for rank, items in enumerate(assigned):
        _pack(items, f"{part}-{rank:05d}", shard_bytes, shards, plans[rank].shards)
    return msgspec.json.encode(Part(part, shards, records, sorted(set(first_holder.values())))), plans


def _contents_of_meshes(holdings: Sequence[Sequence[Holding]]) -> tuple[dict[tuple[str, Hashable], Hashable], set[str]]:
    """For each name and mesh, the first mesh that holds the same values. Also the names that have such copies."""
    shards: dict[tuple[str, Hashable], set[tuple[Box, int]]] = defaultdict(set)
    for held in holdings:
        for name, _, _, box, mesh, content in held:
            if mesh is not None and content is not None:
                shards[name, mesh].add((box, content))
    first_mesh: dict[Hashable, Hashable] = {}
    contents = {key: first_mesh.setdefault((key[0], frozenset(found)), key[1]) for key, found in shards.items()}
    return contents, {name for (name, mesh), first in contents.items() if first != mesh}


def _divide(
    items: list[tuple[TensorRecord, Box]], replicas: list[list[tuple[TensorRecord, Box]]], shard_bytes: int
) -> None:
    """Share out the boxes that several ranks hold, in equal bytes, cut to fit a shard."""
    total = sum(box.volume * DTYPES[record.dtype].size for record, box in items)
    count, done = min(len(replicas), max(_FEW_REPLICAS, total // _LEAST_SHARE)), 0
    limit = shard_bytes if count == 1 else min(shard_bytes, max(total // count // _PIECES_PER_REPLICA, 256))
    for record, box in items:
        width, volume = DTYPES[record.dtype].size, box.volume
        if not volume:
            continue
        inside_one_share = done * count // total == (done + volume * width - 1) * count // total
        for piece in box.cut(max(1, (shard_bytes if inside_one_share else limit) // width)):
            nbytes = piece.volume * width
            replicas[(done + nbytes // 2) * count // total].append((record, piece))
            done += nbytes


def _pack(
    items: list[tuple[TensorRecord, Box]], prefix: str, limit: int, shards: list[Shard], files: dict[str, list[Piece]]
) -> None:
    """Fill shards in order. Wide dtypes come first, which aligns every tensor: safetensors allows no padding."""
    name, payloads = "", dict[str, int]()
    for record, box in sorted(items, key=lambda item: (-DTYPES[item[0].dtype].size, item[0].dtype)):
        piece = Piece(record.name, record.dtype, box)
        nbytes = piece.nbytes
        if not files or payloads[name] + nbytes > limit or len(files[name]) == _SHARD_PIECES:
            name = f"{prefix}-{len(files):05d}.safetensors"
            files[name], payloads[name] = [], 0
        record.boxes.append(StoredBox(len(shards) + len(files) - 1, payloads[name], *box))
        files[name].append(piece)
        payloads[name] += nbytes
    shards += [Shard(name, payload) for name, payload in payloads.items()]
