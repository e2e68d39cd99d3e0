"""The `quant` manifest, and the packed tensors that it promises."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from ckptmgr.errors import listed
from ckptmgr.schema.fields import Count, Fields, absent, type_errors

_FAMILIES = ("yolo9", "rfdetr", "birefnet", "feynobg")
_CASTS = ("fp16", "bf16")
_PACKED = "weight_packed"


class _Packing(NamedTuple):
    dtype: str
    group_bytes: int | None
    """How many bytes of a row share one scale. None if the weight keeps its shape."""
    companions: dict[str, tuple[str, str]]
    """Each with its dtype and its shape, in which O counts the outputs and G the groups of a row."""


_RANGES = {"_q_act_lo": ("float32", "1"), "_q_act_hi": ("float32", "1"), "_q_calibrated": ("uint8", "1")}
_PER_ROW = {"_q_w_scale": ("float32", "O"), **_RANGES}
_PER_GROUP = {"_q_w_gscale": ("float32", "OG"), **_RANGES}
_PACKINGS = {
    "int8": _Packing("int8", None, _PER_ROW),
    "fp8": _Packing("float8_e4m3fn", None, _PER_ROW),
    "w4a16": _Packing("uint8", 64, _PER_GROUP),
    "w4a8": _Packing("uint8", 64, _PER_GROUP),
    "int2": _Packing("uint8", 16, _PER_GROUP),
    "nvfp4": _Packing("uint8", 8, {"weight_block_scale": ("float8_e4m3fn", "OG"), "_q_w_amax": ("float32", "1")}),
    "mxfp4": _Packing("uint8", 16, {"weight_block_exp": ("int8", "OG")}),
}
_REQUIRED: Fields = {"recipe": Literal[(*_CASTS, *_PACKINGS)]}
_OPTIONAL: Fields = {
    "schema": Literal["1.0"],
    "keep_high_precision": list[str],
    "execution": Literal["native", "simulated"],
    "calibrated": bool,
    "calib_data": str | None,
    "calib_samples": Count,
    "calib_algorithm": Literal["minmax", "percentile", "mse", "entropy", "auto", None],
    "module_count": Count,
    "state": Literal["prepared", "finalized"],
    "remainder": Literal["fp16", "fp32", "bf16"],
    "fp8_tensorwise_weights": list[str],
}


def quant_errors(manifest: Any, family: object, weights: Fields) -> list[str]:
    """`weights` are anything with a `shape` and a `dtype`. If there are none, only the manifest is checked."""
    if not isinstance(manifest, dict):
        return ["quant must be a dict"]
    errors = [*absent(manifest, _REQUIRED, "quant."), *type_errors(manifest, {**_REQUIRED, **_OPTIONAL}, "quant.")]
    if errors:
        return errors
    recipe = manifest["recipe"]
    execution, remainders = ("native", [recipe]) if recipe in _CASTS else ("simulated", ["fp16", "fp32"])
    if family not in _FAMILIES:
        errors.append(f"quant needs a model_family among {listed(_FAMILIES)}")
    if manifest.get("execution", execution) != execution:
        errors.append(f"quant.execution must be {execution!r} for the recipe {recipe}")
    if manifest.get("remainder", remainders[0]) not in remainders:
        errors.append(f"quant.remainder must be {' or '.join(remainders)} for the recipe {recipe}")
    if manifest.get("fp8_tensorwise_weights") and recipe != "fp8":
        errors.append("quant.fp8_tensorwise_weights is only for the recipe fp8")
    return [*errors, *(_weight_errors(manifest, weights) if weights else ())]


def _weight_errors(manifest: Fields, weights: Fields) -> Iterator[str]:
    packed = [name for name in weights if str(name).rpartition(".")[2] == _PACKED]
    recipe, state = manifest["recipe"], manifest.get("state", "prepared")
    if recipe in _CASTS or state == "prepared":
        if packed:
            yield f"quant is {recipe}, {state}, which packs no weights, but model has {listed(packed, 3)}"
        return
    # A module that is reached by two names is counted once.
    distinct = {item.data_ptr() if hasattr(item, "data_ptr") else id(item) for item in map(weights.get, packed)}  # type: ignore[union-attr]
    if not packed:
        yield f"quant is finalized, but model has no {_PACKED} tensors"
    elif not len(distinct) <= manifest.get("module_count", len(packed)) <= len(packed):
        yield f"quant.module_count is {manifest['module_count']}, but model has {len(packed)} packed weights"
    for name in packed:
        yield from _module_errors(name.removesuffix(_PACKED), recipe, weights)


def _module_errors(module: str, recipe: str, weights: Fields) -> Iterator[str]:
    packing = _PACKINGS[recipe]
    dtype, shape = _described(weights[module + _PACKED])
    fits = len(shape) == 2 and not shape[1] % packing.group_bytes if packing.group_bytes else len(shape) >= 2
    if dtype != packing.dtype or not fits:
        rows = f" with rows of a multiple of {packing.group_bytes}" if packing.group_bytes else ""
        yield f"{module}{_PACKED} is {dtype} {shape}, but quant.recipe {recipe} packs a {packing.dtype} matrix{rows}"
        return
    if f"{module}weight" in weights:
        yield f"quant is finalized, but {module}weight is still beside its packed form"
    lengths = {"1": 1, "O": shape[0], "G": shape[1] // (packing.group_bytes or 1)}
    for name, (kind, dimensions) in packing.companions.items():
        expected = kind, [lengths[dimension] for dimension in dimensions]
        found = "{} {}".format(*_described(weights[module + name])) if module + name in weights else "missing"
        if found != (needed := "{} {}".format(*expected)):
            yield f"{module}{name} is {found}, but quant.recipe {recipe} needs {needed}"


def _described(tensor: object) -> tuple[str, list[int]]:
    return str(getattr(tensor, "dtype", type(tensor).__name__)).removeprefix("torch."), [*getattr(tensor, "shape", ())]
