"""A format that is added to the registry, and to nothing else, is saved for, written and replaced."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from support.cli import invoke
from support.tiny import Tiny

from ckptmgr import publish
from ckptmgr.errors import InUseError, OptionError
from ckptmgr.release import average
from ckptmgr.release.formats import FORMATS
from ckptmgr.release.formats.base import ReleaseFormat
from ckptmgr.release.streaming import constant

PAGE = Path(__file__).parents[2] / "docs/how-to/add-a-format.md"


@pytest.fixture(autouse=True)
def registry():
    before = list(FORMATS)
    yield
    FORMATS[:] = before


def run_the_page():
    blocks = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    exec(next(block for block in blocks if "FORMATS" in block), {})


def test_a_format_of_one_file():
    run_the_page()
    weights = Tiny().train("run", [0.2, 0.1, 0.3], monitor="val_loss")[2]
    with np.load(publish("run", "model.npz", dtype="float16")) as released:
        assert list(released) == list(weights)
        assert np.array_equal(released["0.weight"], weights["0.weight"].half().numpy())
    assert Path(average("run", "mean.npz", last=2)).is_file()
    with pytest.raises(InUseError):  # it has no mark, so it may be anybody's
        publish("run", "model.npz")
    with pytest.raises(OptionError, match="one file"):
        publish("run", "other.npz", max_shard_size="1GB")
    assert Path(publish("run"), "model.safetensors").exists()


class BiasFormat(ReleaseFormat):
    """As an adapter directory would: some of the weights, under other names, with what only the live model knows."""

    entries = ("biases.json",)

    def describe(self, module):
        return {"layers.txt": str(len(module)), "private.txt": "only for the format"}

    def revise(self, texts, draft):
        return {name: text for name, text in texts.items() if name != "private.txt"}

    def accepts(self, draft):
        return "private.txt" in draft.described

    def prepare(self, draft):
        draft.prepare({name[0]: value for name, value in draft.weights.items() if name.endswith("bias")})

    def file(self, draft):
        return constant(json.dumps({name: value.tolist() for name, value in draft.cast.gather().items()}).encode())


def test_a_directory_with_what_each_save_described(capsys):
    FORMATS.insert(0, BiasFormat())
    history = Tiny().train("run", [0.1, 0.2], monitor="val_loss")
    for step, weights in history.items():  # the second replaces the first
        out = Path(publish("run", "out", which=step))
        assert {path.name for path in out.iterdir()} == {"biases.json", "layers.txt", "provenance.json"}
        assert torch.equal(torch.tensor(json.loads((out / "biases.json").read_text())["0"]), weights["0.bias"])
    assert (out / "layers.txt").read_text() == "2"
    invoke(capsys, "verify", "out")
    with pytest.raises(OptionError, match="needs such names"):
        publish("run", "other", files="out/biases.json")
    assert "0.weight" in torch.load(publish("run", "model.pt"))["model"]


def test_a_suffix_that_no_format_accepts():
    class Refusing(BiasFormat):
        suffixes = (".biases",)

    Tiny().train("run", [0.1])
    FORMATS.append(Refusing())
    with pytest.raises(OptionError, match="cannot be released as"):
        publish("run", "model.biases")
