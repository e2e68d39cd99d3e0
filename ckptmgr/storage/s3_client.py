"""Single S3 requests, through s3fs's client: without copies of the data, retried a few times, and never hanging."""

import asyncio
import base64
import os
import random
import time
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from functools import cache, partial
from typing import Any, cast

import botocore.exceptions
import fsspec.asyn
import s3fs
from fsspec.utils import tokenize

from ckptmgr.storage.remote import PRIVATE, Driver
from ckptmgr.storage.store import Bytes
from ckptmgr.threads import spawn

PAUSES = (0.1, 0.2, 0.4, 0.8, 1.6, 2.0, 2.0)
"""The longest wait before each further try, in seconds."""
_STALLS = 3
_PIECE = 256 << 10
_STREAM_FROM = 1 << 20  # a stream first asks the server for leave, which costs a round trip
_CONFIG = {
    "max_pool_connections": 64,
    "read_timeout": 20,
    # The retries of botocore and s3fs multiply, to half an hour for one stalled read. `_request` has the only ones.
    "retries": {"total_max_attempts": 1},
    "response_checksum_validation": "when_required",  # readers check their own
}
_BROKEN = (botocore.exceptions.ConnectionError, botocore.exceptions.IncompleteReadError, ConnectionError)
_STALLED = (TimeoutError, botocore.exceptions.ConnectTimeoutError)
_TRANSIENT = {
    "RequestTimeout",
    "IncompleteBody",
    "BadDigest",
    "XAmzContentChecksumMismatch",
    "ConditionalRequestConflict",
}
_BAD_KEYS = {"ExpiredToken", "InvalidToken", "InvalidAccessKeyId", "SignatureDoesNotMatch", "TokenRefreshRequired"}
_jitter = random.SystemRandom()  # the shared generator belongs to training
_drivers: dict[str, Driver] = {}


class RefusedError(OSError):
    """The server answered with an error."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(f"{message.rstrip('.')} ({code}, HTTP {status})")
        self.status, self.code = status, code
        self.is_transient = status in (408, 429) or (status >= 500 and status != 501) or code in _TRANSIENT

    def __reduce__(self) -> tuple[Any, ...]:
        return OSError, self.args


def s3_driver(options: Mapping[str, Any]) -> Driver:
    """One for each set of settings, because a new client takes longer than a small checkpoint."""
    environment = sorted(item for item in os.environ.items() if item[0].startswith("AWS_"))
    key = tokenize(options, environment, fsspec.config.conf.get("s3"))
    return _drivers.setdefault(key, Driver("s3", partial(_connect, dict(options))))


def _connect(options: Mapping[str, Any]) -> Any:
    fs = s3fs.S3FileSystem(**{**options, **PRIVATE, "loop": _own_loop(os.getpid())})
    # SHA-256 of each body would run on the one thread that serves all transfers. A signed CRC-32 takes its place.
    signing = {"payload_signing_enabled": False, **fs.config_kwargs.get("s3", {})}
    fs.config_kwargs, fs.retries = {**_CONFIG, **fs.config_kwargs, "s3": signing}, 1
    return fs


class _Loop(asyncio.SelectorEventLoop):
    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> Any:  # type: ignore[override]
        """Host names are looked up in a pool, which refuses work once the main thread ends. A save may outlive it."""

        async def at_once() -> Any:
            return func(*args)

        try:
            return super().run_in_executor(executor, func, *args)
        except RuntimeError:
            return self.create_task(at_once())


@cache
def _own_loop(process: int) -> _Loop:
    """Not fsspec's shared one, which may be busy fetching the training data."""
    loop = _Loop()
    spawn(loop.run_forever)
    return loop


def call(driver: Driver, method: str, **parameters: Any) -> dict[str, Any]:
    return cast(dict[str, Any], _request(driver, lambda fs: fs._call_s3(method, **parameters)))


def download(driver: Driver, scratch: memoryview | None, **parameters: Any) -> memoryview:
    async def attempt(fs: Any) -> memoryview:
        reply = await fs._call_s3("get_object", **parameters)
        body, done = reply["Body"], 0
        try:
            size = require_genuine(reply, "ETag", "ContentRange", "LastModified")["ContentLength"]
            target = scratch if scratch is not None and size <= len(scratch) else memoryview(bytearray(size))
            while piece := await body.read(_PIECE):
                target[done : done + len(piece)] = piece
                done += len(piece)
        finally:
            body.close()
        return target[:done]

    return _request(driver, attempt)


def upload(driver: Driver, method: str, data: Bytes, **parameters: Any) -> dict[str, Any]:
    if algorithm := checksum_algorithm(driver):
        parameters |= {**algorithm, "ChecksumCRC32": base64.b64encode(zlib.crc32(data).to_bytes(4)).decode()}

    async def attempt(fs: Any) -> dict[str, Any]:
        # The HTTP client starts its clock once a body has gone, so it would wait for ever on a server that takes none.
        stream, patience = _Stream(memoryview(data)), fs.config_kwargs["read_timeout"] or float("inf")
        body = stream if len(data) >= _STREAM_FROM else bytearray(data)
        sending = asyncio.ensure_future(fs._call_s3(method, Body=body, **parameters))
        while not sending.done():
            if (left := stream.moved + patience - time.monotonic()) <= 0:
                sending.cancel()
                raise TimeoutError
            await asyncio.wait([sending], timeout=left)
        return require_genuine(sending.result(), "ETag")

    return _request(driver, attempt)


def checksum_algorithm(driver: Driver) -> dict[str, str]:
    """What the server is to check uploads by: nothing, if the user has turned that off for a server that cannot."""
    config = _request(driver, lambda fs: fs.set_session()).meta.config
    return {"ChecksumAlgorithm": "CRC32"} if config.request_checksum_calculation == "when_supported" else {}


def require_genuine(reply: dict[str, Any], *fields: str) -> dict[str, Any]:
    """A gateway's own web page must not pass for an empty run, a damaged file or a finished upload."""
    if reply.keys().isdisjoint(fields):
        raise ConnectionError("The reply did not come from an S3 server")
    return reply


def _request[Result](driver: Driver, attempt: Callable[[Any], Awaitable[Result]]) -> Result:
    pauses, stalls = iter(PAUSES), 0
    while True:
        fs = driver.fs
        try:
            return cast(Result, fsspec.asyn.sync(fs.loop, attempt, fs))
        except Exception as error:
            failure = _translate(error)
            stalls += isinstance(failure, TimeoutError)
            transient = isinstance(failure, ConnectionError | TimeoutError)
            if isinstance(failure, RefusedError):
                transient = failure.is_transient
                if failure.code in _BAD_KEYS:  # they may have been renewed on disk by the time of the next call
                    driver.reset()
            if not transient or stalls == _STALLS or (pause := next(pauses, None)) is None:
                raise failure from error
        time.sleep(pause * _jitter.uniform(0.5, 1))


def _translate(error: Exception) -> OSError:
    """`FileNotFoundError` only on the server's word: s3fs also raises it for a missing bucket or token file."""
    if isinstance(error.__cause__, botocore.exceptions.ClientError):
        reply = error.__cause__.response
        code, message = reply["Error"].get("Code") or "", reply["Error"].get("Message") or ""
        if code == "NoSuchKey":
            return FileNotFoundError(message)
        return RefusedError(reply["ResponseMetadata"]["HTTPStatusCode"], code, message)
    if isinstance(error, _STALLED):
        return TimeoutError("The server stopped answering")
    broken = isinstance(error, (*_BROKEN, *s3fs.core.S3_RETRYABLE_ERRORS))
    return (ConnectionError if broken else OSError)(str(error) or type(error).__name__)


class _Stream:
    """A request body that is sent straight from the caller's buffer. botocore wants a file, and aiohttp iterates."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._position = data, 0
        self.moved = time.monotonic()

    def __len__(self) -> int:
        return len(self._data)

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, len(self._data))[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        return bytes(self._take(len(self._data) if size < 0 else size))

    async def __aiter__(self) -> AsyncIterator[memoryview]:
        while piece := self._take(_PIECE):
            yield piece

    def _take(self, size: int) -> memoryview:
        piece = self._data[self._position : self._position + size]
        self._position += len(piece)
        self.moved = time.monotonic()
        return piece
