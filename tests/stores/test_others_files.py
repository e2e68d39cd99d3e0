"""What somebody else puts in a checkpoint's directory outlives it, and is not taken for ours."""

import pytest
from support.cli import invoke
from support.store_runs import Script, steps, until
from torch import nn

from ckptmgr import EMA, CheckpointManager, Run
from ckptmgr.run import Listing
from ckptmgr.run.deleting import delete, is_reserved
from ckptmgr.run.records import File
from ckptmgr.run.writer import write_file_table
from ckptmgr.storage import open_store

MINE = [
    "export.onnx",
    "model.safetensors",
    "model-00001-of-00002.safetensors",
    "old-model-00000-00000.safetensors",
    "state-00000.json.bak",
]


def add_mine(directory):
    (directory / "plots").create()
    (directory / "plots").write("tensors.json", b"mine")
    for name in MINE:
        directory.write(name, b"mine")
    return directory


def assert_only_mine(directory):
    assert directory.list() == {**dict.fromkeys(MINE, 4), "plots": None}
    assert (directory / "plots").list() == {"tensors.json": 4}


def assert_nothing_is_reported(url, capsys):
    assert Listing.read(open_store(url)).unfinished == []
    assert "unfinished" not in invoke(capsys, "ls", url).out
    assert invoke(capsys, "verify", url).out.count("step-") == len(Run(url).checkpoints)
    assert "Nothing to delete" in invoke(capsys, "prune", url).out


def test_the_trainer_prunes_around_them_and_resumes_without_a_word(url, tmp_path, capsys, caplog):
    expected = Script(tmp_path / "uninterrupted").train(5)
    Script(url).train(1)
    first = add_mine(Run(url).last.store)
    Script(url).train(4)
    assert Script(url).train(5) == expected
    assert steps(url) == [4, 8, 10]
    assert_only_mine(first)
    assert "missing" not in caplog.text
    assert_nothing_is_reported(url, capsys)


def test_the_command_prunes_around_them_also_in_what_was_set_aside(url, capsys):
    Script(url, keep_last=9).train(4)
    first, *_, last = (add_mine(item.store) for item in Run(url).checkpoints)
    Script(url, resume=6).train(3)
    invoke(capsys, "prune", url, "--keep-last", "1", "--set-aside")
    assert [item.step for item in Run(url).checkpoints] == [4, 6]
    assert_only_mine(first)
    assert_only_mine(last)
    assert_nothing_is_reported(url, capsys)


def test_the_mirror_prunes_around_them(url, tmp_path):
    script = Script(tmp_path / "local", mirror=url, keep_last=1)
    with script.manager:
        script.save()
        until(lambda: steps(url))
        first = add_mine(Run(url).last.store)
        script.save()
    assert steps(url) == [2]
    assert_only_mine(first)


@pytest.mark.parametrize("by", ["trainer", "command"])
def test_debris_is_cleared_around_them(url, capsys, by):
    Script(url).train(1)
    debris = add_mine(open_store(url) / "step-00000004-1.2")
    for name in ("optimizer-00003-00011.safetensors", "state-00003.json", "manifest.json.0a1b2c3d.ckptmgr-tmp"):
        debris.write(name, b"half")
    assert Listing.read(open_store(url)).unfinished == ["step-00000004-1.2"]
    Script(url).train(1) if by == "trainer" else invoke(capsys, "prune", url)
    assert_only_mine(debris)
    assert_nothing_is_reported(url, capsys)


def test_a_directory_of_them_under_a_name_like_ours_is_no_run(url):
    mine = add_mine(open_store(url) / "step-00000004-1.1")
    Script(url, resume="never").train(1)
    assert steps(url) == [2]
    assert_only_mine(mine)


def test_a_copy_is_brought_up_to_date_around_them(url, tmp_path, capsys):
    Script(source := tmp_path / "source", keep_last=3).train(3)
    invoke(capsys, "copy", source, url)
    first = add_mine(Run(url).checkpoints[0].store)
    invoke(capsys, "prune", url, "--keep-last", "1")
    assert_only_mine(first)
    invoke(capsys, "copy", source, url)
    assert steps(url) == [2, 4, 6] and first.list().keys() > set(MINE)


def test_what_the_table_lists_is_ours_whatever_its_name(url):
    directory = add_mine(open_store(url))
    directory.write("object.bin", b"ours")
    write_file_table(directory, [File.of("object.bin", b"ours")])
    delete(directory)
    assert_only_mine(directory)


def test_every_file_of_a_save_has_a_reserved_name(tmp_path):
    """Or what a kill leaves of it would never be cleared."""
    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.BatchNorm1d(2))
    script = Script(tmp_path / "trained")
    script.train(1)
    with CheckpointManager(tmp_path / "frozen", model=model, ema=EMA(model)) as ckpt:
        ckpt.save()
    written = {name for run in ("trained", "frozen") for name in Run(tmp_path / run).last.store.list()}
    assert len(written) >= 11
    assert [name for name in written if not is_reserved(name)] == []
