"""A module's weights under plain names, whatever wrappers are around or inside it."""

import inspect
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import filterfalse
from operator import itemgetter
from typing import Any, NamedTuple

from torch import Tensor, nn

from ckptmgr.engine.lazy import LazyTensor, ReadBatch
from ckptmgr.engine.tensors import ORDINARY
from ckptmgr.engine.walk import NamedModules, Walker
from ckptmgr.errors import MismatchError, OptionError, listed

_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)
_FLATTENING = ("FullyShardedDataParallel", "DeepSpeedEngine")
_SHAPED = (LazyTensor, *ORDINARY)
_LOADING_HOOKS = itemgetter("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks", "_state_dict_hooks")
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")


def plain_name(model: nn.Module, name: str) -> str:
    """Without the levels that wrappers add. A submodule that the user called `module` keeps its name."""
    if "module" not in name and "_orig_mod" not in name:
        return name
    kept = []
    owner: nn.Module | None = model
    for level in name.split("."):
        if level not in _WRAPPED and not (level == "module" and isinstance(owner, _PARALLEL)):
            kept.append(level)
        owner = _child(owner, level) if owner is not None else None
    return ".".join(kept)


def unwrapped(model: nn.Module) -> nn.Module:
    inner = model.module if isinstance(model, _PARALLEL) else _child(model, "_orig_mod")
    return model if inner is None else unwrapped(inner)


def _child(module: nn.Module, name: str) -> nn.Module | None:
    return module._modules[name] if name in module._modules else None  # noqa: SIM401 (TorchScript's has no get)


def misfits(stored: Mapping[str, Any], live: Mapping[str, Any]) -> dict[str, list[str]]:
    reshaped = [
        f"{name} {list(stored[name].shape)} -> {list(tensor.shape)}"
        for name, tensor in live.items()
        if _has_shape(tensor) and _has_shape(stored.get(name)) and stored[name].shape != tensor.shape
    ]
    missing, unexpected = list(filterfalse(stored.__contains__, live)), list(filterfalse(live.__contains__, stored))
    return {"missing": missing, "unexpected": unexpected, "reshaped": reshaped}


def refuse_misfits(found: Mapping[str, list[str]], where: str, what: str = "model") -> None:
    if any(found.values()):
        details = "; ".join(f"{kind}: {listed(names, 30)}" for kind, names in found.items() if names)
        raise MismatchError(f"{where} does not fit the {what}, and nothing was changed. {details}.")


def _has_shape(value: object) -> bool:
    return type(value) in _SHAPED or (isinstance(value, Tensor) and not nn.parameter.is_lazy(value))


class Survey(NamedTuple):
    """What one walk over a model finds."""

    weights: dict[str, Any]
    parameters: dict[str, Tensor]
    """Those of the weights that are."""
    modules: NamedModules

    @classmethod
    def of(cls, weights: dict[str, Any], modules: NamedModules) -> Survey:
        # isinstance alone would run Python for every buffer.
        parameters: dict[str, Tensor] = {
            name: value
            for name, value in weights.items()
            if type(value) is not Tensor and isinstance(value, nn.Parameter)
        }
        return cls(weights, parameters, modules)


class Weights:
    def __init__(self, model: nn.Module) -> None:
        _refuse_flattened(model)
        self.model = model
        self._keys: list[str] = []
        self._plain: list[str] = []
        self._remembering = False
        self._remembered: Survey | None = None
        self._keeps_parameters = _accepts_keep_vars(model)

    def raw(self) -> dict[str, Any]:
        """The state dict, holding the parameters themselves."""
        if self._keeps_parameters:
            return self.model.state_dict(keep_vars=True)
        parameters = {(p.data_ptr(), p.shape): p for p in self.model.parameters() if p.data_ptr()}
        state = self.model.state_dict()
        for name, value in state.items():
            if isinstance(value, Tensor):
                state[name] = parameters.get((value.data_ptr(), value.shape), value)
        return state

    @contextmanager
    def unchanging(self) -> Iterator[None]:
        """For a block in which the model keeps its tensors, so that one walk over it serves all who ask."""
        self._remembering = True
        try:
            yield
        finally:
            self._remembering = False
            self.look_again()

    def look_again(self) -> None:
        """Within `unchanging`, call this once the user's own code has run."""
        self._remembered = None

    def live(self) -> dict[str, Any]:
        return self.survey().weights.copy()

    def survey(self) -> Survey:
        """Its parts are only to be read."""
        survey = self._remembered or self._walk()
        self._remembered = survey if self._remembering else None
        return survey

    def _walk(self) -> Survey:
        walker = Walker()
        if not walker.is_stock(type(self.model), vars(self.model)):
            return Survey.of(self.rename(self.raw()), list(self.model.named_modules()))
        state, modules = walker.walk(self.model)
        return Survey.of(self.rename(state), modules)

    def rename(self, raw: Mapping[str, Any]) -> dict[str, Any]:
        if (keys := list(raw)) != self._keys:
            self._keys, self._plain = keys, [plain_name(self.model, key) for key in keys]
        return dict(zip(self._plain, raw.values(), strict=True))

    @property
    def is_wrapped(self) -> bool:
        """Whether the last state dict had names that are not plain."""
        return self._keys != self._plain

    def plainly(self, state: dict[str, Any]) -> dict[str, Any]:
        """A state dict that may have other keys than the module's, under plain names."""
        return {plain_name(self.model, key): item for key, item in state.items()} if self.is_wrapped else dict(state)

    def wrapped(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """`state` under the names that `load_state_dict` expects."""
        raw = self.raw()
        names = dict(zip(self.rename(raw), raw, strict=True))
        result: Any = OrderedDict((names.get(name, name), value) for name, value in state.items())
        result._metadata = getattr(raw, "_metadata", None)
        return result  # type: ignore[no-any-return]

    def check(self, stored: Mapping[str, Any], where: str) -> None:
        live = self.live()
        found = misfits(stored, live)
        if found["reshaped"]:  # a module with loading code of its own may resize its buffers
            custom = tuple(f"{plain_name(self.model, name)}.".lstrip(".") for name in self._custom_loaders())
            resizable = [name for name, value in live.items() if name.startswith(custom)]
            buffers = {name for name in resizable if not isinstance(live[name], nn.Parameter)}
            found["reshaped"] = [line for line in found["reshaped"] if line.split(" [")[0] not in buffers]
        refuse_misfits(found, where)

    def request(self, stored: Mapping[str, Any], reads: ReadBatch) -> dict[str, Any]:
        """Point `reads` at the live tensors. The result, once read, is a state dict for `finish`."""
        return {name: _request(stored[name], value, reads) for name, value in self.live().items() if name in stored}

    def finish(self, state: Mapping[str, Any]) -> None:
        """Run the module's own loading code, if it has any. Otherwise the values are already in place."""
        meta = any(isinstance(value, Tensor) and value.is_meta for value in self.live().values())
        overridden = type(unwrapped(self.model)).load_state_dict is not nn.Module.load_state_dict
        if meta or overridden or self._custom_loaders():
            self.model.load_state_dict(self.wrapped(state), **({"assign": True} if meta else {}))
            self.look_again()

    def load(self, stored: Mapping[str, Any], where: str) -> None:
        self.check(stored, where)
        reads = ReadBatch()
        state = self.request(stored, reads)
        reads.read()
        self.finish(state)

    def _custom_loaders(self) -> list[str]:
        modules = self.survey().modules
        custom = set(filterfalse(_loads_as_stock, {type(module) for _, module in modules}))
        return [name for name, module in modules if type(module) in custom or any(_LOADING_HOOKS(module.__dict__))]


def _request(stored: Any, live: Any, reads: ReadBatch) -> Any:
    in_place = _has_shape(live) and _has_shape(stored) and live.shape == stored.shape and not live.is_meta
    return reads.into(stored, live) if in_place else reads.tree(stored)


def _loads_as_stock(kind: type[nn.Module]) -> bool:
    from_torch = kind._load_from_state_dict.__module__.startswith("torch.nn.modules")
    return from_torch and kind.set_extra_state is nn.Module.set_extra_state


def _refuse_flattened(model: nn.Module) -> None:
    """These keep flat slices in place of the parameters, and gather them whenever a state dict is asked for."""
    for kind in {type(module) for module in model.modules()}:
        if name := next((base.__name__ for base in kind.__mro__ if base.__name__ in _FLATTENING), None):
            raise OptionError(f"A model in {name} is not supported. Shard it with torch's fully_shard (FSDP2) instead.")


def _accepts_keep_vars(model: nn.Module) -> bool:
    parameters = inspect.signature(model.state_dict).parameters.values()
    return any(p.name == "keep_vars" or p.kind is p.VAR_KEYWORD for p in parameters)
