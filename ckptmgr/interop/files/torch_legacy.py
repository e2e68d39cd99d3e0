"""What `torch.save` wrote before torch 1.6: pickles in a row with the storages after them, and earlier still a tar.

torch reads these only by running their pickles. Here the layout is read apart, which also tells a damaged file from
one that needs pickle, and torch's safe loader gets just the pickle of the saved object.
"""

import io
import itertools
import pickle
import struct
import tarfile
from typing import IO, Any

import torch
from torch import Tensor, _weights_only_unpickler
from torch.serialization import MAGIC_NUMBER, PROTOCOL_VERSION, StorageType
from torch.storage import TypedStorage

from ckptmgr.errors import FormatError
from ckptmgr.interop.files.pickles import Outline, modernized, outline

_MAGICS = tuple(pickle.dumps(MAGIC_NUMBER, protocol) for protocol in range(2, pickle.HIGHEST_PROTOCOL + 1))
_MEMBERS = ("sys_info", "pickle", "tensors", "storages")
_TAR_STARTS = (b"././@PaxHeader", b"sys_info\0")


def has_magic(head: bytes) -> bool:
    return any(magic.startswith(head[: len(magic)]) for magic in _MAGICS)


def is_tar(head: bytes) -> bool:
    return head[257:262] == b"ustar" or head.startswith(_TAR_STARTS)


class LegacyFile:
    """Reads all of the file but the saved object itself, and fails if it is not whole."""

    outline: Outline

    def __init__(self, stream: IO[bytes], where: str, size: int) -> None:
        self._stream, self._where, self._size = stream, where, size
        stream.seek(0)
        read = self._read_row if has_magic(stream.read(64)) else self._read_tar
        stream.seek(0)
        self._referred = read()

    def load(self, *, weights_only: bool) -> Any:
        referred = iter(self._referred)

        def persistent_load(reference: Any) -> Any:
            found = next(referred)
            # The class of a pickled module comes with its source.
            return found if found is not None else next(item for item in reference if isinstance(item, type))

        kind: Any = _weights_only_unpickler.Unpickler if weights_only else pickle.Unpickler
        unpickler = kind(io.BytesIO(self._pickle))
        unpickler.persistent_load = persistent_load
        try:
            return unpickler.load()
        finally:
            torch._utils._validate_loaded_sparse_tensors(weights_only)

    def _read_row(self) -> list[TypedStorage | None]:
        _, version, _ = (self._next() for _ in range(3))
        if version != PROTOCOL_VERSION:
            raise ValueError(f"torch.save never had the version {version}")
        self._read_object()
        # Each is ("storage", class, key, device, length, view), or else is about a module.
        wanted = [reference if reference[0] == "storage" else None for reference in self.outline.references]
        described = {key: (_dtype(kind), length) for _, kind, key, _, length, *_ in filter(None, wanted)}
        stored = {key: self._read_storage(*described[key]) for key in self._next()}

        def storage(_: str, kind: type, key: str, device: str, length: int, view: Any = None) -> TypedStorage:
            return _view(stored[key], _dtype(kind), *(view[1:] if view else (0, length)))

        return [reference and storage(*reference) for reference in wanted]

    def _read_tar(self) -> list[TypedStorage | Tensor | None]:
        with tarfile.open(fileobj=self._stream, mode="r:") as archive:
            starts = {member.name: member.offset_data for member in itertools.islice(archive, len(_MEMBERS))}
        if starts.keys() - _MEMBERS:
            raise FormatError(f"{self._where} is a tar archive, but not one that torch.save wrote. Unpack it first.")
        found: dict[int, Any] = {}

        self._stream.seek(starts["storages"])
        for _ in range(self._next()):
            key, _, kind = self._next()
            found[key] = _view(self._read_storage(_dtype(kind)), _dtype(kind))
        for key, root, offset, length in self._next():
            found[key] = _view(found[root]._untyped_storage, found[root].dtype, offset, length)

        self._stream.seek(starts["tensors"])
        for _ in range(self._next()):
            key, storage, _ = self._next()
            dimensions = self._numbers(1)[0] & 0xFFFFFFFF  # the other half was never initialised
            shape, strides, (offset,) = self._numbers(dimensions), self._numbers(dimensions), self._numbers(1)
            found[key] = _tensor(found[storage], offset, shape, strides) if dimensions else torch.empty(0)

        self._stream.seek(starts["pickle"])
        self._read_object()
        return [None if isinstance(key, tuple) else found[int(key)] for key in self.outline.references]

    def _next(self) -> Any:
        return outline(self._stream).value

    def _read_object(self) -> None:
        start = self._stream.tell()
        self.outline = outline(self._stream)
        length = self._stream.tell() - start
        self._stream.seek(start)
        self._pickle = modernized(self._stream.read(length), self.outline.names)

    def _numbers(self, count: int) -> tuple[int, ...]:
        return struct.unpack(f"<{count}q", self._stream.read(self._available(8 * count)))

    def _read_storage(self, dtype: torch.dtype, expected: int | None = None) -> torch.UntypedStorage:
        (length,) = self._numbers(1)
        if expected not in (None, length):
            raise ValueError(f"a storage of {expected} elements is said to have {length}")
        data = torch.empty(self._available(length * dtype.itemsize), dtype=torch.uint8, device="cpu")
        self._stream.readinto(data.numpy())  # type: ignore[attr-defined]
        return data.untyped_storage()

    def _available(self, count: int) -> int:
        if not 0 <= count <= self._size - self._stream.tell():
            raise EOFError(f"it breaks off after {self._size} bytes")
        return count


def _dtype(kind: type) -> torch.dtype:
    name = kind.__name__
    return torch.uint8 if name == "UntypedStorage" else StorageType(name).dtype


def _view(whole: torch.UntypedStorage, dtype: torch.dtype, offset: int = 0, length: int | None = None) -> TypedStorage:
    """A slice cannot be resized, so a tensor that reaches beyond it fails instead of being filled with anything."""
    start = offset * dtype.itemsize
    stop = whole.nbytes() if length is None else start + length * dtype.itemsize
    if not 0 <= start <= stop <= whole.nbytes():
        raise ValueError("a view reaches beyond its storage")
    return TypedStorage(wrap_storage=whole[start:stop], dtype=dtype, _internal=True)


def _tensor(storage: TypedStorage, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    return torch.empty(0, dtype=storage.dtype, device="cpu").set_(storage._untyped_storage, offset, shape, strides)
