"""What `state_dict(keep_vars=True)` and `named_modules` give, from one walk in under half of their time."""

import functools
from collections import OrderedDict
from typing import Any

import torch
from torch import nn

NamedModules = list[tuple[str, nn.Module]]


class Walker:
    def __init__(self) -> None:
        # For one walk only: a parametrized module has a class of its own, which would keep it alive.
        self._has_stock_methods = functools.cache(_has_stock_methods)

    def is_stock(self, kind: type, own: dict[str, Any]) -> bool:
        """Whether the state dict of a module with these attributes is just its parameters and persistent buffers."""
        hooked = own["_state_dict_hooks"] or own["_state_dict_pre_hooks"]
        return self._has_stock_methods(kind) and not (hooked or "state_dict" in own or "_save_to_state_dict" in own)

    def walk(self, model: nn.Module) -> tuple[dict[str, Any], NamedModules]:
        """Of a model that `is_stock`. A shared module may come under each of its names."""
        state: Any = OrderedDict()
        state._metadata, modules = {}, [("", model)]
        self._collect(vars(model), "", state, modules)
        return state, modules

    def _collect(self, own: dict[str, Any], prefix: str, state: dict[str, Any], modules: NamedModules) -> None:
        if own["_parameters"]:
            for name, parameter in own["_parameters"].items():
                if parameter is not None:
                    state[prefix + name] = parameter
        if own["_buffers"]:
            for name, buffer in own["_buffers"].items():
                if buffer is not None and name not in own["_non_persistent_buffers_set"]:
                    state[prefix + name] = buffer
        if not own["_modules"]:
            return
        for name, child in own["_modules"].items():
            if child is None:
                continue
            if self.is_stock(type(child), attributes := child.__dict__):
                modules.append((path := prefix + name, child))
                self._collect(attributes, path + ".", state, modules)
            else:
                child.state_dict(destination=state, prefix=f"{prefix}{name}.", keep_vars=True)
                modules += child.named_modules(prefix=prefix + name)


def _has_stock_methods(kind: type) -> bool:
    methods = ("state_dict", "_save_to_state_dict", "get_extra_state")
    return not issubclass(kind, torch.jit.ScriptModule) and all(
        getattr(kind, name) is getattr(nn.Module, name) for name in methods
    )
