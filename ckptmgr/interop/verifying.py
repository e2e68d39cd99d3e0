"""Checking a foreign file, a release or an export's sidecar, as far as its format allows."""

from collections.abc import Iterator

import torch

from ckptmgr.engine.lazy import LazyTensor, pack_boxes, read_boxes
from ckptmgr.errors import DamagedError
from ckptmgr.interop.files.foreign import ForeignDirectory, ForeignFile, foreign_at
from ckptmgr.interop.foreign_run import ForeignRun
from ckptmgr.interop.inventory import tensors_in
from ckptmgr.interop.readers import READERS
from ckptmgr.interop.readers.base import Opener
from ckptmgr.interop.readers.release import checker, listed_file, provenance_in
from ckptmgr.interop.resolve import SourceLike, store_of
from ckptmgr.interop.source import Source
from ckptmgr.run.checkpoint import Progress
from ckptmgr.run.provenance import Provenance
from ckptmgr.schema import validate_checkpoint_metadata, validate_export_metadata
from ckptmgr.schema.export import SIDECARS
from ckptmgr.storage import Store

_BATCH_BYTES = 128 << 20


def verify_source(location: SourceLike, *, allow_pickle: bool = False, progress: Progress | None = None) -> list[str]:
    """One message for each problem. What cannot be checked at all, such as an unknown format, is an error instead."""
    store, opener = store_of(location, None), Opener(READERS, allow_pickle)
    try:
        return list(_problems(store, opener, progress or (lambda _: None)))
    except DamagedError as error:
        return [str(error)]


def _problems(store: Store, opener: Opener, progress: Progress) -> Iterator[str]:
    entry = foreign_at(store)
    if isinstance(entry, ForeignFile) and f"{entry.name.removesuffix('.json')}.json".endswith(tuple(SIDECARS)):
        yield from _sidecar_problems(entry)
    elif isinstance(entry, ForeignDirectory) and (provenance := provenance_in(entry)):
        problems = list(_release_problems(entry, provenance, progress))
        yield from problems or _schema_problems(opener.directory(entry))
    elif isinstance(found := opener.find(entry), ForeignRun):
        for name in found.names:
            try:
                yield from _source_problems(found.open(name), progress)
            except DamagedError as error:
                yield str(error)
    else:
        yield from _source_problems(found, progress)


def _release_problems(directory: ForeignDirectory, provenance: Provenance, progress: Progress) -> Iterator[str]:
    for name, expected in provenance.files.items():
        try:
            file = listed_file(directory, name)
            if file.size != expected.size:
                file.head()
            if file.size < expected.size:
                raise file.truncated(expected.size)
            checker(file, expected)()
            progress(file.size)
        except DamagedError as error:
            yield str(error)


def _sidecar_problems(file: ForeignFile) -> list[str]:
    name = f"{file.name.removesuffix('.json')}.json"
    if (sidecar := file if name == file.name else ForeignFile.at(file.directory / name)) is None:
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


def _source_problems(source: Source, progress: Progress) -> list[str]:
    """It is read a batch at a time, so that a model larger than memory can be checked."""
    tensors = {tensor: None for _, tensor in tensors_in(source.tree) if isinstance(tensor, LazyTensor)}
    for batch in pack_boxes(((tensor, tensor.shape, tensor.dtype.itemsize) for tensor in tensors), _BATCH_BYTES):
        read_boxes((tensor, box, torch.empty(box.size, dtype=tensor.dtype)) for tensor, box, _ in batch)
        progress(sum(box.volume * tensor.dtype.itemsize for tensor, box, _ in batch))
    return _schema_problems(source)
