"""An fsspec file system, as each process needs its own."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ckptmgr.errors import StorageError

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
PRIVATE = {"skip_instance_cache": True, "use_listings_cache": False}
"""A shared instance would answer from listings that it cached for someone else."""


class Driver:
    """Connects on first use, and again in a forked or spawned process, where the parent's connections are no use."""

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


@contextmanager
def needing_driver(protocol: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        extra = _EXTRAS.get(protocol)
        advice = f"Install it with: pip install {extra}fs (ckptmgr's extra [{extra}])" if extra else str(error)
        raise StorageError(f"There is no driver for {protocol}:// URLs. {advice}") from error
