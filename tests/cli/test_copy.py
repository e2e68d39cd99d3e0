import itertools
import os
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from support.cli import at, contents, flip, manager, save, shard, steps, train

import ckptmgr
from ckptmgr.storage import LocalStore


def test_a_run_there_and_back(cli):
    train([0.1, 0.9, 0.3])
    ckptmgr.publish(train([0.2], resume=20))
    cli("copy", "run", "memory://copy-there/r [1]*")
    report = cli("copy", "memory://copy-there/r [1]*", "back", "--json").json
    assert report["checkpoints"] == 4 and contents("back") == contents("run")
    assert train([0.4], "back").last.step == 40


def test_one_checkpoint(cli):
    train([0.9, 0.1])
    cli("copy", "run", "best", "--which", "best")
    cli("copy", at("run", 10), "best")
    assert contents("best") == contents(at("run", 10))
    assert "holds something else" in cli("copy", at("run", 20), "best", code=1).err
    assert contents("best") == contents(at("run", 10))


def test_an_interrupted_copy_continues_from_any_write(cli, monkeypatch):
    train([0.9, 0.1])
    write, written = LocalStore.write, []

    def failing(store, name, data):
        written.append(name)
        if len(written) == fatal:
            write(store, name, data[: len(data) // 2])
            raise OSError("the line went dead")
        write(store, name, data)

    monkeypatch.setattr(LocalStore, "write", failing)
    fatal = 0
    cli("copy", "run", "whole")
    total = len(written)
    assert total > 10
    for fatal in range(1, total + 1):
        written.clear()
        target = f"copy{fatal}"
        assert "the line went dead" in cli("copy", "run", target, code=1).err
        assert steps(target) in ([], [20], [10, 20])
        cli("copy", "run", target)
        assert len(written) == total + 1 and contents(target) == contents("run")


def test_a_copy_is_brought_up_to_date_and_mended(cli):
    train([0.9, 0.1])
    cli("copy", "run", "copy")
    flip(shard(at("copy", 10)))
    train([0.2])
    cli("copy", "run", "copy")
    assert contents("copy") == contents("run")


def test_nothing_else_is_overwritten(cli):
    train([0.1])
    train([0.1], "other")
    cli("copy", "run", "continued")
    train([0.2], "continued")
    train([0.3])
    Path("home").mkdir()
    Path("home/notes.txt").write_text("mine")
    before = contents(".")
    assert "another run" in cli("copy", "run", "other", code=1).err
    assert "trained on since" in cli("copy", "run", "continued", code=1).err
    assert "notes.txt" in cli("copy", "run", "home", code=1).err
    assert "notes.txt" in cli("copy", "run", "home", "--which", "last", code=1).err
    assert "within it" in cli("copy", "run", "run/backup", code=2).err
    assert "is the source" in cli("copy", "run", "./run/", code=2).err
    assert contents(".") == before


def test_a_damaged_checkpoint_is_named_and_left_out(cli):
    train([0.1, 0.2, 0.3])
    flip(damaged := shard(at("run", 30)))
    assert str(damaged) in cli("copy", "run", "copy", code=1).err
    assert steps("copy") == [10, 20] and not list(Path("copy").glob("step-00000030*"))


def test_a_store_that_garbles_commits_nothing(cli, monkeypatch):
    train([0.1])
    torch.save({"weight": torch.ones(3)}, "file.pt")
    write, stream = LocalStore.write, LocalStore.stream

    @contextmanager
    def garbling(store, name):
        with stream(store, name) as sink:
            yield lambda data: sink(bytes(data)[::-1])

    monkeypatch.setattr(LocalStore, "write", lambda s, n, d: write(s, n, bytes(d)[::-1] if "model" in n else d))
    assert "read back" in cli("copy", "run", "copy", code=1).err
    monkeypatch.setattr(LocalStore, "stream", garbling)
    assert "read back" in cli("copy", "file.pt", "out/", code=1).err
    assert steps("copy") == [] and os.listdir("out") == []


def test_a_run_that_prunes_the_checkpoint_being_copied(cli, monkeypatch):
    ckpt, model = manager(keep_last=1)
    create, calls = LocalStore.create, itertools.count()

    def train_on(store):
        if f"copy{os.sep}step" in store.url and not next(calls):
            save(ckpt, model, 20, 0.2)
        create(store)

    with ckpt:
        ckpt.restore()
        save(ckpt, model, 10, 0.1)
        monkeypatch.setattr(LocalStore, "create", train_on)
        cli("copy", "run", "copy")
    assert steps("copy") == [20] and ckptmgr.Run("copy").best.step == 20


def test_files_and_directories(cli):
    Path("old/weights").mkdir(parents=True)
    Path("old/weights/last.pt").write_bytes(os.urandom(9 << 20))
    Path("old/empty.txt").touch()
    cli("copy", "old", "memory://copy-files/old")
    cli("copy", "memory://copy-files/old", "new")
    assert contents("new") == contents("old")
    Path("new/empty.txt").unlink()
    untouched = Path("new/weights/last.pt").stat().st_ino
    cli("copy", "old", "new")
    assert contents("new") == contents("old") and Path("new/weights/last.pt").stat().st_ino == untouched
    cli("copy", "old/weights/last.pt", "new")
    flip(Path("new/last.pt"))
    assert "differs" in cli("copy", "old/weights/last.pt", "new/last.pt", code=1).err


@pytest.mark.parametrize("harm", [flip, Path.unlink])
def test_a_damaged_release_is_not_passed_on(cli, harm):
    ckptmgr.publish(train([0.1]), "release")
    harm(Path("release/model.safetensors"))
    assert "model.safetensors" in cli("copy", "release", "copy", code=1).err
    assert not Path("copy/model.safetensors").exists()
