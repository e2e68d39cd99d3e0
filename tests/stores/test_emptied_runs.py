"""A run whose checkpoints were cleaned away is not started afresh, and a directory that never had any is."""

import pytest
from support.store_runs import Script, steps

from ckptmgr import Run, publish
from ckptmgr.errors import DamagedError, InUseError
from ckptmgr.storage import open_store


def remove(location, *prefixes):
    store = open_store(location)
    for name in store.list():
        if name.startswith(prefixes):
            for file in (store / name).list():
                (store / name).remove(file)
            (store / name).discard()


@pytest.mark.parametrize(
    ("also", "left"),
    [
        ((), "its history up to step 6 and its release in release/"),
        (("release",), "its history up to step 6,"),
        (("history", "starts"), "has its release in release/"),
    ],
)
def test_what_is_left_is_named_with_the_way_out(url, also, left):
    Script(url).train(3)
    release = open_store(publish(url))
    provenance = bytes(release.read("provenance.json"))
    remove(url, "step-", *also)
    for _ in range(2):
        with pytest.raises(DamagedError, match=f"not started afresh.*are gone.*{left}.*another directory"):
            Script(url).train(1)
    assert steps(url) == []
    assert "release" in also or release.read("provenance.json") == provenance


def test_no_kind_of_start_gets_past(url, tmp_path):
    Script(tmp_path / "other").train(1)
    Script(url).train(3)
    release = publish(url)
    remove(url, "step-")
    for options in ({"init_from": release}, {"resume": tmp_path / "other"}, {"resume": "best"}, {"resume": 4}):
        with pytest.raises(DamagedError, match="are gone"):
            Script(url, **options).train(1)
    with pytest.raises(InUseError, match="are gone"):
        Script(url, resume="never")
    script = Script(url)
    with pytest.raises(InUseError, match="are gone"), script.manager:
        script.save()
    assert steps(url) == []


def test_a_later_release_on_an_object_store_counts(s3_url):
    Script(s3_url).train(3)
    assert [publish(s3_url, which=step) for step in (6, 4)][1].endswith("release-2")
    remove(s3_url, "step-", "history")
    open_store(s3_url).remove("release/provenance.json")
    with pytest.raises(DamagedError, match="release-2/"):
        Script(s3_url).train(1)


def test_a_run_that_only_took_a_source_in_counts(url, tmp_path):
    Script(tmp_path / "source").train(2)
    Script(url, resume=tmp_path / "source").train(2)
    remove(url, "step-")
    with pytest.raises(DamagedError, match="history up to step 4"):
        Script(url).train(1)


def test_a_mirror_refills_an_emptied_run_and_an_emptied_mirror_is_no_new_one(url, tmp_path):
    local, expected = tmp_path / "local", Script(tmp_path / "uninterrupted").train(3)
    Script(local, mirror=url).train(2)
    remove(local, "step-")
    assert Script(local, mirror=url).train(3) == expected
    remove(url, "step-")
    with pytest.raises(DamagedError, match="are gone"):
        Script(tmp_path / "empty", mirror=url).train(1)
    assert Script(local, mirror=url).train(3) == expected
    assert steps(url) == [4, 6]


def test_checkpoints_that_are_put_back_resume(url, tmp_path):
    expected = Script(tmp_path / "uninterrupted").train(3)
    Script(url).train(2)
    last = Run(url).last.store
    files = {name: bytes(last.read(name)) for name in last.list()}
    remove(url, "step-")
    last.create()
    for name, data in files.items():
        last.write(name, data)
    assert Script(url).train(3) == expected


def test_starts_that_committed_nothing_are_no_run(url):
    with Script(url).manager as manager:
        manager.restore()
    with pytest.raises(KeyError), Script(url).manager as manager:
        manager.restore()
        raise KeyError
    assert [event.reason for event in Run(url).history] == ["closed", "error"]
    Script(url, resume="never").train(1)
    assert steps(url) == [2]


def test_the_users_own_files_are_no_run(url, tmp_path):
    Script(tmp_path / "other").train(1)
    pretrained = publish(tmp_path / "other", f"{url}/pretrained")
    for directory, name in [("release", "provenance.json"), ("history", "losses.json"), ("release-2", "notes.txt")]:
        (open_store(url) / directory).create()
        (open_store(url) / directory).write(name, b'{"step": 3}')
    Script(url, init_from=pretrained).train(1)
    assert steps(url) == [2]
