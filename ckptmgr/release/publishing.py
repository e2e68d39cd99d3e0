"""`publish`: from a source to the files of a release, and from there to its destination."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from ckptmgr.engine.tensors import DTYPE_NAMES
from ckptmgr.errors import DamagedError, OptionError, listed
from ckptmgr.interop.resolve import SourceLike, use_source
from ckptmgr.interop.source import Source
from ckptmgr.log import log
from ckptmgr.release import formats
from ckptmgr.release.casting import CastOverflowError
from ckptmgr.release.draft import Draft
from ckptmgr.release.formats.base import ReleaseFormat
from ckptmgr.release.placing import place_directory, place_file
from ckptmgr.release.placing.bundle import Bundle
from ckptmgr.release.placing.remote import PENDING
from ckptmgr.release.request import DTypeLike, Files, ReleaseRequest
from ckptmgr.release.streaming import Producer, constant
from ckptmgr.run.checkpoint import Progress
from ckptmgr.run.history import STARTS
from ckptmgr.run.listing import enclosing_checkpoint
from ckptmgr.run.provenance import METADATA, PROVENANCE, Ancestor, Provenance, find_provenance
from ckptmgr.run.records import MANIFEST
from ckptmgr.storage import LocalStore, Location, StorageOptions, Store, reporting

RELEASE = "release"
_RESERVED = (PROVENANCE, METADATA, MANIFEST, PENDING, "", ".", "..")
_SEPARATOR = re.compile(r"[/\\\0]")


def publish(
    source: SourceLike,
    destination: Location | None = None,
    *,
    which: str | int = "release",
    dtype: DTypeLike = None,
    max_shard_size: int | str | None = None,
    metadata: Mapping[str, Any] | None = None,
    files: Files = (),
    storage_options: StorageOptions = None,
    allow_pickle: bool = False,
    progress: Progress | None = None,
) -> str:
    """Write the best weights of `source`, without training state, and return where they went.

    Args:
        source: A run, a checkpoint, a release, or another tool's file or directory, as a path or URL.
        destination: One file if it ends in `.pt`, `.pth` or `.safetensors`, and otherwise a directory of safetensors.
            By default `release/` in the run, which holds `model.pt` if there is schema v1.0 metadata.
        which: From a run: `"best"`, `"last"` or a step. By default the best, or the last of a run without scores.
        dtype: Cast to `"float16"`, `"bfloat16"` or `"float32"`. A tensor that would overflow keeps its dtype.
        max_shard_size: Of each file in a directory, such as `"2GB"`. By default 5 GB.
        metadata: Laid over the source's own.
        files: Files, or directories of files, to copy beside the weights.
        storage_options: Options for fsspec, such as credentials.
        allow_pickle: Let the source run code as it loads. Only for files that you trust.
        progress: Called with the number of bytes just written.
    """
    request = ReleaseRequest(destination, dtype, max_shard_size, metadata, files, storage_options, progress)
    action = partial(release, request=request)
    return use_source(source, action, which, storage_options=storage_options, allow_pickle=allow_pickle)


def _ancestor(source: Source) -> Ancestor:
    summary = source.summary
    metric = {name: value for name, value in summary.metrics.items() if name == summary.monitor}
    return Ancestor(step=summary.step, metric=metric, parent=source.checkpoint.digest if source.checkpoint else None)


def release(source: Source, request: ReleaseRequest, mean_of: Sequence[Source] = ()) -> str:
    """Release the weights of `source`, which are its own or the mean of those of `mean_of`."""
    draft = Draft(source, request)
    chosen = formats.format_for(draft)
    target, is_file = _target(draft, chosen)
    chosen.prepare(draft)
    ancestors = [_ancestor(item) for item in mean_of or [source]]
    averaged = ancestors if ancestors[1:] else []
    origin = Ancestor(step=ancestors[0].step, metric={}, parent=None) if averaged else ancestors[0]

    def write() -> Store:
        if is_file:
            place_file(target, chosen.file(draft))
            return target
        fields = msgspec.structs.asdict(origin)
        provenance = Provenance(ckptmgr_release=1, averaged=averaged, not_cast=draft.cast.spared, **fields)
        bundle = Bundle(_beside(draft) | chosen.files(draft), provenance, chosen.entries)
        directory = place_directory(target, bundle, may_number=request.destination is None)
        return directory / bundle.entry if chosen.stands_alone else directory

    with reporting(f"publish to {target}"):
        _require_apart(target, source, is_file=is_file)
        try:
            place = write()
        except CastOverflowError:  # rare enough that the weights are not read beforehand to look for it
            draft.avoid_overflow()
            place = write()
    if spared := draft.cast.spared:
        kept = listed([f"{name} ({DTYPE_NAMES[draft.cast.dtypes[name]]})" for name in spared], 100)
        log.warning("Not cast, as %s cannot hold their values: %s.", str(request.dtype).removeprefix("torch."), kept)
    steps = f"{'the mean of steps' if averaged else 'step'} {listed([item.step for item in ancestors])}"
    scores = "".join(f" ({name} {float(value):g})" for name, value in origin.metric.items())
    log.info("Published %s%s to %s", steps if ancestors[0].step else "the weights", scores, place)
    return place.url


def _target(draft: Draft, chosen: ReleaseFormat) -> tuple[Store, bool]:
    """Where the release goes, and whether that is one file."""
    source, target = draft.source, draft.request.destination
    if target is None:
        if source.checkpoint is None:
            raise OptionError(f"{source.location} is not part of a ckptmgr run, so a destination must be named.")
        return source.checkpoint.store.split()[0] / RELEASE, False
    if not draft.request.suffix:
        return target, False
    directory, name = target.split()
    with reporting(f"read {directory}"):
        provenance = find_provenance(directory)
    if not (provenance and name in formats.entries() and name in provenance.files):
        return target, True
    # The directory's provenance lists this file, and has to change with it.
    if not chosen.stands_alone:
        raise OptionError(f"{target} is part of a release. Publish to its directory, {directory}.")
    return directory, False


def _beside(draft: Draft) -> dict[str, Producer]:
    """The files that go beside the weights: what the formats described, and then the user's."""
    texts = draft.described
    for each in formats.FORMATS:
        texts = each.revise(texts, draft)
    files = {name: constant(text.encode()) for name, text in sorted(texts.items())} | draft.request.files
    if unfit := [name for name in files if name in _RESERVED or formats.holds_weights(name) or _SEPARATOR.search(name)]:
        raise OptionError(f"{listed(unfit)} cannot go beside the weights: a release needs such names for itself.")
    return files


def _require_apart(target: Store, source: Source, *, is_file: bool) -> None:
    """A source is never changed, and what lies in a checkpoint is pruned with it."""
    resolve = os.path.realpath if isinstance(target, LocalStore) else str
    place, origin = resolve(str(target)), resolve(source.location)
    if origin in (place, *(os.path.join(place, entry) for entry in formats.entries())):
        raise OptionError(f"{target} is the source itself. Choose another destination.")
    for directory in (target.split()[0], *([] if is_file else [target])):
        with suppress(DamagedError):  # another tool's manifest
            if enclosing_checkpoint(directory):
                raise OptionError(f"{directory} is a checkpoint, and holds nothing else. Choose another destination.")
    if not is_file and STARTS in target.list():
        raise OptionError(f"{target} is a run. Choose a directory inside it, or leave the destination out.")
