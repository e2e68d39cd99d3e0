"""`average`: a release from the mean weights of several checkpoints."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ckptmgr.engine.lazy import LazyTensor, ReadRequest, Stored, materialize, read_boxes
from ckptmgr.engine.reading import Reader
from ckptmgr.engine.weights import misfits, refuse_misfits
from ckptmgr.errors import NotFoundError, OptionError, listed
from ckptmgr.interop.files.foreign import ForeignDirectory
from ckptmgr.interop.foreign_run import ForeignRun
from ckptmgr.interop.native import open_checkpoint
from ckptmgr.interop.readers import READERS
from ckptmgr.interop.readers.base import Opener
from ckptmgr.interop.resolve import SourceLike, store_of
from ckptmgr.interop.source import Source
from ckptmgr.log import log
from ckptmgr.release.precision import plain_floats, quant_manifest
from ckptmgr.release.publishing import release
from ckptmgr.release.quantized import find_quantized
from ckptmgr.release.request import DTypeLike, Files, ReleaseRequest
from ckptmgr.run import Listing
from ckptmgr.run.checkpoint import Progress, Scratch
from ckptmgr.run.keep import ranked
from ckptmgr.run.listing import find_own
from ckptmgr.storage import Location, StorageOptions, Store


def average(
    run: SourceLike,
    destination: Location | None = None,
    *,
    best: int | None = None,
    last: int | None = None,
    dtype: DTypeLike = None,
    max_shard_size: int | str | None = None,
    metadata: Mapping[str, Any] | None = None,
    files: Files = (),
    storage_options: StorageOptions = None,
    progress: Progress | None = None,
) -> str:
    """Release the mean weights of several checkpoints of a run, and return where they went.

    Give either `best=3`, for the three with the best scores, or `last=3`, for the three newest. The run must have
    kept that many. The other arguments are as in `publish`.
    """
    request = ReleaseRequest(destination, dtype, max_shard_size, metadata, files, storage_options, progress)
    count = last if best is None else best
    if (best is None) == (last is None) or type(count) is not int or count < 1:
        raise OptionError("Give either best or last, as the number of checkpoints to average: 1 or more.")
    store = store_of(run, storage_options)
    sources = _choose(store, count, by_score=best is not None)
    # The first lends what cannot be averaged: counters, scales, metadata.
    lead = sources[0]
    tree = lead.tree.copy()
    tree.pop("ema", None)
    tree.pop("scored", None)
    tree["model"], tree["network"] = _mean_weights(sources, keep_wide=request.dtype is not None), ""
    where = f"The mean of steps {listed([source.summary.step for source in sources])} of {store}"
    return release(Source(where, "average", tree, checkpoint=lead.checkpoint), request, sources)


def _choose(store: Store, count: int, *, by_score: bool) -> list[Source]:
    run = find_own(store) or Opener(READERS).run(ForeignDirectory(store))
    if isinstance(run, ForeignRun):
        if by_score:
            raise OptionError(f"{store} is another trainer's run, which does not score each file. Average the last.")
        return _first(count, [(item.summary.step, item) for item in run.newest_first()], store, by_score=False)
    if not isinstance(run, Listing):
        raise NotFoundError(f"{store} is not a run, so it has no readable checkpoints to average.")
    chosen = run.select("release" if by_score else "last").manifest  # fails if there is none, or the best is gone
    for problem in run.unreadable.values():
        log.warning("%s. Passing over it.", problem)
    usable = run.fallbacks()
    if by_score:
        by_order = {item.order: item for item in usable}
        usable = [by_order[item.order] for item in ranked([item.manifest for item in usable[::-1]], chosen)]
    return list(map(open_checkpoint, _first(count, [(item.step, item) for item in usable], store, by_score=by_score)))


def _first[Item](count: int, preferred: list[tuple[int, Item]], run: Store, *, by_score: bool) -> list[Item]:
    """Each step counts once."""
    by_step: dict[int, Item] = {}
    for step, item in preferred:
        by_step.setdefault(step, item)
    if len(by_step) < count:
        kind, option = ("scored", "keep_best") if by_score else ("usable", "keep_last")
        steps = f" (steps {listed(sorted(by_step))})" if by_step else ""
        raise NotFoundError(
            f"{run} has {len(by_step)} {kind} checkpoints{steps}, too few to average {count}. "
            f"Ask for fewer, or train with {option}={count}."
        )
    return list(by_step.values())[:count]


def _mean_weights(sources: list[Source], *, keep_wide: bool) -> dict[str, Any]:
    """Lazy means. With `keep_wide` they stay in the sum's dtype, so that a later cast is their only rounding."""
    sets = [source.released_weights() for source in sources]
    for source, weights in zip(sources[1:], sets[1:], strict=True):
        refuse_misfits(misfits(weights, sets[0]), source.location, f"weights of step {sources[0].summary.step}")
    # Codes that never changed, as under adapters, need no averaging.
    codes = sorted(find_quantized(sets[0]).codes)
    if packed := [name for name in codes if name.endswith("weight_packed") or _varies([each[name] for each in sets])]:
        raise OptionError(f"{sources[0].location} has packed weights, which cannot be averaged: {listed(packed, 3)}.")
    origin, scratch = _Mean(), Scratch()
    means: dict[tuple[int, ...], LazyTensor] = {}
    result = dict(sets[0])
    plain = set(plain_floats(result, quant_manifest(sources[0].tree.get("metadata", {}))))
    for name, first in sets[0].items():
        if isinstance(first, Stored) and (name in plain or first.dtype.is_complex):
            terms = tuple(weights[name] for weights in sets)
            dtype = _sum_dtype(first.dtype) if keep_wide else first.dtype
            result[name] = means.setdefault(tuple(map(id, terms)), LazyTensor(origin, terms, dtype, tuple(first.shape)))
    for reader in {term.origin for mean in means.values() for term in mean.key if isinstance(term, LazyTensor)}:
        if isinstance(reader, Reader):
            reader.scratch = scratch  # so that memory does not grow with the number of checkpoints
    return result


def _varies(tensors: list[Stored]) -> bool:
    def contents(stored: Stored) -> torch.Tensor:
        tensor: torch.Tensor = materialize(stored)
        return tensor if tensor.is_quantized else tensor.contiguous().reshape(-1).view(torch.uint8)

    first = contents(tensors[0])
    return not all(torch.equal(first, contents(other)) for other in tensors[1:])


def _sum_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


class _Mean:
    """The origin of lazy tensors whose keys are the tensors to average."""

    def read(self, requests: Sequence[ReadRequest]) -> None:
        for dtype in {_sum_dtype(mean.dtype) for mean, _, _ in requests}:
            self._read([request for request in requests if _sum_dtype(request[0].dtype) == dtype], dtype)

    def _read(self, requests: Sequence[ReadRequest], dtype: torch.dtype) -> None:
        volumes = [box.volume for _, box, _ in requests]
        term = torch.empty(sum(volumes), dtype=dtype)
        views = [view.view(box.size) for view, (_, box, _) in zip(term.split(volumes), requests, strict=True)]

        def fetch(position: int) -> torch.Tensor:
            read_boxes((mean.key[position], box, view) for (mean, box, _), view in zip(requests, views, strict=True))
            return term

        count = len(requests[0][0].key)
        first = fetch(0).clone()
        total, unchanged = first.clone(), torch.ones_like(first, dtype=torch.bool)
        for position in range(1, count):
            total += fetch(position)
            unchanged &= term == first
        # What never changed stays exact. The sum would round frozen weights, and overflow on an attention mask.
        torch.where(unchanged, first, total.div_(count), out=term)
        for (_, _, target), view in zip(requests, views, strict=True):
            target.copy_(view)
