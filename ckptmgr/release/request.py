"""The arguments that `publish` and `average` share, checked before anything is read."""

import os
import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from functools import partial
from typing import Any

import torch

from ckptmgr.errors import NotFoundError, OptionError
from ckptmgr.release.formats import file_suffix
from ckptmgr.release.streaming import Producer
from ckptmgr.run.checkpoint import Progress
from ckptmgr.run.provenance import read_through
from ckptmgr.storage import Location, StorageOptions, open_store, reporting

DTypeLike = str | torch.dtype | None
Files = Location | Iterable[Location]
_DTYPES = {
    **dict.fromkeys(("float32", "fp32", "float"), torch.float32),
    **dict.fromkeys(("float16", "fp16", "half"), torch.float16),
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
}


class ReleaseRequest:
    def __init__(
        self,
        destination: Location | None,
        dtype: DTypeLike,
        max_shard_size: int | str | None,
        metadata: Mapping[str, Any] | None,
        files: Files,
        storage_options: StorageOptions,
        progress: Progress | None,
    ) -> None:
        if destination is not None and not (isinstance(destination, str | os.PathLike) and os.fspath(destination)):
            raise OptionError(f"The destination must be a path or URL, not {destination!r}.")
        if metadata is not None and not isinstance(metadata, Mapping):
            raise OptionError(f"metadata must be a dict, not {type(metadata).__name__}.")
        self.destination = target = None if destination is None else open_store(destination, storage_options)
        self.suffix = file_suffix(target.url) if target else ""
        """Of a destination that is one file, and otherwise empty."""
        self.dtype = None if dtype is None else _parse_dtype(dtype)
        self.max_shard_size = None if max_shard_size is None else _parse_size(max_shard_size)
        self.metadata, self.progress = metadata or {}, progress
        self.files = _find_files([files] if isinstance(files, str | os.PathLike) else files or (), storage_options)
        if target and os.path.splitext(target.url)[1].lower() == ".ckpt":
            raise OptionError("A .ckpt file is a Lightning checkpoint, which convert writes. Publish to a .pt file.")
        if self.suffix and (self.files or self.max_shard_size):
            raise OptionError(f"files and max_shard_size need a directory, and {target} is one file.")


def _parse_dtype(dtype: object) -> torch.dtype:
    name = str(dtype).strip().lower().removeprefix("torch.")
    if name not in _DTYPES:
        raise OptionError(f"dtype must be 'float32', 'float16' or 'bfloat16', not {dtype!r}.")
    return _DTYPES[name]


def _parse_size(size: object) -> int:
    """As on the Hugging Face Hub, a GB is decimal."""
    match = re.fullmatch(r"(\d{1,20}(?:\.\d{1,20})?) *(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if match:
        power = " kmgt".index(match[2] or " ")
        if count := int(Decimal(match[1]) * (1024 if match[3] else 1000) ** power):
            return count
    raise OptionError(f"max_shard_size must be a number of bytes, or a size such as '5GB' or '500MiB', not {size!r}.")


def _find_files(locations: Iterable[Location], storage_options: StorageOptions) -> dict[str, Producer]:
    """A directory stands for the files in it, but the hidden ones."""
    found: dict[str, Producer] = {}
    for location in locations:
        store = open_store(location, storage_options)
        parent, own_name = store.split()
        with reporting(f"read {store}"):
            beside = parent.list()
            if own_name not in beside:
                raise NotFoundError(f"{store}, which is to go beside the release, does not exist.")
            if beside[own_name] is None:
                directory, sizes = store, {name: size for name, size in store.list().items() if name[0] != "."}
            else:
                directory, sizes = parent, {own_name: beside[own_name]}
        for name, size in sizes.items():
            if size is None:
                raise OptionError(f"{directory / name} is a directory within a directory. Name the files instead.")
            if name in found:
                raise OptionError(f"Two of the files are called {name}, and a release holds them side by side.")
            found[name] = partial(read_through, directory, name, size)
    return dict(sorted(found.items()))
