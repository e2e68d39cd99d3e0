"""Hugging Face models and their configs, for every format that deals with them."""

import json
import os
import sys
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from ckptmgr.engine.tensors import DTYPE_NAMES
from ckptmgr.engine.weights import unwrapped
from ckptmgr.redact import redact_data, redact_text
from ckptmgr.secrecy import is_named_secret, is_secret_name

_LABELS = ("id2label", "label2id")


def is_pretrained(network: nn.Module) -> bool:
    """Whether it is a transformers model. A program that has one has already imported that package."""
    module = sys.modules.get("transformers.modeling_utils")
    return module is not None and isinstance(unwrapped(network), module.PreTrainedModel)


def without_secrets(text: str) -> str:
    """The config of a foreign directory was not cleaned when it was saved."""
    with suppress(ValueError, RecursionError):
        if isinstance(record := json.loads(text), dict):
            settings = {key: value for key, value in record.items() if key not in _LABELS}
            return text if redact_data(settings) == settings else config_text(public_config(record))
    return text


def with_dtype(config: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    """The configs of a composite model's parts, and those of older releases of transformers, name it too."""

    def visit(node: dict[str, Any]) -> dict[str, Any]:
        parts = {key: visit(part) for key, part in node.items() if isinstance(part, dict) and "model_type" in part}
        return node | parts | {key: DTYPE_NAMES[dtype] for key in ("dtype", "torch_dtype") if key in node}

    return visit({**config, "dtype": None})


def public_config(value: Any) -> Any:
    if isinstance(value, dict):
        kept = {key: item for key, item in value.items() if not _is_private(key, item)}
        return {key: item if key in _LABELS else public_config(item) for key, item in kept.items()}
    if isinstance(value, list):
        return [public_config(item) for item in value if not _is_private("", item)]
    return redact_text(value) if isinstance(value, str) else value


def _is_private(key: str, value: Any) -> bool:
    if not isinstance(value, str):
        return isinstance(value, dict) and is_secret_name(key)
    is_path = key in ("_name_or_path", "name_or_path") or (os.path.isabs(value) and len(value) > 1)
    return is_path or is_named_secret(key, value)


def config_text(record: object) -> str:
    return json.dumps(record, indent=2, sort_keys=True) + "\n"
