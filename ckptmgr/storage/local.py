"""A local directory: direct I/O where the file system takes it, and fsync, which fsspec never calls."""

import errno
import os
import secrets
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any
lazy import fcntl

lazy import filelock  # slow to import, and readers take no lock

from ckptmgr.errors import InUseError
from ckptmgr.log import log
from ckptmgr.storage.store import ALIGNMENT, Bytes, Store, Write, padded

LOCK = ".lock"
TEMPORARY = ".ckptmgr-tmp"
_DIRECT_FROM = 256 << 10


class LocalStore(Store):
    threads = 4

    def __init__(self, path: str) -> None:
        self.url = path

    def __truediv__(self, name: str) -> LocalStore:
        return LocalStore(self._path(name))

    def _path(self, name: str) -> str:
        return os.path.join(self.url, name)

    def split(self) -> tuple[LocalStore, str]:
        parent, name = os.path.split(self.url)
        return LocalStore(parent), name

    def list(self) -> dict[str, int | None]:
        found: dict[str, int | None] = {}
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(self.url) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):  # pruned meanwhile
                    if entry.is_dir():
                        found[entry.name] = None
                    elif entry.is_file():
                        found[entry.name] = entry.stat().st_size
        return found

    def size(self, name: str) -> int | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            status = os.stat(self._path(name))
            return status.st_size if stat.S_ISREG(status.st_mode) else None
        return None

    def read(self, name: str, start: int = 0, stop: int | None = None, scratch: memoryview | None = None) -> Bytes:
        with open(self._path(name), "rb", buffering=0, opener=_without_waiting) as file:
            size = os.fstat(file.fileno()).st_size
            length = max(0, min(size, size if stop is None else stop) - start)
            target = memoryview(bytearray(length)) if scratch is None else scratch[: padded(length)]
            file.seek(start)
            done = 0
            if scratch is not None and length >= _DIRECT_FROM:
                done = _directly(file.fileno(), file.readinto, target)
            while done < length and (count := file.readinto(target[done:])):
                done += count
        return target[: min(done, length)]

    def write(self, name: str, data: Bytes) -> None:
        with self.stream(name) as write:
            write(data)

    @contextmanager
    def stream(self, name: str) -> Iterator[Write]:
        def write(data: Bytes) -> None:
            view, done = memoryview(data), 0
            if len(view) >= _DIRECT_FROM:
                done = _directly(file.fileno(), file.write, view[: len(view) - len(view) % ALIGNMENT])
            while done < len(view):
                done += file.write(view[done:])

        with open(self._path(name), "xb", buffering=0) as file:
            yield write
            os.fsync(file.fileno())

    def put(self, name: str, data: bytes, *, exclusive: bool = False, durable: bool = True) -> None:
        if exclusive:  # only O_EXCL decides between two machines: a rename replaces, and not every disk has links
            self.write(name, data)
            self.sync()
            return
        temporary = f"{name}.{secrets.token_hex(4)}{TEMPORARY}"
        try:
            if durable:
                self.write(temporary, data)
            else:
                with open(self._path(temporary), "xb") as file:
                    file.write(data)
            os.replace(self._path(temporary), self._path(name))
        except BaseException:
            with suppress(OSError):
                self.remove(temporary)
            raise
        if durable:
            self.sync()

    def duplicate(self, name: str, source: Store) -> None:
        os.link(os.path.join(source.url, name), self._path(name))

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self._path(name))

    def create(self) -> None:
        if not os.path.isdir(self.url):
            parent, _ = self.split()
            if not os.path.lexists(parent.url):
                parent.create()
            os.makedirs(self.url, exist_ok=True)
            parent.sync()

    def discard(self) -> None:
        with suppress(OSError):
            os.rmdir(self.url)

    def sync(self) -> None:
        if sys.platform == "win32":  # a directory cannot be opened there
            return
        descriptor = os.open(self.url, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network and FUSE file systems
                raise
        finally:
            os.close(descriptor)

    def lock(self) -> Callable[[], None]:
        # The kernel's lock ends with its process. A lock by mere existence would outlive a killed writer.
        lock = filelock.FileLock(self._path(LOCK), thread_local=False, fallback_to_soft=False)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise InUseError(
                f"{self} is being written by another trainer, or by a manager that this process has not closed. "
                "Stop or close that one, or choose another directory."
            ) from None
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP):  # generations still fence writers
                raise
            _warn_of_no_locks(self.url)
        return lock.release


@cache
def _warn_of_no_locks(path: str) -> None:
    log.warning("The file system of %s has no locks, so a second writer there is not refused, and takes over.", path)


def _without_waiting(path: str, flags: int) -> int:
    """A named pipe in a file's place would wait for a writer for ever."""
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))


def _directly(descriptor: int, transfer: Callable[[Any], int | None], buffer: memoryview) -> int:
    """Transfer around the page cache. Returns how many bytes went, none if the file system or the address refuses."""
    if sys.platform != "linux":
        return 0

    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | os.O_DIRECT)
        return transfer(buffer) or 0
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EFAULT):
            raise
        return 0
    finally:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)
