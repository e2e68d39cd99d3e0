"""Which dtype each tensor of a release gets, and what LibreYOLO's `quant` manifest must then say."""

from collections.abc import Mapping
from typing import Any

import torch

from ckptmgr.engine.lazy import Stored
from ckptmgr.engine.tensors import DTYPE_NAMES
from ckptmgr.errors import OptionError
from ckptmgr.release.quantized import FLOATS, find_quantized

_REMAINDERS = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}
_LIBREYOLO_CONSTANTS = ("_q_", "weight_block_")
Quant = Mapping[str, Any]


def quant_manifest(metadata: Mapping[str, Any]) -> Quant | None:
    return metadata.get("quant") if "schema_version" in metadata else None


def plain_floats(weights: Mapping[str, Any], manifest: Quant | None) -> list[str]:
    """The tensors that are ordinary numbers. In a LibreYOLO file the schema says which are not."""
    floats = [name for name, tensor in weights.items() if isinstance(tensor, Stored) and tensor.dtype in FLOATS]
    if manifest:
        return [name for name in floats if not name.rpartition(".")[2].startswith(_LIBREYOLO_CONSTANTS)]
    codes, constants = find_quantized(weights)
    return [name for name in floats if name not in codes and name not in constants]


def to_cast(weights: Mapping[str, Any], manifest: Quant | None) -> list[str]:
    names = plain_floats(weights, manifest)
    if not manifest or has_remainder(manifest):
        return names
    # The codes of a prepared file are yet to be made from its float32 weights. mxfp4 leaves no mark on its modules.
    marked = {name[: name.rfind(".") + 1] + "weight" for name in weights if name.rpartition(".")[2].startswith("_q_")}
    if manifest["recipe"] == "mxfp4":
        marked = {name for name in names if name.endswith("weight") and len(weights[name].shape) == 2}
    return [name for name in names if name not in marked]


def is_cast_recipe(manifest: Quant) -> bool:
    return manifest["recipe"] in _REMAINDERS.values()


def has_remainder(manifest: Quant) -> bool:
    """Whether LibreYOLO loads every ordinary tensor in one dtype, whatever the file has."""
    return is_cast_recipe(manifest) or manifest.get("state") == "finalized"


def after_cast(manifest: Quant, dtype: torch.dtype, where: str) -> Quant:
    if not has_remainder(manifest):
        return {key: value for key, value in manifest.items() if key != "remainder"}
    allowed = [manifest["recipe"]] if is_cast_recipe(manifest) else ["fp16", "fp32"]
    if _REMAINDERS[dtype] not in allowed:
        raise OptionError(
            f"{where} is quantized with the recipe {manifest['recipe']}, for which quant.remainder cannot be "
            f"{DTYPE_NAMES[dtype]}. Leave dtype out, or choose {' or '.join(allowed)}."
        )
    is_stated = "remainder" in manifest or manifest.get("state") == "finalized"
    return {**manifest, "remainder": _REMAINDERS[dtype]} if is_stated else manifest
