import math

import pytest
import torch
from support.cli import train

from ckptmgr.interop import comparing


def diff(cli, a, b):
    torch.save(a, "a.pt")
    torch.save(b, "b.pt")
    cli("diff", "a.pt", "b.pt")
    return cli("diff", "a.pt", "b.pt", "--json").json


def test_settings_and_checkpoints_of_runs(cli):
    train([0.9, 0.1], "a", config={"lr": 0.1, "data": {"crop": 8}, "gone": 1, "same": math.nan}, metadata={"by": "x"})
    train(
        [0.9, 0.1], "b", config={"lr": 0.2, "data": {"crop": 8, "flip": True}, "same": math.nan}, metadata={"by": "y"}
    )
    report = cli("diff", "a", "b", "--json").json
    assert report["moved"] == [] and report["settings"] == {
        "metadata.by": {"a": "x", "b": "y"},
        "config.lr": {"a": 0.1, "b": 0.2},
        "config.gone": {"a": 1},
        "config.data.flip": {"b": True},
    }
    assert "0.1 -> 0.2" in cli("diff", "a", "b").out
    best_to_last = cli("diff", "a", "--json").json
    assert [item["relative"] for item in best_to_last["moved"]] == pytest.approx([1, 1])
    assert cli("diff", "a", "b", "-a", "20", "-b", "best", "--json").json["moved"][0]["relative"] == pytest.approx(0.5)


def test_a_release_equals_the_checkpoint_it_came_from(cli):
    train([0.9, 0.1])
    cli("publish", "run")
    assert "2 tensors in common are equal" in cli("diff", "run", "run/release", "-a", "best").out


def test_tensors_added_removed_reshaped_and_cast(cli):
    a = {"old": torch.ones(1), "head": torch.ones(2, 3), "cast": torch.ones(4), "empty": torch.ones(0, 2)}
    b = {"new": torch.ones(5), "head": torch.ones(7, 3), "cast": torch.ones(4).half(), "empty": torch.ones(0, 2)}
    report = diff(cli, a, b)
    assert (report["removed"], report["added"]) == ({"old": [1]}, {"new": [5]})
    assert (report["reshaped"], report["retyped"]) == ({"head": [[2, 3], [7, 3]]}, {"cast": ["float32", "float16"]})
    assert (report["compared"], report["moved"]) == (2, [])


@pytest.mark.parametrize("batch_bytes", [256, 1 << 20])
def test_distances_match_torchs_whatever_the_batch(cli, monkeypatch, batch_bytes):
    monkeypatch.setattr(comparing, "BATCH_BYTES", batch_bytes)
    torch.manual_seed(0)
    a = {
        "wide": torch.randn(3, 1001),
        "low": torch.randn(33).bfloat16(),
        "scalar": torch.tensor(2.0),
        "complex": torch.randn(5, dtype=torch.complex128),
    }
    b = {name: value + 0.1 * 3**i * torch.randn_like(value) for i, (name, value) in enumerate(a.items())}
    moved = diff(cli, a, b)["moved"]
    assert [item["relative"] for item in moved] == sorted((item["relative"] for item in moved), reverse=True)
    assert len(moved) == 4
    for item in moved:
        before, after = (side[item["name"]].to(torch.complex128) for side in (a, b))
        assert item["relative"] == pytest.approx(((after - before).norm() / before.norm()).item())
        assert item["largest"] == pytest.approx((after - before).abs().max().item())


def test_awkward_values(cli):
    mask = torch.tensor([0.0, -math.inf, math.nan])
    a = {"count": torch.tensor(2**60), "zero": torch.zeros(2), "w": torch.ones(2), "mask": mask, "nan": torch.ones(2)}
    b = {**a, "count": a["count"] + 1, "zero": torch.ones(2), "w": a["w"] * 2, "nan": torch.tensor([1, math.nan])}
    assert [item["name"] for item in diff(cli, a, b)["moved"]] == ["nan", "w", "zero", "count"]
    text = cli("diff", "a.pt", "b.pt").out
    assert "not finite" in text and "from zero" in text
