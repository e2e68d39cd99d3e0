"""One flat dict: LibreYOLO's files of every era, what `load` returns, and the dicts that training scripts save."""

import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from ckptmgr.engine.sanitize import sanitize
from ckptmgr.errors import DamagedError, listed
from ckptmgr.interop.files.foreign import ForeignDirectory
from ckptmgr.interop.foreign_run import BEST, LAST
from ckptmgr.interop.readers.base import Opener, Saved, SourceReader
from ckptmgr.interop.roundtrip import ROUNDTRIP_KEY, unpack
from ckptmgr.interop.source import Source, Tree
from ckptmgr.interop.states import finite_number, is_optimizer, plain_weights, set_optimizers, weights_in, whole_number
from ckptmgr.options import certain_direction
from ckptmgr.run.records import Best, Mode, RunSummary
from ckptmgr.schema import RELEASE_KEYS, TRAINING_KEYS, validate_checkpoint_metadata
from ckptmgr.schema.metadata import read_metadata

MAP = "metrics/mAP50-95"
MAP50 = "metrics/mAP50"
_MAP_ALIASES = ("best_mAP50_95", "best_mAP")
_ALIASES = ("best_metric_value", "best_metric", *_MAP_ALIASES)
_BEST_KEYS = frozenset({*_ALIASES, "best_metric_key", "best_metric_name", "best_metric_mode", "best_epoch"})
_OTHER_NAMES = {
    "model": ("model_state_dict", "model_state", "state_dict", "net", "network", "params"),
    "ema": ("ema_state_dict", "model_ema", "state_dict_ema", "ema_net", "params_ema"),
    "optimizer": ("optimizer_state_dict", "optimizer_state", "optim", "optimizers"),
    "scheduler": ("scheduler_state_dict", "lr_scheduler", "schedulers"),
    "scaler": ("scaler_state_dict", "amp_scaler"),
    "global_step": ("step",),
}
_SINCE_1_2 = ("schema_version", "best_metric_key", ROUNDTRIP_KEY)
_READ_FOR_TRAINING = (TRAINING_KEYS | _BEST_KEYS) - {"ema", "distiller", "best_loss", "rng_state"}
_NOT_DERIVABLE = ("model_family", "size", "task", "nc", "imgsz")


class TrainingDictReader(SourceReader):
    def contents(self, saved: Saved, opener: Opener) -> Source | None:
        values = saved.value if saved.is_release else _flat(saved.value)
        return None if values is None else _Parser(values, saved, opener).source

    def members(self, directory: ForeignDirectory) -> list[str]:
        return [name for name in directory.sizes if re.fullmatch(r"(last|best|epoch_\d+)\.pt", name)]


def _flat(values: Any) -> dict[Any, Any] | None:
    if not isinstance(values, dict):
        return None
    renamed = values if "schema_version" in values else _with_our_names(values)
    if weights_in(renamed.get("model")) is not None or ("schema_version" in values and renamed.get("model") == {}):
        return renamed
    # DCP's recipes put everything in one stateful object.
    return _flat(next(iter(values.values()))) if len(values) == 1 else None


def _with_our_names(values: Mapping[Any, Any]) -> dict[Any, Any]:
    result = dict(values)
    for name, others in _OTHER_NAMES.items():
        if name not in result and (other := next((other for other in others if other in result), None)):
            result[name] = result.pop(other)
    if result.get("model") is None and "ema" in result:  # only the average was kept
        result["model"], result["is_ema_weights"] = result.pop("ema"), True
    return result


class _Parser:
    """Reads one such dict into `source`."""

    def __init__(self, values: dict[Any, Any], saved: Saved, opener: Opener) -> None:
        self.source = source = Source(saved.location, "release", Tree())
        self._values, self._name, self._beside = values, saved.name, partial(opener.beside, saved)
        ours = saved.is_release  # its other keys are all metadata, and its names are already plain
        self._is_libreyolo = any(key in values for key in ("schema_version", "model_family", "best_mAP50_95"))
        self._is_libreyolo |= values.keys() == {"epoch", "model", "optimizer", "config", "loss"}
        source.best_lags = "model_family" in values and values.keys().isdisjoint(_SINCE_1_2)
        self._read_weights(parallel=not ours and ROUNDTRIP_KEY not in values)
        self._read_training()
        if ours:
            source.tree["metadata"] = {key: values[key] for key in values if key != "model"}
        else:
            source.kind = "LibreYOLO " * self._is_libreyolo + ("training file" if source.resumable else "weights file")
            self._read_metadata()
        if ROUNDTRIP_KEY in values:
            unpack(values[ROUNDTRIP_KEY], source)
        elif source.resumable:
            self._read_best(opener.monitor)

    def _read_weights(self, *, parallel: bool) -> None:
        source = self.source

        def weights(key: str) -> dict[str, Any] | None:
            found = weights_in(self._values.get(key))
            return None if found is None else plain_weights(found, source.location, parallel=parallel)

        values, stored, live = self._values, weights("model") or {}, weights("train_model")
        average = weights("ema")
        if average is not None and average.keys() != stored.keys():  # some other library's record of its average
            average = None
        averaged = values.get("is_ema_weights", "ema_updates" in values and not average) is True
        self._lost_live = averaged and live is None
        source.tree["model"] = live or stored
        if average or live or (self._lost_live and "optimizer" in values):
            source.tree["ema"] = average or stored
            source.tree["ema_updates"] = whole_number(values.get("ema_updates")) or 0
            source.summary = RunSummary(weights="ema")

    def _read_training(self) -> None:
        source, values, tree = self.source, self._values, self.source.tree
        optimizers = _as_list(values.get("optimizer"))
        was_converted = ROUNDTRIP_KEY in values and "epoch" in values
        if not (all(map(is_optimizer, optimizers)) if optimizers else was_converted):
            return
        source.resumable = True
        set_optimizers(tree, optimizers)
        if schedulers := [state for state in _as_list(values.get("scheduler")) if isinstance(state, dict)]:
            tree["scheduler"] = schedulers
        for key in ("scaler", "extra", "state"):
            if isinstance(values.get(key), dict) and values[key]:
                tree[key] = values[key]
        if isinstance(values.get("rng_state"), dict) and "torch" in values["rng_state"]:
            tree["rng_state"] = values["rng_state"]
        if values.get("config") is not None:
            tree["config"] = sanitize(values["config"])
        if (loss := finite_number(values.get("loss"))) is not None:
            tree["loss"] = loss
        step, epoch = whole_number(values.get("global_step")), whole_number(values.get("epoch"), -1)
        is_imagenet = "arch" in values and not values.keys().isdisjoint(("best_acc1", "best_prec1"))
        if is_imagenet and epoch:  # torch's ImageNet example, which much is copied from, saves the epoch to start with
            epoch -= 1
        if step is None:  # LibreYOLO counts no steps, but it updates its average at each
            step = tree.get("ema_updates") or _steps_taken(tree["optimizer"][0])
        source.summary = replace(source.summary, step=step, epoch=-1 if epoch is None else epoch)
        if epoch is None:
            source.remarks.append("It names no epoch, so a resumed run counts epochs from 0 again.")
        elif not (self._is_libreyolo or is_imagenet or "is_ema_weights" in values):  # scripts differ in this
            source.remarks.append(f"Its epoch, {epoch}, is taken for the last one finished, counted from 0.")
        if self._lost_live:
            source.remarks.append("Its live weights were not saved, so training would go on from the average.")

    def _read_metadata(self) -> None:
        source, values = self.source, self._values
        used = {*source.tree, "model", "train_model", ROUNDTRIP_KEY, *(_READ_FOR_TRAINING if source.resumable else ())}
        if self._is_libreyolo:
            source.tree["metadata"] = read_metadata(values)
            used |= RELEASE_KEYS
            size = {"imgsz": source.tree["metadata"].get("imgsz")} if "imgsz" in values else {}  # the pair wins
            source.schema_errors = validate_checkpoint_metadata({**values, **size})
            if errors := source.schema_errors:
                source.remarks.insert(0, f"It does not satisfy schema v1.0 ({listed(errors, 5)}). {self._remedy()}")
        if carried := {key: value for key, value in values.items() if key not in used and isinstance(key, str)}:
            source.tree["carried"] = sanitize(carried)

    def _remedy(self) -> str:
        options = "".join(f" --metadata {key}=..." for key in _NOT_DERIVABLE if key not in self.source.tree["metadata"])
        return f"To convert it: `ckptmgr convert {shlex.quote(self._name)} converted.pt{options}`."

    def _read_best(self, monitor: str | None) -> None:
        source = self.source
        score, earned = _stated_best(self._values, monitor), whole_number(self._values.get("best_epoch")) or 0
        finished, steps = source.summary.epoch + 1, source.summary.step
        later = None
        with suppress(DamagedError):
            later = self._beside(LAST) if source.best_lags and self._name == BEST else None
        if later and later.summary.best and later.summary.best.epoch == finished:  # the score of these weights
            score, earned = _Score(later.summary.monitor or "", "max", later.summary.best.value), finished
        if source.best_lags and earned != finished:
            source.remarks.append("Its best score is stale: it leaves out the file's own epoch.")
        if isinstance(score, str):
            source.remarks.append(f"Its best score is not inherited: {score}.")
        if not isinstance(score, _Score):
            return
        best = Best(score.value, steps * min(earned, finished) // max(finished, 1), earned, None)
        source.summary = replace(source.summary, monitor=score.key, mode=score.mode, scored=True, best=best)
        source.open_best = self._holder
        # Where steps are counted, scores need not come at the end of an epoch, and so the epoch proves nothing.
        by_epoch = earned and "global_step" not in self._values
        if earned == finished if by_epoch else self._name == BEST:
            source.summary = replace(source.summary, metrics={score.key: score.value}, best=replace(best, step=steps))

    def _holder(self) -> Source | None:
        source, best = self.source, self.source.summary.best
        assert best is not None
        if source.holds_best:
            return source
        # In a file that lags, a `best.pt` of another epoch means that a better score was never written down.
        for name in (BEST,) if source.best_lags else (BEST, f"epoch_{best.epoch}.pt"):
            other = self._beside(name)
            if other and other.summary.metrics == {source.summary.monitor: best.value}:
                if other.summary.best and other.summary.best.epoch == best.epoch:
                    return other
            elif other and source.best_lags and other.summary.epoch + 1 == best.epoch:
                place = {"step": other.summary.step, "epoch": other.summary.epoch}
                other.summary = replace(source.summary, metrics={source.summary.monitor: best.value}, **place)
                return other
        return None


def _steps_taken(optimizer: Mapping[str, Any]) -> int:
    """As far as it counts them: SGD does not."""
    first = next((state for state in optimizer["state"].values() if isinstance(state, dict) and "step" in state), {})
    return whole_number(first.get("step")) or 0


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


class _Score(NamedTuple):
    key: str
    mode: Mode
    value: float


def _stated_best(values: Mapping[str, Any], monitor: str | None = None) -> _Score | str | None:
    """The best under any of its names. None if there is none yet. Text says why it cannot be used."""
    if finite_number(values.get("best_epoch")) == 0:  # its value is then a placeholder
        return None
    numbers = {alias: number for alias in _ALIASES if (number := finite_number(values.get(alias))) is not None}
    value, map50 = next(iter(numbers.values()), None), finite_number(values.get("best_mAP50"))
    keys = [values.get("best_metric_key"), values.get("best_metric_name")]
    keys += [MAP for alias in _MAP_ALIASES if alias in numbers and numbers[alias] == value]
    key = next((key for key in keys if isinstance(key, str) and key), None)
    if map50 is not None and (value is None or (monitor == MAP50 and key != MAP50)):
        return _Score(MAP50, "max", map50)
    if value is None:
        return None
    if key is None:
        return f"it does not say which metric its best value, {value:g}, belongs to"
    if (mode := values.get("best_metric_mode")) in ("min", "max"):
        return _Score(key, mode, value)
    # LibreYOLO always takes higher for better, so it stores a loss negated, at times under another metric's key.
    if certain_direction(key) == "min":
        return _Score(key, "min", abs(value)) if value <= 0 else f"its best {key}, {value:g}, may or may not be negated"
    if value < 0 and "mAP" in key:
        return f"its best {key}, {value:g}, is a negated loss"
    return _Score(key, "max", value)
