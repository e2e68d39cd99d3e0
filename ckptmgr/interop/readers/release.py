"""Our own directory releases: one that holds a `model.pt`, and what the record beside any of them says."""

import functools
from collections.abc import Callable
from typing import Any

from ckptmgr.errors import DamagedError
from ckptmgr.interop.files.foreign import ForeignDirectory, ForeignFile
from ckptmgr.interop.readers.base import Opener, SourceReader
from ckptmgr.interop.source import Source
from ckptmgr.run.provenance import PROVENANCE, Checksum, Provenance, checksum
from ckptmgr.run.records import RunSummary
from ckptmgr.schema.metadata import read_metadata
from ckptmgr.storage import reporting


class ReleaseReader(SourceReader):
    def directory(self, directory: ForeignDirectory, opener: Opener) -> Source | None:
        if not (provenance := provenance_in(directory)):
            return None
        if "model.pt" not in directory.files:
            if provenance.files and provenance.files.keys() <= directory.files.keys():
                return None  # it is whole, in a format that has no reader
            raise DamagedError(f"{directory} is missing the weights that its {PROVENANCE} lists")
        source = opener.file(directory.files["model.pt"])
        source.summary = released_summary(provenance)
        return source


def from_json(metadata: dict[str, Any]) -> dict[str, Any]:
    """JSON has turned the class indices into text."""
    return {**metadata, **read_metadata(metadata)} if "schema_version" in metadata else metadata


def released_summary(provenance: Provenance) -> RunSummary:
    return RunSummary(step=provenance.step, metrics=provenance.metric, monitor=next(iter(provenance.metric), None))


def provenance_in(directory: ForeignDirectory) -> Provenance | None:
    """None if there is none, or another tool's file has its name."""
    file = directory.files.get(PROVENANCE)
    return file.json(Provenance) if file and file.size and b"ckptmgr_release" in file.contents() else None


def listed_file(directory: ForeignDirectory, name: str) -> ForeignFile:
    if name not in directory.files:
        raise DamagedError(f"{directory} is missing {name}, which {PROVENANCE} lists")
    return directory.files[name]


def checker(file: ForeignFile, expected: Checksum | None) -> Callable[[], None]:
    """safetensors has no checksums, so a release's own are checked, once, before the first of its bytes is used."""

    @functools.cache
    def check() -> None:
        with reporting(f"read {file}"):
            if expected and checksum(file.directory, file.name, file.size) != expected:
                raise DamagedError(f"{file} does not match its SHA-256 in {PROVENANCE}")

    return check
