"""The files that hold the weights: safetensors in the Hugging Face layout, or one `.pt`."""

import io
import json
import pickle
import struct
import sys
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ckptmgr.engine.lazy import LazyTensor, Stored, map_children, materialize
from ckptmgr.engine.shard import header_entry, safetensors_header
from ckptmgr.engine.tensors import DTYPE_NAMES, as_tensor, copy_all
from ckptmgr.errors import UnstorableError, listed
from ckptmgr.interop.torch_file import RELEASE_COMMENT
from ckptmgr.release.casting import Cast
from ckptmgr.release.output import Producer
from ckptmgr.storage import Bytes, Store, Write, aligned_buffer

PT = "model.pt"
SAFETENSORS = "model.safetensors"
INDEX = "model.safetensors.index.json"
ENTRIES = (PT, SAFETENSORS, INDEX)
"""The files by which a loader finds a directory's weights."""
# A lone file has no provenance beside it, so a mark shows that it is ours: a zip comment, or the header's start.
_MARK = {"ckptmgr": "release"}
_MARKED_HEADER = b'{"__metadata__":{"ckptmgr":"release"'


def is_marked(directory: Store, name: str, size: int) -> bool:
    return (
        directory.read(name, max(0, size - len(RELEASE_COMMENT)), size) == RELEASE_COMMENT
        or directory.read(name, 0, min(size, 8 + len(_MARKED_HEADER)))[8:] == _MARKED_HEADER
    )


def untie(weights: Mapping[str, Any], followers: Collection[str] | None) -> tuple[dict[str, Stored], dict[str, str]]:
    """The tensors to store, and for each name left out, the one that stands for it. Only `followers` are left out."""
    tensors = {name: value for name, value in weights.items() if _is_bytes(value)}
    first: dict[object, str] = {}
    aliases = {}
    for name in sorted(tensors, key=lambda name: followers is not None and name in followers):
        kept = first.setdefault(_identity(tensors[name]), name)
        if kept != name and (followers is None or name in followers):
            aliases[name] = kept
    return {name: tensor for name, tensor in tensors.items() if name not in aliases}, aliases


def _is_bytes(value: object) -> bool:
    """Whether its elements are all there is to it. One that torch has quantized carries its scales within."""
    if isinstance(value, Tensor):
        return value.layout is torch.strided and not value.is_quantized
    return isinstance(value, LazyTensor)


def _identity(tensor: Stored) -> object:
    if isinstance(tensor, LazyTensor) or not tensor.numel():
        return id(tensor)
    return tensor.data_ptr(), tensor.device, tensor.dtype, tensor.shape, tensor.stride()


def beyond_safetensors(weights: Mapping[str, Any]) -> list[str]:
    """What only a `.pt` can hold, such as a module's extra state."""
    return [
        name
        for name, value in weights.items()
        if not _is_bytes(value) or value.dtype not in DTYPE_NAMES or value.dtype == torch.complex128
    ]


def safetensors_files(cast: Cast, aliases: Mapping[str, str], max_shard_size: int) -> dict[str, Producer]:
    """One file, or numbered shards and then their index. A tensor larger than a shard gets one to itself."""
    shards: list[list[str]] = [[]]
    room = max_shard_size
    for name in cast.tensors:
        if shards[-1] and cast.nbytes(name) > room:
            shards.append([])
            room = max_shard_size
        shards[-1].append(name)
        room -= cast.nbytes(name)
    if len(shards) == 1:
        return {SAFETENSORS: partial(write_safetensors, cast, shards[0], aliases)}
    named = {f"model-{i:05d}-of-{len(shards):05d}.safetensors": names for i, names in enumerate(shards, 1)}
    index = {
        "metadata": {"total_size": sum(map(cast.nbytes, cast.tensors))},
        "weight_map": {name: file for file, names in named.items() for name in names},
    }
    files: dict[str, Producer] = {
        file: partial(write_safetensors, cast, names, {a: b for a, b in aliases.items() if b in names})
        for file, names in named.items()
    }
    return files | {INDEX: partial(write_json, index)}


def write_safetensors(cast: Cast, names: Collection[str], notes: Mapping[str, str], write: Write) -> None:
    """`notes` go in the header. Tied names are noted there as `safetensors.torch.save_model` does it."""
    entries: dict[str, object] = {"__metadata__": {**_MARK, **notes, "format": "pt"}}
    ordered, offset = cast.ordered(names), 0
    for name in ordered:
        shape, size = tuple(cast.tensors[name].shape), cast.nbytes(name)
        entries[name] = header_entry(DTYPE_NAMES[cast.dtypes[name]], shape, offset, offset + size)
        offset += size
    write(safetensors_header(entries))
    cast.write(ordered, write)


def json_text(value: object) -> str:
    try:
        return json.dumps(value, indent=2, allow_nan=False) + "\n"
    except (TypeError, ValueError) as error:
        raise UnstorableError(f"The metadata cannot be written as JSON: {error}. Publish to a .pt file.") from error


def write_json(value: object, write: Write) -> None:
    write(json_text(value).encode())


def write_pt(
    cast: Cast, weights: Mapping[str, Any], aliases: Mapping[str, str], metadata: Mapping[str, Any], write: Write
) -> None:
    others = materialize({name: value for name, value in weights.items() if not _is_bytes(value)})
    _require_safe_to_load({**metadata, **others})
    values = _gather(cast) | others
    model = {name: values[aliases.get(name, name)] for name in weights}
    archive = _Archive(write)
    torch.save(_interned({"model": model, **metadata}), archive)  # type: ignore[arg-type]
    archive.close()


def _gather(cast: Cast) -> dict[str, Tensor]:
    """Every tensor in one buffer, each with a storage of its own, since torch saves a view's whole storage."""
    names = cast.ordered(cast.tensors)
    rest = memory = aligned_buffer(sum(map(cast.nbytes, names)))

    def append(data: Bytes) -> None:
        nonlocal rest
        copy_all([as_tensor(rest[: len(data)])], [as_tensor(data)])
        rest = rest[len(data) :]

    cast.write(names, append)
    tensors, offset = {}, 0
    for name in names:
        dtype, shape, size = cast.dtypes[name], cast.tensors[name].shape, cast.nbytes(name)
        flat = torch.frombuffer(memory[offset : offset + size], dtype=dtype) if size else torch.empty(0, dtype=dtype)
        tensors[name] = flat.view(shape)
        offset += size
    return tensors


def _require_safe_to_load(values: Mapping[str, Any]) -> None:
    def is_safe(value: object) -> bool:
        torch.save(value, buffer := io.BytesIO())
        try:
            torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
        except pickle.UnpicklingError:
            return False
        return True

    if not is_safe(values):
        raise UnstorableError(
            f"{listed([key for key, value in values.items() if not is_safe(value)])} would not load under "
            "weights_only=True, so nothing was released. Keep to tensors, numbers, strings, lists and dicts."
        )


def _interned(value: Any) -> Any:
    """Pickle writes equal strings once only if they are one object, which would make the bytes depend on chance."""
    if type(value) is dict:
        return {_interned(key): _interned(item) for key, item in value.items()}
    return sys.intern(value) if type(value) is str else map_children(value, lambda _, child: _interned(child))


class _Archive:
    """What `torch.save` writes to. A zip file ends with the length of its comment, so two bytes are held back."""

    def __init__(self, write: Write) -> None:
        self._write, self._held = write, b""
        self._failure: BaseException | None = None

    def write(self, data: Bytes) -> None:
        try:
            if self._failure is None:
                view = memoryview(data if len(data) > 2 else self._held + bytes(data))
                self._write(self._held if len(data) > 2 else b"")
                self._write(view[:-2])
                self._held = bytes(view[-2:])
        except BaseException as error:  # torch would bury it under errors of its own
            self._failure = error

    def flush(self) -> None:
        """`torch.save` calls it."""

    def close(self) -> None:
        if self._failure:
            raise self._failure
        self._write(struct.pack("<H", len(RELEASE_COMMENT)) + RELEASE_COMMENT)
