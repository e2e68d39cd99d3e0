"""Directories of `torch.distributed.checkpoint`, read without its loader, which unpickles whatever it finds."""

import io
import math
import pickle
from collections import OrderedDict, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ckptmgr.engine.boxes import Box
from ckptmgr.engine.lazy import LazyTensor, ReadRequest
from ckptmgr.engine.tensors import TORCH_DTYPES, copy_all
from ckptmgr.engine.tree import MAX_DEPTH
from ckptmgr.errors import CheckpointError, DamagedError, FormatError, listed
from ckptmgr.interop.files.foreign import ForeignDirectory, ForeignFile
from ckptmgr.interop.files.pickles import NeedsPickleError
from ckptmgr.interop.files.torch_save import Loaded, load_whole
from ckptmgr.run.index import Shard, StoredBox, TensorRecord, is_sound
from ckptmgr.threads import parallel_map

METADATA = ".metadata"
_OWN = ("torch.distributed.checkpoint.", "torch.distributed._shard.", "pathlib.", "torch.serialization._get_layout")


class _Inert:
    """Stands in for every class in the metadata, and only keeps the state that it is given."""

    def __init__(self, *arguments: Any) -> None:
        self.state: Any = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: ForeignFile, allow_pickle: bool) -> None:
        super().__init__(io.BytesIO(file.contents()))
        self._file, self._allow_pickle = file, allow_pickle

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in TORCH_DTYPES:
            return TORCH_DTYPES[name]
        if known := {"torch.Size": torch.Size, "collections.OrderedDict": OrderedDict}.get(f"{module}.{name}"):
            return known
        if not self._allow_pickle and not f"{module}.{name}".startswith(_OWN):
            raise NeedsPickleError(self._file, [f"{module}.{name}"])
        return type("Inert", (_Inert,), {})  # a pickle can set attributes on a class too


class _Blob(NamedTuple):
    """What `torch.save` wrote for one value, or one box of a tensor."""

    file: ForeignFile
    start: int
    stop: int
    box: Box | None = None

    def load(self, allow_pickle: bool = False) -> Loaded:
        data = self.file.read(self.start, self.stop)
        return load_whole(io.BytesIO(data), str(self.file), len(data), allow_pickle)


class _Blobs:
    """The origin of lazy tensors whose keys are lists of blobs."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._latest: dict[_Blob, Tensor] = {}  # a large tensor is asked for box by box

    def read(self, requests: Sequence[ReadRequest]) -> None:
        wanted: dict[_Blob, list[ReadRequest]] = defaultdict(list)
        for request in requests:
            for blob in request[0].key:
                if blob.box.overlap(request[1]):
                    wanted[blob].append(request)
        parallel_map(lambda job: self._copy(*job), wanted.items(), self._threads)

    def _copy(self, blob: _Blob, requests: list[ReadRequest]) -> None:
        chunk = self._latest.get(blob)
        chunk = blob.load().value if chunk is None else chunk
        dtype = requests[0][0].dtype
        if not (blob.box and isinstance(chunk, Tensor) and (chunk.shape, chunk.dtype) == (blob.box.size, dtype)):
            raise DamagedError(f"{blob.file} does not hold what {METADATA} says")
        for _, box, target in requests:
            common = blob.box.overlap(box)
            assert common is not None
            copy_all([target.detach()[common.within(box)]], [chunk[common.within(blob.box)]])
            self._latest = {} if common == blob.box else {blob: chunk}


def read_dcp(metadata: ForeignFile, directory: ForeignDirectory, allow_pickle: bool) -> Loaded:
    """The nested dict that was saved."""
    try:
        record = _Unpickler(metadata, allow_pickle).load().state
        tensors, others = _entries(record, _blobs(record, directory), metadata)
        paths = {name: tuple((record.get("planner_data") or {}).get(name, [name])) for name in tensors | others}
        loaded = parallel_map(lambda blob: blob.load(allow_pickle), others.values(), metadata.directory.threads)
        values = tensors | {name: item.value for name, item in zip(others, loaded, strict=True)}
        nested = _nest({paths[name]: values[name] for name in record["state_dict_metadata"]})
    except CheckpointError:
        raise
    except Exception as error:
        raise DamagedError(f"{metadata} is truncated or damaged: {type(error).__name__}: {error}") from error
    return Loaded(nested, any(item.unpickled for item in loaded))


def _blobs(record: Any, directory: ForeignDirectory) -> dict[tuple[str, Any], _Blob]:
    places = {(index.state["fqn"], index.state.get("offset")): at.state for index, at in record["storage_data"].items()}
    files = directory.files
    if missing := sorted({place["relative_path"] for place in places.values()} - files.keys()):
        raise DamagedError(f"{directory} is missing the shard {listed(missing)}, which {METADATA} lists")
    if any(place.get("transform_descriptors") for place in places.values()):
        raise FormatError(f"{directory} was saved through a DCP extension, such as compression.")
    blobs = {
        key: _Blob(files[at["relative_path"]], at["offset"], at["offset"] + at["length"]) for key, at in places.items()
    }
    for blob in sorted(blobs.values(), key=lambda blob: -blob.stop):
        if blob.stop > blob.file.size:
            blob.file.head()
            raise blob.file.truncated(blob.stop)
    return blobs


def _entries(
    record: Any, blobs: Mapping[tuple[str, Any], _Blob], metadata: ForeignFile
) -> tuple[dict[str, Any], dict[str, _Blob]]:
    origin, tensors, others = _Blobs(min(metadata.directory.threads, 4)), {}, {}
    for name, entry in record["state_dict_metadata"].items():
        if "chunks" not in (described := getattr(entry, "state", {})):
            others[name] = blobs[name, None]
            continue
        boxes = {Box(tuple(chunk.state["offsets"]), tuple(chunk.state["sizes"])) for chunk in described["chunks"]}
        chunks = [blobs[name, box.start]._replace(box=box) for box in sorted(boxes) if box.volume]
        properties = described["properties"].state
        dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
        tensors[name] = tensor = LazyTensor(origin, chunks, dtype, tuple(described["size"]))
        too_large = tensor.nbytes > sum(blob.stop - blob.start for blob in chunks)
        if too_large or not _covers(tensor.shape, [box for box in boxes if box.volume]):
            raise DamagedError(f"{metadata} does not account for all of {name}")
    return tensors, others


def _covers(shape: tuple[int, ...], boxes: list[Box]) -> bool:
    stored = [StoredBox(0, 0, *box) for box in boxes]
    return is_sound(TensorRecord("", "uint8", shape, None, stored), [Shard("", math.prod(shape))])


def _nest(values: Mapping[tuple[Any, ...], Any]) -> Any:
    """DCP flattens the dict that it saves. In a path, a number is a position in a list, and text is a key."""
    if () in values:
        return values[()]
    children: dict[Any, dict[tuple[Any, ...], Any]] = defaultdict(dict)
    for path, value in values.items():
        if len(path) > MAX_DEPTH:
            raise ValueError(f"it is nested over {MAX_DEPTH} deep")
        children[path[0]][path[1:]] = value
    nested = {key: _nest(child) for key, child in children.items()}
    return [nested[i] for i in range(len(nested))] if nested and nested.keys() == set(range(len(nested))) else nested
