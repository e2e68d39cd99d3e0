"""`convert`: a whole training state, from any source into a new run, a LibreYOLO file or a Lightning checkpoint."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch

from ckptmgr.engine.lazy import materialize
from ckptmgr.errors import InUseError, OptionError
from ckptmgr.interop.exporting import libreyolo_file, lightning_file
from ckptmgr.interop.importing import stage_source
from ckptmgr.interop.resolve import SourceLike, use_source
from ckptmgr.interop.source import Source
from ckptmgr.log import log
from ckptmgr.release.placing import place_file
from ckptmgr.run import Listing
from ckptmgr.run.history import STARTS
from ckptmgr.run.listing import file_size
from ckptmgr.run.records import FILES, MANIFEST
from ckptmgr.run.writer import RunWriter
from ckptmgr.schema import file_metadata
from ckptmgr.storage import Location, StorageOptions, Store, open_store, reporting
from ckptmgr.storage.local import LOCK

_LAYOUTS = {".pt": libreyolo_file, ".pth": libreyolo_file, ".ckpt": lightning_file}


def convert(
    source: SourceLike,
    destination: Location,
    *,
    which: str | int = "last",
    metadata: Mapping[str, Any] | None = None,
    storage_options: StorageOptions = None,
    allow_pickle: bool = False,
) -> str:
    """Write a whole training state in another format, and return where it went.

    The destination must not exist yet. One that ends in `.pt` becomes a LibreYOLO training file, one in `.ckpt` a
    Lightning checkpoint, and any other a run. `metadata` is laid over the source's own. The rest is as in `load`.
    """
    target = open_store(destination, storage_options)
    directory, name = target.split()
    layout = next((layout for suffix, layout in _LAYOUTS.items() if name.lower().endswith(suffix)), None)
    if name.lower().endswith(".safetensors"):
        raise OptionError(f"{target} could hold only weights. That is a release: use publish.")

    def write(opened: Source) -> None:
        opened = _with_metadata(opened, metadata) if metadata is not None else opened
        if layout is None:
            _start_run(opened, target)
        else:
            contents = layout(opened)
            place_file(target, lambda sink: torch.save(contents, SimpleNamespace(write=sink, flush=lambda: None)))
        log.info("Converted %s, at step %d, to %s", opened.location, opened.summary.step, target)

    with reporting(f"convert to {target}"):
        if file_size(target) is not None or (_is_used(target) if layout is None else target.list()):
            raise InUseError(f"{target} exists already, and convert replaces nothing. Choose another destination.")
        if MANIFEST in (names := directory.list()) and FILES in names:
            raise OptionError(f"{directory} is a checkpoint, and holds nothing else. Choose another destination.")
        use_source(source, write, which, storage_options=storage_options, allow_pickle=allow_pickle)
    return target.url


def _with_metadata(source: Source, metadata: Mapping[str, Any]) -> Source:
    def open_best() -> Source | None:
        holder = source.open_best()
        return changed if holder is source else holder and _with_metadata(holder, metadata)

    tree = source.tree.copy()
    tree["metadata"] = file_metadata(tree.get("metadata", {}), metadata)
    changed = Source(source.location, source.kind, tree, source.summary, source.resumable, None, open_best)
    return changed


def _is_used(run: Store) -> bool:
    """What a conversion that was cut short has left does not count."""
    return bool(run.list().keys() - {STARTS, LOCK, *Listing.read(run).unfinished})


def _start_run(source: Source, target: Store) -> None:
    if source.checkpoint is None:  # damage shows on reading, and should leave no empty run behind
        source.tree = materialize(source.tree)
    writer = RunWriter(target)
    try:
        listing = Listing.read(target)
        if listing.checkpoints:
            raise InUseError(f"{target} has just been written by someone else. Choose another destination.")
        writer.begin(writer.next_start(listing, None))
        for checkpoint in stage_source(source, writer):
            writer.commit(checkpoint.manifest)
    finally:
        writer.unlock()
