"""The few storage operations that ckptmgr needs, on a local directory or any fsspec URL."""

import os
from collections.abc import Mapping
from typing import Any

from ckptmgr.errors import StorageError
from ckptmgr.storage.local import LocalStore
from ckptmgr.storage.store import ALIGNMENT, Bytes, Store, Write, aligned_buffer, padded, reporting
lazy from ckptmgr.storage.remote import RemoteStore
lazy from ckptmgr.storage.s3 import S3Store

__all__ = [
    "ALIGNMENT",
    "Bytes",
    "LocalStore",
    "Location",
    "StorageOptions",
    "Store",
    "Write",
    "aligned_buffer",
    "open_store",
    "padded",
    "reporting",
]

Location = str | os.PathLike[str]
StorageOptions = Mapping[str, Any] | None
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}


def open_store(location: Location, storage_options: StorageOptions = None) -> Store:
    """The directory at a path or URL. It need not exist yet."""
    url = os.fspath(location)
    if "://" not in url or url.startswith(("file://", "local://")):
        return LocalStore(os.path.abspath(os.path.expanduser(url.split("://", 1)[-1])))
    protocol = url.split("://")[0]
    with reporting(f"open {url}"):
        try:
            return (S3Store if protocol in ("s3", "s3a") else RemoteStore).connect(url, storage_options or {})
        except ImportError as error:
            extra = _EXTRAS.get(protocol)
            advice = f"Install it with: pip install {extra}fs (ckptmgr's extra [{extra}])" if extra else str(error)
            raise StorageError(f"There is no driver for {protocol}:// URLs. {advice}") from error
