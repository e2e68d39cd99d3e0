"""A directory for `from_pretrained`: safetensors, and the configs that a checkpoint has kept from the live model."""

import json
import re
from typing import Any

import torch
from torch import nn

from ckptmgr.engine.weights import plain_name, unwrapped
from ckptmgr.release.draft import Draft
from ckptmgr.release.formats.safetensors import SafetensorsFormat
from ckptmgr.release.huggingface import config_text, is_pretrained, public_config, with_dtype, without_secrets

CONFIG = "config.json"
TIED = "tied_weights.json"
"""The names that the model fills in by itself from the weights that they are tied to. It is never released."""


class TransformersFormat(SafetensorsFormat):
    def describe(self, module: nn.Module) -> dict[str, str]:
        model: Any = unwrapped(module)
        # The weights of a model with adapters have other names, which `from_pretrained` would fill at random.
        if not is_pretrained(model) or hasattr(model, "peft_config"):
            return {}
        config = json.loads(model.config.to_json_string(use_diff=True))
        config["architectures"] = [type(model).__name__.removeprefix("FSDP")]
        records = {CONFIG: public_config(with_dtype(config, model.dtype)), TIED: _tied_names(model)}
        if model.can_generate() and model.generation_config is not None:
            generation = json.loads(model.generation_config.to_json_string(use_diff=True))
            records["generation_config.json"] = public_config(generation)
        return {name: config_text(record) for name, record in records.items()}

    def revise(self, texts: dict[str, str], draft: Draft) -> dict[str, str]:
        texts = {name: without_secrets(text) for name, text in texts.items() if name != TIED}
        # A model that is loaded in the narrow dtype would overflow in the tensors that were spared.
        if CONFIG in texts and (dtype := torch.float32 if draft.cast.spared else draft.request.dtype):
            texts[CONFIG] = config_text(with_dtype(json.loads(texts[CONFIG]), dtype))
        return texts

    def accepts(self, draft: Draft) -> bool:
        return TIED in draft.described

    def omittable(self, draft: Draft) -> set[str]:
        return set(json.loads(draft.described[TIED]))


def _tied_names(model: nn.Module) -> list[str]:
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
