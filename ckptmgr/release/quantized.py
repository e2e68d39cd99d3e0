"""Telling what belongs to quantization from ordinary weights, which alone may be cast or averaged.

Each library has its own names for scales and zero points, but all keep them in the module whose codes they decode.
So it is the modules that are looked for, and in one of them everything but `weight` and `bias` stays as it is.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ckptmgr.engine.lazy import Stored

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_ORDINARY = re.compile(r"weight|(?!weight_)(\w+_)?bias|(weight|bias)_(g|v|orig)|\w*(logit|layer)_?scale\w*")
_CODES = re.compile(r"(?i)weight|packed|codes|qdata|^w_q$")
_SCALE = r"(\w*_)?(scales?|scaling_factor|a(bs)?max)(_\w+)?"
_MARK = re.compile(rf"_q_\w+|(\w+_)?(zero_?points?|qzeros)|k?v_scale|\w+_integer|weight_(block_\w+|{_SCALE})")
"""What shows a module to be quantized even while its weight is a float, or it has none."""
_QUANTIZER = re.compile(
    r"(?<![^._])((weight|input|output|act|activation|bias|bmm|fake)_?quant|observer|activation_post_process)"
)
_OF_ACTIVATIONS = re.compile(rf"(input|output|act|activation|q|k|prob)_{_SCALE}|scales|a(bs)?max")
"""These are a quantizer's in a model that is quantized somewhere, and ordinary in any other."""


class Quantized(NamedTuple):
    codes: set[str]
    """The weights in their quantized form."""
    constants: set[str]
    """Scales, zero points, ranges and the like."""


def find_quantized(weights: Mapping[str, Any]) -> Quantized:
    modules: dict[str, dict[str, Stored]] = defaultdict(dict)
    for name, tensor in weights.items():
        if isinstance(tensor, Stored):
            modules[name[: name.rfind(".") + 1]][name.rpartition(".")[2]] = tensor

    # bitsandbytes has its constants below the weight, whose bytes it may pass off as floats.
    codes = {module[:-1] for module in modules if isinstance(weights.get(module[:-1]), Stored)}
    codes |= {module + name for module, own in modules.items() for name in own if _holds_codes(name, own)}
    marked = {
        module
        for module, own in modules.items()
        if module[:-1] in codes
        or _QUANTIZER.search(module)
        or any(module + name in codes or _is_mark(module, name, own) for name in own)
    }
    marked |= {name.removesuffix("weight.") for name in marked}  # quanto makes a module of the weight
    constants = {
        module + name
        for module, own in modules.items()
        for name in own
        if (not _ORDINARY.fullmatch(name) if module in marked else marked and _OF_ACTIVATIONS.fullmatch(name))
    }
    return Quantized(codes, constants - codes)


def _holds_codes(name: str, module: Mapping[str, Stored]) -> bool:
    """Masks, indices and counters are integers too, but have no such name and no scale beside them."""
    dtype, is_matrix = module[name].dtype, len(module[name].shape) > 1
    if dtype in FLOATS or dtype.is_complex or dtype in (torch.bool, torch.int64):
        return False
    if dtype.is_floating_point or (_CODES.search(name) and not name.endswith("mask")):
        return True
    has_scale = any(re.fullmatch(_SCALE, other.lower()) and not _ORDINARY.fullmatch(other) for other in module)
    return is_matrix and has_scale and not re.search(r"mask|index|ids|bias", name)


def _is_mark(module: str, name: str, own: Mapping[str, Stored]) -> bool:
    if _MARK.fullmatch(name):
        return True
    return bool(re.fullmatch(_SCALE, name) if "quant" in module else name == "input_scale" and "weight" in own)
