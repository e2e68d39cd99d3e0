"""Copying a release, or another tool's files, to another place. Asking again continues an interrupted copy."""

from collections.abc import Iterator
from typing import NamedTuple

from ckptmgr.errors import DamagedError, InUseError, NotFoundError, OptionError
from ckptmgr.release.formats import entries
from ckptmgr.release.placing import place_new_file
from ckptmgr.run.checkpoint import Progress, Scratch
from ckptmgr.run.copying import require_apart
from ckptmgr.run.listing import file_size
from ckptmgr.run.provenance import Checksum, checksum, find_provenance, read_through
from ckptmgr.storage import Bytes, Store, Write, reporting

MAX_DEPTH = 16


class FileCopy(NamedTuple):
    source: Store
    target: Store
    size: int
    expected: Checksum | None = None
    """What the release that it belongs to says of it."""


def plan_copy(source: Store, target: Store) -> list[FileCopy]:
    """The files of a directory, or one file. The one that a loader opens first comes last."""
    require_apart(source, target)
    with reporting(f"list {source}"):
        size = file_size(source)
        files = list(_walk(source, target, 0)) if size is None else [FileCopy(source, target, size)]
    if not files:
        raise NotFoundError(f"There is nothing at {source}.")
    return sorted(files, key=lambda file: file.source.split()[1] in (*entries(), ".metadata"))


def copy_planned(files: list[FileCopy], progress: Progress) -> None:
    """Each file is read back, and appears whole or not at all. Nothing is overwritten."""
    listings: dict[str, dict[str, int | None]] = {}
    missing, scratch = [], Scratch()
    for file in files:
        directory, name = file.target.split()
        with reporting(f"compare {file.source} with {file.target}"):
            if directory.url not in listings:
                listings[directory.url] = directory.list()
            if name not in listings[directory.url]:
                missing.append(file)
            elif listings[directory.url][name] == file.size and _is_copy(file):
                progress(2 * file.size)
            else:
                raise InUseError(f"{file.target} exists, and differs from {file.source}. Remove it, or copy elsewhere.")
    for file in missing:
        with reporting(f"copy {file.source} to {file.target}"):
            _copy(file, scratch, progress)


def _walk(source: Store, target: Store, depth: int) -> Iterator[FileCopy]:
    if depth > MAX_DEPTH:
        raise OptionError(f"{source} lies over {MAX_DEPTH} directories deep. Does a link lead in a circle?")
    sizes, provenance = source.list(), find_provenance(source)
    expected = provenance.files if provenance else {}
    for name in expected.keys() - sizes.keys():
        raise DamagedError(f"{source}/{name} is missing")
    for name, size in sorted(sizes.items()):
        if size is None:
            yield from _walk(source / name, target / name, depth + 1)
        else:
            yield FileCopy(source / name, target / name, size, expected.get(name))


def _is_copy(file: FileCopy) -> bool:
    return checksum(*file.target.split(), file.size) == (file.expected or checksum(*file.source.split(), file.size))


def _copy(file: FileCopy, scratch: Scratch, progress: Progress) -> None:
    def produce(write: Write) -> None:
        def counted(data: Bytes) -> None:
            write(data)
            progress(len(data))

        read_through(*file.source.split(), file.size, counted, scratch)

    def check(written: Checksum) -> None:
        if written.size != file.size or file.expected not in (None, written):
            raise DamagedError(f"{file.source} does not match its checksum, or changed while it was being copied")

    place_new_file(file.target, produce, check)
    progress(file.size)
