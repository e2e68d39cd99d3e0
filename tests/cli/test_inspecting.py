"""ls, show, verify and plot."""

import math
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from omegaconf import OmegaConf
from support.cli import at, contents, flip, shard, train

import ckptmgr
from ckptmgr.cli import formatting
from ckptmgr.cli.chart import draw
from ckptmgr.run import Listing
from ckptmgr.run.timeline import Timeline


def kept(cli, location="run"):
    return [(entry["step"], *entry["kept"]) for entry in cli("ls", location, "--json").json]


def test_ls_says_why_each_is_kept(cli):
    run = train([0.1, 0.9, 0.8, 0.2, 0.3, math.nan], keep_last=1, keep_best=2, keep_every_steps=40)
    assert kept(cli) == [(20, "best"), (30, "top 2"), (40, "milestone"), (60, "last")]
    entries = cli("ls", "run", "--json").json
    assert [(e["path"], e["epoch"]) for e in entries] == [(item.path, item.epoch) for item in run.checkpoints]
    assert [entries[0]["metrics"], entries[-1]["metrics"]] == [{"val/acc": 0.9}, {"val/acc": "nan"}]
    lines = cli("ls", "run").out.splitlines()
    assert lines[1].split()[1:4] == ["20", "-", "0.9000"] and lines[1].endswith("best")
    assert "▁█▇▂▃!  0.1000 to nan, best 0.9000 at step 20" in lines[-2]  # pruned checkpoints are in the trend


def test_ls_shows_damage_and_rollbacks(cli):
    train([0.1, 0.2, 0.3])
    train([0.15, 0.05], resume=10)
    shard(ckptmgr.Run("run").last.path).unlink()
    assert kept(cli) == [(10, "last"), (20, "set aside"), (30, "set aside"), (20, "last", "best"), (30, "damaged")]
    flip(at("run", 10) / "manifest.json")
    assert "manifest.json" in cli("ls", "run").err


def test_ls_of_other_things(cli):
    train([0.2, 0.1], "runs/a")
    assert kept(cli, at("runs/a", 10)) == [(10, "last", "best")]
    shutil.copytree(at("runs/a", 20), "alone")
    assert kept(cli, "alone") == [(20,)]
    assert "holds these: a" in cli("ls", "runs", code=1).err
    assert "It has val/acc" in cli("ls", "runs/a", "--metric", "val_acc", code=2).err
    cli("convert", "runs/a", "last.ckpt")
    assert kept(cli, "last.ckpt") == [(20, "last")]


def test_show_reads_no_tensor_and_evaluates_no_config(cli, monkeypatch):
    monkeypatch.setenv("PRIVATE", "hunter2")
    config = OmegaConf.create({"lr": 0.1, "data": {"root": "${oc.env:PRIVATE}"}})
    train([0.5], config=config, metadata={"licence": "MIT"})
    run = train([0.4], config=config, metadata={"licence": "MIT"})
    flip(shard(run.last.path))
    report = cli("show", "run", "--json", "--tensors").json
    assert (report["step"], report["resumable"], report["best"]["step"]) == (20, True, 10)
    assert (report["resumed_at"], report["parent_path"]) == ([10], run.best.path)
    assert report["parts"]["model"] == {"tensors": 2, "elements": 40, "size": 160, "dtypes": ["float32"]}
    assert {"part": "model", "name": "weight", "shape": [8, 4], "dtype": "float32"} in report["tensors"]
    assert report["config"] == {"lr": 0.1, "data": {"root": "${oc.env:PRIVATE}"}}
    text = cli("show", "run", "--which", "best").out
    assert "step 10" in text and "MIT" in text and "${oc.env:PRIVATE}" in text and "hunter2" not in text


def test_show_counts_tied_weights_once_and_says_what_cannot_resume(cli):
    weight = torch.ones(5, 3, dtype=torch.bfloat16)
    torch.save({"embed.weight": weight, "head.weight": weight}, "bare.pt")
    assert cli("show", "bare.pt", "--json").json["parts"]["model"]["size"] == 30
    assert "init_from" in cli("show", "bare.pt").out


@pytest.mark.parametrize("harm", [flip, Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-1])])
def test_verify_names_each_damaged_file(cli, harm):
    ckptmgr.publish(train([0.1, 0.2], "clean"))
    assert cli("verify", "clean", "--json").json["ok"]
    names = [name for name in contents("clean") if name.startswith(("step-00000020", "release/model"))]
    assert len(names) >= 6
    for name in names:
        shutil.copytree("clean", "run")
        harm(Path("run", name))
        assert name in cli("verify", "run", code=1).out
        assert Path(name).name in cli("verify", Path("run", name).parent, code=1).out
        cli("verify", "run", "--which", "10")
        shutil.rmtree("run")


def test_what_a_prune_cut_short_leaves_is_not_damage(cli):
    train([0.1, 0.2])
    (at("run", 10) / "manifest.json").unlink()
    assert "has no manifest" in cli("verify", "run").err


def test_verify_reports_all_damage_and_changes_nothing(cli):
    train([0.1, 0.2])
    files = [shard(at("run", 10)), shard(at("run", 20)), at("run", 20) / "state-00000.json"]
    for file in files:
        flip(file)
    before = contents("run")
    problems = cli("verify", "run", "--json", code=1).json["problems"]
    assert sorted(problem.split()[0] for problem in problems) == sorted(map(str, files))
    assert "not read" in cli("verify", "run", "--quick").out
    assert contents("run") == before


def test_verify_takes_other_tools_files(cli):
    safetensors.torch.save_file({"weight": torch.ones(100)}, "model.safetensors")
    cli("verify", "model.safetensors")
    Path("cut.safetensors").write_bytes(Path("model.safetensors").read_bytes()[:-8])
    assert "cut.safetensors" in cli("verify", "cut.safetensors", code=1).out


def test_the_plot_marks_what_happened():
    train([0.1, 0.3], keep_last=2)
    train([0.4, 0.2], keep_last=2)
    run = train([0.6, 0.5, 0.55, 0.58], keep_last=2, resume=30)
    scores, cost = draw(Timeline.read(Listing.read(run.store)), "val/acc").axes
    drawn = {line.get_label(): list(zip(*line.get_data(), strict=True)) for line in scores.lines}
    assert list(scores.lines[0].get_ydata()) == [0.1, 0.3, 0.4, 0.6, 0.5, 0.55, 0.58]
    assert drawn["left behind"] == [(30, 0.4), (40, 0.2)] and drawn["set aside"] == [(40, 0.2)]
    assert drawn["kept"] == [(40, 0.6), (60, 0.55), (70, 0.58)] and drawn["best 0.6000"] == [(40, 0.6)]
    marks = {marks.get_label(): [line[0][0] for line in marks.get_segments()] for marks in scores.collections}
    assert marks == {"resumed": [20], "rolled back to": [30]}
    assert len(cost.lines[0].get_xdata()) == 8 and min(cost.lines[0].get_ydata()) > 0


def test_plot_writes_the_format_asked_for(cli, monkeypatch):
    train([None, None], monitor=None)
    cli("plot", "run")
    assert Path("run-history.png").read_bytes().startswith(b"\x89PNG")
    cli("plot", "run", "-o", "new/cost.svg")
    assert "<svg" in Path("new/cost.svg").read_text()
    assert ".png" in cli("plot", "run", "-o", "model.pt", code=2).err
    monkeypatch.setattr("ckptmgr.cli.plot.find_spec", lambda name: None)
    assert "[plot]" in cli("plot", "run", code=1).err


def test_words():
    assert [formatting.format_size(n) for n in (0, 999, 1000, 999_600, 4.2e9)] == [
        "0 B",
        "999 B",
        "1.0 kB",
        "1.0 MB",
        "4.2 GB",
    ]
    assert [formatting.format_number(x) for x in (0.91234, 3e-5, 12345.6)] == ["0.9123", "3e-05", "12346"]
    assert formatting.sparkline([1, 1]) == "▄▄" and formatting.sparkline([-1e308, 1e308]) == "▁█"
    assert len(formatting.sparkline(range(1000))) == 40
