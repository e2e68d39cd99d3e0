"""What `ckpt_path="last"` means before the callback has a run of its own."""

import os
import re
from typing import Any

import fsspec

from ckptmgr.run import Listing
from ckptmgr.storage import StorageOptions, Store, open_store, reporting

_LAST = re.compile(r"last(-v\d+)?\.ckpt")


def default_directory(trainer: Any, options: StorageOptions) -> Store:
    return open_store(f"{os.fspath(trainer.default_root_dir).rstrip('/')}/checkpoints", options)


def newest_run(directory: Store) -> str | None:
    with reporting(f"list {directory}"):
        runs = [Listing.read(directory / name) for name, size in directory.list().items() if size is None]
    times = {run.store.url: run.current[-1].manifest.created for run in runs if run.current}
    return max(times, key=times.__getitem__, default=None)


def stock_directory(trainer: Any, options: StorageOptions) -> Store:
    """Where a `ModelCheckpoint` without `dirpath` keeps its files."""
    if not trainer.loggers:
        return default_directory(trainer, options)
    logger = trainer.loggers[0]
    version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
    return open_store(f"{logger.save_dir or trainer.default_root_dir}/{logger.name}/{version}/checkpoints", options)


def last_file(directory: Store, options: StorageOptions) -> str | None:
    """The newest that a `ModelCheckpoint` has left, unless the directory holds a run."""
    with reporting(f"list {directory}"):
        paths = [(directory / name).url for name, size in directory.list().items() if size and _LAST.fullmatch(name)]
        if not paths or Listing.read(directory).checkpoints:
            return None
        if len(paths) == 1:
            return paths[0]
        files, _ = fsspec.url_to_fs(directory.url, **(options or {}) if "://" in directory.url else {})
        return max(paths, key=files.modified)
