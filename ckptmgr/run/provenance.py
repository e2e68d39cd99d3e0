"""The record beside a directory release. Readers of releases share it, so it lies below them and needs no torch."""

import hashlib
from contextlib import suppress

import msgspec

from ckptmgr.errors import DamagedError
from ckptmgr.run.checkpoint import Scratch
from ckptmgr.run.records import CHUNK, MAX_RECORD_BYTES, Count, Number, parse
from ckptmgr.storage import Store, Write

PROVENANCE = "provenance.json"
METADATA = "metadata.json"
"""Beside safetensors weights: the schema v1.0 keys but `model`, and the user's own."""
_BLOCK = 8 * CHUNK


class Checksum(msgspec.Struct, frozen=True):
    size: Count
    sha256: str


class Ancestor(msgspec.Struct, frozen=True, kw_only=True):
    step: Count
    metric: dict[str, Number]
    """The monitored metric, if these very weights were scored."""
    parent: str | None
    """The digest of the checkpoint. A foreign file has none."""


class Provenance(Ancestor, frozen=True, kw_only=True):
    ckptmgr_release: int
    """The version of this record, which also tells it from another tool's file of the same name."""
    averaged: list[Ancestor] = []
    not_cast: list[str] = []
    """The tensors that kept their dtype, because the one asked for cannot hold them."""
    files: dict[str, Checksum] = {}


def read_provenance(directory: Store) -> Provenance:
    """Raises `FileNotFoundError` if there is none, and `DamagedError` if it is damaged or not ours."""
    return parse(directory.read(PROVENANCE, 0, MAX_RECORD_BYTES), Provenance, f"{directory}/{PROVENANCE}")


def find_provenance(directory: Store) -> Provenance | None:
    """None unless this is a release, and its record can be read."""
    with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError, DamagedError):
        return read_provenance(directory)
    return None


def read_through(directory: Store, name: str, size: int, write: Write, scratch: Scratch | None = None) -> None:
    """Pass a file, whose size is known from a listing, to `write` piece by piece."""
    with (scratch or Scratch()).borrow(_BLOCK) as buffer:
        for start in range(0, size, _BLOCK):
            write(directory.read(name, start, min(size, start + _BLOCK), buffer))


def checksum(directory: Store, name: str, size: int) -> Checksum:
    read_through(directory, name, size, (hasher := hashlib.sha256()).update)
    return Checksum(size, hasher.hexdigest())
