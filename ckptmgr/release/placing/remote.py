"""Putting a release in place on an object store, where a file appears whole and a directory cannot be swapped."""

import re
from contextlib import suppress

import msgspec

from ckptmgr.errors import InUseError, listed
from ckptmgr.release.placing.bundle import Bundle, is_whole, require_replaceable
from ckptmgr.release.streaming import FileDigest, Producer, read_back, write_verified
from ckptmgr.run.provenance import PROVENANCE, read_through
from ckptmgr.run.records import parse
from ckptmgr.storage import Store, reporting

PENDING = ".ckptmgr-publish"
"""Lists what an upload is about to write, the entry last, so that the next one can tell debris from others' files."""


def place_file(target: Store, produce: Producer) -> None:
    directory, name = target.split()
    aside = directory / f".{name}{PENDING}"
    if require_replaceable(directory, name):
        # An earlier release gives way only to a copy of a file that has been read back.
        _replace(directory, name, aside, write_verified(aside, name, produce))
    else:
        write_verified(directory, name, produce)
    with suppress(OSError):
        aside.remove(name)
        aside.discard()


def _replace(directory: Store, name: str, aside: Store, written: FileDigest) -> None:
    """A server may report a copy that it has not finished, so the file is read back, and otherwise sent from here."""
    try:
        directory.duplicate(name, aside)
        read_back(directory, {name: written})
    except OSError, NotImplementedError:
        with reporting(f"replace {directory}/{name}", f"The new release is whole at {aside}/{name}."):
            with directory.stream(name) as write:
                read_through(aside, name, written.checksum.size, write)
            read_back(directory, {name: written})


def place_directory(target: Store, bundle: Bundle) -> None:
    if present := _settle(target):
        if bundle.is_in(target):
            return
        raise InUseError(
            f"{target} is not empty: it holds {listed(present, 4)}. An object store cannot swap a directory, so a "
            "release needs an empty prefix. Choose another destination."
        )
    _upload(target, bundle)


def place_numbered(run: Store, name: str, bundle: Bundle) -> Store:
    """To `name`, or else `name-2`, `name-3` and so on. The highest number is the newest."""
    matches = (re.fullmatch(rf"{name}(?:-([1-9]\d*))?", entry) for entry in run.list())
    number = max((int(match[1] or 1) for match in matches if match), default=1)
    target = run / (name if number == 1 else f"{name}-{number}")
    if _settle(target):
        if bundle.is_in(target):
            return target
        target = run / f"{name}-{number + 1}"
    _upload(target, bundle)
    return target


def _upload(target: Store, bundle: Bundle) -> None:
    names = [PROVENANCE, *bundle.files]
    target.create()
    target.put(PENDING, msgspec.json.encode(names))
    try:
        bundle.write(target)
    except BaseException:
        with suppress(Exception):
            _withdraw(target, names)
        raise
    target.remove(PENDING)


def _settle(target: Store) -> list[str]:
    """Clear up after an upload that was cut short. Returns what the prefix then holds."""
    present = target.list()
    if PENDING in present:
        names = parse(target.read(PENDING), list[str], f"{target}/{PENDING}")
        if is_whole(target):  # it was cut short only after its entry had appeared, so someone may be using it
            target.remove(PENDING)
        else:
            _withdraw(target, [name for name in names if name in present])
        present = target.list()
    return sorted(present)


def _withdraw(target: Store, names: list[str]) -> None:
    for name in (*reversed(names), PENDING):
        target.remove(name)
    target.discard()
