import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file, save_model
from support.foreign import METADATA, SCHEMA, flip, network, opened, same, save, training_dict
from torch import nn

from ckptmgr import load, load_weights, publish
from ckptmgr.engine.tensors import TORCH_DTYPES, raw_bytes
from ckptmgr.errors import DamagedError, MismatchError, NotFoundError
from ckptmgr.interop.verifying import verify_source
from ckptmgr.release.convert import convert

SHARD = "hub/model-00002-of-00002.safetensors"


def test_every_dtype_that_the_library_writes():
    dtypes = {name: dtype for name, dtype in TORCH_DTYPES.items() if name != "complex128"}
    weights = {name: torch.randint(2, (3, 8), dtype=torch.uint8).view(dtype) for name, dtype in dtypes.items()}
    weights |= {"scalar": torch.tensor(2.0), "empty": torch.zeros(0, 2)}
    save_file(weights, "w.safetensors")
    loaded = load("w.safetensors")["model"]
    for name, value in weights.items():
        assert (loaded[name].dtype, loaded[name].shape) == (value.dtype, value.shape)
        assert bytes(raw_bytes(loaded[name])) == bytes(raw_bytes(value))


def test_a_cut_at_any_point_is_called_truncated():
    save_file(network().state_dict(), "w.safetensors")
    data = Path("w.safetensors").read_bytes()
    for size in (*range(1, 12), *range(12, len(data), 37), len(data) - 1):
        Path("cut.safetensors").write_bytes(data[:size])
        with pytest.raises(DamagedError, match="truncated"):
            load("cut.safetensors")
    Path("long.safetensors").write_bytes(data + b"xy")
    assert "2 bytes after" in verify_source("long.safetensors")[0]
    Path("lying.safetensors").write_bytes(data.replace(b"[8,4]", b"[9,4]"))
    assert "0.weight" in verify_source("lying.safetensors")[0]


def tied(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    model[1].weight = model[0].weight
    return model


def test_tied_weights_load_strictly_however_they_were_stored():
    save_model(tied(0), "noted.safetensors")
    save_file({"0.weight": tied(0)[0].weight}, "silent.safetensors")
    assert load("noted.safetensors")["model"].keys() == tied(0).state_dict().keys()
    for name in ("noted.safetensors", "silent.safetensors"):
        assert same(load_weights(tied(1), name).state_dict(), tied(0).state_dict())
    with pytest.raises(MismatchError, match=r"missing: 1\.weight"):
        load_weights(nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False)), "silent.safetensors")


def test_what_transformers_saves_loads_and_publishes():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        n_layer=1, n_head=2, n_embd=8, vocab_size=32, n_positions=8, bos_token_id=0, eos_token_id=0
    )
    model, other = (transformers.GPT2LMHeadModel(config).eval() for _ in range(2))
    model.save_pretrained("hub", max_shard_size=2000)
    assert len(list(Path("hub").glob("*.safetensors"))) > 1
    tokens = torch.arange(6)[None]
    assert torch.equal(load_weights(other, "hub")(tokens).logits, model(tokens).logits)
    again = transformers.AutoModelForCausalLM.from_pretrained(publish("hub", "release"))
    assert torch.equal(again(tokens).logits, model(tokens).logits)
    assert verify_source("hub") == []


def write_hub(suffix="safetensors"):
    weights, stem = network().state_dict(), "model" if suffix == "safetensors" else "pytorch_model"
    weight_map = {name: f"{stem}-0000{1 + name.startswith('3')}-of-00002.{suffix}" for name in weights}
    Path("hub").mkdir()
    for shard in set(weight_map.values()):
        part = {name: weights[name] for name in weights if weight_map[name] == shard}
        (save_file if suffix == "safetensors" else save)(part, f"hub/{shard}")
    index = Path(f"hub/{stem}.{suffix}.index.json")
    index.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}, indent=1), "utf-8-sig", newline="\r\n")
    Path("hub/manifest.json").write_text('{"of": "another tool"}')
    return index


@pytest.mark.parametrize("suffix", ["safetensors", "bin"])
def test_a_directory_or_its_index_is_a_source(suffix):
    for source in (write_hub(suffix), "hub"):
        assert same(load(source)["model"], network().state_dict())


@pytest.mark.parametrize(
    ("spoil", "named"),
    [
        (lambda index: Path(SHARD).unlink(), "missing the shard model-00002-of-00002"),
        (lambda index: index.unlink(), "missing their index"),
        (
            lambda index: Path(SHARD).write_text("version https://git-lfs.github.com/spec/v1\n"),
            "00002.safetensors is a Git LFS",
        ),
        (lambda index: Path(SHARD).write_text("<html>429</html>"), "00002.safetensors is an HTML page"),
        (lambda index: Path(SHARD).write_bytes(Path(SHARD).read_bytes()[:-4]), "00002.safetensors is truncated"),
        (lambda index: index.write_text("<html>429</html>"), "index.json is an HTML page"),
        (lambda index: index.write_bytes(index.read_bytes()[:90]), "index.json is not valid.*truncated"),
        (lambda index: index.write_text('{"weight_map": {"a": "../w.safetensors"}}'), "missing the shard"),
        (lambda index: save_file({"3.bias": torch.ones(1)}, SHARD), "do not hold 3.weight"),
    ],
)
def test_what_is_wrong_with_a_directory_is_named(spoil, named):
    spoil(write_hub())
    with pytest.raises(DamagedError, match=named) as raised:
        load("hub")
    assert verify_source("hub") == [str(raised.value)]


def test_a_directory_of_other_files():
    save(network().state_dict(), "some/a.pt")
    assert same(load("some")["model"], network().state_dict())
    save(network().state_dict(), "some/b.pt")
    with pytest.raises(NotFoundError, match=r"a\.pt, b\.pt\. Name the one"):
        load("some")


@pytest.mark.parametrize("destination", ["r.pt", "r.safetensors", "r", "sharded", None])
def test_our_releases_are_sources(destination):
    values = training_dict()
    convert(save(values, "last.pt"), "run")
    place = publish("run", destination, metadata={"mine": 1}, max_shard_size=100 if destination == "sharded" else None)
    source = place if destination else "run/release"
    state = load(source)
    assert same(state, {"model": values["model"], **SCHEMA, "imgsz_h": 64, "imgsz_w": 64, "mine": 1})
    assert not opened(source).resumable
    assert verify_source(source) == []
    assert same(torch.load(publish(source, "again.pt")), state)


def test_a_release_keeps_a_submodule_called_module():
    model = nn.ModuleDict({"module": nn.Linear(2, 2)})
    save_file(model.state_dict(), "w.safetensors")
    assert same(load(publish("w.safetensors", "r.pt", metadata=METADATA))["model"], model.state_dict())
    assert same(
        load_weights(nn.ModuleDict({"module": nn.Linear(2, 2)}), save(model.state_dict(), "w.pt")).state_dict(),
        model.state_dict(),
    )


def test_a_release_is_checked_against_its_provenance():
    Path("notes.txt").write_text("for users")
    publish(save(network().state_dict(), "w.pt"), "r", files=["notes.txt"])
    flip("r/model.safetensors", network()[0].weight)
    with pytest.raises(DamagedError, match="SHA-256"):
        load("r")
    Path("r/notes.txt").unlink()
    assert sorted(("SHA-256" in problem, "missing notes.txt" in problem) for problem in verify_source("r")) == [
        (False, True),
        (True, False),
    ]
