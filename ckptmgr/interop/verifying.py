"""Checking a foreign file, a release or an export's sidecar, as far as its format allows."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from ckptmgr.engine.boxes import Box
from ckptmgr.engine.lazy import LazyTensor, map_children, read_boxes
from ckptmgr.errors import DamagedError, NotFoundError
from ckptmgr.interop import hub
from ckptmgr.interop.files import ForeignFile
from ckptmgr.interop.folders import Folder
from ckptmgr.interop.foreign import Opener, listing
from ckptmgr.interop.resolve import SourceLike, store_of
from ckptmgr.interop.source import Source
from ckptmgr.run.checkpoint import Progress
from ckptmgr.run.provenance import PROVENANCE, Provenance
from ckptmgr.schema import validate_checkpoint_metadata, validate_export_metadata
from ckptmgr.schema.export import SIDECARS
from ckptmgr.storage import StorageOptions, Store

_BATCH_BYTES = 128 << 20


def verify_source(
    location: SourceLike,
    *,
    storage_options: StorageOptions = None,
    allow_pickle: bool = False,
    progress: Progress | None = None,
) -> list[str]:
    """One message for each problem. What cannot be checked at all, such as an unknown format, is an error instead."""
    store, opener = store_of(location, storage_options), Opener(allow_pickle)
    try:
        return list(_problems(store, opener, progress or (lambda _: None)))
    except DamagedError as error:
        return [str(error)]


def _problems(store: Store, opener: Opener, progress: Progress) -> Iterator[str]:
    def check(open_source: Callable[[], Source | None]) -> Iterator[str]:
        try:
            if source := open_source():
                _read_everything(source, progress)
                yield from _schema_problems(source)
        except DamagedError as error:
            yield str(error)

    if file := ForeignFile.at(store):
        is_export = file.name.endswith((*SIDECARS, *(suffix.removesuffix(".json") for suffix in SIDECARS)))
        yield from _sidecar_problems(file) if is_export else check(lambda: opener.at(store))
        return
    sizes = listing(store)
    if provenance := hub.provenance_in(store, sizes):
        problems = list(_release_problems(store, sizes, provenance, progress))
        yield from problems or _schema_problems(opener.directory(store, sizes))
    elif source := opener.directory(store, sizes):
        yield from check(lambda: source)
    elif folder := Folder.find(store, sizes, opener):
        for name in folder.names:
            yield from check(partial(folder.open, name))
    else:
        raise NotFoundError(f"There is no checkpoint at {store}.")


def _release_problems(store: Store, sizes: hub.Sizes, provenance: Provenance, progress: Progress) -> Iterator[str]:
    for name, expected in provenance.files.items():
        try:
            if (size := sizes.get(name)) is None:
                raise DamagedError(f"{store} is missing {name}, which {PROVENANCE} lists")
            file = ForeignFile(store, name, size)
            if size != expected.size:
                file.head()
            if size < expected.size:
                raise file.truncated(expected.size)
            hub.checker(file, expected)()
            progress(size)
        except DamagedError as error:
            yield str(error)


def _sidecar_problems(file: ForeignFile) -> list[str]:
    name = f"{file.name.removesuffix('.json')}.json"
    if (sidecar := file.beside(name)) is None:
        return [f"{file} is missing its sidecar {name}"]
    runtime = next(runtime for suffix, runtime in SIDECARS.items() if name.endswith(suffix))
    return [f"{sidecar}: {error}" for error in validate_export_metadata(sidecar.json(object), runtime)]


def _schema_problems(source: Source | None) -> list[str]:
    if source is None:
        return []
    errors, metadata = source.schema_errors, source.tree.get("metadata", {})
    if not errors and "schema_version" in metadata:
        errors = validate_checkpoint_metadata({**metadata, "model": source.released_weights()})
    return [f"{source.location}: {error}" for error in errors]


def _read_everything(source: Source, progress: Progress) -> None:
    """A batch at a time, so that a model larger than memory can be checked."""
    tensors: dict[LazyTensor, None] = {}

    def collect(_: object, value: Any) -> Any:
        return tensors.setdefault(value) if isinstance(value, LazyTensor) else map_children(value, collect)

    collect(None, source.tree)
    batches: list[list[tuple[LazyTensor, Box]]] = [[]]
    room = _BATCH_BYTES
    for tensor in tensors:
        for box in Box.whole(tensor.shape).cut(_BATCH_BYTES // tensor.dtype.itemsize):
            if (room := room - box.volume * tensor.dtype.itemsize) < 0:
                batches.append([])
                room = _BATCH_BYTES - box.volume * tensor.dtype.itemsize
            batches[-1].append((tensor, box))
    for batch in batches:
        read_boxes((tensor, box, torch.empty(box.size, dtype=tensor.dtype)) for tensor, box in batch)
        progress(sum(box.volume * tensor.dtype.itemsize for tensor, box in batch))
