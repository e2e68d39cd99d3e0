"""A directory on any fsspec file system. Only calls that take names literally are used: the others expand `* ? [`."""

import io
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, cast

import fsspec

from ckptmgr.storage.store import Bytes, Store, Write

PRIVATE = {"skip_instance_cache": True, "use_listings_cache": False}
"""A shared instance would answer from listings that it cached for someone else."""
_BUCKETS = {"s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "oss"}
_ONE_AT_A_TIME = {"ftp", "sftp", "ssh", "memory"}  # threads would take each other's replies, or change one dict
_turns = threading.RLock()
_PIECE = 1 << 20
_COPY_SECONDS = 10.0
_POLL = 0.1


class Driver:
    """An fsspec file system that connects on first use, and again in each new process: a parent's is no use there."""

    def __init__(self, protocol: str, connect: Callable[[], Any]) -> None:
        self.protocol, self._connect = protocol, connect
        self._by_process: dict[int, Any] = {}  # the parent's is kept, since collecting it would close its sockets

    def __reduce__(self) -> tuple[Any, ...]:
        return Driver, (self.protocol, self._connect)

    @property
    def fs(self) -> Any:
        fs = self._by_process.get(os.getpid())
        return self._by_process.setdefault(os.getpid(), self._connect()) if fs is None else fs

    def reset(self) -> None:
        """Connect anew at the next use, which reads the credentials again."""
        self._by_process.pop(os.getpid(), None)


class RemoteStore(Store):
    threads = 16

    def __init__(self, driver: Driver, path: str, url: str) -> None:
        self.driver, self.path, self.url = driver, path, url

    @classmethod
    def connect(cls, url: str, options: Mapping[str, Any]) -> RemoteStore:
        protocol = url.split("://")[0]
        # In a URL with one protocol, `::` is part of a name. fsspec would take it for a chain of file systems.
        chained = "::" in protocol or url.count("://") > 1
        driver = Driver(protocol, partial(_connect, url if chained else url.split("::")[0], dict(options)))
        path = driver.fs._strip_protocol(url)
        if chained:
            path = fsspec.core.url_to_fs(url, **{**options, **PRIVATE})[1]
        elif protocol == "memory":  # which leaves a name with `::` unrooted
            path = "/" + path.lstrip("/")
        return cls(driver, path.rstrip("/"), _trimmed(url))

    def __truediv__(self, name: str) -> RemoteStore:
        return type(self)(self.driver, self._path(name), f"{self.url}{'' if self.url.endswith('/') else '/'}{name}")

    def _path(self, name: str) -> str:
        return f"{self.path}/{name}"

    def _turn(self) -> AbstractContextManager[object]:
        return _turns if self.driver.protocol in _ONE_AT_A_TIME else nullcontext()

    def _call(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        with self._turn():
            return getattr(self.driver.fs, method)(*arguments, **keywords)

    def split(self) -> tuple[RemoteStore, str]:
        parent, _, name = self.path.rpartition("/")
        return type(self)(self.driver, parent, _trimmed(self.url.removesuffix(name))), name

    def list(self) -> dict[str, int | None]:
        try:
            entries = self._call("ls", self.path, detail=True)
        except FileNotFoundError, NotADirectoryError:
            return {}
        return {
            entry["name"].rstrip("/").rpartition("/")[2]: None if entry["type"] == "directory" else entry["size"]
            for entry in entries
            if entry["name"].strip("/") != self.path.strip("/")  # a file, or a directory's marker, lists itself
        }

    def size(self, name: str) -> int | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            entry = self._call("info", self._path(name))
            if entry["type"] != "directory":  # a web server need not state a length
                return len(self.read(name)) if entry["size"] is None else int(entry["size"])
        return None

    def read(self, name: str, start: int = 0, stop: int | None = None, scratch: memoryview | None = None) -> Bytes:
        if stop is not None and stop <= start:
            return b""
        return cast(bytes, self._call("cat_file", self._path(name), start=start or None, end=stop))

    def write(self, name: str, data: Bytes) -> None:
        self._call("pipe_file", self._path(name), _as_bytes(data))

    @contextmanager
    def stream(self, name: str) -> Iterator[Write]:
        def write(data: Bytes) -> None:
            with self._turn():  # not for the whole block, in which other threads may have to read what is written
                file.write(data)

        file = self._call("open", self._path(name), "wb")
        try:
            yield write
        except BaseException:
            with suppress(Exception), self._turn():
                file.discard()
            with suppress(AttributeError):
                file.closed = True  # or collecting it would commit what was sent so far
            with suppress(Exception):
                self.remove(name)  # some drivers show a file as soon as it is opened
            raise
        with self._turn():
            file.close()

    def put(self, name: str, data: bytes, *, exclusive: bool = False, durable: bool = True) -> None:
        if not exclusive:
            self.write(name, data)
            return
        try:
            self._write_new(name, data)
        except OSError as error:
            # Servers name a conflict in several ways, and a retry can conflict with our own first try.
            try:
                present = self.read(name)
            except FileNotFoundError:
                raise error from None
            if present != data:
                raise FileExistsError(self._path(name)) from error

    def _write_new(self, name: str, data: bytes) -> None:
        self._call("pipe_file", self._path(name), data, mode="create")

    def duplicate(self, name: str, source: Store) -> None:
        assert isinstance(source, RemoteStore)
        size = source.size(name)
        self._call("cp_file", source._path(name), self._path(name))
        deadline = time.monotonic() + _COPY_SECONDS
        while self.size(name) != size:  # Azure answers once it has begun to copy, and may never finish
            if time.monotonic() > deadline:
                self.remove(name)
                raise TimeoutError(f"The server has not finished copying {source}/{name}")
            time.sleep(_POLL)

    def remove(self, name: str) -> None:
        try:
            self._call("rm_file", self._path(name))
        except FileNotFoundError:
            pass
        except Exception:
            if name in self.list():  # some drivers have their own error for a missing file
                raise

    def create(self) -> None:
        if self.driver.protocol not in _BUCKETS:  # there are no directories, and asking would create the bucket
            self._call("makedirs", self.path, exist_ok=True)

    def discard(self) -> None:
        if self.driver.protocol not in _BUCKETS:
            with suppress(OSError):
                self._call("rmdir", self.path)

    def sync(self) -> None:
        """An object is durable once its upload has been acknowledged."""

    def lock(self) -> Callable[[], None]:
        return lambda: None


def _connect(url: str, options: Mapping[str, Any]) -> Any:
    return fsspec.core.url_to_fs(url, **{**options, **PRIVATE})[0]


def _trimmed(url: str) -> str:
    protocol, _, rest = url.partition("://")
    return f"{protocol}://{rest.rstrip('/')}"


def _as_bytes(data: Bytes) -> bytes:
    """Copied piece by piece, since `bytes(data)` would keep the training thread from the GIL throughout."""
    if isinstance(data, bytes):
        return data
    buffer = io.BytesIO()
    for start in range(0, len(data), _PIECE):
        buffer.write(data[start : start + _PIECE])
    return buffer.getvalue()
