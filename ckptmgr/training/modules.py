"""What a module's state dict leaves out: which layers are frozen or in eval mode, and the state of torchmetrics."""

import sys
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from ckptmgr.engine.lazy import map_children
from ckptmgr.engine.weights import plain_name


def capture(model: nn.Module, named_modules: Iterable[tuple[str, nn.Module]]) -> dict[str, Any]:
    metric_type: Any = getattr(sys.modules.get("torchmetrics"), "Metric", ())
    evaluating, metrics = [], {}
    for name, module in named_modules:
        if not module.training:
            evaluating.append(name)
        if "_defaults" in module.__dict__ and isinstance(module, metric_type):  # isinstance alone is slow for it
            keys = [*module._defaults, "_update_count"]
            metrics[plain_name(model, name)] = {key: getattr(module, key) for key in keys}
    return {"eval": evaluating, "metrics": metrics}


def restore_modes(model: nn.Module, state: Mapping[str, Any]) -> None:
    evaluating = {plain_name(model, name) for name in state["eval"]}
    for name, module in model.named_modules():
        training = plain_name(model, name) not in evaluating
        if module.training != training:  # a module is slow to take an attribute
            module.training = training


def frozen(model: nn.Module) -> list[str]:
    return [plain_name(model, name) for name, parameter in model.named_parameters() if not parameter.requires_grad]


def restore_frozen(model: nn.Module, names: Collection[str]) -> None:
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(plain_name(model, name) not in names)


def restore_metrics(model: nn.Module, state: Mapping[str, Any]) -> None:
    for name, metric in model.named_modules() if state["metrics"] else ():
        for key, value in state["metrics"].get(plain_name(model, name), {}).items():
            if key in ("_update_count", *getattr(metric, "_defaults", ())):
                setattr(metric, key, _own_copy(value, metric.device))
                vars(metric)["_computed"] = None


def _own_copy(value: Any, device: Any) -> Any:
    """Metrics of one collection may have shared a tensor, which each would now add to."""
    if isinstance(value, Tensor):
        return value.to(device, copy=True)
    return map_children(value, lambda _, child: _own_copy(child, device))
