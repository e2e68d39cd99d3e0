"""transformers is the judge."""

import json
import os
import subprocess
import sys

import pytest
import torch
import transformers as hf
from support.releases import contents, make_run, released
from torch import nn

from ckptmgr import EMA, CheckpointManager, publish
from ckptmgr.release.formats import describe

TOKENS = torch.tensor([[3, 14, 15, 9, 26, 5]])
SMALL = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def gpt2(**settings):
    sizes = {"vocab_size": 64, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 8}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, **settings))


MODELS = {
    "gpt2": gpt2,
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL, tie_word_embeddings=True)),
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**SMALL)),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=64, d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2, decoder_start_token_id=0)
    ),
    "mixtral": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**SMALL, num_key_value_heads=2, num_local_experts=2)),
}


def run_of(model, state=None):
    return make_run("run", {"model": state or dict(model.state_dict()), "files": describe(model)})


def logits(model):
    with torch.no_grad():
        return model.eval()(TOKENS, labels=TOKENS).logits


def load_strictly(model, place):
    loaded, info = type(model).from_pretrained(place, output_loading_info=True)
    assert not any(info.values())
    return loaded


@pytest.mark.parametrize("kind", MODELS)
def test_from_pretrained_on_a_sharded_release_gives_the_same_logits(kind):
    model = MODELS[kind]()
    place = publish(run_of(model), "out", max_shard_size="8kB")
    assert "model.safetensors.index.json" in os.listdir(place)
    assert torch.equal(logits(load_strictly(model, place)), logits(model))
    model.save_pretrained("theirs", save_original_format=False)
    assert released(place).keys() == released("theirs/model.safetensors").keys()
    ours, theirs = contents(place), contents("theirs")
    assert {name for name in ours if "safetensors" not in name} == {*theirs, "provenance.json"} - {"model.safetensors"}
    assert json.loads(ours["config.json"]) == json.loads(theirs["config.json"])


def test_the_tied_name_that_is_kept_does_not_depend_on_the_order():
    model = gpt2()
    found = released(publish(run_of(model, dict(reversed(model.state_dict().items())))))
    assert "transformer.wte.weight" in found and "lm_head.weight" not in found


@pytest.mark.parametrize("tie", ["head", "layers"])
def test_weights_tied_by_hand_are_stored_under_both_names(tie):
    model = gpt2(tie_word_embeddings=False)
    if tie == "head":
        model.lm_head.weight = model.transformer.wte.weight
    else:
        model.transformer.h[1].mlp = model.transformer.h[0].mlp
    assert torch.equal(logits(load_strictly(model, publish(run_of(model)))), logits(model))


def test_the_config_names_a_dtype_that_holds_every_weight():
    model = gpt2()
    assert load_strictly(model, publish(run_of(model), dtype="float16")).dtype == torch.float16
    model.transformer.ln_f.bias.data[0] = 1e5
    loaded = load_strictly(model, publish(run_of(model), dtype="float16"))
    assert loaded.transformer.ln_f.bias[0] == 1e5


def test_the_generation_config_survives():
    model = gpt2()
    model.generation_config.max_new_tokens = 11
    assert load_strictly(model, publish(run_of(model))).generation_config.max_new_tokens == 11


def test_no_path_or_secret_is_described_and_labels_are_untouched():
    labels = {0: "password", 1: "/m/09x0r"}
    model = gpt2(id2label=labels, label2id={label: i for i, label in labels.items()})
    model.config.update({"_name_or_path": "models/someone", "hub_token": "hunter2", "vocab": {"at": "/home/someone/v"}})
    model.generation_config.api_key = "hunter2"
    files = describe(model)
    assert not [word for word in ("someone", "hunter2") if word in "".join(files.values())]
    config = load_strictly(model, publish(run_of(model))).config
    assert (config.id2label, config.label2id) == (labels, model.config.label2id)


def test_wrappers_change_nothing():
    model = gpt2()
    plain = describe(model)
    assert describe(nn.DataParallel(model)) == plain
    model.lm_head = nn.DataParallel(model.lm_head)
    assert describe(model) == plain


def test_any_other_model_has_no_files_and_imports_no_transformers():
    assert describe(nn.Sequential(gpt2())) == {}
    code = "import sys, torch; from ckptmgr.release.formats import describe as d"
    code += "; assert d(torch.nn.Linear(1, 1)) == {} and 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_manager_releases_the_average_of_a_compiled_model_with_its_ties():
    model = gpt2()
    optimizer, ema = torch.optim.SGD(model.parameters(), lr=0.5), EMA(model, decay=0.5, tau=0)
    with CheckpointManager("run", model=torch.compile(model), optimizer=optimizer, ema=ema) as manager:
        model(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
        ema.update()
        manager.save()
        place = manager.publish(max_shard_size="8kB")
    found = logits(load_strictly(model, place))
    assert "lm_head.weight" not in released(place)
    assert not torch.equal(found, logits(model))
    with ema.applied():
        assert torch.equal(found, logits(model))
