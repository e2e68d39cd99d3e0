"""One `.pt` file, with the weights under `model` and the metadata beside them, as LibreYOLO loads it."""

import io
import pickle
import struct
import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from ckptmgr.engine.lazy import map_children, materialize
from ckptmgr.errors import UnstorableError, listed
from ckptmgr.interop.files.torch_save import RELEASE_COMMENT
from ckptmgr.release.draft import Draft, is_plain
from ckptmgr.release.formats.base import ReleaseFormat
from ckptmgr.release.formats.safetensors import beyond_safetensors
from ckptmgr.release.streaming import Producer
from ckptmgr.storage import Bytes, Store, Write


class PtFormat(ReleaseFormat):
    suffixes = (".pt", ".pth")
    entries = ("model.pt",)
    stands_alone = True

    def accepts(self, draft: Draft) -> bool:
        if draft.request.destination or draft.request.max_shard_size:
            return super().accepts(draft)
        return "schema_version" in draft.metadata or bool(beyond_safetensors(draft))

    def file(self, draft: Draft) -> Producer:
        return partial(_write, draft)

    def is_marked(self, directory: Store, name: str, size: int) -> bool:
        return directory.read(name, max(0, size - len(RELEASE_COMMENT)), size) == RELEASE_COMMENT


def _write(draft: Draft, write: Write) -> None:
    others = materialize({name: value for name, value in draft.weights.items() if not is_plain(value)})
    _require_safe_to_load({**draft.metadata, **others})
    values = draft.cast.gather() | others
    model = {name: values[draft.aliases.get(name, name)] for name in draft.weights}
    archive = _Archive(write)
    torch.save(_interned({"model": model, **draft.metadata}), archive)  # type: ignore[arg-type]
    archive.close()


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
