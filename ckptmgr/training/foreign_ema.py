"""An average that another library keeps in a model of its own: torch's `AveragedModel`, or timm's `ModelEma`s."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ckptmgr.engine.lazy import ReadBatch
from ckptmgr.engine.weights import Weights, misfits, refuse_misfits, unwrapped
from ckptmgr.run.records import WeightSet

_AVERAGE = re.compile(r"(?<![a-z])(ema|swa|avg|averaged?)(?![a-z])", re.IGNORECASE)


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name)


def averaged_model(average: object, model: nn.Module) -> nn.Module | None:
    """The copy of `model` that it keeps, if it is such an average."""
    held = (getattr(average, name, None) for name in ("module", "ema"))
    inner = next((item for item in held if isinstance(item, nn.Module)), None)
    updates = hasattr(average, "update") or hasattr(average, "update_parameters")
    if inner is None or not updates:
        return None
    return inner if Weights(inner).live().keys() == Weights(model).live().keys() else None


class _Passes:
    """What the two models have been used for since the last step."""

    def __init__(self) -> None:
        self.evaluated: list[WeightSet] = []
        """The most recent last."""
        self.calibrated = False


class _Hook:
    """A class, so that a model can still be copied and pickled."""

    def __init__(self, passes: _Passes, which: WeightSet) -> None:
        self._passes, self._which = passes, which

    def __call__(self, module: nn.Module, arguments: object) -> None:
        passes = self._passes
        if torch.compiler.is_compiling():
            return
        if not (module.training and torch.is_grad_enabled()) and passes.evaluated[-1:] != [self._which]:
            passes.evaluated = [*passes.evaluated[-1:], self._which]
        passes.calibrated |= module.training and self._which == "ema"


def _entry_points(model: nn.Module) -> set[nn.Module]:
    """Its first layer too, since `forward` or `generate` may be called directly. A hook would slow a transformer's."""
    inner = unwrapped(model)
    transformers = (layer for layer in inner.modules() if isinstance(layer, nn.TransformerEncoderLayer))
    fused = {item for layer in transformers for item in layer.modules()}
    layers = (item for item in inner.modules() if item not in fused and next(item.parameters(False), None) is not None)
    return {model, inner, next(layers, inner)}


class ForeignEMA:
    """What a checkpoint needs of `EMA`. Its updates are not announced, so it is never copied in the background."""

    set_aside = binding = None

    def __init__(self, average: Any, inner: nn.Module, model: nn.Module) -> None:
        self._average, self._weights, self._live = average, Weights(inner), Weights(model)
        self.before_change: Callable[[], None] | None = None
        self.before_update: Callable[[], None] | None = None
        self._passes, self._reported = _Passes(), set[str]()
        models: dict[WeightSet, nn.Module] = {"live": model, "ema": inner}
        self._hooks = [
            module.register_forward_pre_hook(_Hook(self._passes, which))
            for which, outer in models.items()
            for module in _entry_points(outer)
        ]

    @property
    def settings(self) -> dict[str, Any]:
        known = ("decay", "min_decay", "update_after_step", "use_warmup", "warmup_gamma", "warmup_power", "use_buffers")
        return {name: value for name, value in vars(self._average).items() if name in known}

    @property
    def updates(self) -> int:
        return int(getattr(self._average, "n_averaged", 0))

    @updates.setter
    def updates(self, count: int) -> None:
        if hasattr(self._average, "n_averaged"):
            self._average.n_averaged.fill_(count)

    @property
    def has_begun(self) -> bool:
        """An `AveragedModel` holds the initial weights until its first update."""
        return self.updates > 0 or not hasattr(self._average, "n_averaged")

    def scored_by(self, names: Collection[str], monitor: str | None) -> WeightSet:
        """Which model a report is of: the one that has been evaluated or, if both have, the one that it names."""
        self._reported.update(names)
        evaluated = self._passes.evaluated
        if len(evaluated) == 2:
            if all(map(_AVERAGE.search, [monitor] if monitor and monitor in names else names)):
                return "ema"
            if monitor and self.has_namesake(monitor):
                return "live"
        return evaluated[-1] if evaluated else "ema" if self.has_begun else "live"

    def has_namesake(self, monitor: str) -> bool:
        """Whether the average's own score is reported too, as `val_loss_ema` is beside `val_loss`."""
        bare = (_words(_AVERAGE.sub("", name)) for name in self._reported if name != monitor)
        return len(self._passes.evaluated) == 2 and _words(monitor) in bare

    def forget_evaluations(self) -> None:
        """Call at each step, since a teacher runs in training too."""
        self._passes.evaluated = []

    def take_calibration(self) -> bool:
        """Whether its batch norm may have moved since the last call, as under `update_bn`."""
        moved, self._passes.calibrated = self._passes.calibrated, False
        return moved

    def _for_saving(self) -> Mapping[str, Any]:
        return self._weights.live()

    def owns(self, tensors: Collection[Tensor]) -> bool:
        return False

    def reset(self) -> None:
        self._weights.load(self._live.live(), "The model")
        self.updates = 0

    def check(self, stored: Mapping[str, Any], where: str) -> None:
        refuse_misfits({**misfits(stored, self._for_saving()), "unexpected": []}, where, "EMA")

    def request(self, stored: Mapping[str, Any], reads: ReadBatch) -> None:
        self._weights.request(stored, reads)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
