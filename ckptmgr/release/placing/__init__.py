"""Putting files in place, so that each appears whole: on a file system by renaming, on an object store as it is."""

import os

from ckptmgr.release.placing import local, remote
from ckptmgr.release.placing.bundle import Bundle
from ckptmgr.release.streaming import Check, Producer, write_verified
from ckptmgr.storage import LocalStore, Store
from ckptmgr.storage.local import TEMPORARY


def place_file(target: Store, produce: Producer) -> None:
    """It replaces an earlier release, and nothing else."""
    (local if isinstance(target, LocalStore) else remote).place_file(target, produce)


def place_new_file(target: Store, produce: Producer, check: Check) -> None:
    """Where the caller has found no file. It needs no lock, and so is quick for many small files."""
    directory, name = target.split()
    temporary = f".{name}{TEMPORARY}" if isinstance(target, LocalStore) else name
    directory.remove(temporary)
    write_verified(directory, temporary, produce, check)
    if temporary != name:
        os.replace((directory / temporary).url, target.url)
        directory.sync()


def place_directory(target: Store, bundle: Bundle, *, may_number: bool) -> Store:
    """Returns where it went. An object store cannot swap a directory, so there it may go to the next number."""
    if may_number and not isinstance(target, LocalStore):
        return remote.place_numbered(*target.split(), bundle)
    (local if isinstance(target, LocalStore) else remote).place_directory(target, bundle)
    return target
