"""What `from_pretrained` needs beside the weights, taken from a live model so that a checkpoint can keep it."""

import json
import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from ckptmgr.engine.tensors import DTYPE_NAMES
from ckptmgr.engine.weights import plain_name, unwrapped
from ckptmgr.redact import redact_data, redact_text
from ckptmgr.secrecy import is_named_secret, is_secret_name

CONFIG = "config.json"
TIED = "tied_weights.json"
"""The names that the model fills in by itself from the weights that they are tied to. It is never released."""
_LABELS = ("id2label", "label2id")


def is_pretrained(network: nn.Module) -> bool:
    """Whether it is a transformers model. A program that has one has already imported that package."""
    module = sys.modules.get("transformers.modeling_utils")
    return module is not None and isinstance(unwrapped(network), module.PreTrainedModel)


def describe(network: nn.Module) -> dict[str, str]:
    """The text files that a checkpoint keeps for a release of a transformers model. Any other model has none."""
    model: Any = unwrapped(network)
    # The weights of a model with adapters have other names, which `from_pretrained` would fill at random.
    if not is_pretrained(model) or hasattr(model, "peft_config"):
        return {}
    config = json.loads(model.config.to_json_string(use_diff=True))
    config["architectures"] = [type(model).__name__.removeprefix("FSDP")]
    records = {CONFIG: _public(_with_dtype(config, model.dtype)), TIED: _followers(model)}
    if model.can_generate() and model.generation_config is not None:
        records["generation_config.json"] = _public(json.loads(model.generation_config.to_json_string(use_diff=True)))
    return {name: _text(record) for name, record in records.items()}


def followers(files: Mapping[str, str]) -> set[str] | None:
    """The names that a release may leave out. None if the model did not say, and then any tied name may go."""
    return set(json.loads(files[TIED])) if TIED in files else None


def released_files(files: Mapping[str, str], dtype: torch.dtype | None) -> dict[str, str]:
    """`dtype` is what the model is to be loaded in, if that is not what it was trained in."""
    released = {name: _without_secrets(text) for name, text in files.items() if name != TIED}
    if dtype and CONFIG in released:
        released[CONFIG] = _text(_with_dtype(json.loads(released[CONFIG]), dtype))
    return released


def _without_secrets(text: str) -> str:
    """The config of a foreign directory has not been through `describe`."""
    with suppress(ValueError, RecursionError):
        if isinstance(record := json.loads(text), dict):
            settings = {key: value for key, value in record.items() if key not in _LABELS}
            return text if redact_data(settings) == settings else _text(_public(record))
    return text


def _followers(model: nn.Module) -> list[str]:
    patterns = [
        (re.escape(f"{plain_name(model, prefix)}.") if prefix else "") + f"(?:{pattern.removeprefix('^')})"
        for prefix, module in model.named_modules(remove_duplicate=False)
        if _ties(module)
        for pattern in getattr(module, "_tied_weights_keys", None) or ()
    ]
    names = (plain_name(model, name) for name, _ in model.named_parameters(remove_duplicate=False))
    return [name for name in names if any(re.match(pattern, name) for pattern in patterns)]


def _ties(module: nn.Module) -> bool:
    """Weights that were tied by hand, against the config, are not tied again on loading."""
    return bool(getattr(getattr(module, "config", None), "tie_word_embeddings", True))


def _with_dtype(config: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    """The configs of a composite model's parts, and those of older releases of transformers, name it too."""

    def visit(node: dict[str, Any]) -> dict[str, Any]:
        parts = {key: visit(part) for key, part in node.items() if isinstance(part, dict) and "model_type" in part}
        return node | parts | {key: DTYPE_NAMES[dtype] for key in ("dtype", "torch_dtype") if key in node}

    return visit({**config, "dtype": None})


def _public(value: Any) -> Any:
    if isinstance(value, dict):
        kept = {key: item for key, item in value.items() if not _is_private(key, item)}
        return {key: item if key in _LABELS else _public(item) for key, item in kept.items()}
    if isinstance(value, list):
        return [_public(item) for item in value if not _is_private("", item)]
    return redact_text(value) if isinstance(value, str) else value


def _is_private(key: str, value: Any) -> bool:
    if not isinstance(value, str):
        return isinstance(value, dict) and is_secret_name(key)
    is_path = key in ("_name_or_path", "name_or_path") or (os.path.isabs(value) and len(value) > 1)
    return is_path or is_named_secret(key, value)


def _text(record: object) -> str:
    return json.dumps(record, indent=2, sort_keys=True) + "\n"
