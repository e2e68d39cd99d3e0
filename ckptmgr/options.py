"""The one definition of the options, for the manager, the callback and YAML. See docs/reference/options.md."""

import difflib
import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any, Literal, TypedDict

from ckptmgr.errors import OptionError
from ckptmgr.run.keep import Keep
from ckptmgr.run.records import Mode
from ckptmgr.storage import Location, StorageOptions

DEFAULT_MONITORS = ("metrics/mAP50-95", "val_loss", "val/loss")
_DIRECTIONS: dict[Mode, str] = {
    "min": r"loss|err|error|perplexity|ppl|mse|mae|rmse|mape|wer|cer|nll|fid",
    "max": r"acc|accuracy|m?ap|m?iou|f1|auc|auroc|psnr|ssim|precision|recall|bleu|rouge|dice",
}


class OptionKeywords(TypedDict, total=False):
    """The fields of `Options` as keyword arguments, for editors to complete and check."""

    monitor: str | None
    mode: Mode | None
    every_epochs: int | None
    every_steps: int | None
    every_minutes: float | None
    keep_last: int
    keep_best: int
    keep_every_steps: int | None
    resume: Location | int
    allow_changes: bool | str | Iterable[str] | None
    init_from: Location | None
    allow_pickle: bool
    on_divergence: Literal["stop", "warn"]
    metadata: Mapping[str, Any] | None
    config: Any
    max_staging_bytes: int | None
    overlap: bool | None
    retry_minutes: float
    mirror: Location | None
    storage_options: StorageOptions


@dataclass(kw_only=True)
class Options:
    """The checked options. The types are as loose as OmegaConf needs them."""

    monitor: str | None = None
    mode: str | None = None
    every_epochs: int | None = 1
    every_steps: int | None = None
    every_minutes: float | None = 10.0
    keep_last: int = 2
    keep_best: int = 1
    keep_every_steps: int | None = None
    resume: Any = "auto"
    allow_changes: Any = None
    init_from: Any = None
    allow_pickle: bool = False
    on_divergence: str = "stop"
    metadata: Any = None
    config: Any = None
    max_staging_bytes: int | None = None
    overlap: bool | None = None
    retry_minutes: float = 15.0
    mirror: Any = None
    storage_options: Any = None

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Options:
        """From keyword arguments, with a hint if one is misspelt."""
        cls.check_names(given)
        return cls(**given)

    @classmethod
    def check_names(cls, given: Mapping[str, Any]) -> None:
        known = [field.name for field in fields(cls)]
        for name in given.keys() - set(known):
            close = difflib.get_close_matches(name, known, n=1, cutoff=0.5)
            advice = f"Did you mean {close[0]!r}?" if close else f"The options are {', '.join(known)}."
            raise OptionError(f"There is no option {name!r}. {advice}")

    def __post_init__(self) -> None:
        for name in ("every_epochs", "every_steps", "keep_every_steps"):
            self._require(name, _optional(self, name) or _whole(getattr(self, name), 1), "1 or more, or None for off")
        for name in ("keep_last", "keep_best"):
            self._require(name, _whole(getattr(self, name), 0), "a whole number, 0 or more")
        self._require("every_minutes", self.every_minutes is None or _positive(self.every_minutes), "above 0, or None")
        self._require("retry_minutes", _positive(self.retry_minutes) or self.retry_minutes == 0, "0 or more")
        budget = self.max_staging_bytes
        self._require("max_staging_bytes", budget is None or _whole(budget, 64 << 10), "at least 65536, or None")
        self._require("overlap", self.overlap is None or isinstance(self.overlap, bool), "True, False or None")
        self._require("allow_pickle", isinstance(self.allow_pickle, bool), "True or False")
        self._require("monitor", self.monitor is None or (isinstance(self.monitor, str) and self.monitor), "a name")
        self._require("mode", self.mode in (None, "min", "max"), "'min' or 'max'")
        self._require("on_divergence", self.on_divergence in ("stop", "warn"), "'stop' or 'warn'")
        self._require("resume", _whole(self.resume, 0) or _location(self.resume), "'auto', 'never', a step or a source")
        for name in ("init_from", "mirror"):
            self._require(name, _optional(self, name) or _location(getattr(self, name)), "a path or URL")
        for name in ("metadata", "storage_options"):
            self._require(name, _optional(self, name) or hasattr(getattr(self, name), "items"), "a dict")
        self._require("allow_changes", isinstance(self.allowed, bool | list), "True, or a list of keys")
        if self.init_from is not None and self.resume not in ("auto", "never"):
            raise OptionError("init_from and resume both choose where to start. Give only one of them.")
        if self.monitor:
            self.direction(self.monitor)

    def _require(self, name: str, valid: object, expected: str) -> None:
        if not valid:
            shown = type(self.storage_options).__name__ if name == "storage_options" else repr(getattr(self, name))
            raise OptionError(f"{name} must be {expected}, not {shown}.")

    @property
    def keep(self) -> Keep:
        return Keep(self.keep_last, self.keep_best, self.keep_every_steps)

    @property
    def allowed(self) -> bool | list[str] | None:
        """`allow_changes` as a flag or a list of keys. None if it is neither."""
        value = self.allow_changes
        if value is None or isinstance(value, bool):
            return bool(value)
        keys = [value] if isinstance(value, str) else list(value) if hasattr(value, "__iter__") else [value]
        return keys if all(isinstance(key, str) for key in keys) else None

    def direction(self, monitor: str) -> Mode:
        if self.mode:
            return "min" if self.mode == "min" else "max"
        if mode := certain_direction(monitor):
            return mode
        raise OptionError(f"Is a higher or a lower {monitor!r} better? Give mode='max' or mode='min'.")

    def default_monitor(self, reported: Collection[str]) -> str | None:
        """The usual metric to follow if none was named. One that contradicts a given `mode` is passed over."""
        return next((n for n in DEFAULT_MONITORS if n in reported and self.mode in (None, certain_direction(n))), None)


def certain_direction(metric: str) -> Mode | None:
    words = re.findall(r"[a-z]+\d*", metric.lower())
    if any(word in ("neg", "negative", "minus", "inverse", "inv", "gap", "drop", "std") for word in words):
        return None
    modes = [mode for mode, known in _DIRECTIONS.items() if any(re.fullmatch(rf"({known})\d*", word) for word in words)]
    return modes[0] if len(modes) == 1 else None


def _optional(options: Options, name: str) -> bool:
    return getattr(options, name) is None


def _whole(value: object, least: int) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def _positive(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and float(value) > 0


def _location(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and bool(os.fspath(value))
