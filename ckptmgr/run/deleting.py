"""Which files in a checkpoint's directory are ours, and deleting those alone."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress

from ckptmgr.errors import DamagedError
from ckptmgr.run.records import FILES, MANIFEST, MAX_FILE_BYTES, TENSORS, File, parse
from ckptmgr.storage import LocalStore, Store
from ckptmgr.storage.local import TEMPORARY
from ckptmgr.threads import parallel_map

_PARTS = "model|frozen|buffers|ema|ema-frozen|ema-buffers|scored|optimizer|other"
_OF_A_RANK = re.compile(rf"state-[0-9]{{5,}}\.json|({_PARTS})-[0-9]{{5,}}-[0-9]{{5,}}\.safetensors")


def is_reserved(name: str) -> bool:
    """Whether a save gives its files such names. One that was cut short has no table to tell its files by."""
    return name in (MANIFEST, FILES, TENSORS) or name.endswith(TEMPORARY) or bool(_OF_A_RANK.fullmatch(name))


def holds_only_others(entries: Mapping[str, int | None]) -> bool:
    """Whether this listing is of a directory that stays only for what somebody else has put there."""
    return bool(entries) and not any(size is not None and is_reserved(name) for name, size in entries.items())


def delete(directory: Store) -> None:
    """The manifest goes first, so that a deletion cut short leaves debris and never a damaged checkpoint."""
    if isinstance(directory, LocalStore) and os.path.islink(directory.url):  # what it leads to is not the run's
        parent, name = directory.split()
        parent.remove(name)
        return
    names = _own_files(directory)
    if MANIFEST in names:
        directory.remove(MANIFEST)
        directory.sync()
    parallel_map(directory.remove, sorted(names - {MANIFEST, FILES}), directory.threads)
    if FILES in names:  # last, so that it still tells which files are ours if we are cut short
        directory.remove(FILES)
    directory.discard()


def clear_debris(directory: Store) -> None:
    """Delete what had no manifest when it was listed, unless it has got one since."""
    if directory.size(MANIFEST) is None:
        delete(directory)


def _own_files(directory: Store) -> set[str]:
    present = {name for name, size in directory.list().items() if size is not None}
    own = set(filter(is_reserved, present))
    if own != present:
        with suppress(FileNotFoundError, IsADirectoryError, DamagedError):
            own |= present & {file.name for file in parse(directory.read(FILES, 0, MAX_FILE_BYTES), list[File], FILES)}
    return own
