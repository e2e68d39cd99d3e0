"""Reported metrics, and whether they make a new best."""

import re
import time
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from ckptmgr.engine.ranks import Channel
from ckptmgr.errors import OptionError, listed
from ckptmgr.log import log
from ckptmgr.options import Options
from ckptmgr.run.keep import improves
from ckptmgr.run.records import Best, Event, Mode, RunSummary, WeightSet, to_numbers

# A report that holds only these is no validation, so the monitored metric need not be in it.
_TRAINING_METRIC = re.compile(r"loss|(train|lr|learning_rate|grad|epoch|step|time).*", re.IGNORECASE)
_HELD_OUT = re.compile(r"(?<![a-z])(val|eval|test|dev)", re.IGNORECASE)


class BestTracker:
    def __init__(self, options: Options, channel: Channel) -> None:
        self._options, self._channel = options, channel
        self.monitor = options.monitor
        self.mode = options.direction(self.monitor) if self.monitor else None
        self.scored = False
        self.imported = False
        """Whether the monitor and the best were imported, and this script has yet to report that metric."""
        self.to_beat: float | None = None
        self.pending = False
        """Whether the monitored metric has been reported since the last `update`."""
        self.events: list[Event] = []
        self._step = -1
        self._sets: dict[WeightSet, dict[str, Any]] = {}
        self._before: dict[WeightSet, dict[str, Any]] = {}
        """The sets of the step just before."""
        self._scored_set: WeightSet | None = None
        self.names: dict[str, None] = {}
        self._validated = self._has_advised = False

    def changes(self, summary: RunSummary) -> tuple[dict[str, str], dict[str, str]]:
        """As settings, what the run has followed and what it will. A name that was never reported may be corrected."""
        if not (summary.scored and self.monitor):
            return {}, {}
        return {"monitor": str(summary.monitor), "mode": str(summary.mode)}, {
            "monitor": self.monitor,
            "mode": str(self.mode),
        }

    def inherit(self, summary: RunSummary) -> Best | None:
        """Take up a run's best, unless it was won by another rule."""
        other_rule = self.monitor and (self.monitor, self.mode) != (summary.monitor, summary.mode)
        if other_rule or not (summary.scored or summary.best):
            self.imported = False
            return None
        self.monitor, self.mode, self.scored = summary.monitor, summary.mode, True
        self.to_beat = summary.best.value if summary.best else None
        return summary.best

    def report(
        self, step: int, metrics: Mapping[str, Any], weights: WeightSet, *, validation: bool | None = None
    ) -> None:
        values = {key: as_number(key, value) for key, value in metrics.items()}
        if step != self._step:
            self._before = self._sets if step == self._step + 1 else {}
            self._step, self._sets, self._scored_set = step, {}, None
        self._sets.setdefault(weights, {}).update(values)
        if new := [name for name in values if name not in self.names]:
            self.names |= dict.fromkeys(new)
        if validation is None:
            validation = bool(new) and self._is_validation(values)
        self._validated |= validation
        self.pending |= self._followed(values) in values

    def is_worth_a_copy(self, names: Collection[str], weights: WeightSet, *, within_epoch: bool) -> bool:
        """Of the weights that the last report scored. What is reported at every step is so only as a new best."""
        routine = within_epoch and self._before.get(weights, {}).keys() >= {*names}
        if (monitor := self._followed(self._sets[weights])) in names and monitor:
            value = self._sets[weights][monitor]
            return (
                not routine or self._channel.size > 1 or improves(float(value), self.to_beat, self._direction(monitor))
            )
        return not routine and monitor not in self._sets[weights] and self._is_validation(names)

    def _is_validation(self, names: Collection[str]) -> bool:
        others = [name for name in names if not _TRAINING_METRIC.fullmatch(name)]
        if len(others) < len(names) and _HELD_OUT.search(self.monitor or ""):  # {"loss", "acc"} is no "val_acc"
            return any(map(_HELD_OUT.search, others))
        return bool(others)

    def reassign(self, step: int, name: str) -> bool:
        """Give the live weights a score of this step that was taken for the average's, if there is one."""
        is_mistaken = step == self._step and name in self._sets.get("ema", {})
        if is_mistaken:
            self._sets.setdefault("live", {})[name] = self._sets["ema"].pop(name)
        return is_mistaken

    def withdraw(self) -> None:
        """Forget this step's scores, which other weights have earned."""
        self._sets, self._scored_set, self.pending = {}, None, False

    def _followed(self, reported: Collection[str]) -> str | None:
        if self.monitor and (self.monitor in reported or self._options.monitor or not self.imported):
            return self.monitor
        return self._options.default_monitor(reported)

    def update(self, step: int, epoch: int) -> Best | None:
        """The new best, if this step has earned one. Every rank calls this, and the first with a score decides."""
        own = self._score()
        score = self._channel.agree(own, lambda scores: next(filter(None, scores), None))
        if score and not own:  # only the last stage of a pipeline knows the loss
            self.report(step, {score[0]: score[1]}, score[2])
        self.pending = False
        if score is None:
            return None
        monitor, value, self._scored_set = score
        if monitor != self.monitor:
            self.monitor, self.mode, self.to_beat = monitor, self._direction(monitor), None
            if not self._channel.rank:
                extreme = "lowest" if self.mode == "min" else "highest"
                dropped = " The inherited best, by another metric, no longer counts." if self.imported else ""
                log.info("The best checkpoint is the one with the %s %s.%s", extreme, monitor, dropped)
        self.scored, self.imported = True, False
        self.events.append(
            Event(kind="score", order=(0, 0), created=time.time(), step=step, metrics=to_numbers({monitor: value}))
        )
        if not improves(value, self.to_beat, self.mode or "min"):
            return None
        self.to_beat = value
        return Best(value, step, epoch, None)

    def _score(self) -> tuple[str, float, WeightSet] | None:
        """If both the live weights and their average were scored, the better."""
        if not self.pending:
            return None
        monitor = self._followed({name for values in self._sets.values() for name in values})
        scores = [(float(values[monitor]), weights) for weights, values in self._sets.items() if monitor in values]
        if not monitor or not scores:
            return None
        value, weights = scores[0]
        if len(scores) > 1 and (value != value or improves(scores[1][0], value, self._direction(monitor))):
            value, weights = scores[1]
        return monitor, value, weights

    def _direction(self, monitor: str) -> Mode:
        return self.mode if self.mode and monitor == self.monitor else self._options.direction(monitor)

    def complaint(self, *, final: bool = False) -> str | None:
        """Why no best can be chosen, once a validation has gone by without the monitored metric. A collective call."""
        if self.scored and not self.imported:
            return None
        validated, names = self._validated or (final and bool(self.names)), listed(sorted(self.names), 40)
        if self._options.monitor:
            message = f"monitor={self.monitor!r} was never reported. These were: {names or 'none'}."
            return self._channel.lead(lambda: message if validated else None)
        if self._validated and not (self._has_advised or self._channel.rank):
            self._has_advised = True
            if self.monitor:
                log.warning(
                    "The resumed file followed %s, which this script does not report, so publish releases the newest "
                    "weights. Give monitor= to choose among the new checkpoints.",
                    self.monitor,
                )
            elif names:
                log.info("No metric is monitored, so there is no best. To keep one, give monitor= one of: %s.", names)
        return None

    def scored_set(self, step: int, default: WeightSet) -> WeightSet:
        return (self._scored_set if step == self._step and self._sets else None) or default

    def summary(self, step: int, epoch: int, default: WeightSet) -> RunSummary:
        """Without `best`, which depends on how the save turns out."""
        sets, weights = self._sets if step == self._step else {}, self.scored_set(step, default)
        metrics = {key: float(value) for name in sorted(sets, key=weights.__eq__) for key, value in sets[name].items()}
        return RunSummary(
            step=step,
            epoch=epoch,
            metrics=to_numbers(metrics),
            weights=weights,
            monitor=self.monitor,
            mode=self.mode,
            scored=self.scored and not self.imported,
        )


def as_number(key: object, value: Any) -> Any:
    """A tensor is kept as one, since reading it would wait for its device."""
    try:
        if isinstance(key, str) and not isinstance(value, str | bytes):
            return (
                value.detach().clone()
                if isinstance(value, Tensor) and not value.is_cpu and value.numel() == 1
                else float(value.detach() if isinstance(value, Tensor) else value)
            )
    except TypeError, ValueError, RuntimeError:
        pass
    raise OptionError(f"A metric is a name and a single number, which {key!r} ({type(value).__name__}) is not.")
