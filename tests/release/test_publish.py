import json
import os
import stat
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_model
from support.releases import METADATA, contents, make_run, provenance, released, same, weights
from torch import nn

from ckptmgr import CheckpointError, Run, load, load_weights, publish
from ckptmgr.engine.tensors import TORCH_DTYPES
from ckptmgr.errors import DamagedError, NotFoundError, OptionError, UnstorableError
from ckptmgr.release import casting
from ckptmgr.run import Checkpoint

LAYOUTS = {
    "pt": ("out.pt", {}),
    "file": ("out.safetensors", {}),
    "directory": ("out", {}),
    "shards": ("out", {"max_shard_size": 1500}),
}


@pytest.fixture(params=LAYOUTS)
def publish_as(request):
    destination, layout = LAYOUTS[request.param]
    return lambda source, **options: publish(source, destination, **layout, **options)


def training_state(seed, **more):
    moments = {"state": {0: {"exp_avg": torch.ones(16, 16)}}, "param_groups": [{"lr": 0.1, "params": [0]}]}
    return {
        "model": weights(seed),
        "ema": weights(seed + 100),
        "ema_updates": 7,
        "optimizer": [moments],
        "config": {"data": "/home/someone/private.yaml"},
        "loss": 0.5,
        "rng_state": {"torch": torch.get_rng_state()},
        **more,
    }


def test_releases_the_best_average_and_leaves_the_run_alone(publish_as):
    run = make_run("run", *map(training_state, range(3)), losses=[2.0, 1.0, 3.0])
    before = contents(run)
    assert same(released(publish_as(run)), weights(101))
    assert contents(run) == before
    assert len(os.listdir()) == 2
    everything = b"".join(data for name, data in contents(".").items() if name.startswith("out"))
    assert not [word for word in (b"someone", b"exp_avg", b"epoch", b"ema", os.getcwd().encode()) if word in everything]


def test_which_chooses_another_checkpoint():
    run = make_run("run", *map(weights, range(3)), losses=[2.0, 1.0, 3.0])
    assert same(released(publish(run, "a", which="last")), weights(2))
    assert same(released(publish(run, "b", which=1)), weights(0))
    assert same(released(publish(Run(run).checkpoints[0], "c")), weights(0))


def damage(checkpoint, part):
    shard = next(Path(checkpoint.path).glob(f"{part}-*.safetensors"))
    data = bytearray(shard.read_bytes())
    data[-1] ^= 1
    shard.write_bytes(data)


def test_a_damaged_best_is_an_error_and_the_earlier_release_stays(publish_as):
    run = make_run("run", weights(0), weights(1), losses=[2.0, 1.0])
    earlier = publish_as(run, which=1)
    damage(Run(run).best, "model")
    with pytest.raises(DamagedError, match="checksum"):
        publish_as(run)
    assert same(released(earlier), weights(0))
    assert len(os.listdir()) == 2


def test_without_a_metric_a_damaged_last_gives_way_to_the_one_before():
    run = make_run("run", weights(0), weights(1))
    damage(Run(run).last, "model")
    assert same(released(publish(run)), weights(0))


def test_reads_only_the_weights_that_it_releases(monkeypatch):
    run, names, read = make_run("run", training_state(0)), [], Checkpoint.read_unchecked
    monkeypatch.setattr(
        Checkpoint, "read_unchecked", lambda self, file, *rest: names.append(file.name) or read(self, file, *rest)
    )
    publish(run)
    assert [name for name in names if name.endswith(".safetensors")] == ["ema-00000-00000.safetensors"]


def test_the_automatic_release_is_safetensors_with_provenance():
    run = make_run("run", weights(0), weights(1), losses=[0.25, 0.5])
    assert publish(run) == os.path.abspath("run/release")
    assert sorted(os.listdir("run/release")) == ["model.safetensors", "provenance.json"]
    record = provenance("run/release")
    assert (record["step"], record["metric"], record["parent"]) == (1, {"val_loss": 0.25}, Run(run).best.digest)
    assert [item.step for item in Run(run).checkpoints] == [1, 2]


def test_with_schema_metadata_it_is_a_lean_pt_that_libreyolo_accepts():
    judge = pytest.importorskip("libreyolo.utils.serialization")
    run = make_run("run", training_state(0, metadata={**METADATA, "letterbox_pad": "center", "team": "vision"}))
    assert publish(run) == os.path.abspath("run/release/model.pt")
    file = torch.load("run/release/model.pt", weights_only=True)
    assert judge.validate_checkpoint_metadata(file) == []
    assert same(file.pop("model"), weights(100))
    assert file.pop("libreyolo_version")
    assert file == {
        **METADATA,
        "schema_version": "1.0",
        "task": "detect",
        "names": {0: "red", 1: "blue"},
        "imgsz_h": 64,
        "imgsz_w": 64,
        "letterbox_pad": "center",
        "team": "vision",
    }


def test_naming_the_automatic_pt_keeps_its_provenance_true():
    run = make_run("run", {"model": weights(0), "metadata": METADATA}, {"model": weights(1), "metadata": METADATA})
    publish(run, publish(run), which=1)
    assert same(released("run/release"), weights(0))


def test_without_metadata_a_pt_claims_no_schema():
    assert list(torch.load(publish(make_run("run", weights(0)), "out.pt"))) == ["model"]


def test_metadata_is_laid_over_the_stored_and_checked():
    run = make_run("run", {"model": weights(0), "metadata": {**METADATA, "imgsz_h": 32, "imgsz_w": 64}})
    file = torch.load(publish(run, "out.pt", metadata={"imgsz": 96, "score": np.float32(0.5)}), weights_only=True)
    assert (file["imgsz_h"], file["imgsz_w"], file["score"]) == (96, 96, 0.5)
    for bad in ({"nc": 0}, {"optimizer": {}}, {"where": Path("x")}):
        with pytest.raises(OptionError, match=next(iter(bad))):
            publish(run, "bad.pt", metadata=bad)
    assert sorted(os.listdir()) == ["out.pt", "run"]


def test_a_directory_holds_its_metadata_as_json():
    publish(make_run("run", {"model": weights(0), "metadata": METADATA}), "out")
    assert json.loads(Path("out/metadata.json").read_text())["names"] == {"0": "red", "1": "blue"}


def test_only_the_network_is_released():
    state = {f"net.{name}": value for name, value in weights(0).items()} | {"criterion.weight": torch.ones(3)}
    assert same(released(publish(make_run("run", {"model": state, "network": "net."}))), weights(0))


def test_every_dtype_and_shape_comes_through_exactly(publish_as):
    dtypes = {name: dtype for name, dtype in TORCH_DTYPES.items() if name != "complex128"}
    state = {name: torch.ones(3, 16, dtype=torch.uint8).view(dtype) for name, dtype in dtypes.items()}
    state |= {"scalar": torch.tensor(2.5), "empty": torch.empty(0, 3), "transposed": torch.randn(3, 5).T}
    state |= {"channels_last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last), "näme": torch.ones(1)}
    state |= {"mask": torch.tensor([0.0, -torch.inf]), "odd": torch.ones(3, dtype=torch.float16)}
    assert same(released(publish_as(make_run("run", state))), state)


def test_tensors_larger_than_a_batch_or_a_shard(publish_as, monkeypatch):
    monkeypatch.setattr(casting, "BATCH_BYTES", 4096)
    state = {"small": torch.randn(7), "wide": torch.randn(3, 2500), "long": torch.randn(5001), "last": torch.randn(9)}
    found = released(publish_as(make_run("run", state), dtype="bfloat16"))
    assert same(found, {name: value.bfloat16() for name, value in state.items()})


@pytest.mark.parametrize("destination", ["out", "out.pt"])
def test_a_file_of_many_blocks(destination):
    state = {"big": torch.randn(11_000_003), "tail": torch.arange(5)}
    counts = []
    assert same(released(publish(make_run("run", state), destination, progress=counts.append)), state)
    assert sum(counts) == sum(value.nbytes for value in state.values())


def test_a_pt_is_a_sound_archive_that_can_be_mapped():
    publish(make_run("run", weights(0)), "out.pt")
    assert zipfile.ZipFile("out.pt").testzip() is None
    model = torch.load("out.pt", mmap=True, weights_only=True)["model"]
    assert same(model, weights(0))
    assert list(model) == list(weights(0))
    assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in model.values())


def test_shards_follow_the_hugging_face_layout():
    publish(make_run("run", weights(0, count=5)), "out", max_shard_size="2.1kB")
    index = json.loads(Path("out/model.safetensors.index.json").read_text())
    assert index["metadata"] == {"total_size": 5 * 1024}
    assert [*index["weight_map"].values()] == [f"model-0000{i}-of-00003.safetensors" for i in (1, 1, 2, 2, 3)]
    assert all(safe_open(f"out/{file}", "pt").metadata()["format"] == "pt" for file in index["weight_map"].values())


def tied_model():
    model = nn.Sequential(nn.Embedding(30, 16), nn.Linear(16, 16), nn.Linear(16, 30))
    model[2].weight = model[0].weight
    return model


def test_tied_weights_are_stored_once_and_load_strictly(publish_as):
    model = tied_model()
    place = publish_as(make_run("run", dict(model.state_dict())))
    found = released(place)
    if place.endswith(".pt"):
        assert found["2.weight"].data_ptr() == found["0.weight"].data_ptr()
    else:
        assert "0.weight" in found and "2.weight" not in found
    if place.endswith(".safetensors"):
        assert load_model(tied_model(), place, strict=True) == (set(), [])
    loaded = load_weights(tied_model(), place)
    assert same(loaded.state_dict(), model.state_dict())
    assert loaded[2].weight is loaded[0].weight


def test_a_release_is_a_source_with_its_metadata(publish_as):
    place = publish_as(make_run("run", {"model": weights(0), "metadata": {**METADATA, "team": "vision"}}))
    assert load(place)["names"] == {0: "red", 1: "blue"}
    again = torch.load(publish(place, "again.pt", dtype="fp16"))
    assert same(again["model"], {name: value.half() for name, value in weights(0).items()})
    assert (again["model_family"], again["team"]) == ("yolox", "vision")


@pytest.mark.parametrize(("dtype", "large"), [(torch.float16, 1e5), (torch.bfloat16, torch.finfo(torch.float32).max)])
def test_a_cast_never_makes_a_finite_value_infinite(publish_as, caplog, dtype, large):
    exact = {
        "norm.running_var": torch.tensor([1.0, -large]),
        "norm.num_batches_tracked": torch.tensor(70000),
        "conv._q_w_scale": torch.tensor([1e-9]),
        "conv.weight_packed": torch.ones(4, dtype=torch.int8),
        "conv.weight_block_scale": torch.ones(4).to(torch.float8_e4m3fn),
    }
    cast = {**weights(0), "mask": torch.tensor([65519.0, -torch.inf]), "double": torch.ones(2, dtype=torch.float64)}
    place = publish_as(make_run("run", cast | exact), dtype=dtype)
    assert same(released(place), {name: value.to(dtype) for name, value in cast.items()} | exact)
    assert "norm.running_var (float32)" in caplog.text
    assert os.path.isfile(place) or provenance(place)["not_cast"] == ["norm.running_var"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e5m2, torch.complex64])
def test_nan_is_refused_by_name(publish_as, dtype):
    run = make_run("run", {**weights(0), "bad": torch.tensor([1.0] * 99 + [torch.nan]).to(dtype)})
    with pytest.raises(CheckpointError, match="NaN in bad,"):
        publish_as(run)
    assert os.listdir() == ["run"]


def test_the_infinities_of_a_diverged_checkpoint_are_refused():
    with pytest.raises(CheckpointError, match="infinities in w,"):
        publish(make_run("run", {"w": torch.tensor([torch.inf])}, diverged=[1]))


def test_extra_state_goes_only_where_it_can_be_loaded():
    run = make_run("run", {**weights(0), "layer0._extra_state": {"mode": "fast", "scale": torch.ones(2)}})
    assert released(publish(run, "out.pt"))["layer0._extra_state"]["scale"].tolist() == [1, 1]
    assert publish(run) == os.path.abspath("run/release/model.pt")
    with pytest.raises(UnstorableError, match=r"layer0\._extra_state.*\.pt"):
        publish(run, "out")
    with pytest.raises(UnstorableError, match="_extra_state would not load under weights_only"):
        publish(make_run("other", {**weights(0), "_extra_state": Path("x")}), "other.pt")


def test_the_same_checkpoint_gives_the_same_bytes_in_another_process():
    names = {"names": ["yolox", "layer0.weight"], "note": ["yolox", "yolox"]}
    run = make_run("run", training_state(0, metadata={**METADATA, **names}), losses=[1.0])
    calls = "for to in ('model.pt', 'one.safetensors', 'shards'): publish('run', f'{side}/{to}', dtype='half')"
    exec(calls, {"publish": publish, "side": "here"})
    subprocess.run([sys.executable, "-c", f"from ckptmgr import publish\nside = 'there'\n{calls}"], check=True)
    assert contents("here") == contents("there") != {}
    assert contents(Path(publish(run)).parent) == contents(Path(publish(run)).parent)


def test_files_have_ordinary_permissions(publish_as):
    run, mask = make_run("run", weights(0)), os.umask(0o022)
    try:
        publish_as(run)
        place = Path(publish_as(run))
    finally:
        os.umask(mask)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in (place, *place.glob("*"))}
    assert modes <= {(True, 0o755), (False, 0o644)}


def test_named_files_and_directories_go_beside_the_weights():
    Path("tokenizer").mkdir()
    texts = {
        "tokenizer/vocab.json": b"\xef\xbb\xbf{}\r\n",
        "tokenizer/.hidden": b"x",
        "LICENSE": b"",
        "config.json": b"1",
    }
    for name, data in texts.items():
        Path(name).write_bytes(data)
    run = make_run("run", {"model": weights(0), "files": {"config.json": "{}"}})
    found = contents(publish(run, "out", files=["tokenizer", Path("LICENSE"), "config.json"]))
    assert sorted(found) == ["LICENSE", "config.json", "model.safetensors", "provenance.json", "vocab.json"]
    assert (found["vocab.json"], found["config.json"]) == (texts["tokenizer/vocab.json"], b"1")
    assert same(released("out"), weights(0))


@pytest.mark.parametrize("name", ["../outside", "model.safetensors", "provenance.json", ""])
def test_a_stored_file_cannot_leave_the_release_or_pose_as_weights(name):
    with pytest.raises(OptionError, match="cannot go beside"):
        publish(make_run("run", {"model": weights(0), "files": {name: "text"}}), "out")
    assert os.listdir() == ["run"]


@pytest.mark.parametrize(
    ("destination", "options", "error", "words"),
    [
        ("out", {"dtype": "int8"}, OptionError, "dtype must be"),
        ("out", {"max_shard_size": "lots"}, OptionError, "5GB"),
        ("out", {"max_shard_size": 0}, OptionError, "5GB"),
        ("out", {"max_shard_size": True}, OptionError, "5GB"),
        ("out", {"metadata": ["a"]}, OptionError, "dict"),
        ("out", {"files": ["absent.json"]}, NotFoundError, "absent.json"),
        ("out", {"files": "run"}, OptionError, "directory within"),
        ("out.pt", {"max_shard_size": "1GB"}, OptionError, "need a directory"),
        ("out.ckpt", {}, OptionError, "convert"),
        ("", {}, OptionError, "path or URL"),
        ("run", {}, OptionError, "is a run"),
        ("run/step-00000001-1.1", {}, OptionError, "source itself"),
        ("run/step-00000001-1.1/model.pt", {}, OptionError, "is a checkpoint"),
    ],
)
def test_bad_arguments_are_named_and_change_nothing(destination, options, error, words):
    run = make_run("run", weights(0))
    before = contents(".")
    with pytest.raises(error, match=words):
        publish(run, destination, **options)
    assert contents(".") == before


def test_a_release_is_not_published_onto_itself(publish_as):
    place = publish_as(make_run("run", weights(0)))
    with pytest.raises(OptionError, match="source itself"):
        publish(place, place, dtype="float16")
    with pytest.raises(OptionError, match="destination must be named"):
        publish(place)
