"""S3 objects that are too large for one request. Each appears whole or not at all."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from queue import LifoQueue
from typing import Any

from ckptmgr.storage.remote import Driver
from ckptmgr.storage.s3_client import call, checksum_algorithm, upload
from ckptmgr.storage.store import Bytes, aligned_buffer
from ckptmgr.threads import parallel_map, spawn

PART_BYTES = 32 << 20
COPY_BYTES = 512 << 20
_WINDOW = 8
Address = dict[str, str]


@contextmanager
def _multipart(driver: Driver, target: Address, **settings: str) -> Iterator[tuple[Address, dict[int, Any]]]:
    """Yields the upload's address, and a dict for the server's reply to each part."""
    address = {**target, "UploadId": call(driver, "create_multipart_upload", **target, **settings)["UploadId"]}
    replies: dict[int, Any] = {}
    try:
        yield address, replies
        parts = [
            {"PartNumber": number, **{key: reply[key] for key in reply if key.startswith(("ETag", "Checksum"))}}
            for number, reply in sorted(replies.items())
        ]
        call(driver, "complete_multipart_upload", **address, MultipartUpload={"Parts": parts})
    except BaseException:
        with suppress(OSError):
            call(driver, "abort_multipart_upload", **address)
        raise


def copy(driver: Driver, source: Address, target: Address, size: int) -> None:
    with _multipart(driver, target) as (address, replies):

        def copy_part(start: int) -> None:
            number, span = start // COPY_BYTES + 1, f"bytes={start}-{min(start + COPY_BYTES, size) - 1}"
            reply = call(
                driver, "upload_part_copy", **address, PartNumber=number, CopySource=source, CopySourceRange=span
            )
            replies[number] = reply["CopyPartResult"]

        parallel_map(copy_part, range(0, size, COPY_BYTES), _WINDOW)


class Parts:
    """Fills one buffer while the others are on their way. A file that fits the first goes in a single request."""

    def __init__(self, driver: Driver, target: Address, cleanup: ExitStack) -> None:
        """Leaving `cleanup` completes the upload or, with an error, aborts it."""
        self._driver, self._address, self._cleanup = driver, target, cleanup
        self._free: LifoQueue[memoryview] = LifoQueue()
        for _ in range(_WINDOW):
            self._free.put(aligned_buffer(PART_BYTES))
        self._buffer, self._filled = self._free.get(), 0
        self._threads: list[threading.Thread] = []
        self._errors: list[BaseException] = []

    def write(self, data: Bytes) -> None:
        rest = memoryview(data)
        while rest:
            if self._filled == PART_BYTES:
                self._send()
                self._buffer, self._filled = self._free.get(), 0
                self._raise()
            piece = rest[: min(PART_BYTES - self._filled, 1 << 20)]  # short, since the copy holds the GIL
            self._buffer[self._filled : self._filled + len(piece)] = piece
            self._filled, rest = self._filled + len(piece), rest[len(piece) :]

    def finish(self) -> None:
        if not self._threads:
            upload(self._driver, "put_object", self._buffer[: self._filled], **self._address)
            return
        self._send()
        self._join()
        self._raise()

    def _send(self) -> None:
        if not self._threads:
            begun = _multipart(self._driver, self._address, **checksum_algorithm(self._driver))
            self._address, self._replies = self._cleanup.enter_context(begun)
            self._cleanup.callback(self._join)  # a part that arrived after the abort would stay on the server
        self._threads.append(spawn(partial(self._upload, len(self._threads) + 1, self._buffer, self._filled)))

    def _upload(self, number: int, buffer: memoryview, size: int) -> None:
        try:
            self._replies[number] = upload(
                self._driver, "upload_part", buffer[:size], **self._address, PartNumber=number
            )
        except BaseException as error:
            self._errors.append(error)
        self._free.put(buffer)

    def _join(self) -> None:
        for thread in self._threads:
            thread.join()

    def _raise(self) -> None:
        if self._errors:
            raise self._errors[0]
