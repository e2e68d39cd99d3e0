"""An average that another library keeps in a model of its own: torch's `AveragedModel`, or timm's `ModelEma`s."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ckptmgr.engine.lazy import Loader
from ckptmgr.engine.weights import Weights, misfits, refuse_misfits, unwrapped

_AVERAGE = re.compile(r"(?<![a-z])(ema|swa|avg|averaged?)(?![a-z])", re.IGNORECASE)


def averaged_model(average: object, model: nn.Module) -> nn.Module | None:
    """The copy of `model` that it keeps, if it is such an average."""
    held = (getattr(average, name, None) for name in ("module", "ema"))
    inner = next((item for item in held if isinstance(item, nn.Module)), None)
    updates = hasattr(average, "update") or hasattr(average, "update_parameters")
    return (
        inner
        if inner is not None and updates and Weights(inner).live().keys() == Weights(model).live().keys()
        else None
    )


class _Ran:
    """A forward hook. It is a class so that a model can still be copied and pickled."""

    def __init__(self) -> None:
        self.evaluating = self.training = False

    def __call__(self, module: nn.Module, arguments: object) -> None:
        self.evaluating |= not (module.training and torch.is_grad_enabled())
        self.training |= module.training


class ForeignEMA:
    """What a checkpoint needs of `EMA`. Its updates are not announced, so it is never copied in the background."""

    set_aside = binding = None

    def __init__(self, average: Any, inner: nn.Module, model: nn.Module) -> None:
        self._average, self._weights, self._live = average, Weights(inner), Weights(model)
        self.before_change: Callable[[], None] | None = None
        self.before_update: Callable[[], None] | None = None
        self._ran, self._live_ran = _Ran(), _Ran()
        self._hooks = [inner.register_forward_pre_hook(self._ran)]
        self._hooks += [module.register_forward_pre_hook(self._live_ran) for module in {model, unwrapped(model)}]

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

    def was_scored(self, names: Collection[str], monitor: str | None) -> bool:
        """Whether a report is of the average, by which of the two models has been evaluated since the last one."""
        own, live = self._ran.evaluating, self._live_ran.evaluating
        self.forget_evaluations()
        if own and live and monitor and (named := [name for name in names if _AVERAGE.search(name)]):
            return monitor in named
        return own or (self.has_begun and not live)

    def forget_evaluations(self) -> None:
        """Call at each step, since a teacher runs in training too."""
        self._ran.evaluating = self._live_ran.evaluating = False

    def take_calibration(self) -> bool:
        """Whether its batch norm may have moved since the last call, as under `update_bn`."""
        moved, self._ran.training = self._ran.training, False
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

    def request(self, stored: Mapping[str, Any], loader: Loader) -> None:
        self._weights.request(stored, loader)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
