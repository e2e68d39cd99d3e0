"""Files of `torch.save`. Tensors stay in the file until they are wanted, and are then checked against its CRCs."""

import bisect
import io
import pickle
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

from ckptmgr.engine.lazy import LazyTensor, map_children
from ckptmgr.engine.tensors import DTYPE_NAMES, ORDINARY
from ckptmgr.engine.tree import MAX_DEPTH
from ckptmgr.errors import CheckpointError, DamagedError, FormatError
from ckptmgr.interop.files.extents import CrcRange, Extent, Extents, reach
from ckptmgr.interop.files.foreign import ForeignFile
from ckptmgr.interop.files.pickles import NeedsPickleError, Outline, outline
from ckptmgr.interop.files.torch_legacy import LegacyFile, has_magic, is_tar

ZIP = b"PK\x03\x04"
RELEASE_COMMENT = b"ckptmgr release"
_DESCRIPTOR_SIZES = (0, 16, 24)  # what may lie between a record's bytes and the next header
_EXPANSION = 64


class Loaded(NamedTuple):
    value: Any
    unpickled: bool = False
    """Whether it took `allow_pickle`, and so may hold any object."""
    is_release: bool = False


def is_torch_file(head: bytes) -> bool:
    """A zip archive, or one of the layouts from before torch 1.6."""
    return ZIP.startswith(head[:4]) or has_magic(head) or is_tar(head)


def read_torch_file(file: ForeignFile, allow_pickle: bool) -> Loaded:
    with file.open() as stream:
        archive = _archive(file, stream) if ZIP.startswith(file.head()[:4]) else None
        is_release = archive is not None and archive.comment == RELEASE_COMMENT
        if archive is not None:
            with suppress(_NotLazy):
                return Loaded(_lazily(file, archive, stream), is_release=is_release)
        return load_whole(stream, str(file), file.size, allow_pickle)._replace(is_release=is_release)


def load_whole(stream: IO[bytes], where: str, size: int, allow_pickle: bool) -> Loaded:
    """Every tensor at once: for small blobs, and for what cannot be read in place."""
    is_intact = False
    try:
        stream.seek(0)
        file = (_Zipped if stream.read(len(ZIP)) == ZIP else LegacyFile)(stream, where, size)
        is_intact = isinstance(file, _Zipped) and file.has_checksums
        try:
            with _quietly():
                loaded = Loaded(file.load(weights_only=True))
        except pickle.UnpicklingError:
            names, is_intact = file.outline.unsafe_names(), True
            if not allow_pickle:
                raise NeedsPickleError(where, names) from None
            loaded = Loaded(file.load(weights_only=False), unpickled=True)
    except CheckpointError, MemoryError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        if not is_intact:
            raise DamagedError(f"{where} is truncated or damaged: {cause}") from error
        if isinstance(error, ImportError | AttributeError):
            raise FormatError(f"{where} needs code that this program does not have: {cause}.") from error
        raise FormatError(
            f"{where} is whole, but this program cannot rebuild what it holds: {cause}. Load it with the code and the "
            "torch that wrote it, and save its state_dict()."
        ) from error
    _require_modest(loaded.value, where, size)
    return loaded


class _Zipped:
    """The counterpart of `LegacyFile`."""

    def __init__(self, stream: IO[bytes], where: str, size: int) -> None:
        self._stream, archive = stream, zipfile.ZipFile(stream)
        records = archive.infolist()
        if sum(record.file_size for record in records) > _limit(size):
            raise FormatError(f"{where} unpacks to over {_EXPANSION} times its size.")
        self.has_checksums = any(record.CRC for record in records)  # torch can be told to write none
        if self.has_checksums and archive.testzip():
            raise DamagedError(f"{where} does not match its checksums")

    @property
    def outline(self) -> Outline:
        self._stream.seek(0)
        reader = torch._C.PyTorchFileReader(self._stream)  # zipfile would insist on a checksum
        return outline(io.BytesIO(reader.get_record("data.pkl")))

    def load(self, *, weights_only: bool) -> Any:
        return _load(self._stream, "cpu", weights_only=weights_only)


def _load(stream: IO[bytes], device: str, *, weights_only: bool = True) -> Any:
    stream.seek(0)
    return torch.load(stream, map_location=device, weights_only=weights_only, mmap=False)


@contextmanager
def _quietly() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected pickle protocol|Validating sparse tensor")
        yield


def _archive(file: ForeignFile, stream: io.BufferedReader) -> zipfile.ZipFile:
    try:
        archive = zipfile.ZipFile(stream)
    except (zipfile.BadZipFile, ValueError, NotImplementedError) as error:
        file.read(file.size - 1, file.size)  # zipfile reports a failed read as a bad file too
        is_cut = "not a zip file" in str(error)
        raise file.truncated() if is_cut else DamagedError(f"{file} is damaged: {error}") from None
    names = {name.partition("/")[2] for name in archive.namelist()}
    if "constants.pkl" in names:
        raise FormatError(f"{file} is a TorchScript program, not a checkpoint. Save its state_dict() instead.")
    if "data.pkl" not in names:
        raise FormatError(f"{file} is a zip archive, but not one that torch.save wrote. Unpack it first.")
    return archive


def _limit(size: int) -> int:
    return _EXPANSION * size + (16 << 20)


def _require_modest(value: Any, where: object, size: int) -> None:
    """A pickle can repeat a list by reference, and a tensor can repeat an element, far beyond the file's size."""
    known: dict[int, tuple[int, int]] = {}

    def measure(item: Any, depth: int) -> tuple[int, int]:
        if isinstance(item, Tensor):
            return (item.numel() * item.element_size() if item.layout is torch.strided else 0), 0
        if not isinstance(item, dict | list | tuple | set):
            return _EXPANSION // 8 + (len(item) if isinstance(item, str | bytes) else 0), 0
        if id(item) not in known and depth < MAX_DEPTH:
            parts = [measure(child, depth + 1) for child in (item.values() if isinstance(item, dict) else item)]
            weight = _EXPANSION + sum(weight for weight, _ in parts)
            known[id(item)] = weight, 1 + max((height for _, height in parts), default=0)
        if id(item) not in known or depth + known[id(item)][1] > MAX_DEPTH:
            raise FormatError(f"{where} holds itself, or is nested over {MAX_DEPTH} deep.")
        return known[id(item)]

    if measure(value, 0)[0] > _limit(size):
        raise FormatError(f"{where} repeats its contents to over {_EXPANSION} times its size.")


class _NotLazy(Exception):
    """The file is compressed, holds unusual tensors or objects, or is damaged. Loading it whole tells which."""


def _lazily(file: ForeignFile, archive: zipfile.ZipFile, stream: io.BufferedReader) -> Any:
    records = sorted(archive.infolist(), key=lambda record: record.header_offset)
    starts = [record.header_offset for record in records] + [archive.start_dir]
    by_name = {record.filename.partition("/")[2]: record for record in records}
    try:
        if any(record.compress_type for record in records):
            raise _NotLazy
        if "byteorder" in by_name and by_name["byteorder"].file_size != len("little"):
            raise _NotLazy
        if by_name["data.pkl"].CRC:
            archive.read(by_name["data.pkl"])  # which checks it
        with _quietly():
            skeleton = _load(stream, "meta")
    except CheckpointError:
        raise
    except Exception as error:
        raise _NotLazy from error
    _require_modest(skeleton, file, file.size)
    origin, stretches, made = Extents(file), dict[int, CrcRange | None](), dict[object, LazyTensor]()

    def lazy(tensor: Tensor) -> Any:
        plain = type(tensor) in ORDINARY and tensor.layout is torch.strided and tensor.dtype in DTYPE_NAMES
        if not plain or tensor.is_conj() or tensor.is_neg():
            raise _NotLazy
        if not tensor.numel():
            return torch.empty(tensor.shape, dtype=tensor.dtype)
        # torch works out where each storage lies, and the archive's directory must agree.
        storage, width = tensor.untyped_storage(), tensor.element_size()
        start = getattr(storage, "_checkpoint_offset", None) or 0
        position = bisect.bisect_left(starts, start)
        if not 0 < position < len(starts) or records[position - 1].file_size != storage.nbytes():
            raise _NotLazy
        stop, crc = start + storage.nbytes(), records[position - 1].CRC
        offset, shape, strides = start + int(tensor.storage_offset()) * width, tuple(tensor.shape), tensor.stride()
        if starts[position] - stop not in _DESCRIPTOR_SIZES or offset + reach(shape, strides) * width > stop:
            raise _NotLazy
        extent = Extent(offset, strides, stretches.setdefault(start, CrcRange(start, stop, crc) if crc else None))
        return made.setdefault((extent, tensor.dtype, shape), LazyTensor(origin, extent, tensor.dtype, shape))

    def visit(_: object, value: Any) -> Any:
        if isinstance(value, Tensor):
            return lazy(value)
        # An object that was allowed through `add_safe_globals` may hold tensors out of our reach.
        if not isinstance(value, dict | list | tuple) and type(value).__module__ not in ("builtins", "torch"):
            raise _NotLazy
        return map_children(value, visit)

    return visit(None, skeleton)
