"""Putting a release in place on a disk: other people's files, failures, kills, and the order of writes."""

import errno
import itertools
import os
import shutil
from pathlib import Path

import pytest
import torch
from support.releases import contents, make_run, released, same, weights

from ckptmgr import publish
from ckptmgr.errors import InUseError, OptionError, StorageError
from ckptmgr.release import streaming
from ckptmgr.release.placing import local
from ckptmgr.storage import LocalStore

THEIRS = {"README.md": b"mine", ".git/HEAD": b"ref", ".git/objects/ab": b"blob"}
OPERATIONS = [
    *((os, name) for name in ("fsync", "replace", "link", "unlink", "mkdir", "rmdir")),
    (local, "_exchange"),
    (streaming, "digest"),  # between creating a file and writing it, and while reading it back
]


@pytest.fixture
def run():
    return make_run("run", weights(1), weights(2))


def add(directory, files):
    for name, data in files.items():
        Path(directory, name).parent.mkdir(parents=True, exist_ok=True)
        Path(directory, name).write_bytes(data)


def failing(code):
    def fail(*arguments, **keywords):
        raise OSError(code, os.strerror(code))

    return fail


def test_a_new_release_replaces_all_of_the_old_and_nothing_else(run):
    add(".", {"vocab.txt": b"old"})
    add("out", THEIRS)
    publish(run, "out", which=1, max_shard_size=1024, files="vocab.txt")
    os.symlink("README.md", "out/link")
    os.chmod("out", 0o750)
    publish(run, "out")
    assert contents("out") == {**contents(publish(run, "fresh")), **THEIRS, "link": b"mine"}
    assert os.readlink("out/link") == "README.md"
    assert os.stat("out").st_mode & 0o777 == 0o750
    assert sorted(os.listdir()) == ["fresh", "out", "run", "vocab.txt"]


@pytest.mark.parametrize(
    ("destination", "theirs"),
    [
        ("out.pt", "out.pt"),
        ("out.pt", "out.pt/inside"),
        ("out.safetensors", "out.safetensors"),
        ("out", "out"),
        ("out", "out/model.safetensors"),
        ("out", "out/model.safetensors.index.json"),
        ("out", "out/provenance.json"),
    ],
)
def test_a_file_that_is_not_ours_is_never_replaced(run, destination, theirs):
    Path(theirs).parent.mkdir(exist_ok=True)
    torch.save({"model": weights(9)}, theirs)
    before = contents(".")
    with pytest.raises(InUseError, match="another destination"):
        publish(run, destination)
    assert contents(".") == before


def test_an_edited_file_is_no_longer_ours():
    run = make_run("run", {"model": weights(1), "files": {"config.json": "{}"}})
    publish(run, "out")
    add("out", {"config.json": b"[]"})
    with pytest.raises(InUseError, match=r"config\.json"):
        publish(run, "out")
    assert contents("out")["config.json"] == b"[]"


def test_naming_a_file_that_lies_in_the_destination_does_not_make_it_ours(run):
    add("out", THEIRS)
    publish(run, "out", files="out/README.md")
    publish(run, "out")
    assert THEIRS.items() <= contents("out").items()


def test_a_damaged_release_and_an_empty_file_are_replaced(run):
    add(publish(run, "out"), {"model.safetensors": b"cut short"})
    add(".", {"out.pt": b""})
    assert same(released(publish(run, "out")), weights(2))
    assert same(released(publish(run, "out.pt")), weights(2))


@pytest.mark.parametrize("name", ["out", "out.pt"])
def test_a_link_is_followed_and_stays(run, name):
    publish(run, f"disk/{name}", which=1)
    os.symlink(f"disk/{name}", name)
    publish(run, name)
    assert os.path.islink(name) and same(released(f"disk/{name}"), weights(2))


@pytest.mark.parametrize("reason", ["mount point", "working directory"])
def test_a_directory_that_cannot_be_swapped_takes_one_release(run, monkeypatch, reason):
    run, out = os.path.abspath(run), os.path.abspath("out")
    os.mkdir(out)
    identity = os.stat(out).st_ino
    if reason == "mount point":
        monkeypatch.setattr(os.path, "ismount", lambda path: str(path) == out)
    else:
        monkeypatch.chdir(out)
    publish(run, out)
    publish(run, out)
    with pytest.raises(InUseError, match="directory inside it"):
        publish(run, out, which=1)
    assert same(released(out), weights(2))
    assert (os.stat(out).st_ino, sorted(os.listdir(out))) == (identity, ["model.safetensors", "provenance.json"])


def test_a_second_publisher_is_turned_away(run):
    def meanwhile(_):
        with pytest.raises(InUseError, match="Another process"):
            publish(run, "out", which=1)

    assert same(released(publish(run, "out", progress=meanwhile)), weights(2))


@pytest.mark.parametrize("destination", ["out", "out.pt"])
@pytest.mark.parametrize("fault", ["full disk", "flipped bit", "interrupt"])
def test_a_failure_leaves_the_earlier_release_and_no_debris(monkeypatch, destination, fault):
    run = make_run("run", weights(1), {"big": torch.ones(13_000_000)})  # more than the buffers hold
    publish(run, destination, which=1)
    before, read = contents("."), LocalStore.read

    def flipped(self, name, *span):
        data = read(self, name, *span)
        return bytes([data[0] ^ 1]) + bytes(data[1:]) if local.WORKSPACE in self.url else data

    def interrupt(_):
        raise KeyboardInterrupt

    if fault == "full disk":
        monkeypatch.setattr("ckptmgr.storage.local._directly", failing(errno.ENOSPC))
    elif fault == "flipped bit":
        monkeypatch.setattr(LocalStore, "read", flipped)
    error, words = (KeyboardInterrupt, None) if fault == "interrupt" else (StorageError, "No space|does not read back")
    with pytest.raises(error, match=words):
        publish(run, destination, progress=interrupt if fault == "interrupt" else None)
    assert contents(".") == before
    assert sorted(os.listdir()) == [destination, "run"]


@pytest.mark.parametrize("earlier", [False, True])
def test_a_kill_at_any_operation_leaves_a_whole_file(run, killed_at, earlier):
    for count in itertools.count():
        shutil.rmtree("place", ignore_errors=True)
        if earlier:
            publish(run, "place/out.pt", which=1)
        killed = killed_at(count, OPERATIONS, lambda: publish(run, "place/out.pt"))
        if earlier or os.path.exists("place/out.pt"):
            assert any(same(released("place/out.pt"), weights(step)) for step in (1, 2))
        assert same(released(publish(run, "place/out.pt")), weights(2))
        assert os.listdir("place") == ["out.pt"]
        if not killed:
            break
    assert count > 8


@pytest.mark.parametrize("start", ["nothing", "their files", "a release", "a release, with no exchange or links"])
def test_a_kill_at_any_operation_leaves_a_whole_directory(run, killed_at, monkeypatch, start):
    def new(place="place/out"):
        return publish(run, place, max_shard_size=2048)

    theirs, crippled = {} if start == "nothing" else THEIRS, "no exchange" in start
    add("start/out", theirs)
    if "release" in start:
        publish(run, "start/out", which=1)
    if crippled:
        monkeypatch.setattr(local, "_exchange", lambda *_: False)
        monkeypatch.setattr(os, "link", failing(errno.EPERM))
    os.makedirs("start", exist_ok=True)
    old, whole = contents("start/out"), contents(new("expected")) | theirs
    for count in itertools.count():
        shutil.rmtree("place", ignore_errors=True)
        shutil.copytree("start", "place")
        killed = killed_at(count, OPERATIONS, new)
        if crippled:  # the next publish puts things right even if it then fails
            with monkeypatch.context() as patch, pytest.raises(StorageError):
                patch.setattr(streaming, "digest", failing(errno.EIO))
                new()
        found = contents("place/out")
        unfinished = start == "their files" and "model.safetensors.index.json" not in found
        assert found in (old, whole) or (unfinished and theirs.items() <= found.items())
        assert contents(new()) == whole
        assert os.listdir("place") == ["out"]
        if not killed:
            break
    assert count > 15


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="names a descriptor through /proc")
@pytest.mark.parametrize("earlier", [False, True])
@pytest.mark.parametrize("destination", ["out", "out.pt"])
def test_data_is_synced_and_read_back_before_it_is_renamed(run, monkeypatch, caplog, destination, earlier):
    if earlier:
        publish(run, destination, which=1)
    events = []
    caplog.clear()

    def record(owner, name, describe):
        def call(*arguments):
            events.append((name, describe(*arguments)))
            assert "Published" not in caplog.text
            return original(*arguments)

        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, call)

    record(os, "fsync", lambda descriptor: os.readlink(f"/proc/self/fd/{descriptor}"))
    record(os, "replace", lambda source, target: str(target))
    record(local, "_exchange", lambda source, target: str(target))
    record(LocalStore, "read", lambda store, name, *_: f"{store.url}/{name}")
    place = publish(run, destination, **{"max_shard_size": 2048} if destination == "out" else {})

    building = os.path.abspath(f".{destination}{local.WORKSPACE}/building")
    [moment] = [i for i, (kind, path) in enumerate(events) if path == place and kind in ("replace", "_exchange")]
    names = os.listdir(place) if destination == "out" else [destination]
    synced = [events.index(("fsync", f"{building}/{name}")) for name in names]
    for name, position in zip(names, synced, strict=True):
        assert position < events.index(("read", f"{building}/{name}")) < moment
    assert destination != "out" or max(synced) < events.index(("fsync", building)) < moment
    assert events[moment + 1] == ("fsync", os.getcwd())


def test_one_file_and_a_directory_release_get_along(run):
    publish(run, "out/model.pt", which=1)
    publish(run, "out/model.safetensors", which=1)
    publish(run, "out")
    publish(run, "out")
    assert same(released("out/model.safetensors"), weights(2))
    assert same(released("out/model.pt"), weights(1))
    with pytest.raises(OptionError, match="part of a release"):
        publish(run, "out/model.safetensors")
