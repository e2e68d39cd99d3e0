"""A directory on any fsspec file system. Only calls that take names literally are used: the others expand `* ? [`."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import fsspec

from ckptmgr.errors import StorageError
from ckptmgr.storage.store import Bytes, Store, reporting

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_BUCKETS = {*_EXTRAS, "az", "abfs", "abfss", "oss"}


class RemoteStore(Store):
    threads = 8

    def __init__(self, fs: Any, path: str, url: str) -> None:
        self.fs, self.path, self.url = fs, path.rstrip("/"), url.rstrip("/")
        # A bucket has no directories, and asking for one would try to create the bucket.
        self._has_directories = url.split("://")[0] not in _BUCKETS

    @classmethod
    def connect(cls, url: str, options: Mapping[str, Any]) -> "RemoteStore":
        protocol = url.split("://")[0]
        with reporting(f"open {url}"):
            try:
                # A shared instance would answer from listings that it cached for someone else.
                private = {"skip_instance_cache": True, "use_listings_cache": False}
                fs, path = fsspec.core.url_to_fs(url, **{**options, **private})
            except ImportError as error:
                advice = f"Install ckptmgr's extra [{_EXTRAS[protocol]}]." if protocol in _EXTRAS else str(error)
                raise StorageError(f"There is no driver for {protocol}:// URLs. {advice}") from error
        return cls(fs, path, url)

    def __truediv__(self, name: str) -> "RemoteStore":
        return RemoteStore(self.fs, self._path(name), f"{self.url}/{name}")

    def _path(self, name: str) -> str:
        return f"{self.path}/{name}"

    def split(self) -> tuple["RemoteStore", str]:
        parent, _, name = self.path.rpartition("/")
        return RemoteStore(self.fs, parent, self.url.removesuffix(name)), name

    def list(self) -> dict[str, int | None]:
        try:
            entries = self.fs.ls(self.path, detail=True)
        except FileNotFoundError:
            return {}
        return {
            entry["name"].rstrip("/").rpartition("/")[2]: None if entry["type"] == "directory" else entry["size"]
            for entry in entries
            if entry["name"].strip("/") != self.path.strip("/")  # a file, or a directory's marker, lists itself
        }

    def read(self, name: str, start: int = 0, stop: int | None = None, scratch: memoryview | None = None) -> Bytes:
        if stop is not None and stop <= start:
            return b""
        data: bytes = self.fs.cat_file(self._path(name), start=start or None, end=stop)
        return data

    def write(self, name: str, data: Bytes) -> None:
        self.fs.pipe_file(self._path(name), bytes(data))

    def put(self, name: str, data: bytes, *, exclusive: bool = False, durable: bool = True) -> None:
        if not exclusive:
            self.write(name, data)
            return
        try:
            self.fs.pipe_file(self._path(name), data, mode="create")
        except OSError as error:
            # Servers name a conflict in several ways, and a retry can conflict with our own first try.
            try:
                present = self.read(name)
            except FileNotFoundError:
                raise error from None
            if present != data:
                raise FileExistsError(self._path(name)) from error

    def duplicate(self, name: str, source: Store) -> None:
        assert isinstance(source, RemoteStore)
        self.fs.cp_file(source._path(name), self._path(name))

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self.fs.rm_file(self._path(name))

    def create(self) -> None:
        if self._has_directories:
            self.fs.makedirs(self.path, exist_ok=True)

    def discard(self) -> None:
        if self._has_directories:
            with suppress(OSError):
                self.fs.rmdir(self.path)

    def sync(self) -> None:
        """An object is durable once its upload has been acknowledged."""

    def lock(self) -> Callable[[], None]:
        return lambda: None
