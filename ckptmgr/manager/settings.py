"""The settings that must not change unnoticed when a run is resumed."""

import re
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig, ListConfig, OmegaConf

from ckptmgr.engine.sanitize import sanitize
from ckptmgr.engine.tensors import content_hash, local
from ckptmgr.errors import MismatchError, listed
from ckptmgr.log import log
from ckptmgr.options import Options
from ckptmgr.training.ema import EMA
from ckptmgr.training.optimizers import Tracked

_ABSENT = "nothing"
_OWN = sorted({field.name for field in fields(Options)} - {"config", "metadata", "monitor", "mode"})
# A config often holds the length of training, the options of the manager itself, and what a launcher gives each rank.
_EXEMPT = re.compile(
    r"((max|num|n|total)_)?(train(ing)?_)?epochs|(max|total|(num_|max_)?train(ing)?)_(steps|iters|iterations)"
    r"|max_(epoch|time)|patience|resume|allow_changes|ckpt_path|(every|keep)_(last|best|epochs|minutes|(every_)?steps)"
    r"|(local|global|node)_rank|world_size"
)
# Elsewhere these names mean other things, such as the steps of a diffusion or mirrored images.
_EXEMPT_IN_PLACE = re.compile(
    r"(\w+|.*\.\w*(train|checkpoint|ckpt)\w*)\.(((max|num|n)_)?(steps?|iters?|iterations)|" + "|".join(_OWN) + ")"
)


def describe(optimizers: Sequence[Tracked], ema: EMA | None, **configs: Any) -> dict[str, str]:
    values = {name: config for name, config in configs.items() if config is not None}
    for number, tracked in enumerate(optimizers):
        name = f"optimizer.{number}" if number else "optimizer"
        values[f"{name}.class"] = type(tracked.holder).__name__
        for position, group in enumerate(tracked.initial_groups):
            values[group_key(number, position)] = {
                key: group.get("initial_lr", value) if key == "lr" else value
                for key, value in group.items()
                if key != "initial_lr"
            }
    if ema:
        values["ema"] = {"decay": ema.decay, "tau": ema.tau}
    return dict(pair for name, value in values.items() for pair in _flatten(name, sanitize(value)))


def group_key(optimizer: int, group: int) -> str:
    return "optimizer" + (f".{optimizer}" if optimizer else "") + (f".group{group}" if group else "")


def _flatten(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, DictConfig | ListConfig):
        value = OmegaConf.to_container(value, resolve=False)
    if isinstance(value, Namespace | SimpleNamespace):
        value = vars(value)
    if isinstance(value, Mapping):
        for key, child in value.items():
            yield from _flatten(f"{name}.{key}", child)
    else:
        yield name, _text(value)


def _text(value: Any) -> str:
    if isinstance(value, np.ndarray | np.generic):
        return _text(value.tolist())
    if isinstance(value, torch.Tensor):
        return (
            _text(value.tolist()) if value.numel() <= 16 else f"a tensor with the hash {content_hash([local(value)]):x}"
        )
    if isinstance(value, set | frozenset):
        return _text(sorted(value, key=repr))
    if isinstance(value, Mapping):
        return "{" + ", ".join(sorted(f"{key}: {_text(item)}" for key, item in value.items())) + "}"
    if isinstance(value, list | tuple | ListConfig):
        return "[" + ", ".join(map(_text, value)) + "]"
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def check_changes(was: Mapping[str, str], now: Mapping[str, str], allowed: Any, where: str) -> set[str]:
    """The keys that changed with leave. Any other change is an error."""
    changed = {key for key in {*was, *now} if was.get(key) != now.get(key) and not _is_exempt(key, was, now)}
    refused = [key for key in changed if allowed is not True and not any(f".{a}." in f".{key}." for a in allowed or ())]

    def shown(keys: Any) -> str:
        return listed(
            [f"{key}: {was.get(key, _ABSENT)[:80]} -> {now.get(key, _ABSENT)[:80]}" for key in sorted(keys)], 30
        )

    if refused:
        raise MismatchError(
            f"{where} was trained with other settings ({shown(refused)}). To go on with the new ones, give "
            f"allow_changes={sorted(refused) if len(refused) < 5 else True}. For a new run, name another directory."
        )
    if changed:
        log.info("Going on with changed settings (%s).", shown(changed))
    return changed


def _is_exempt(key: str, was: Mapping[str, str], now: Mapping[str, str]) -> bool:
    if key.startswith("optimizer."):
        # A new release of torch may give an optimizer more settings. Groups are checked by their parameters.
        return not key.endswith(".class") and (key not in was or key not in now)
    return (
        bool(_EXEMPT.fullmatch(key.rpartition(".")[2]) or _EXEMPT_IN_PLACE.fullmatch(key)) or ".storage_options." in key
    )


def replaces_optimizer(changed: set[str]) -> bool:
    return any(key.startswith("optimizer.") and key.endswith(".class") for key in changed)


def keep_new_values(tree: Any, optimizers: Sequence[Tracked], schedulers: Sequence[Any], changed: set[str]) -> None:
    """Write the script's changed settings into a restored state. A schedule goes on, scaled to the new rate."""
    for number, (tracked, stored) in enumerate(zip(optimizers, tree.get("optimizer", []), strict=False)):
        ratios = {}
        for position, (live, saved) in enumerate(zip(tracked.initial_groups, stored["param_groups"], strict=False)):
            keys = [key for key in live if f"{group_key(number, position)}.{key}" in changed]
            saved |= {key: live[key] for key in keys if key != "lr"}
            if "lr" in keys:
                old, new = saved.get("initial_lr"), live.get("initial_lr", live["lr"])
                ratios[position] = float(new) / float(old) if old else 1.0
                saved |= {"lr": saved["lr"] * ratios[position], "initial_lr": new} if old else {"lr": new}
        for scheduler, state in zip(schedulers, tree.get("scheduler", []), strict=False):
            if getattr(scheduler, "optimizer", None) is tracked.optimizer:
                _scale(state, ratios)
                names = {key.rpartition(".")[2] for key in changed if not key.startswith(("optimizer.", "ema."))}
                state |= {name: getattr(scheduler, name) for name in names & state.keys() & vars(scheduler).keys()}


def _scale(scheduler: dict[str, Any], ratios: Mapping[int, float]) -> None:
    for key in ("base_lrs", "_last_lr"):
        if isinstance(scheduler.get(key), list):
            scheduler[key] = [rate * ratios.get(position, 1) for position, rate in enumerate(scheduler[key])]
    for inner in scheduler.get("_schedulers", ()):
        _scale(inner, ratios)
