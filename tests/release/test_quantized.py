"""A cast or an average leaves alone what belongs to quantization, and only that."""

import json
from pathlib import Path

import pytest
import torch
from support.cli import invoke
from support.releases import make_run, released, same

from ckptmgr import load, publish
from ckptmgr.errors import OptionError
from ckptmgr.release import average
from ckptmgr.schema import wrap_libreyolo_checkpoint

FP8 = torch.ones(4, 4).to(torch.float8_e4m3fn)
BYTES, WORDS = torch.ones(4, 2, dtype=torch.uint8), torch.ones(4, 2, dtype=torch.int32)
NOT_NUMBERS = torch.tensor([[255, 255, 0, 127]], dtype=torch.uint8).view(torch.bfloat16)
# The codes, then the floats that must stay, then the floats of the same modules that are cast.
LAYOUTS = {
    "fp8": ({"a.weight": FP8}, "a.weight_scale_inv a.activation_scale a.input_scale_ub", "a.bias"),
    "fp8 experts": ({"e.down_proj": FP8}, "e.down_proj_scale_inv", "e.down_proj_bias"),
    "compressed-tensors": (
        {"a.weight_packed": WORDS},
        "a.weight_scale a.weight_global_scale attn.k_scale attn.q_scale",
        "a.bias",
    ),
    "calibrated": ({}, "a.weight_scale a.weight_zero_point a.input_scale b.input_scale", "a.weight b.weight"),
    "cache": ({}, "attn.k_scale attn.v_scale", "attn.q_proj.weight"),
    "GPTQ and AWQ": ({"a.qweight": WORDS, "a.qzeros": WORDS}, "a.scales mlp.act.scales", "a.bias"),
    "bitsandbytes 8": ({"a.weight": BYTES.to(torch.int8)}, "a.SCB", "a.bias a.lora_A.default.weight"),
    "bitsandbytes 4": ({"a.weight": BYTES}, "a.weight.absmax a.weight.quant_map a.weight.nested_absmax", "a.bias"),
    "bitsandbytes under FSDP": ({"a.weight": NOT_NUMBERS}, "a.weight.absmax", "a.bias"),
    "torch.ao": (
        {"quant.zero_point": torch.tensor([3]), "a.zero_point": torch.tensor(3)},
        "quant.scale a.scale b.weight_fake_quant.scale b.activation_post_process.min_val b.activation_post_process.eps",
        "b.weight b.bias",
    ),
    "quanto": ({"a.weight._data": BYTES.to(torch.int8)}, "a.weight._scale a.weight._shift a.output_scale", "a.bias"),
    "HQQ": ({"a.W_q": BYTES}, "a.scale a.zero", "a.bias"),
    "AQLM": ({"a.codes": BYTES.to(torch.int16)}, "a.codebooks a.scales", "a.bias"),
    "Model Optimizer": ({}, "a.input_quantizer._amax a.input_quantizer._pre_quant_scale", "a.weight"),
    "LibreYOLO": ({}, "a._q_w_scale a._q_act_lo", "a.weight"),
    "unheard of": ({"a.lattice": BYTES}, "a.row_scale a.rotation", "a.bias"),
}
ORDINARY = (
    "logit_scale block.layer_scale block.layer_scale_1 norm.scale head.scales.0.scale attn2.logit_scale "
    "decoder.reg_scale quant_conv.weight quantize.embedding.weight quantizer.codevectors gpt.masked_bias"
)
INTEGERS = {"attn2.relative_position_index": WORDS, "gpt.bias": BYTES, "norm.num_batches_tracked": torch.tensor(5)}


def floats(names, value=1.2345e-5):
    return {name: torch.full((4, 1), value) for name in names.split()}


def cast(tensors, dtype):
    return {name: tensor.to(dtype) for name, tensor in tensors.items()}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_cast_rounds_only_ordinary_numbers(layout):
    codes, constants, ordinary = LAYOUTS[layout]
    kept = {name: tensor.clone() for name, tensor in (codes | INTEGERS).items()} | floats(constants)
    run = make_run("run", kept | (plain := floats(f"{ordinary} {ORDINARY}")))
    assert same(released(publish(run, "out", dtype="float16")), kept | cast(plain, torch.float16))


@pytest.mark.parametrize("layout", sorted(LAYOUTS.keys() - {"compressed-tensors"}))
def test_an_average_takes_the_constants_from_the_newest(layout):
    codes, constants, ordinary = LAYOUTS[layout]

    def state(constant, value):
        own = {name: tensor.clone() for name, tensor in codes.items()}
        return own | floats(constants, constant) | floats(f"{ordinary} {ORDINARY}", value)

    expected = state(0.3, 2.0) | cast(floats(f"{ordinary} {ORDINARY}", 2.0), torch.float16)
    run = make_run("run", state(0.1, 1.0), state(0.3, 3.0))
    assert same(released(average(run, "out", last=2, dtype="float16")), expected)


def test_in_a_model_that_is_not_quantized_every_scale_is_cast():
    plain = floats(f"{ORDINARY} attn.q_scale attn.k_scale output_scale neck.scales conv.weight conv.scale")
    assert same(released(publish(make_run("run", plain), "out", dtype="bfloat16")), cast(plain, torch.bfloat16))


def test_codes_that_differ_cannot_be_averaged():
    states = [{"a.qweight": WORDS * step, **floats("a.scales")} for step in (1, 2)]
    with pytest.raises(OptionError, match=r"cannot be averaged: a\.qweight"):
        average(make_run("run", *states), "out", last=2)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("zipped", [True, False])
def test_tensors_that_torch_has_quantized(zipped):
    weight = torch.quantize_per_channel(
        torch.randn(2, 3), torch.tensor([0.1, 0.03]), torch.zeros(2).long(), 0, torch.qint8
    )
    state = {
        "a.weight": weight,
        "a.scale": torch.tensor(1.2345e-5),
        "a.zero_point": torch.tensor(3),
        **floats("b.weight"),
    }
    torch.save(state, "in.pt", _use_new_zipfile_serialization=zipped)
    found = released(publish("in.pt", "out.pt", dtype="float16"))
    assert torch.equal(found.pop("a.weight").dequantize(), state.pop("a.weight").dequantize())
    assert same(found, state | cast(floats("b.weight"), torch.float16))


RANGES = {"c._q_act_lo": torch.zeros(1), "c._q_act_hi": torch.ones(1), "c._q_calibrated": torch.ones(1).byte()}
PREPARED = {**RANGES, "c._q_w_scale": torch.full((4,), 1.2345e-5)}
FINALIZED = {**PREPARED, "c.weight_packed": BYTES.to(torch.int8)}


def libreyolo(weights, **quant):
    metadata = {"model_family": "rfdetr", "size": "n", "task": "detect", "nc": 1, "names": ["a"], "imgsz": 64}
    torch.save(wrap_libreyolo_checkpoint(weights, **metadata, quant={"recipe": "int8", **quant}), "in.pt")
    return "in.pt"


@pytest.mark.parametrize(
    ("was", "stated", "dtype", "remainder"),
    [
        (torch.float32, {"remainder": "fp32"}, torch.float16, "fp16"),
        (torch.float32, {}, torch.float16, "fp16"),
        (torch.float16, {"remainder": "fp16"}, torch.float32, "fp32"),
    ],
)
def test_the_remainder_follows_the_cast(was, stated, dtype, remainder, capsys):
    plain = cast(floats("c.bias head.weight head.output_scale"), was)
    source = libreyolo(FINALIZED | plain, state="finalized", **stated)
    invoke(capsys, "publish", source, "out", "--dtype", remainder)
    for place in (publish(source, "out.pt", dtype=dtype), "out"):
        assert same(released(place), FINALIZED | cast(plain, dtype)) and load(place)["quant"]["remainder"] == remainder


def test_an_overflow_keeps_the_whole_remainder_wide(caplog):
    weights = FINALIZED | floats("head.weight") | floats("norm.running_var", 3.6e9)
    place = publish(libreyolo(weights, state="finalized", remainder="fp32"), "out", dtype="float16")
    assert same(released(place), weights) and "norm.running_var" in caplog.text
    assert json.loads(Path("out/metadata.json").read_text())["quant"]["remainder"] == "fp32"


@pytest.mark.parametrize(
    ("weights", "quant", "dtype"),
    [
        (FINALIZED, {"state": "finalized"}, "bfloat16"),
        (cast(floats("a.weight"), torch.float16), {"recipe": "fp16"}, "float32"),
        (cast(floats("a.weight"), torch.bfloat16), {"recipe": "bf16", "remainder": "bf16"}, "float16"),
        (floats("a.weight", 1e9), {"recipe": "fp16"}, "float16"),
    ],
)
def test_a_remainder_that_libreyolo_does_not_have_is_refused(weights, quant, dtype):
    with pytest.raises(OptionError, match=r"quant\.remainder cannot"):
        publish(libreyolo(weights, **quant), "out.pt", dtype=dtype)
    assert not Path("out.pt").exists()


@pytest.mark.parametrize(("recipe", "marks"), [("int8", PREPARED), ("mxfp4", {})])
def test_a_prepared_file_keeps_the_weights_that_its_codes_come_from(recipe, marks):
    kept, plain = marks | floats("c.weight"), {"norm.weight": torch.ones(3), "c.bias": torch.ones(4)}
    place = publish(libreyolo(kept | plain, recipe=recipe), "out.pt", dtype="float16")
    assert same(released(place), kept | cast(plain, torch.float16)) and load(place)["quant"] == {"recipe": recipe}
