"""Lightning's `.ckpt` files, with the best that a ModelCheckpoint recorded in them."""

import re
from typing import Any

import msgspec
from msgspec.structs import replace

from ckptmgr.engine.sanitize import sanitize
from ckptmgr.errors import DamagedError
from ckptmgr.interop.files.foreign import ForeignDirectory
from ckptmgr.interop.lightning_layout import VERSION, from_lightning
from ckptmgr.interop.readers.base import Opener, Saved, SourceReader
from ckptmgr.interop.roundtrip import ROUNDTRIP_KEY, unpack
from ckptmgr.interop.source import Source, Tree
from ckptmgr.interop.states import finite_number, is_optimizer, plain_weights, set_optimizers, whole_number
from ckptmgr.options import certain_direction
from ckptmgr.run.records import Best, Mode, RunSummary


class LightningReader(SourceReader):
    def contents(self, saved: Saved, opener: Opener) -> Source | None:
        values = saved.value
        is_lightning = isinstance(values, dict) and VERSION in values and isinstance(values.get("state_dict"), dict)
        return _source(saved, opener) if is_lightning else None

    def members(self, directory: ForeignDirectory) -> list[str]:
        return [name for name in directory.sizes if re.fullmatch(r".+\.ckpt", name)]


def _source(saved: Saved, opener: Opener) -> Source:
    values, location = saved.value, saved.location
    try:
        tree = from_lightning({key: value for key, value in values.items() if key != ROUNDTRIP_KEY})
        msgspec.convert(tree, Tree)
    except (msgspec.ValidationError, TypeError, ValueError) as error:
        raise DamagedError(f"{location} is not laid out as Lightning does it: {error}") from error
    tree["model"] = plain_weights(tree["model"], location, parallel=False)
    if "ema" in tree:
        tree["ema"] = plain_weights(tree["ema"], location, parallel=False)
    if "optimizer" in tree and all(map(is_optimizer, tree["optimizer"])):
        set_optimizers(tree, tree["optimizer"])
    if saved.unpickled:
        tree["lightning"] = sanitize(tree["lightning"])
    step = whole_number(values.get("global_step")) or 0
    summary = RunSummary(step=step, epoch=_finished_epochs(values) - 1, weights="ema" if "ema" in tree else "live")
    resumable = "optimizer" in tree
    source = Source(location, f"Lightning {'checkpoint' if resumable else 'weights file'}", tree, summary, resumable)
    if ROUNDTRIP_KEY in values:
        unpack(values[ROUNDTRIP_KEY], source)
    else:
        _inherit_best(source, saved, opener)
    return source


def _finished_epochs(values: dict[str, Any]) -> int:
    """Lightning saves from inside an epoch, whose number is then not yet counted."""
    try:
        loop = values["loops"]["fit_loop"]
        epochs, batches = loop["epoch_progress"]["current"], loop["epoch_loop.batch_progress"]
        at_its_end = batches["is_last_batch"] and epochs["started"] > epochs["processed"]
        return int(epochs["processed"] + at_its_end)
    except KeyError, TypeError:
        return whole_number(values.get("epoch")) or 0  # before 1.6, the epoch to start with


def _inherit_best(source: Source, saved: Saved, opener: Opener) -> None:
    values, callbacks = saved.value, saved.value.get("callbacks")
    records = [
        (state["monitor"], mode, value, re.split(r"[/\\]", str(state.get("best_model_path")))[-1])
        for key, state in (callbacks.items() if isinstance(callbacks, dict) else ())
        if isinstance(state, dict) and isinstance(state.get("monitor"), str)
        if (value := finite_number(state.get("best_model_score"))) is not None
        and (mode := _mode(key, state["monitor"]))
    ]
    if not records:
        return
    key, mode, value, best_name = next((record for record in records if record[0] == opener.monitor), records[0])
    summary = source.summary
    named = {counter: int(number) for counter, number in re.findall(r"(epoch|step)=(\d{1,18})", best_name)}
    epoch = named.get("epoch", whole_number(values.get("epoch")) or 0)
    best = Best(value, named.get("step", summary.step), epoch + 1, None)
    source.summary = replace(summary, monitor=key, mode=mode, scored=True, best=best)
    if named["step"] == summary.step if "step" in named else saved.name == best_name:
        source.summary = replace(source.summary, metrics={key: value})

    def open_best() -> Source | None:
        if source.holds_best:
            return source
        # A fixed name, such as `best.ckpt`, may since have been given to other weights.
        other = opener.beside(saved, best_name) if best_name.strip(".") else None
        if other is None or other.summary.metrics != {key: value}:
            return None
        if other.summary.step == summary.step:
            source.summary = other.summary
        return source if other.summary.step == summary.step else other

    source.open_best = open_best


def _mode(state_key: object, monitor: str) -> Mode | None:
    """A ModelCheckpoint's state does not have it, but the key of that state does."""
    if stated := re.search(r"'mode': '(min|max)'", str(state_key)):
        return "min" if stated[1] == "min" else "max"
    return certain_direction(monitor)
