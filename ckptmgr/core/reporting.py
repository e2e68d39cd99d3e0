"""Which weights a plain report has scored, and whether they must be copied before the script changes them."""

from collections.abc import Mapping
from typing import Any

from ckptmgr.core.context import Context
from ckptmgr.core.coordinator import Coordinator
from ckptmgr.errors import OptionError
from ckptmgr.run.records import WeightSet
from ckptmgr.training.ema import EMA
from ckptmgr.training.foreign_ema import ForeignEMA


def report_live_model(
    context: Context, saves: Coordinator, step: int, metrics: Mapping[str, Any], *, within_epoch: bool, hold: bool
) -> None:
    if not isinstance(metrics, Mapping):
        raise OptionError(f"Metrics are a dict such as {{'val/loss': 0.3}}, not a {type(metrics).__name__}.")
    ema, tracker, scored = context.state.ema, saves.tracker, context.capture.scored
    weights: WeightSet = "ema" if ema and ema.set_aside is not None else "live"
    if isinstance(ema, ForeignEMA):
        monitor = tracker.monitor or context.options.default_monitor([*tracker.names, *metrics])
        weights = ema.scored_by(metrics, monitor)
        if monitor and ema.has_namesake(monitor) and tracker.reassign(step, monitor):
            scored.hold(step, "live")
    tracker.report(step, metrics, weights)
    if weights == "ema" and isinstance(ema, EMA) and not saves.stash:  # ours tells us before it changes
        return
    if tracker.is_worth_a_copy(metrics, weights, within_epoch=within_epoch):
        if hold or saves.stash:
            scored.hold(step, weights)
        else:
            scored.forget_unless(None)
