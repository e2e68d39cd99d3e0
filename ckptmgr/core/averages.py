"""What `ema=` may be."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from ckptmgr.engine.weights import unwrapped
from ckptmgr.errors import OptionError
from ckptmgr.training.ema import DECAY, EMA, TAU, check_settings
from ckptmgr.training.foreign_ema import ForeignEMA, averaged_model


def as_average(ema: Any, model: nn.Module) -> EMA | ForeignEMA | None:
    if (inner := averaged_model(ema, model)) is not None:
        return ForeignEMA(ema, inner, model)
    if ema is None or (isinstance(ema, EMA) and unwrapped(ema.model) is unwrapped(model)):
        return ema
    raise OptionError(
        "ema must be a ckptmgr.EMA, an AveragedModel or one of timm's ModelEma classes, and of this model. "
        "Any other average goes in extra."
    )


def ema_settings(ema: Any) -> dict[str, float] | None:
    """The arguments for `EMA` that a decay, True or a dict stands for, where the adapter makes the average."""
    if ema is None or ema is False:
        return None
    settings = {
        "decay": DECAY,
        "tau": TAU,
        **(ema if isinstance(ema, Mapping) else {} if ema is True else {"decay": ema}),
    }
    if unknown := settings.keys() - {"decay", "tau"}:
        raise OptionError(f"ema takes a decay, or a dict of decay and tau, and not {sorted(unknown)}.")
    check_settings(**settings)
    return settings
