import pytest
import torch
from support.foreign import SCHEMA, same, save
from torch import nn

from ckptmgr import load
from ckptmgr.interop.verifying import verify_source
from ckptmgr.schema import validate_checkpoint_metadata

api = pytest.importorskip("libreyolo.quant.api")
RECIPES = ["int8", "fp8", "w4a16", "w4a8", "int2", "nvfp4", "mxfp4"]


def quantized(recipe, state="finalized"):
    """Packed by LibreYOLO's own modules. The inputs are no multiple of any group."""
    model = nn.Sequential(nn.Linear(150, 6), nn.Conv2d(2, 4, 3) if recipe in ("int8", "fp8") else nn.Linear(6, 4))
    api._swap_selected(model, recipe, dict(model.named_children()))
    if state == "finalized":
        for module in model:
            module.make_finalized()
    manifest = {"schema": "1.0", "recipe": recipe, "execution": "simulated", "module_count": 2, "state": state}
    return {"model": model.state_dict(), **SCHEMA, "model_family": "yolo9", "quant": manifest}


@pytest.mark.parametrize("state", ["prepared", "finalized"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_what_libreyolo_packs_is_valid_and_reads_back(recipe, state):
    checkpoint = quantized(recipe, state)
    assert validate_checkpoint_metadata(checkpoint) == []
    assert verify_source(save(checkpoint, "q.pt")) == []
    loaded = load("q.pt")
    assert loaded["quant"] == checkpoint["quant"]
    as_bytes = [{k: v.reshape(-1).view(torch.uint8) for k, v in c["model"].items()} for c in (loaded, checkpoint)]
    assert same(*as_bytes)


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_tensor_of_a_packed_module_is_checked(recipe):
    checkpoint = quantized(recipe)
    weights = checkpoint["model"]
    unused = "0._q_w_scale" if "0._q_w_gscale" in weights else None
    for name in (name for name in weights if name.startswith("0.") and name not in ("0.bias", unused)):
        for spoiled in ({name: weights[name].to(torch.float16)}, {name: weights[name].flatten().repeat(2)}):
            (error,) = validate_checkpoint_metadata({**checkpoint, "model": {**weights, **spoiled}})
            assert error.startswith(name)
        assert validate_checkpoint_metadata({**checkpoint, "model": {k: v for k, v in weights.items() if k != name}})


@pytest.mark.parametrize(
    ("state", "changes", "named"),
    [
        ("finalized", {"state": "prepared"}, "packs no weights"),
        ("prepared", {"state": "finalized"}, "no weight_packed"),
        ("finalized", {"recipe": "fp8"}, "float8_e4m3fn"),
        ("finalized", {"module_count": 3}, "module_count"),
        ("finalized", {"module_count": 1}, "module_count"),
        ("finalized", {"remainder": "bf16"}, "remainder"),
        ("finalized", {"execution": "native"}, "execution"),
        ("finalized", {"fp8_tensorwise_weights": ["0"]}, "only for the recipe fp8"),
        ("finalized", {"calib_samples": -1}, "calib_samples"),
    ],
)
def test_the_manifest_must_agree(state, changes, named):
    checkpoint = quantized("int8", state)
    checkpoint["quant"] |= changes
    assert named in validate_checkpoint_metadata(checkpoint)[0]


def test_casts_and_families():
    cast = {"recipe": "bf16", "execution": "native", "state": "finalized", "remainder": "bf16"}
    checkpoint = {"model": {"w": torch.ones(1).bfloat16()}, **SCHEMA, "quant": cast}
    assert validate_checkpoint_metadata({**checkpoint, "model_family": "rfdetr"}) == []
    assert "model_family" in validate_checkpoint_metadata(checkpoint)[0]
