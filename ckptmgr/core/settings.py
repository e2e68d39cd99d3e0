"""The settings that must not change unnoticed when a run is resumed, as text under dotted names."""

import hashlib
import re
import secrets
from argparse import Namespace
from collections.abc import Collection, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig, ListConfig, OmegaConf

from ckptmgr.engine.sanitize import sanitize
from ckptmgr.engine.tensors import content_hash, local
from ckptmgr.errors import listed
from ckptmgr.redact import SECRET
from ckptmgr.training.optimizers import TrackedOptimizer
from ckptmgr.training.schedules import key_of

_ABSENT = "nothing"
_HASHED = re.compile(r"salted:([0-9a-f]{16}):[0-9a-f]{32}")
_NO_TEXT = re.compile(r"True|False|None|[-+\d.e, \[\]]{1,15}")
_READABLE = ("optimizer.", "scheduler.", "ema.", "config.")
"""A checkpoint holds these anyway. Of other text it needs only enough to compare."""


def describe(optimizers: Sequence[TrackedOptimizer], **configs: Any) -> dict[str, str]:
    values = {name: config for name, config in configs.items() if config is not None}
    for number, tracked in enumerate(optimizers):
        values[f"{key_of('optimizer', number)}.class"] = type(tracked.holder).__name__
        for position, group in enumerate(tracked.initial_groups):
            values[key_of("optimizer", number, position)] = {
                key: group.get("initial_lr", value) if key == "lr" else value
                for key, value in group.items()
                if key != "initial_lr"
            }
    return as_text(values)


def as_text(values: Mapping[str, Any]) -> dict[str, str]:
    return dict(pair for name, value in values.items() for pair in _flatten(name, sanitize(value)))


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


def concealed(settings: Mapping[str, str]) -> dict[str, str]:
    """As they are stored. No rule can recognise every secret."""
    salt = secrets.token_hex(8)
    return {
        key: text if key.startswith(_READABLE) or SECRET in text or _NO_TEXT.fullmatch(text) else _hashed(text, salt)
        for key, text in settings.items()
    }


def _hashed(text: str, salt: str) -> str:
    return f"salted:{salt}:{hashlib.blake2b(ascii(text).encode(), digest_size=16, salt=salt.encode()).hexdigest()}"


def differing(was: Mapping[str, str], now: Mapping[str, str]) -> set[str]:
    """`was` is as stored. A secret may change freely, and may be recognised on one side only."""

    def is_same(old: str, new: str) -> bool:
        if salted := _HASHED.fullmatch(old):
            return SECRET in new or _hashed(new, salted[1]) == old
        return old == new or _covers(old, new) or _covers(new, old)

    return {key for key in {*was, *now} if not is_same(was.get(key, _ABSENT), now.get(key, _ABSENT))}


def _covers(redacted: str, text: str) -> bool:
    head, secret, rest = redacted.partition(SECRET)
    return bool(secret) and text.startswith(head) and text.endswith(rest.rpartition(SECRET)[2])


def shown(keys: Collection[str], was: Mapping[str, str], now: Mapping[str, str]) -> str:
    def old(key: str) -> str:
        return "another value" if _HASHED.fullmatch(was.get(key, "")) else was.get(key, _ABSENT)[:80]

    return listed([f"{key}: {old(key)} -> {now.get(key, _ABSENT)[:80]}" for key in sorted(keys)], 30)
