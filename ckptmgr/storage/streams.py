"""Writing a file that is too large to hold in memory."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import TYPE_CHECKING, Any, cast

from ckptmgr.storage.local import LocalStore, _directly
from ckptmgr.storage.store import ALIGNMENT, Bytes, Store, aligned_buffer
from ckptmgr.threads import parallel_map

if TYPE_CHECKING:
    from ckptmgr.storage.remote import RemoteStore
    from ckptmgr.storage.s3 import S3Store

Write = Callable[[Bytes], object]
PART_BYTES = 16 << 20
PARTS_AT_ONCE = 8


def new_file(store: Store, name: str) -> AbstractContextManager[Write]:
    """The file is durable at the end of the block. On an object store it appears only then, and not after an error."""
    if isinstance(store, LocalStore):
        return _on_disk(os.path.join(store.url, name))
    if store.url.startswith(("s3://", "s3a://")):
        return _in_parts(cast("S3Store", store), name)
    return _through_driver(cast("RemoteStore", store), name)


@contextmanager
def _on_disk(path: str) -> Iterator[Write]:
    with open(path, "xb", buffering=0) as file:

        def write(data: Bytes) -> None:
            view = memoryview(data)
            aligned = view[: len(view) - len(view) % ALIGNMENT]
            done = _directly(file.fileno(), file.write, aligned) if aligned else 0
            while done < len(view):
                done += file.write(view[done:])

        yield write
        os.fsync(file.fileno())


@contextmanager
def _through_driver(store: "RemoteStore", name: str) -> Iterator[Write]:
    file = store._call("open", store._path(name), "wb")
    try:
        yield file.write
    except BaseException:
        with suppress(Exception):
            file.discard()
        with suppress(AttributeError):
            file.closed = True  # or collecting it would commit what was sent so far
        raise
    file.close()


@contextmanager
def _in_parts(store: "S3Store", name: str) -> Iterator[Write]:
    from ckptmgr.storage.s3_client import call, checksum_algorithm, upload  # s3fs is optional

    target, parts = store._object(name), list[dict[str, Any]]()
    window, filled = aligned_buffer(PARTS_AT_ONCE * PART_BYTES), 0

    def send(start: int) -> dict[str, Any]:
        number, part = len(parts) + 1 + start // PART_BYTES, window[start : min(start + PART_BYTES, filled)]
        reply = upload(store.driver, "upload_part", part, **target, PartNumber=number)
        return {"PartNumber": number, **{key: reply[key] for key in ("ETag", "ChecksumCRC32") if key in reply}}

    def flush() -> None:
        nonlocal filled
        if "UploadId" not in target:
            started = call(store.driver, "create_multipart_upload", **target, **checksum_algorithm(store.driver))
            target["UploadId"] = started["UploadId"]
        parts.extend(parallel_map(send, range(0, filled, PART_BYTES), PARTS_AT_ONCE))
        filled = 0

    def write(data: Bytes) -> None:
        nonlocal filled
        rest = memoryview(data)
        while count := min(len(rest), len(window) - filled):
            window[filled : filled + count], rest = rest[:count], rest[count:]
            filled += count
            if filled == len(window):
                flush()

    try:
        yield write
        if parts or filled > PART_BYTES:
            flush()
            call(store.driver, "complete_multipart_upload", **target, MultipartUpload={"Parts": parts})
        else:
            store.write(name, window[:filled])
    except BaseException:
        if "UploadId" in target:
            with suppress(OSError):
                call(store.driver, "abort_multipart_upload", **target)
        raise
