"""safetensors in the Hugging Face layout: one file, or numbered shards and their index."""

import json
from collections.abc import Collection, Mapping
from functools import partial

import torch

from ckptmgr.engine.shard import header_entry, safetensors_header
from ckptmgr.engine.tensors import DTYPE_NAMES
from ckptmgr.errors import UnstorableError, listed
from ckptmgr.release.casting import Cast
from ckptmgr.release.draft import Draft, is_plain
from ckptmgr.release.formats.base import ReleaseFormat
from ckptmgr.release.streaming import Producer, constant
from ckptmgr.run.provenance import METADATA
from ckptmgr.storage import Store, Write

WHOLE, INDEX = "model.safetensors", "model.safetensors.index.json"
DEFAULT_SHARD_SIZE = 5 * 10**9
_MARKED_HEADER = b'{"__metadata__":{"ckptmgr":"release"'


class SafetensorsFormat(ReleaseFormat):
    suffixes = (".safetensors",)
    entries = (WHOLE, INDEX)

    def accepts(self, draft: Draft) -> bool:
        return True

    def prepare(self, draft: Draft) -> None:
        if unfit := beyond_safetensors(draft):
            raise UnstorableError(f"safetensors cannot hold {listed(unfit)}. Publish to a .pt file instead.")
        draft.prepare(draft.weights, self.omittable(draft))

    def omittable(self, draft: Draft) -> Collection[str] | None:
        """The tied names that a loader fills in by itself. None for any."""
        return None

    def file(self, draft: Draft) -> Producer:
        notes = {METADATA: _json(draft.metadata)} if draft.metadata else {}
        return partial(_write, draft.cast, draft.cast.tensors, draft.aliases | notes)

    def files(self, draft: Draft) -> dict[str, Producer]:
        cast, aliases = draft.cast, draft.aliases
        files = {METADATA: constant(_json(draft.metadata).encode())} if draft.metadata else {}
        shards = _shards(cast, draft.request.max_shard_size or DEFAULT_SHARD_SIZE)
        if len(shards) == 1:
            return files | {WHOLE: partial(_write, cast, shards[0], aliases)}
        weight_map = dict[str, str]()
        for number, names in enumerate(shards, 1):
            file = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
            files[file] = partial(_write, cast, names, {name: kept for name, kept in aliases.items() if kept in names})
            weight_map |= dict.fromkeys(names, file)
        index = {"metadata": {"total_size": sum(map(cast.nbytes, cast.tensors))}, "weight_map": weight_map}
        return files | {INDEX: constant(_json(index).encode())}

    def holds_weights(self, name: str) -> bool:
        return name in self.entries or (name.startswith("model-") and name.endswith(".safetensors"))

    def is_marked(self, directory: Store, name: str, size: int) -> bool:
        return directory.read(name, 0, min(size, 8 + len(_MARKED_HEADER)))[8:] == _MARKED_HEADER


def beyond_safetensors(draft: Draft) -> list[str]:
    """What only a `.pt` can hold, such as a module's extra state."""
    dtypes = DTYPE_NAMES.keys() - {torch.complex128}
    return [name for name, value in draft.weights.items() if not is_plain(value) or value.dtype not in dtypes]


def _shards(cast: Cast, max_size: int) -> list[list[str]]:
    """A tensor larger than a shard gets one to itself."""
    shards: list[list[str]] = [[]]
    room = max_size
    for name in cast.tensors:
        if shards[-1] and cast.nbytes(name) > room:
            shards.append([])
            room = max_size
        shards[-1].append(name)
        room -= cast.nbytes(name)
    return shards


def _write(cast: Cast, names: Collection[str], notes: Mapping[str, str], write: Write) -> None:
    """`notes` go in the header. Tied names are noted there as `safetensors.torch.save_model` does it."""
    entries: dict[str, object] = {"__metadata__": {"ckptmgr": "release", **notes, "format": "pt"}}
    ordered, offset = cast.ordered(names), 0
    for name in ordered:
        shape, size = tuple(cast.tensors[name].shape), cast.nbytes(name)
        entries[name] = header_entry(DTYPE_NAMES[cast.dtypes[name]], shape, offset, offset + size)
        offset += size
    write(safetensors_header(entries))
    cast.write(ordered, write)


def _json(value: object) -> str:
    try:
        return json.dumps(value, indent=2, allow_nan=False) + "\n"
    except (TypeError, ValueError) as error:
        raise UnstorableError(f"The metadata cannot be written as JSON: {error}. Publish to a .pt file.") from error
