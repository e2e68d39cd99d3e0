"""`publish`: from a source to the files of a release, and from there to its destination."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
import torch

from ckptmgr.engine.tensors import DTYPE_NAMES
from ckptmgr.errors import DamagedError, OptionError, UnstorableError, listed
from ckptmgr.interop.resolve import SourceLike, use_source
from ckptmgr.interop.source import Source
from ckptmgr.log import log
from ckptmgr.release import formats, huggingface, local, precision, remote
from ckptmgr.release.bundle import Bundle, provenance_in
from ckptmgr.release.casting import Cast, CastOverflowError
from ckptmgr.release.output import Producer, constant
from ckptmgr.release.request import DEFAULT_SHARD_SIZE, DTypeLike, Files, ReleaseRequest
from ckptmgr.run.checkpoint import Progress
from ckptmgr.run.history import STARTS
from ckptmgr.run.listing import enclosing_checkpoint
from ckptmgr.run.provenance import METADATA, PROVENANCE, Ancestor, Provenance
from ckptmgr.run.records import MANIFEST
from ckptmgr.schema import file_metadata, validate_checkpoint_metadata
from ckptmgr.storage import LocalStore, Location, StorageOptions, Store, reporting

RELEASE = "release"
_RESERVED = (*formats.ENTRIES, PROVENANCE, METADATA, MANIFEST, remote.PENDING)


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
    """Release the best weights of `source`, with nothing of its training state, and return where they went.

    A destination that ends in `.pt`, `.pth` or `.safetensors` is one file, and any other is a directory of
    safetensors. With none, they go to `release/` in the run: as `model.pt` if there is schema v1.0 metadata.
    """
    request = ReleaseRequest.parse(destination, dtype, max_shard_size, metadata, files, storage_options, progress)

    def action(opened: Source) -> str:
        return release(opened, request, [ancestor(opened)])

    return use_source(source, action, which, storage_options=storage_options, allow_pickle=allow_pickle)


def ancestor(source: Source) -> Ancestor:
    summary = source.summary
    metric = {name: value for name, value in summary.metrics.items() if name == summary.monitor}
    return Ancestor(step=summary.step, metric=metric, parent=source.checkpoint.digest if source.checkpoint else None)


def release(source: Source, request: ReleaseRequest, ancestors: list[Ancestor]) -> str:
    """Release the weights of `source`, which are those of one ancestor or the mean of several."""
    draft = _Draft(source, request, ancestors)
    with reporting(f"publish to {draft.target}"):
        _require_apart(draft.target, source, is_file=draft.is_one_file)
        try:
            place = draft.place()
        except CastOverflowError:  # rare enough that the weights are not read beforehand to look for it
            draft.avoid_overflow()
            place = draft.place()
    if spared := draft.cast.spared:
        kept = listed([f"{name} ({DTYPE_NAMES[draft.cast.dtypes[name]]})" for name in spared], 100)
        log.warning("Not cast, as %s cannot hold their values: %s.", str(request.dtype).removeprefix("torch."), kept)
    steps = f"{'the mean of steps' if ancestors[1:] else 'step'} {listed([item.step for item in ancestors])}"
    scores = "".join(f" ({name} {float(value):g})" for name, value in draft.origin.metric.items())
    log.info("Published %s%s to %s", steps if ancestors[0].step else "the weights", scores, place)
    return place.url


class _Draft:
    def __init__(self, source: Source, request: ReleaseRequest, ancestors: list[Ancestor]) -> None:
        self.request, self.weights = request, source.released_weights()
        self.averaged = ancestors if len(ancestors) > 1 else []
        self.origin = Ancestor(step=ancestors[0].step, metric={}, parent=None) if self.averaged else ancestors[0]
        self.metadata = file_metadata(source.tree.get("metadata", {}), request.metadata)
        self.described = source.tree.get("files", {})
        if "schema_version" in self.metadata:
            validate_checkpoint_metadata({**self.metadata, "model": self.weights}, strict=True)

        self.target, self.is_one_file = request.destination or _automatic(source), request.is_one_file
        self.is_pt = request.suffix in (".pt", ".pth")
        unfit = formats.beyond_safetensors(self.weights)
        if request.destination is None:
            self.is_pt = bool("schema_version" in self.metadata or unfit) and not request.max_shard_size
        elif self.is_one_file and (directory := _enclosing_release(self.target)):
            if not self.is_pt:
                raise OptionError(f"{self.target} is part of a release. Publish to its directory, {directory}.")
            self.target, self.is_one_file = directory, False

        if unfit and not self.is_pt:
            raise UnstorableError(f"safetensors cannot hold {listed(unfit)}. Publish to a .pt file instead.")
        followers = None if self.is_pt else huggingface.followers(self.described)
        tensors, self.aliases = formats.untie(self.weights, followers)
        if not tensors:
            raise OptionError(f"{source.location} holds no weights to release.")
        diverged = source.checkpoint is not None and source.checkpoint.diverged
        self._where = source.location
        self._new_cast = partial(Cast, tensors, where=source.location, diverged=diverged, progress=request.progress)
        self._cast_to(request.dtype)

    def _cast_to(self, dtype: torch.dtype | None) -> None:
        manifest = precision.quant_manifest(self.metadata)
        if dtype and manifest:
            self.metadata["quant"] = precision.after_cast(manifest, dtype, self._where)
        self.cast = self._new_cast(dict.fromkeys(precision.to_cast(self.weights, manifest), dtype) if dtype else {})

    def avoid_overflow(self) -> None:
        self.cast.spare_overflowing()
        manifest, spared = precision.quant_manifest(self.metadata), self.cast.spared
        if not manifest or not precision.has_remainder(manifest):
            return
        # LibreYOLO would narrow them on loading, so only a wider remainder can spare them.
        if precision.is_cast_recipe(manifest) or self.request.dtype == torch.float32:
            raise OptionError(f"{self._where} has values in {listed(spared)} that its quant.remainder cannot hold.")
        log.warning("quant.remainder is fp32, and so is every ordinary tensor, since float16 cannot hold them all.")
        self._cast_to(torch.float32)
        self.cast.spared = spared

    def place(self) -> Store:
        target = self.target
        if self.is_one_file:
            (local.place_file if isinstance(target, LocalStore) else remote.place_file)(target, self._one_file())
            return target
        if isinstance(target, LocalStore):
            local.place_directory(target, self._bundle())
        elif self.request.destination:
            remote.place_directory(target, self._bundle())
        else:
            target = remote.place_numbered(*target.split(), self._bundle())
        return target / formats.PT if self.is_pt else target

    def _one_file(self) -> Producer:
        if self.is_pt:
            return partial(formats.write_pt, self.cast, self.weights, self.aliases, self.metadata)
        notes = {METADATA: formats.json_text(self.metadata)} if self.metadata else {}
        return partial(formats.write_safetensors, self.cast, self.cast.tensors, self.aliases | notes)

    def _bundle(self) -> Bundle:
        # A model that is loaded in the narrow dtype would overflow in the tensors that were spared.
        load_as = torch.float32 if self.cast.spared else self.request.dtype
        texts = huggingface.released_files(self.described, load_as)
        if self.is_pt:
            weights = {formats.PT: self._one_file()}
        else:
            limit = self.request.max_shard_size or DEFAULT_SHARD_SIZE
            weights = formats.safetensors_files(self.cast, self.aliases, limit)
            if self.metadata:
                weights = {METADATA: partial(formats.write_json, self.metadata), **weights}
        beside = {name: constant(text.encode()) for name, text in sorted(texts.items())} | self.request.files
        if unfit := [name for name in beside if not _is_free(name)]:
            raise OptionError(f"{listed(unfit)} cannot go beside the weights: a release needs such names for itself.")
        fields = msgspec.structs.asdict(self.origin)
        provenance = Provenance(ckptmgr_release=1, averaged=self.averaged, not_cast=self.cast.spared, **fields)
        return Bundle(beside | weights, provenance)


def _automatic(source: Source) -> Store:
    if source.checkpoint is None:
        raise OptionError(f"{source.location} is not part of a ckptmgr run, so a destination must be named.")
    return source.checkpoint.store.split()[0] / RELEASE


def _enclosing_release(file: Store) -> Store | None:
    """The directory whose provenance lists this file, and would have to change with it."""
    directory, name = file.split()
    with reporting(f"read {directory}"):
        provenance = provenance_in(directory)
    return directory if provenance and name in formats.ENTRIES and name in provenance.files else None


def _is_free(name: str) -> bool:
    return name not in (*_RESERVED, "", ".", "..") and not re.search(r"[/\\\0]|^model-.*\.safetensors$", name)


def _require_apart(target: Store, source: Source, *, is_file: bool) -> None:
    """A source is never changed, and what lies in a checkpoint is pruned with it."""
    resolve = os.path.realpath if isinstance(target, LocalStore) else str
    place, origin = resolve(str(target)), resolve(source.location)
    if origin in (place, *(os.path.join(place, entry) for entry in formats.ENTRIES)):
        raise OptionError(f"{target} is the source itself. Choose another destination.")
    for directory in (target.split()[0], *([] if is_file else [target])):
        with suppress(DamagedError):  # another tool's manifest
            if enclosing_checkpoint(directory):
                raise OptionError(f"{directory} is a checkpoint, and holds nothing else. Choose another destination.")
    if not is_file and STARTS in target.list():
        raise OptionError(f"{target} is a run. Choose a directory inside it, or leave the destination out.")
