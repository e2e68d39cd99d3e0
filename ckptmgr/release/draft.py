"""A release before it has files: what was asked for, its metadata, and its tensors with their dtypes."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ckptmgr.engine.lazy import LazyTensor, Stored
from ckptmgr.engine.tree import view_of
from ckptmgr.errors import OptionError, listed
from ckptmgr.interop.source import Source
from ckptmgr.log import log
from ckptmgr.release import precision
from ckptmgr.release.casting import Cast
from ckptmgr.schema import file_metadata, validate_checkpoint_metadata
lazy from ckptmgr.release.request import ReleaseRequest


class Draft:
    cast: Cast
    """The tensors to store, each once. It and `aliases` are there once a format has been chosen."""
    aliases: dict[str, str]
    """For each tied name that is left out, the name that stands for it."""

    def __init__(self, source: Source, request: ReleaseRequest) -> None:
        self.source, self.request, self.weights = source, request, source.released_weights()
        self.metadata = file_metadata(source.tree.get("metadata", {}), request.metadata)
        self.described = source.tree.get("files", {})
        if "schema_version" in self.metadata:
            validate_checkpoint_metadata({**self.metadata, "model": self.weights}, strict=True)

    def prepare(self, weights: dict[str, Any], omittable: Collection[str] | None = None) -> None:
        """Settle what is written. Of the tied names, only the `omittable` are left out, or by default any."""
        source, where = self.source, self.source.location
        self.weights, (tensors, self.aliases) = weights, _untie(weights, omittable)
        if not tensors:
            raise OptionError(f"{where} holds no weights to release.")
        diverged = source.checkpoint is not None and source.checkpoint.diverged
        self._new_cast = partial(Cast, tensors, where=where, diverged=diverged, progress=self.request.progress)
        self._cast_to(self.request.dtype)

    def _cast_to(self, dtype: torch.dtype | None) -> None:
        manifest = precision.quant_manifest(self.metadata)
        if dtype and manifest:
            self.metadata["quant"] = precision.after_cast(manifest, dtype, self.source.location)
        self.cast = self._new_cast(dict.fromkeys(precision.to_cast(self.weights, manifest), dtype) if dtype else {})

    def avoid_overflow(self) -> None:
        self.cast.spare_overflowing()
        manifest, spared = precision.quant_manifest(self.metadata), self.cast.spared
        if not manifest or not precision.has_remainder(manifest):
            return
        # LibreYOLO would narrow them on loading, so only a wider remainder can spare them.
        if precision.is_cast_recipe(manifest) or self.request.dtype == torch.float32:
            where = self.source.location
            raise OptionError(f"{where} has values in {listed(spared)} that its quant.remainder cannot hold.")
        log.warning("quant.remainder is fp32, and so is every ordinary tensor, since float16 cannot hold them all.")
        self._cast_to(torch.float32)
        self.cast.spared = spared


def _untie(weights: Mapping[str, Any], omittable: Collection[str] | None) -> tuple[dict[str, Stored], dict[str, str]]:
    tensors = {name: value for name, value in weights.items() if is_plain(value)}
    first: dict[object, str] = {}
    aliases = {}
    for name in sorted(tensors, key=lambda name: omittable is not None and name in omittable):
        tensor = tensors[name]
        kept = first.setdefault(view_of(tensor) if isinstance(tensor, Tensor) else tensor, name)
        if kept != name and (omittable is None or name in omittable):
            aliases[name] = kept
    return {name: tensor for name, tensor in tensors.items() if name not in aliases}, aliases


def is_plain(value: object) -> bool:
    """Whether its elements are all there is to it. One that torch has quantized carries its scales within."""
    if isinstance(value, Tensor):
        return value.layout is torch.strided and not value.is_quantized
    return isinstance(value, LazyTensor)
