"""A prefix in an S3 bucket. s3fs supplies the configured client, and each operation is a request on a literal key."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from ckptmgr.errors import OptionError
from ckptmgr.storage import s3_parts
from ckptmgr.storage.remote import RemoteStore
from ckptmgr.storage.s3_client import RefusedError, call, download, require_genuine, s3_driver, upload
from ckptmgr.storage.store import Bytes, Store, Write


class S3Store(RemoteStore):
    @classmethod
    def connect(cls, url: str, options: Mapping[str, Any]) -> S3Store:
        protocol, _, path = url.partition("://")
        path = path.strip("/")
        if "@" in path.partition("/")[0] or (":" in path.partition("/")[0] and not path.startswith("arn:")):
            raise OptionError(
                f"An {protocol}:// URL starts with the bucket's name. Give keys and the endpoint in the environment"
                " or in storage_options."
            )
        if not path:
            raise OptionError(f"{url} names no bucket.")
        return cls(s3_driver(options), path, f"{protocol}://{path}")

    def _object(self, name: str) -> dict[str, str]:
        bucket = self.driver.fs.split_path(self.path)[0]  # an access point's name has a slash of its own
        return {"Bucket": bucket, "Key": self._path(name)[len(bucket) + 1 :]}

    def list(self) -> dict[str, int | None]:
        if not self.path:
            return {}
        bucket, prefix = self._object("").values()
        found: dict[str, int | None] = {}
        further: dict[str, str] = {}
        while True:
            page = call(self.driver, "list_objects_v2", Bucket=bucket, Prefix=prefix, Delimiter="/", **further)
            require_genuine(page, "Name", "IsTruncated")
            found |= {item["Key"][len(prefix) :]: item["Size"] for item in page.get("Contents", ())}
            found |= {item["Prefix"][len(prefix) : -1]: None for item in page.get("CommonPrefixes", ())}
            if not page.get("IsTruncated"):
                found.pop("", None)  # the marker that a web console makes for a folder
                return found
            further = {"ContinuationToken": page["NextContinuationToken"]}

    def size(self, name: str) -> int | None:
        if not self.path:
            return None
        try:
            return int(call(self.driver, "head_object", **self._object(name))["ContentLength"])
        except OSError as error:
            if isinstance(error, FileNotFoundError) or (isinstance(error, RefusedError) and error.status == 404):
                return None
            raise

    def read(self, name: str, start: int = 0, stop: int | None = None, scratch: memoryview | None = None) -> Bytes:
        if stop is not None and stop <= start:
            return b""
        if not self.path:
            raise FileNotFoundError(name)
        span = {"Range": f"bytes={start}-{'' if stop is None else stop - 1}"} if start or stop else {}
        try:
            return download(self.driver, scratch, **self._object(name), **span)
        except RefusedError as error:
            if error.status == 416:  # the range starts past the end
                return b""
            raise

    def write(self, name: str, data: Bytes) -> None:
        if len(data) < 2 * s3_parts.PART_BYTES:
            upload(self.driver, "put_object", data, **self._object(name))
        else:
            with self.stream(name) as write:
                write(data)

    @contextmanager
    def stream(self, name: str) -> Iterator[Write]:
        with ExitStack() as cleanup:
            parts = s3_parts.Parts(self.driver, self._object(name), cleanup)
            yield parts.write
            parts.finish()

    def _write_new(self, name: str, data: bytes) -> None:
        try:
            upload(self.driver, "put_object", data, **self._object(name), IfNoneMatch="*")
        except RefusedError as error:
            if error.status != 501:  # a server without conditional writes
                raise
            if name in self.list():
                raise FileExistsError(self._path(name)) from None
            self.write(name, data)

    def duplicate(self, name: str, source: Store) -> None:
        assert isinstance(source, S3Store)
        try:
            call(self.driver, "copy_object", **self._object(name), CopySource=source._object(name))
        except RefusedError as error:
            if error.code not in ("InvalidRequest", "EntityTooLarge") or not (size := source.list().get(name)):
                raise
            s3_parts.copy(self.driver, source._object(name), self._object(name), size)  # one request takes 5 GiB

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            call(self.driver, "delete_object", **self._object(name))
