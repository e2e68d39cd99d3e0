"""Putting a release in place on a file system: it is built and checked aside, and then renamed."""

import ctypes
import errno
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ckptmgr.errors import InUseError
from ckptmgr.release.formats import entries, file_suffix
from ckptmgr.release.placing.bundle import Bundle, own_files, require_replaceable
from ckptmgr.release.streaming import Producer, write_verified
from ckptmgr.run.provenance import PROVENANCE
from ckptmgr.storage import LocalStore, Store
from ckptmgr.storage.local import LOCK

WORKSPACE = ".ckptmgr-publish"
# What a workspace may hold. Only the first is ever incomplete, and only the first holds nothing of the user's.
_BUILDING, _WHOLE, _EARLIER = "building", "whole", "earlier"
_AT_FDCWD, _RENAME_EXCHANGE, _RENAME_SWAP = -100, 2, 2


def place_file(store: Store, produce: Producer) -> None:
    target = Path(store.url).resolve()
    with _workspace(target, target.with_name(f".{target.name}{WORKSPACE}")) as building:
        require_replaceable(_store(target.parent), target.name)
        write_verified(_store(building), target.name, produce)
        _rename(building / target.name, target)


def place_directory(store: Store, bundle: Bundle) -> None:
    target = Path(store.url).resolve()
    if target.exists() and not target.is_dir():
        raise InUseError(f"{store} is a file, and this release is a directory. Choose another destination.")
    movable = not target.exists() or (not os.path.ismount(target) and os.access(target.parent, os.W_OK))
    with _workspace(target, target.with_name(f".{target.name}{WORKSPACE}") if movable else target / WORKSPACE) as new:
        own = own_files(_store(target))
        foreign = set(os.listdir(target)) - own if target.exists() else set()
        replacing = not own.isdisjoint(entries())
        if not replacing and bundle.entry in foreign and file_suffix(bundle.entry):
            require_replaceable(_store(target), bundle.entry)  # it may be a release that was published as one file
            foreign.remove(bundle.entry)
        bundle = bundle.beside(_store(target), foreign)
        if replacing and (not movable or Path.cwd().is_relative_to(target)):
            if bundle.is_in(_store(target)):
                return
            raise InUseError(
                f"{store} holds an earlier release, and cannot be swapped for a new one: it is a mount point, the "
                "working directory, or in a directory that cannot be written. Publish to a directory inside it."
            )
        bundle.write(_store(new))
        _store(new).sync()
        if not target.exists():
            _rename(new, target)
        elif replacing:
            _swap(new, target, foreign)
        else:
            _move_in(new, target, bundle, own)


@contextmanager
def _workspace(target: Path, workspace: Path) -> Iterator[Path]:
    """An empty directory to build in. What a killed publish left is cleared just as this one's leavings are."""
    store = _store(workspace)
    store.create()
    try:
        unlock = store.lock()
    except InUseError:
        raise InUseError(f"Another process is publishing to {target}. Wait for it to end.") from None
    try:
        _clear(workspace, target)
        (workspace / _BUILDING).mkdir()
        yield workspace / _BUILDING
    finally:
        try:
            _clear(workspace, target)
        finally:
            with suppress(OSError):  # Windows does not remove an open file
                store.remove(LOCK)
            unlock()
            store.discard()


def _clear(workspace: Path, target: Path) -> None:
    if (workspace / _EARLIER).exists() and not target.exists():
        _rename(workspace / _EARLIER, target)
    for retired in (workspace / _EARLIER, workspace / _WHOLE):
        if retired.exists():
            for name in sorted(own_files(_store(retired)), key=lambda name: name == PROVENANCE):
                (retired / name).unlink()
            _hand_back(retired, target)
    if (workspace / _BUILDING).exists():
        shutil.rmtree(workspace / _BUILDING)


def _swap(new: Path, target: Path, foreign: set[str]) -> None:
    whole = new.with_name(_WHOLE)
    _rename(new, whole)
    # With links, the user's files are never away. Where there are none, those files follow right after the swap.
    with suppress(OSError):
        shutil.copytree(
            target,
            whole,
            symlinks=True,
            ignore=lambda directory, names: set(names) - foreign if Path(directory) == target else (),
            copy_function=os.link,
            dirs_exist_ok=True,
        )
    _store(whole).sync()
    if _exchange(whole, target):
        _store(target.parent).sync()
    else:
        _rename(target, new.with_name(_EARLIER))
        _rename(whole, target)


def _move_in(new: Path, target: Path, bundle: Bundle, debris: set[str]) -> None:
    """Into a directory that holds no release. The provenance is first, to claim the rest, and the entry is last."""
    for name in debris - {PROVENANCE}:
        (target / name).unlink()
    for name in (PROVENANCE, *bundle.files):
        _rename(new / name, target / name)


def _hand_back(source: Path, target: Path) -> None:
    """Merge what is left in a retired directory, all of it the user's, into the one that has its place."""
    if not os.path.lexists(target):
        _rename(source, target)
    elif source.is_dir() and not source.is_symlink():
        with suppress(OSError):
            source.chmod(0o700)  # a read-only directory cannot be emptied
        for child in list(source.iterdir()):
            _hand_back(child, target / child.name)
        source.rmdir()
    elif source.lstat().st_mtime_ns > target.lstat().st_mtime_ns:
        _rename(source, target)
    else:
        source.unlink()


def _rename(source: Path, target: Path) -> None:
    os.replace(source, target)
    _store(target.parent).sync()


def _exchange(first: Path, second: Path) -> bool:
    """Swap two directories in one step. False where that cannot be done, as on NFS and Windows."""
    if sys.platform == "win32":
        return False
    libc, a, b = ctypes.CDLL(None, use_errno=True), os.fsencode(first), os.fsencode(second)
    if hasattr(libc, "renameat2"):
        failed = libc.renameat2(_AT_FDCWD, a, _AT_FDCWD, b, _RENAME_EXCHANGE)
    elif hasattr(libc, "renamex_np"):
        failed = libc.renamex_np(a, b, _RENAME_SWAP)
    else:
        return False
    if failed and (code := ctypes.get_errno()) not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
        raise OSError(code, os.strerror(code), str(second))
    return not failed


def _store(path: Path) -> LocalStore:
    return LocalStore(str(path))
