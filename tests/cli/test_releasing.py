"""publish, average and convert pass each option on. What they write is tested with the library."""

import json
from pathlib import Path

import safetensors.torch
import torch
from support import s3
from support.cli import contents, steps, train


def test_publish(cli):
    train([0.9, 0.1])
    assert cli("publish", "run").out.strip() == str(Path("run/release").absolute())
    assert safetensors.torch.load_file("run/release/model.safetensors")["weight"].unique().tolist() == [10]
    Path("tokenizer.json").write_text("{}")
    cli(
        "publish",
        "run",
        "hub",
        "--which",
        "last",
        "--dtype",
        "fp16",
        "--max-shard-size",
        "64",
        "--file",
        "tokenizer.json",
    )
    shards = json.loads(Path("hub/model.safetensors.index.json").read_text())["weight_map"]
    bias = safetensors.torch.load_file(Path("hub", shards["bias"]))["bias"]
    assert (bias.dtype, bias[0]) == (torch.float16, 20) and Path("hub/tokenizer.json").exists()
    assert "dtype" in cli("publish", "run", "x.pt", "--dtype", "int4", code=2).err


def test_metadata_from_a_file_and_the_line(cli):
    train([0.9])
    Path("meta.yaml").write_text("model_family: yolox\nsize: n\ntask: detect\nimgsz: 640\nnc: 2\nnames: [no, 007]\n")
    cli("publish", "run", "model.pt", "-m", "meta.yaml", "-m", "imgsz=416", "-m", "libreyolo_version=1.6.0")
    released = torch.load("model.pt", weights_only=True)
    assert (released["names"], released["imgsz"]) == ({0: "no", 1: "007"}, 416)


def test_average(cli):
    train([0.9, 0.8, 0.1])
    for choice, mean in (("--best", 15), ("--last", 25)):
        cli("average", "run", "mean.safetensors", choice, "2")
        assert safetensors.torch.load_file("mean.safetensors")["weight"].unique().tolist() == [mean]
    cli("average", "run", code=2)
    assert "too few" in cli("average", "run", "--best", "4", code=1).err


def test_convert_there_and_back(cli):
    train([0.9, 0.1])
    cli("convert", "run", "best.ckpt", "--which", "best")
    assert torch.load("best.ckpt", weights_only=True)["global_step"] == 10
    cli("convert", "best.ckpt", "again")
    assert steps("again") == [10]


def test_every_command_on_s3(cli, tmp_path):
    train([0.9, 0.8, 0.1])
    with s3.serve(tmp_path) as server:
        url, options = server.new_url(), ["--storage-options", json.dumps({"endpoint_url": server.endpoint})]
        cli("copy", "run", url, "--dest-storage-options", options[1])
        assert [entry["step"] for entry in cli("ls", url, "--json", *options).json] == [10, 20, 30]
        assert "step 30" in cli("resume", url, "--dry-run", *options, "--", "python").out
        assert cli("show", url, "--json", *options).json["step"] == 30
        assert cli("diff", url, "run", "--json", *options).json["moved"] == []
        cli("average", url, f"{url}-mean.pt", "--best", "2", *options)
        cli("convert", url, f"{url}-last.ckpt", *options)
        cli("publish", url, *options)
        cli("plot", url, "-o", f"{url}/plot.svg", *options)
        cli("prune", url, "--keep-last", "1", *options)
        assert len(cli("verify", url, "--json", *options).json["checked"]) == 3
        cli("copy", url, "back", *options)
    back, run = contents("back"), contents("run")
    assert steps("back") == [10, 30] and all(back[name] == run[name] for name in back if "release" not in name)
