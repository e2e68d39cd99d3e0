"""An optimizer's state by the names of its parameters, so that it fits again however it is partitioned."""

import copy
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ckptmgr.engine.lazy import LazyTensor, ReadBatch, fill, map_children
from ckptmgr.engine.tensors import is_distributed
from ckptmgr.engine.weights import refuse_misfits
from ckptmgr.errors import MismatchError
from ckptmgr.training.guard import can_be_guarded, release

EXECUTION = ("foreach", "fused", "capturable", "params", "param_names")
"""The keys of a parameter group that say how or on what this process computes, and so are never restored."""


class TrackedOptimizer:
    """An optimizer, and the count of its steps."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer: Optimizer = optimizer
        # ZeroRedundancyOptimizer keeps this rank's share of the state in an optimizer of its own.
        self.holder: Optimizer = optimizer.optim if hasattr(optimizer, "consolidate_state_dict") else optimizer
        self.steps = 0
        self.initial_groups = [
            {key: copy.deepcopy(value) for key, value in group.items() if key not in EXECUTION}
            for group in optimizer.param_groups
        ]
        self._compiled = self._keeps_gradients = False
        self._probes: list[Tensor] = []
        self._used: list[tuple[weakref.ref[Tensor], int]] = []
        self._hooks: list[Any] = []
        hooked = hasattr(optimizer, "_optimizer_step_pre_hooks")
        self._stepping: Any = optimizer if hooked else getattr(optimizer, "optimizer", None)
        self.counts_steps = isinstance(self._stepping, Optimizer)

    def watch(self, before_step: Callable[[], None]) -> None:
        """Count the steps from here on. Only a compiled step pays for keeping the hooks from the compiler."""

        def before_compiled_step() -> None:
            self._compiled = True
            release(self.holder)
            before_step()

        def hook(plain: Callable[[], None], compiled: Callable[[], None]) -> Callable[..., None]:
            hidden = torch.compiler.disable(compiled)
            return lambda *_: hidden() if torch.compiler.is_compiling() else plain()

        self._note_used_gradients()
        if self.counts_steps:
            self._hooks = [
                self._stepping.register_step_pre_hook(hook(before_step, before_compiled_step)),
                self._stepping.register_step_post_hook(hook(self._after_step, self._after_step)),
            ]

    @property
    def can_be_guarded(self) -> bool:
        return not self._compiled and can_be_guarded(self.holder)

    @property
    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    @property
    def share(self) -> list[int] | None:
        """The positions whose state this rank holds, if other ranks hold the rest."""
        return None if self.holder is self.optimizer else list(self._held(dict(enumerate(self.parameters))))

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _after_step(self) -> None:
        release(self.holder)
        self.steps += 1
        self._keeps_gradients = False
        for probe, (used, _) in zip(self._probes, self._used, strict=False):
            self._keeps_gradients |= used() is probe.grad is not None
        self._note_used_gradients()

    def _note_used_gradients(self) -> None:
        gradients = [gradient for probe in self._probes if (gradient := probe.grad) is not None]
        if not gradients or len(gradients) < len(self._probes):
            with_gradients = [parameter for parameter in self.parameters if parameter.grad is not None]
            self._probes = with_gradients[:1] + with_gradients[-1:]
            gradients = [probe.grad for probe in self._probes if probe.grad is not None]
        self._used = [(weakref.ref(gradient), gradient._version) for gradient in gradients]

    def pending_gradients(self) -> dict[int, Tensor]:
        """By position, if any have been accumulated since the last step."""
        if self._used and not any(
            probe.grad is not None and (probe.grad is not used() or probe.grad._version != version) and _any(probe.grad)
            for probe, (used, version) in zip(self._probes, self._used, strict=True)
        ):
            return {}
        return {i: _gradient(parameter) for i, parameter in enumerate(self.parameters) if parameter.grad is not None}

    def lasting_gradients(self) -> list[int]:
        """The positions that have one, if they are zeroed in place. A step then moves even an unused parameter."""
        return (
            [i for i, parameter in enumerate(self.parameters) if parameter.grad is not None]
            if self._keeps_gradients
            else []
        )

    def state_dict(self) -> dict[str, Any]:
        if self.holder is self.optimizer:
            return self.optimizer.state_dict()
        state = self.holder.state
        held = {i: state[parameter] for i, parameter in enumerate(self.parameters) if parameter in state}
        return {**Optimizer.state_dict(self.optimizer), "state": held}

    @property
    def is_plain(self) -> bool:
        """Whether its state can be put in place directly, without the copies and casts of `load_state_dict`."""
        holder = self.holder
        own_code = type(holder).load_state_dict is not Optimizer.load_state_dict
        return not (
            own_code or holder._optimizer_load_state_dict_pre_hooks or holder._optimizer_load_state_dict_post_hooks
        )

    def match(
        self,
        stored: Mapping[str, Any],
        names: list[str] | None,
        known: Mapping[str, Tensor],
        where: str,
        *,
        whole: bool,
    ) -> dict[int, Tensor]:
        """The live parameter for each stored position. `known` holds the model's and this optimizer's, by name."""
        groups, live_groups = stored["param_groups"], self.optimizer.param_groups
        if names is None or not self.is_plain or not any(name in known for name in names):
            sizes, live_sizes = ([len(group["params"]) for group in side] for side in (groups, live_groups))
            if sizes != live_sizes:
                raise MismatchError(
                    f"{where} does not fit the optimizer: its groups hold {sizes} parameters, not {live_sizes}."
                )
            placed = dict(zip((i for group in groups for i in group["params"]), self.parameters, strict=True))
            if names is None and type(self.holder).__module__.startswith("torch.optim."):
                _require_shapes(stored.get("state", {}), placed, where)
            return placed
        matched = {i: known[name] for i, name in enumerate(names) if name in known}
        # A tied parameter has several names, and goes by the stored one.
        name_of = {id(p): name for name, p in known.items()} | {id(p): names[i] for i, p in matched.items()}
        found: dict[str, list[str]] = {"missing": [], "unexpected": []}
        for number, live in enumerate(live_groups):
            saved = {names[i] for i in groups[number]["params"]} if number < len(groups) else set()
            mine = {name_of[id(parameter)] for parameter in live["params"]}
            found["missing"] += sorted(mine - saved)
            found["unexpected"] += sorted(saved - mine) if whole else []
        refuse_misfits(found, where, "optimizer")
        return matched

    def load(self, stored: Mapping[str, Any], matched: Mapping[int, Tensor], *, recast: bool) -> None:
        """Take the state of each parameter. `load_groups` takes the rest. `recast` if the weights changed dtype."""
        if not self.is_plain:
            self.optimizer.load_state_dict(dict(stored))
            return
        held = self._held(matched)
        on_device = any(group.get("fused") or group.get("capturable") for group in self.optimizer.param_groups)
        # torch's optimizers keep moments in the parameter's dtype, though the fused ones may be given another.
        fused = any(group.get("fused") for group in stored["param_groups"]) and self.holder.defaults.get("fused")
        cast = type(self.holder).__module__.startswith("torch.optim.") and (recast or not fused)
        state: dict[Any, Any] = defaultdict(dict)
        for position, entry in stored["state"].items():
            if not isinstance(position, int):
                state[position] = entry
            elif position in held:
                state[held[position]] = _fitted(entry, held[position], "", cast, on_device)
        self.holder.__setstate__({"state": state, "param_groups": self.holder.param_groups})

    def _held(self, matched: Mapping[int, Tensor]) -> Mapping[int, Tensor]:
        if self.holder is self.optimizer:
            return matched
        mine = {id(parameter) for group in self.holder.param_groups for parameter in group["params"]}
        return {position: parameter for position, parameter in matched.items() if id(parameter) in mine}

    def load_groups(self, stored: Mapping[str, Any], matched: Mapping[int, Tensor], count: int | None = None) -> None:
        """Take the groups' settings, and add those of the first `count` groups that training had added."""
        groups = self.optimizer.param_groups
        for number, saved in enumerate(stored["param_groups"][:count]):
            if number == len(groups):
                added = {**saved, "params": [matched[i] for i in saved["params"] if i in matched]}
                self.optimizer.add_param_group(added)
            for key, value in saved.items():
                if isinstance(groups[number].get(key), Tensor):  # a compiled or captured step holds on to it
                    groups[number][key].copy_(torch.as_tensor(value))
                elif key not in EXECUTION:
                    groups[number][key] = value

    def drop_groups(self, count: int) -> bool:
        """Remove the groups beyond `count` that training has added. Returns whether there were any."""
        added = self.optimizer.param_groups[max(count, len(self.initial_groups)) :]
        del self.optimizer.param_groups[len(self.optimizer.param_groups) - len(added) :]
        return bool(added)

    def likes(self, matched: Mapping[int, Tensor], *, in_place: bool) -> dict[int, tuple[Tensor, dict[str, Any]]]:
        """For `request_state`: each parameter whose state this rank holds, and that state."""
        state = self.holder.state if in_place and self.is_plain else {}
        return {position: (parameter, state.get(parameter, {})) for position, parameter in self._held(matched).items()}


def _require_shapes(state: Mapping[Any, Any], placed: Mapping[int, Tensor], where: str) -> None:
    """Without names, only the shapes of the moments can show that the parameters come in another order."""
    reshaped = [
        f"{key} of parameter {position} {list(moment.shape)} -> {list(parameter.shape)}"
        for position, parameter in placed.items()
        for key in ("exp_avg", "momentum_buffer", "square_avg")
        if (moment := state.get(position, {}).get(key)) is not None and moment.shape != parameter.shape
    ]
    refuse_misfits({"reshaped": reshaped}, where, "optimizer")


def _any(gradient: Tensor) -> bool:
    if is_distributed(gradient):  # all of its ranks must save it, or none
        return bool(gradient.abs().sum().full_tensor())  # type: ignore[attr-defined]
    return gradient.is_sparse or bool(gradient.any())


def _gradient(parameter: Any) -> Any:
    """Tensor parallelism leaves some gradients as terms of a sum over ranks, which no box describes."""
    gradient = parameter.grad
    unsummed = is_distributed(gradient) and any(placement.is_partial() for placement in gradient.placements)
    return gradient.redistribute(placements=parameter.placements) if unsummed else gradient


def request_state(
    stored: Mapping[str, Any], likes: Mapping[int, tuple[Tensor, dict[str, Any]]] | None, reads: ReadBatch
) -> dict[str, Any]:
    """A real state dict for the positions in `likes`, or for all, laid out as their parameters are."""

    def request(value: Any, key: str, parameter: Any, present: Any) -> Any:
        if not isinstance(value, LazyTensor):
            return reads.tree(value)
        if isinstance(present, Tensor) and present.shape == value.shape and present.dtype is value.dtype:
            return reads.into(value, present)
        if key == "step":
            return reads.tree(value)
        # Lightning moves the model to its device only later, and the moments need not pass through host memory.
        awaits_move = parameter is not None and parameter.is_cpu and value.device != "cpu"
        return reads.tree(value, None if awaits_move and not is_distributed(parameter) else parameter)

    state = {}
    for position, entry in stored["state"].items():
        if likes is None or not isinstance(position, int) or not isinstance(entry, dict):
            state[position] = reads.tree(entry)
        elif position in likes:
            parameter, present = likes[position]
            state[position] = {key: request(value, key, parameter, present.get(key)) for key, value in entry.items()}
    return {**reads.tree({key: value for key, value in stored.items() if key != "state"}), "state": state}


def _fitted(value: Any, parameter: Tensor, key: Any, cast: bool, on_device: bool) -> Any:
    """On the parameter's device and mesh."""
    if type(value) is dict:
        return {key: _fitted(child, parameter, key, cast, on_device) for key, child in value.items()}
    if not isinstance(value, Tensor):
        return map_children(value, lambda key, child: _fitted(child, parameter, key, cast, on_device))
    if key == "step":
        return _to(value, parameter.device, torch.float32) if on_device else value.cpu()
    if not value.ndim and parameter.ndim:
        return value
    dtype = parameter.dtype if cast and parameter.is_floating_point() else value.dtype
    if is_distributed(parameter) and not is_distributed(value):
        like = torch.empty_like(parameter) if value.shape == parameter.shape else parameter.new_empty(value.shape)
        fill([(value, target := like.detach().to(dtype))])
        return target
    return _to(value, parameter.device, dtype)


def _to(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype is dtype and tensor.device == device else tensor.to(device, dtype)
