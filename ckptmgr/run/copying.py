"""Copying a checkpoint or a whole run to another place. Asking again continues a copy that was interrupted."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field

from ckptmgr.errors import DamagedError, InUseError, OptionError, StorageError, listed
from ckptmgr.run.checkpoint import Checkpoint, Progress, Scratch
from ckptmgr.run.deleting import clear_debris, is_reserved
from ckptmgr.run.history import HISTORY, STARTS
from ckptmgr.run.listing import Listing
from ckptmgr.run.marks import CLAIM, NOTICE
from ckptmgr.run.records import FILES, MANIFEST, MAX_RECORD_BYTES, File, seal
from ckptmgr.run.verifying import is_gone
from ckptmgr.storage import LocalStore, Store, reporting
from ckptmgr.storage.local import LOCK, TEMPORARY
from ckptmgr.threads import parallel_map

_CHASES = 5


@dataclass
class CopiedRun:
    checkpoints: list[Checkpoint] = field(default_factory=list)
    """Those that are now whole at the target."""
    damage: list[str] = field(default_factory=list)
    """What is wrong with each one that was left out."""


def copy_files(
    checkpoint: Checkpoint,
    target: Store,
    progress: Progress | None = None,
    reuse: Callable[[File], bool] = lambda file: False,
) -> None:
    """Copy and check everything but the manifest. Whole files that an interrupted copy left are not sent again.

    `reuse` may put a file in place by cheaper means, and says whether it did.
    """
    target.create()
    present, scratch = target.list(), Scratch()

    def copy(file: File) -> None:
        with scratch.borrow(file.size) as buffer:
            whole = present.get(file.name) == file.size
            whole = whole and file.matches(target.read(file.name, scratch=buffer), 0, file.size)
            if not whole and (file.name in present or not reuse(file)):
                data = checkpoint.read(file, scratch=buffer)
                if file.name in present:
                    target.remove(file.name)
                target.write(file.name, data)
        if progress:
            progress(file.size)

    files = [checkpoint.manifest.files, *checkpoint.files.values()]
    parallel_map(copy, files, max(checkpoint.store.threads, target.threads))


def copy_checkpoint(checkpoint: Checkpoint, target: Store, progress: Progress | None = None) -> Checkpoint:
    """Make `target` a copy, which is read back before it is committed. It is empty, or holds part of this one."""
    require_apart(checkpoint.store, target)
    copy, manifest = Checkpoint(target, checkpoint.manifest), seal(checkpoint.manifest)
    with reporting(f"copy {checkpoint.store} to {target}"):
        # The table of files goes first and whole, and so tells an interrupted copy from somebody's files.
        marks = {MANIFEST: manifest, FILES: bytes(checkpoint.read(checkpoint.manifest.files))}
        present = target.list()
        mark = next((name for name in marks if name in present), None)
        others = [name for name in present if not name.endswith(TEMPORARY)]
        if target.split()[1] == checkpoint.manifest.name:  # somebody's file may have outlived an earlier copy
            others = list(filter(is_reserved, others))
        if others and not (mark and target.read(mark, 0, len(marks[mark]) + 1) == marks[mark]):
            raise InUseError(f"{target} holds something else: {listed(others, 4)}. Choose an empty directory.")
        target.create()
        if FILES not in present:
            target.put(FILES, marks[FILES])
        copy_files(checkpoint, target, progress)
        if problems := copy.damage(progress=progress):
            raise StorageError(f"The copy does not read back as it was written: {problems[0]}. Copy again.")
        target.sync()
        if MANIFEST not in present:
            target.put(MANIFEST, manifest)
    return copy


def copy_run(run: Store, target: Store, progress: Progress | None = None) -> CopiedRun:
    """Copy the checkpoints and records of a run, which may be training, to an empty place or over an earlier copy."""
    require_apart(run, target)
    with reporting(f"copy {run} to {target}"), ExitStack() as lock:
        listing = Listing.read(run)
        _require_same_run(listing, target)
        target.create()
        lock.callback(target.lock())
        # The last goes first, so that a copy cut short is not taken for a run that got no further.
        for _ in range(_CHASES):
            copied, first = CopiedRun(), list(dict.fromkeys(filter(None, (listing.last, listing.best))))
            if all(_take(item, target, copied, progress) for item in first):
                break
            listing = Listing.read(run)
        else:
            raise StorageError(f"{run} is pruned faster than it can be copied. Train it with the option mirror.")
        for name in (STARTS, HISTORY):
            _copy_records(run / name, target / name)
        for item in reversed(listing.checkpoints):
            if item not in first:
                _take(item, target, copied, progress)
    copied.damage += listing.unreadable.values()
    return copied


def require_apart(source: Store, target: Store) -> None:
    origin, place = (os.path.realpath(it.url) if isinstance(it, LocalStore) else it.url for it in (source, target))
    if f"{place}/".replace(os.sep, "/").startswith(f"{origin}/".replace(os.sep, "/")):
        raise OptionError(f"{target} is the source, or lies within it. Choose another destination.")


def _take(checkpoint: Checkpoint, run: Store, copied: CopiedRun, progress: Progress | None) -> bool:
    """False if the trainer has pruned it meanwhile."""
    target = run / checkpoint.store.split()[1]
    try:
        copied.checkpoints.append(copy_checkpoint(checkpoint, target, progress))
    except DamagedError as error:
        clear_debris(target)
        if is_gone(checkpoint):
            return False
        copied.damage.append(str(error))
    return True


def _require_same_run(listing: Listing, target: Store) -> None:
    there = Listing.read(target)
    runs = {item.manifest.run for item in there.checkpoints} | ({there.start.run} if there.start else set())
    own = {item.manifest.run for item in listing.checkpoints} | ({listing.start.run} if listing.start else set())
    if not runs <= own:
        raise InUseError(f"{target} holds another run. Choose an empty directory.")
    if not runs and (others := [name for name in target.list() if name not in (LOCK, STARTS, *there.unfinished)]):
        raise InUseError(f"{target} holds something else: {listed(others, 4)}. Choose an empty directory.")
    claims, origin = target / STARTS, listing.store / STARTS
    known = origin.list()
    for name in (name for name in claims.list() if name.endswith(CLAIM)):
        if name not in known or claims.read(name) != origin.read(name):
            raise InUseError(f"{target} has been trained on since it was copied. Choose an empty directory.")


def _copy_records(source: Store, target: Store) -> None:
    """A record never changes, but for the newest page of history, which grows."""
    there = target.list()
    names = [name for name, size in source.list().items() if size and size != there.get(name)]

    def copy(name: str) -> None:
        target.put(name, data := bytes(source.read(name, 0, MAX_RECORD_BYTES)))
        if target.read(name) != data:
            raise StorageError(f"{target}/{name} does not read back as it was written. Copy again.")

    if names:
        target.create()
        parallel_map(copy, (name for name in names if not name.endswith((TEMPORARY, NOTICE))), target.threads)
