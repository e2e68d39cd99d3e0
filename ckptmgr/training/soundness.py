"""Which values that are not finite mean that training has diverged: those that were not there from the start."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ckptmgr.engine.tensors import ORDINARY, local

_WEIGHT_SETS = ("model", "ema", "scored")


class Soundness:
    """A flaw is `"nan"` or `"inf"`, and then the name of a tensor."""

    def __init__(self) -> None:
        self.excused: set[str] = set()
        self._seen: set[str] = set()
        self._watched: tuple[str, ...] = ()

    def watch(self, extra: Mapping[str, Any]) -> None:
        trained = (nn.Module, nn.Parameter, torch.optim.Optimizer)
        keys = [f"extra/{key}/" for key, value in extra.items() if isinstance(value, trained)]
        self._watched = (*(f"{key}/" for key in _WEIGHT_SETS), "optimizer/", "loop/parameters/", *keys)

    def start(self, weights: Mapping[str, Any], excused: Iterable[str] | None) -> None:
        """`excused` is what the run has recorded. Without it, the weights are looked over."""
        self._seen = {name for name, value in weights.items() if _has_values(value)}
        self.excused = set(_flaws(weights, old=True) if excused is None else excused)

    def note_new(self, weights: Mapping[str, Any]) -> None:
        """A mask may be made by the first forward pass, and an observer may get its shape there."""
        if not weights.keys() <= self._seen:
            new = {name: value for name, value in weights.items() if name not in self._seen}
            self.excuse_masks(new)
            self._seen.update(name for name, value in new.items() if _has_values(value) or not torch.is_tensor(value))

    def excuse_masks(self, weights: Mapping[str, Any]) -> None:
        self.excused = self.excused.union(_flaws(weights, old=False))

    def counts(self, kind: str, stored_name: str) -> bool:
        """For the writer, which finds flaws under the names that the checkpoint gives its tensors."""
        key, _, name = stored_name.partition("/")
        flaw = f"{kind} {name if key in _WEIGHT_SETS else stored_name}"
        return f"{stored_name}/".startswith(self._watched) and flaw not in self.excused


def _has_values(value: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and value.layout is torch.strided
        and not (nn.parameter.is_lazy(value) or value.is_meta)
        and value.numel() > 0
    )


def _flaws(weights: Mapping[str, Any], *, old: bool) -> Iterator[str]:
    """Only what is `old` may hold NaN or be trained, and nothing may do both."""
    alike: dict[object, dict[str, Tensor]] = defaultdict(dict)
    for name, value in weights.items():
        is_float = _has_values(value) and value.is_floating_point() and value.dtype.itemsize > 1
        if is_float and (old or not value.requires_grad) and type(share := local(value)) in ORDINARY and share.numel():
            alike[share.device, share.dtype][name] = share.detach()
    for tensors in alike.values():
        norms = torch.stack(torch._foreach_norm(list(tensors.values()), 1))
        for (name, tensor), is_finite in zip(tensors.items(), norms.isfinite().tolist(), strict=True):
            if not is_finite and tensor.isinf().any():
                yield f"inf {name}"
            if not is_finite and old and not weights[name].requires_grad and tensor.isnan().any():
                yield f"nan {name}"
