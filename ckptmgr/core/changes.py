"""Which changes of the settings a resume accepts by itself, which with leave, and which it refuses."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import fields
from typing import Any

from ckptmgr.core.settings import as_text, differing, shown
from ckptmgr.errors import MismatchError
from ckptmgr.log import log
from ckptmgr.options import Options
from ckptmgr.training.schedules import key_of, state_settings

LENGTH = "length"
"""The settings under this name are the loop's own limits. Among changed keys it says that any length has changed."""

_LENGTHS = re.compile(
    r"((max|num|n|total)_)?(train(ing)?_)?epochs|(max|total|(num_|max_)?train(ing)?)_(steps|iters|iterations)"
    r"|max_(epoch|time)|(early_?stop(ping)?_)?patience"
)
_COUNTS = re.compile(r"((max|num|n)_)?(steps?|iters?|iterations)")
"""These may be the length, or the steps of a diffusion."""
_OF_TRAINING = re.compile(r"\w*(train|stop)\w*|fit|run|solver|optim(izer|ization)?|(lr_)?schedule?r?|length")
_OF_CHECKPOINTS = re.compile(r"\w*(checkpoint|ckpt)\w*")
_OPTIONS = {field.name for field in fields(Options)} - {"config", "metadata", "monitor", "mode"}
_AMBIGUOUS_OPTIONS = {"overlap", "mirror"}
_NO_MATHEMATICS = re.compile(
    r"((dataloader|loader|train|val|eval|test|data)_)?((num|n|preprocessing_num)_)?(workers|procs?)"
    r"|(dataloader_)?(pin_memory|prefetch_factor|persistent_workers)|multiprocessing_context"
    r"|((local|global|node)_)rank|world_size|num_nodes|devices?|gpus?|gpu_ids?|dist_url|master_(addr|port)|port"
    r"|resume(_from(_checkpoint)?)?|ckpt_path|(slurm_)?job_id|verbose|quiet|(enable_|show_)?progress(_bar)?"
    r"|(log|logging|print|save|checkpoint|ckpt)_(every\w*|interval|freq|frequency|steps|level)"
    r"|(out|output|log|logging|save|cache|tmp|work|run|checkpoint|ckpt|tensorboard|default_root)_?dir"
    r"|(use_)?(wandb|tensorboard|mlflow)(_\w+)?|report_to"
)
_OF_NO_MATHEMATICS = re.compile(r"storage_options|wandb|tensorboard|mlflow|loggers?")
_HORIZON = re.compile(r"T_max|t_initial|end_step|(total|max|num_training)_(steps|iters|epochs)")
_RATE = re.compile(r"(\w+_)?lrs?(_\w+)?|eta_min|base_values|warmup_steps")
"""timm's `warmup_steps` are steps in the rate."""
_SET_BY_SCHEDULERS = ("max_lr", "min_lr", "max_momentum", "base_momentum")


def is_exempt(key: str, now: Mapping[str, str], options: Options) -> bool:
    """Whether a key of a config or a command line is about anything but the mathematics of training."""
    _, *nodes, name = key.split(".") if "." in key else ("", key)
    if name in _OPTIONS:
        in_place = bool(nodes and _OF_CHECKPOINTS.fullmatch(nodes[-1]))
        passed_on = (value := getattr(options, name)) is not None and as_text({key: value}).get(key) == now.get(key)
        return name not in _AMBIGUOUS_OPTIONS or in_place or passed_on
    return _is_length(key, now) or bool(
        _NO_MATHEMATICS.fullmatch(name) or any(map(_OF_NO_MATHEMATICS.fullmatch, nodes))
    )


def _is_length(key: str, now: Mapping[str, str]) -> bool:
    *_, node, name = ["", *key.split(".")[1:]] if "." in key else ("", key)
    if key.startswith(f"{LENGTH}."):
        return True
    is_limit = key in now and now[key] == now.get(f"{LENGTH}.{'epochs' if 'epoch' in name else 'steps'}")
    if _LENGTHS.fullmatch(name):
        return not node or is_limit or bool(_OF_TRAINING.fullmatch(node))
    return bool(_COUNTS.fullmatch(name) and (is_limit or (name != "n_steps" and _OF_TRAINING.fullmatch(node))))


def is_allowed(key: str, allowed: Any) -> bool:
    if allowed is True or any(f".{part}." in f".{key}." for part in allowed or ()):
        return True
    name = key.rpartition(".")[2]
    follows_the_rate = "lr" in (allowed or ()) and _is_of_updates(key) and _RATE.fullmatch(name)
    return bool(follows_the_rate or ("scheduler" in (allowed or ()) and name in _SET_BY_SCHEDULERS))


def _is_of_updates(key: str) -> bool:
    return key.startswith(("optimizer.", "scheduler."))


def check(
    was: Mapping[str, str], now: Mapping[str, str], options: Options, where: str, *, reached: int | None = None
) -> set[str]:
    """The keys whose new values win. Any other change is an error. `reached` is the step where a loop has ended."""
    different = differing(was, now)
    told = any(key.startswith(f"{LENGTH}.") for key in now)
    counted = {
        key
        for key in different
        if _COUNTS.fullmatch(key.partition(".")[2]) and was.get(key) == str(reached) and not told
    }
    lengths = {key for key in different if not _is_of_updates(key) and (key in counted or _is_length(key, now))}
    # A count of epochs that has changed though the loop's has not counts something else, as PPO's does.
    limit = f"{LENGTH}.epochs"
    others = {
        key for key in lengths if key.endswith("n_epochs") and key in was and was.get(limit, "") == now.get(limit)
    }
    lengths -= others
    # A new release of torch may give an optimizer or a scheduler more settings. Groups are checked by their parameters.
    changed = {
        key
        for key in different - lengths
        if (
            key.endswith(".class") or (key in was and key in now)
            if _is_of_updates(key)
            else not is_exempt(key, now, options)
        )
    }
    changed, lengths = changed | others, {key for key in lengths if key in was and key in now}
    # Until a loop has told its limits, a schedule's own length stands for them.
    lengths |= {key for key in changed if not told and key.startswith("scheduler.") and _is_horizon(key)}
    pairs = [pair for key in lengths for pair in _pairs(was[key], now[key])]
    untold = not told and any(key.startswith(f"{LENGTH}.") for key in was)
    sized = {key for key in changed if key.startswith("scheduler.") and _is_sized(key, was, now, pairs, untold=untold)}
    if refused := [key for key in changed - sized if not is_allowed(key, options.allowed)]:
        raise MismatchError(
            f"{where} was trained with other settings ({shown(refused, was, now)}). To go on with the new ones, give "
            f"allow_changes={sorted(refused) if len(refused) < 5 else True}. For a new run, name another directory."
        )
    return changed | ({LENGTH} if lengths else set())


def announce(changed: Collection[str], was: Mapping[str, str], now: Mapping[str, str]) -> None:
    if keys := set(changed) - {LENGTH}:
        log.info("Going on with changed settings (%s).", shown(keys, was, now))


def _is_horizon(key: str) -> bool:
    return bool(_HORIZON.fullmatch(key.rpartition(".")[2]))


def _pairs(old: str, new: str) -> list[tuple[float, float]]:
    """The numbers that differ between two numbers, or two lists of as many."""
    try:
        numbers = [[float(item) for item in text.strip("[]").split(",")] for text in (old, new)]
        return [(a, b) for a, b in zip(*numbers, strict=True) if a != b]
    except ValueError:
        return []


def _is_sized(
    key: str, was: Mapping[str, str], now: Mapping[str, str], lengths: list[tuple[float, float]], *, untold: bool
) -> bool:
    """Whether a scheduler's setting has moved with the length: in proportion, but for rounding, or by as much."""
    pairs = _pairs(was.get(key, ""), now.get(key, ""))
    if not pairs or key.endswith(("patience", "cooldown")):
        return False
    if _is_horizon(key):
        return bool(lengths)

    def follows(old: float, new: float, before: float, after: float) -> bool:
        ratio = after / before if before > 0 else 0
        if not (old.is_integer() and new.is_integer()):  # a decay that is to end where it did
            return 0 < old < 1 and 0 < new < 1 and math.isclose(old**before, new**after)
        each = (new - old) / (after - before)  # steps to an epoch, perhaps
        by_as_much = each == 1 or (each > 1 and each.is_integer() and key.endswith("steps"))
        return by_as_much or (old - 0.5) * ratio - 0.5 <= new < (old + 1) * ratio

    return all(
        (untold and old.is_integer() and new.is_integer()) or any(follows(old, new, *length) for length in lengths)
        for old, new in pairs
    )


def lengthened_schedules(states: Collection[Any], now: Mapping[str, str]) -> set[str]:
    """For a source that records no settings of its schedulers. Their states still show how long they were to last."""
    was = as_text(
        dict(pair for i, state in enumerate(states) for pair in state_settings(state, key_of("scheduler", i)))
    )
    keys = {key for key in differing(was, now) if key in was and key in now and _is_horizon(key)}
    announce(keys, was, now)
    return keys


def replaces_optimizer(changed: Collection[str]) -> bool:
    return any(key.startswith("optimizer.") and key.endswith(".class") for key in changed)
