"""A layout that is added to the registry, and to nothing else, works everywhere."""

import json
import re
from functools import partial
from pathlib import Path

import pytest
import torch
from support.cli import invoke
from support.foreign import adam, batches, network, same, save, train_step, trained

from ckptmgr import CheckpointManager, Run, load, load_weights
from ckptmgr.errors import DamagedError, FormatError
from ckptmgr.interop.readers import READERS
from ckptmgr.interop.readers.base import SourceReader
from ckptmgr.interop.source import Source, Tree

PAGE = Path(__file__).parents[2] / "docs/how-to/add-a-format.md"


@pytest.fixture(autouse=True)
def registry():
    before = list(READERS)
    yield
    READERS[:] = before


def run_the_page():
    blocks = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    exec(next(block for block in blocks if "READERS" in block), {})


@pytest.fixture
def old():
    for epochs in (1, 4):  # by name, iter_3 would be the later one
        model, optimizer = trained(epochs)
        values = {"weights": model.state_dict(), "solver": optimizer.state_dict(), "iteration": 3 * epochs}
        save(values, f"old/iter_{3 * epochs}.pth")
    with pytest.raises(FormatError):
        load("old/iter_3.pth")
    run_the_page()
    return "old"


def test_it_loads(old):
    assert same(load(old)["model"], trained(4)[0].state_dict())
    assert same(load_weights(network(1), old, 3).state_dict(), trained(1)[0].state_dict())


def test_the_commands_take_it(old, capsys):
    cli = partial(invoke, capsys)
    assert [row["step"] for row in cli("ls", old, "--json").json] == [12]
    assert cli("show", old, "--json").json["kind"] == "solver snapshot"
    assert cli("diff", old, "-a", 3, "-b", 12, "--json").json["moved"]
    assert "a solver snapshot, at step 12" in cli("resume", old, "--dry-run", "--", "python", "train.py").out
    cli("convert", old, "new")
    assert Run("new").last.step == 12
    cli("verify", old)
    Path("old/iter_12.pth").write_bytes(Path("old/iter_12.pth").read_bytes()[:-99])
    assert "iter_12.pth is truncated" in cli("verify", old, code=1).out
    assert load(old)["global_step"] == 3


def test_training_resumes_from_it(old):
    model = network(1)
    optimizer = adam(model)
    with CheckpointManager("new", model=model, optimizer=optimizer, resume=old) as ckpt:
        ckpt.restore()
        assert ckpt.step == 12
        for batch in batches():
            train_step(model, optimizer, batch)
    assert same(model.state_dict(), trained(5)[0].state_dict())


class TextReader(SourceReader):
    suffixes = (".numbers",)

    def file(self, file, opener):
        if not file.name.endswith(".numbers"):
            return None
        return Source(str(file), "text file", Tree(model={"w": torch.tensor(file.json(list[float]))}))

    def directory(self, directory, opener):
        if "LAYERS" not in directory.files:
            return None
        names = directory.files["LAYERS"].text().split()
        weights = {name: opener.file(directory.files[f"{name}.numbers"]).tree["model"]["w"] for name in names}
        return Source(str(directory), "text directory", Tree(model=weights))


def test_a_file_format_and_a_directory_of_its_own():
    READERS.append(TextReader())
    Path("old").mkdir()
    Path("old/a.numbers").write_text(json.dumps([1, 2]))
    assert load("old/a.numbers")["model"]["w"].tolist() == load("old")["model"]["w"].tolist() == [1, 2]
    Path("old/LAYERS").write_text("a b")
    Path("old/b.numbers").write_text(json.dumps([3]))
    assert {name: value.tolist() for name, value in load("old")["model"].items()} == {"a": [1, 2], "b": [3]}
    Path("old/b.numbers").write_text("[3")
    with pytest.raises(DamagedError, match=r"b\.numbers"):
        load("old")


def test_another_tools_manifest_hides_its_checkpoints_from_no_command(capsys):
    save(network().state_dict(), "old/last.pt")
    Path("old/manifest.json").write_text("{}")
    assert same(load("old")["model"], network().state_dict())
    for command in ("ls", "show", "verify"):
        invoke(capsys, command, "old")
