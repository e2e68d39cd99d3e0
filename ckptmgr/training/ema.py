"""An exponential moving average of a model's weights."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from ckptmgr.engine.lazy import ReadBatch
from ckptmgr.engine.tensors import copy_with_torch, is_distributed, local, on_huge_pages
from ckptmgr.engine.weights import Weights, misfits, refuse_misfits
from ckptmgr.errors import CheckpointError, MismatchError, OptionError
from ckptmgr.training.guard import has_aliases

# With more at a time a CPU's allocator asks for fresh pages, which cost more than the sums. A device wants few kernels.
_CAST_BYTES_ON_CPU, _CAST_BYTES = 4 << 20, 32 << 20
DECAY, TAU = 0.9998, 2000


def check_settings(decay: object, tau: object) -> None:
    if isinstance(decay, bool) or not isinstance(decay, Real) or not 0 <= float(decay) < 1:
        raise OptionError(f"The EMA's decay must be at least 0 and below 1, such as 0.9998, not {decay!r}.")
    if isinstance(tau, bool) or not isinstance(tau, Real) or not float(tau) >= 0:
        raise OptionError(f"The EMA's tau must be a number of updates, or 0 for no ramp, not {tau!r}.")


class EMA:
    """An exponential moving average of a model's weights. Call `update()` after each optimizer step.

    The decay at update n is `decay * (1 - exp(-n / tau))`, or `decay` if `tau` is 0.
    Averages are held in at least fp32. Float buffers are averaged and integer ones copied.
    """

    def __init__(self, model: nn.Module, decay: float = DECAY, tau: float = TAU) -> None:
        check_settings(decay, tau)
        self.model, self.decay, self.tau = model, float(decay), tau
        self.before_change: Callable[[], None] | None = None
        """Set by a checkpoint manager, which may still be copying the averages."""
        self.before_update: Callable[[], None] | None = None
        self.set_aside: dict[str, Tensor] | None = None
        """The live weights, while the average is applied."""
        self._weights = Weights(model)
        self._lent = False
        """Whether somebody may still hold what `state_dict` gave."""
        self.reset()

    @property
    def settings(self) -> dict[str, Any]:
        """`decay` and `tau`."""
        return {"decay": self.decay, "tau": self.tau}

    def reset(self) -> None:
        """Start again from the model's present weights."""
        self._announce_change()
        self.updates = 0
        live = self._tensors()
        if any(nn.parameter.is_lazy(tensor) for tensor in live.values()):
            raise OptionError("The model has lazy layers. Run it once before making its EMA.")
        first_names: dict[int, str] = {}
        self._tied_to = {name: first_names.setdefault(id(tensor), name) for name, tensor in live.items()}
        # The average of an infinite mask with itself would be NaN.
        averaged = [
            name
            for name in first_names.values()
            if _is_float(live[name]) and (live[name].requires_grad or local(live[name]).isfinite().all())
        ]
        narrow = [name for name in averaged if live[name].dtype.itemsize < 4]
        wide = [name for name in averaged if live[name].dtype.itemsize >= 4]
        self._names = list(dict.fromkeys([*wide, *narrow, *first_names.values()]))
        self._wide, self._averaged = len(wide), len(averaged)
        dtypes = [
            torch.float32 if self._wide <= i < self._averaged else live[name].dtype
            for i, name in enumerate(self._names)
        ]
        with torch.inference_mode(False):
            self._averages = [
                on_huge_pages(torch.empty_like(live[name], dtype=dtype, requires_grad=False))
                for name, dtype in zip(self._names, dtypes, strict=True)
            ]
        copy_with_torch([local(average) for average in self._averages], [local(live[name]) for name in self._names])
        self._bind()

    def _tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in self._weights.live().items() if isinstance(value, Tensor)}

    def _bind(self) -> None:
        """Find where the live tensors hang, since asking for a state dict costs more than the update."""
        live, modules = self._tensors(), list(self.model.modules())
        if live.keys() != self._tied_to.keys() or any(
            _form(live[name]) != _form(average) for name, average in zip(self._names, self._averages, strict=True)
        ):
            if self.updates:
                raise MismatchError("The model's weights have changed names, shapes or sharding. Call ema.reset().")
            self.reset()
            return
        tensors = [live[name] for name in self._names]
        self._distributed = any(map(is_distributed, tensors))
        holders: list[dict[str, Any]] = [holder for m in modules for holder in (m._parameters, m._buffers)]
        slots = {id(tensor): (holder, key) for holder in holders for key, tensor in holder.items()}
        found = not self._distributed and all(id(tensor) in slots for tensor in tensors)
        self._slots = [slots[id(tensor)] for tensor in tensors] if found else None
        self._children = [m._modules for m in modules if m._modules]
        self._known_children = [children.copy() for children in self._children]
        self._averages = [average.to(tensor.device) for average, tensor in zip(self._averages, tensors, strict=True)]
        self._named = self._by_name(self._averages)
        self.binding = object()
        """Another object whenever the averages may have been made anew."""
        self._shares = list(map(local, self._averages)) if self._distributed else self._averages
        self._first = [(type(tensor), tensor.device, tensor.dtype) for tensor in tensors[:1]]
        self._cast_all = any(
            tensor.dtype != average.dtype
            for tensor, average in zip(tensors[: self._wide], self._averages, strict=False)
        )

    def _live(self) -> list[Tensor]:
        if self._children != self._known_children:
            self._bind()
        tensors = self._look_up()
        if [(type(tensor), tensor.device, tensor.dtype) for tensor in tensors[:1]] != self._first:  # moved or sharded
            self._bind()
            tensors = self._look_up()
        return [local(tensor) for tensor in tensors] if self._distributed else tensors

    def _look_up(self) -> list[Tensor]:
        if self._slots is not None:
            return [holder[key] for holder, key in self._slots]
        live = self._tensors()
        return [live[name] for name in self._names]

    def _announce_change(self) -> None:
        if self.before_change:
            self.before_change()

    def update(self) -> None:
        """Move the average towards the model's weights. Call it once after each optimizer step."""
        if self.set_aside is not None:
            raise CheckpointError("ema.update() was called inside ema.applied(), where the model holds the average.")
        if self.before_update:
            self.before_update()
        self._announce_change()
        live, averages = self._live(), self._shares
        self.updates += 1
        weight = 1 - self.decay * (1 - math.exp(-self.updates / self.tau) if self.tau else 1)
        start = 0 if self._cast_all else self._wide
        with torch.no_grad():
            # Unlike a product and a sum, lerp leaves the average of a frozen weight exactly as it is.
            if start:
                torch._foreach_lerp_(averages[:start], live[:start], weight)
            _lerp_casting(averages[start : self._averaged], live[start : self._averaged], weight)
            copy_with_torch(averages[self._averaged :], live[self._averaged :])

    @contextmanager
    def applied(self) -> Iterator[nn.Module]:
        """The model holds the average inside this block, and exactly its own weights after it."""
        if self.set_aside is not None:
            yield self.model
            return
        live = self._live()
        self.set_aside = self._by_name([tensor.detach().clone() for tensor in self._look_up()])
        try:
            copy_with_torch(live, self._shares)
            torch.clear_autocast_cache()
            yield self.model
        finally:
            self._end_applied()

    def _end_applied(self) -> None:
        """A restore within the block calls this early, or the block's end would overwrite what it has loaded."""
        if (kept := self.set_aside) is not None:
            copy_with_torch(self._live(), [local(kept[name]) for name in self._names])
            torch.clear_autocast_cache()
            self.set_aside = None

    def _by_name(self, tensors: list[Tensor]) -> dict[str, Tensor]:
        unique = dict(zip(self._names, tensors, strict=True))
        return {name: unique[first] for name, first in self._tied_to.items()}

    def averages(self) -> Mapping[str, Tensor]:
        """The averaged weights by name. They are not copies, so `update` changes them."""
        self._announce_change()
        self._live()
        self._lent = True
        return self._by_name([average.detach() for average in self._averages])

    def _for_saving(self) -> Mapping[str, Tensor]:
        """For the checkpoint manager alone, which knows when they are being copied."""
        self._live()
        return self._named

    def owns(self, tensors: Collection[Tensor]) -> bool:
        """Whether these are averages that nobody else can reach."""
        self._lent = self._lent and has_aliases(self._averages)
        return not self._lent and set(map(id, self._averages)).issuperset(map(id, tensors))

    def state_dict(self) -> dict[str, Any]:
        """The averages under `ema`, and the number of updates under `ema_updates`."""
        return {"ema": self.averages(), "ema_updates": self.updates}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the average from `state_dict()`, or from what `ckptmgr.load` returns."""
        reads = ReadBatch()
        self.check(state["ema"], "The state")
        self.request(state["ema"], reads)
        reads.read()
        self.updates = int(state["ema_updates"])

    def check(self, stored: Mapping[str, Any], where: str) -> None:
        """Raise `MismatchError` unless the stored averages fit."""
        refuse_misfits({**misfits(stored, self._for_saving()), "unexpected": []}, where, "EMA")

    def request(self, stored: Mapping[str, Any], reads: ReadBatch) -> None:
        """Have `reads` fill the averages from the stored ones."""
        self._announce_change()
        for name, average in zip(self._names, self._averages, strict=True):
            reads.into(stored[name], average)

    def close(self) -> None:
        """Detach from the checkpoint manager. The average stays usable."""
        self.before_change = self.before_update = None


def _is_float(tensor: Tensor) -> bool:
    return tensor.dtype.itemsize > 1 and (tensor.is_floating_point() or tensor.is_complex())


def _form(tensor: Tensor) -> object:
    return tensor.shape, is_distributed(tensor), local(tensor).shape


def _lerp_casting(averages: list[Tensor], live: list[Tensor], weight: float) -> None:
    """lerp takes no mixed dtypes, so the weights are cast, a little at a time."""
    targets: list[Tensor] = []
    casts: list[Tensor] = []
    size, limit = 0, _CAST_BYTES_ON_CPU if averages and averages[0].is_cpu else _CAST_BYTES
    for whole, tensor in zip(averages, live, strict=True):
        count = -(-whole.nbytes // limit)
        for average, piece in (
            zip(whole.chunk(count), tensor.chunk(count), strict=True) if count > 1 else [(whole, tensor)]
        ):
            if targets and size + average.nbytes > limit:
                torch._foreach_lerp_(targets, casts, weight)
                targets, casts, size = [], [], 0
            targets.append(average)
            casts.append(piece.to(average.dtype))
            size += average.nbytes
    if targets:
        torch._foreach_lerp_(targets, casts, weight)
