"""`average`: a release from the mean weights of several checkpoints."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from ckptmgr.engine import lazy
from ckptmgr.engine.lazy import LazyTensor, read_boxes
from ckptmgr.engine.reading import Reader
from ckptmgr.engine.weights import misfits, refuse_misfits
from ckptmgr.errors import NotFoundError, OptionError, listed
from ckptmgr.interop.native import open_checkpoint
from ckptmgr.interop.resolve import SourceLike
from ckptmgr.interop.source import Source
from ckptmgr.release.casting import is_plain_float
from ckptmgr.release.publishing import ancestor, release
from ckptmgr.release.request import DTypeLike, Files, Request
from ckptmgr.run import Checkpoint, Listing, Run
from ckptmgr.run.checkpoint import Progress, Scratch
from ckptmgr.storage import Location, StorageOptions, open_store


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
    """Release the mean weights of a run's `best` or `last` so many checkpoints. The rest is as in `publish`."""
    request = Request.parse(destination, dtype, max_shard_size, metadata, files, storage_options, progress)
    count = last if best is None else best
    if (best is None) == (last is None) or type(count) is not int or count < 1:
        raise OptionError("Give either best or last, as the number of checkpoints to average: 1 or more.")
    listing = Listing.read(run.store if isinstance(run, Run | Checkpoint) else open_store(run, storage_options))
    sources = [open_checkpoint(item) for item in _choose(listing, count, by_score=best is not None)]
    # The first lends what cannot be averaged: counters, scales, metadata.
    lead = sources[0]
    tree = lead.tree.copy()
    tree.pop("ema", None)
    tree["model"], tree["network"] = _mean_weights(sources, widen=request.dtype is not None), ""
    where = f"The mean of steps {listed([source.standing.step for source in sources])} of {listing.store}"
    return release(replace(lead, location=where, tree=tree), request, [ancestor(source) for source in sources])


def _choose(listing: Listing, count: int, *, by_score: bool) -> list[Checkpoint]:
    """Best or newest first, each step once, and none that has diverged or was set aside."""
    first = listing.select("release" if by_score and listing.current and listing.best else "last")
    usable = [item for item in reversed(listing.current) if not item.diverged]
    if by_score:
        monitor, sign = first.manifest.monitor or "", -1 if first.manifest.mode == "max" else 1
        scored = [item for item in usable if math.isfinite(item.metrics.get(monitor, math.nan))]
        usable = sorted(scored, key=lambda item: (sign * item.metrics[monitor], item.order))
    by_step: dict[int, Checkpoint] = {}
    for item in usable:
        by_step.setdefault(item.step, item)
    if len(by_step) < count:
        kind, option = ("scored", "keep_best") if by_score else ("usable", "keep_last")
        steps = f" (steps {listed(sorted(by_step))})" if by_step else ""
        raise NotFoundError(
            f"{listing.store} has {len(by_step)} {kind} checkpoints{steps}, too few to average {count}. "
            f"Ask for fewer, or train with {option}={count}."
        )
    return list(by_step.values())[:count]


def _mean_weights(sources: list[Source], *, widen: bool) -> dict[str, Any]:
    """Lazy means. With `widen` they stay in the dtype of the sum, so that a later cast is their only rounding."""
    sets = [source.released_weights() for source in sources]
    for source, weights in zip(sources[1:], sets[1:], strict=True):
        refuse_misfits(misfits(weights, sets[0]), source.location, f"weights of step {sources[0].standing.step}")
    if packed := [name for name in sets[0] if name.endswith("weight_packed")]:
        raise OptionError(f"{sources[0].location} has packed weights, which cannot be averaged: {listed(packed, 3)}.")
    origin, scratch = _Mean(), Scratch()
    means: dict[tuple[LazyTensor, ...], LazyTensor] = {}
    result = dict(sets[0])
    for name, first in sets[0].items():
        if isinstance(first, LazyTensor) and (is_plain_float(name, first) or first.dtype.is_complex):
            terms = tuple(weights[name] for weights in sets)
            dtype = _sum_dtype(first.dtype) if widen else first.dtype
            result[name] = means.setdefault(terms, LazyTensor(origin, terms, dtype, first.shape))
    for reader in {term.origin for terms in means for term in terms}:
        if isinstance(reader, Reader):
            reader.scratch = scratch  # so that memory does not grow with the number of checkpoints
    return result


def _sum_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


class _Mean:
    """The origin of lazy tensors whose keys are the tensors to average."""

    def read(self, requests: Sequence[lazy.Request]) -> None:
        for dtype in {_sum_dtype(mean.dtype) for mean, _, _ in requests}:
            self._read([request for request in requests if _sum_dtype(request[0].dtype) == dtype], dtype)

    def _read(self, requests: Sequence[lazy.Request], dtype: torch.dtype) -> None:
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
