"""What every store must do, on a local disk, memory:// and S3."""

import multiprocessing
import os
import pickle
import threading

import pytest

from ckptmgr.storage import LocalStore, aligned_buffer, open_store, s3_parts
from ckptmgr.threads import parallel_map

ODD_NAMES = ["r[1]", "r*", "r?", "two words", "größe 学习", "a+b=c&d", "50%25", "a#b", "a::b", "x?versionId=1", "{a,b}"]


@pytest.fixture
def store(url):
    store = open_store(url)
    store.create()
    return store


def test_a_directory_that_does_not_exist_is_empty(url):
    assert open_store(url).list() == {}


def test_listing_gives_sizes_and_subdirectories_but_not_neighbours(store):
    store.write("a", b"123")
    store.write("empty", b"")
    for name in ("sub", "sub2"):
        (store / name).create()
        (store / name).write(f"in-{name}", b"x")
    assert store.list() == {"a": 3, "empty": 0, "sub": None, "sub2": None}
    assert (store / "sub").list() == {"in-sub": 1}
    assert (store / "a").list() == {}
    assert [store.size(name) for name in ("a", "empty", "sub", "absent")] == [3, 0, None, None]


def test_a_missing_file_is_not_found(store):
    with pytest.raises(FileNotFoundError):
        store.read("absent")
    with pytest.raises(FileNotFoundError):
        store.read("absent", 0, 10)
    store.remove("absent")


@pytest.mark.parametrize("size", [0, 10, (3 << 20) + 7])
def test_ranges_are_cut_short_by_the_end_of_the_file(store, size):
    data, scratch = os.urandom(size), aligned_buffer(size + 4096)
    store.write("file", data)
    for start, stop in [
        (0, None),
        (0, 4),
        (3, None),
        (3, 7),
        (5, 5),
        (0, size + 9),
        (size, size + 9),
        (size + 5, None),
    ]:
        assert bytes(store.read("file", start, stop)) == data[start:stop]
        assert bytes(store.read("file", start, stop, scratch)) == data[start:stop]


def test_a_buffer_may_be_reused_once_it_is_written(store):
    data, buffer = os.urandom(2 << 20), aligned_buffer(2 << 20)
    buffer[:] = data
    store.write("file", buffer)
    buffer[:] = bytes(len(data))
    assert bytes(store.read("file")) == data


@pytest.mark.parametrize("pieces", [0, 1, 5, 11])
def test_a_streamed_file_is_its_pieces(store, pieces, monkeypatch):
    monkeypatch.setattr(s3_parts, "PART_BYTES", 5 << 20)
    data, buffer = os.urandom(pieces << 20), aligned_buffer(1 << 20)
    with store.stream("file") as write:
        for start in range(0, len(data), len(buffer)):
            buffer[:] = data[start : start + len(buffer)]
            write(buffer)
    assert bytes(store.read("file")) == data


def test_a_stream_that_fails_leaves_no_object(store):
    with pytest.raises(KeyboardInterrupt), store.stream("file") as write:
        write(b"half")
        raise KeyboardInterrupt
    assert store.list() == ({"file": 4} if isinstance(store, LocalStore) else {})


def test_another_client_sees_each_change_at_once(store, url):
    reader = open_store(url)
    assert reader.list() == {}
    for data in (b"a long first value", b"short", b"a still longer third value"):
        store.put("pointer", data)
        assert (reader.list(), reader.read("pointer")) == ({"pointer": len(data)}, data)
    store.remove("pointer")
    assert reader.list() == {}


def test_an_exclusive_put_keeps_what_is_there(store):
    store.put("claim", b"first", exclusive=True)
    with pytest.raises(FileExistsError):
        store.put("claim", b"second", exclusive=True)
    assert store.read("claim") == b"first"


def test_a_duplicate_outlives_its_source(store):
    old, new = store / "old [1] +é", store / "new"
    old.create()
    new.create()
    old.write("file", b"contents")
    new.duplicate("file", old)
    old.remove("file")
    assert new.read("file") == b"contents"
    with pytest.raises(OSError):
        new.duplicate("absent", old)


def test_only_an_empty_directory_is_discarded(store):
    directory = store / "sub"
    directory.create()
    directory.write("file", b"x")
    directory.discard()
    assert directory.list() == {"file": 1}
    directory.remove("file")
    directory.discard()
    assert store.list() == {}


def test_names_are_literal(store, url):
    (store / "r1").create()
    (store / "r1").write("r1", b"bystander")
    for name in ODD_NAMES:
        directory = open_store(f"{url}/{name}")
        directory.create()
        directory.write(name, name.encode())
    assert set(store.list()) == {"r1", *ODD_NAMES}
    for name in ODD_NAMES:
        assert (store / name).list() == {name: len(name.encode())}
        assert (store / name).read(name) == name.encode()
        (store / name).remove(name)
        assert (store / name).list() == {}
    assert (store / "r1").read("r1") == b"bystander"


def test_a_url_splits_into_its_parent_and_name(store, url):
    store.write("file", b"x")
    parent, name = open_store(f"{url}/sub/").split()
    assert (parent.url, name, parent.list()) == (url, "sub", {"file": 1})
    grandparent, name = parent.split()
    assert (grandparent / name).url == url
    assert (grandparent / name).read("file") == b"x"


def test_threads_may_write_read_list_and_remove_at_once(store):
    done, listings = threading.Event(), []

    def watch():
        while not done.is_set():
            listings.append(store.list())

    def use(number):
        store.write(f"file-{number}", data := bytes([number]) * 1000)
        assert store.read(f"file-{number}") == data
        store.remove(f"file-{number}")

    def work():
        try:
            parallel_map(use, range(32), store.threads)
        finally:
            done.set()

    parallel_map(lambda job: job(), [watch, work], 2)
    assert listings
    assert store.list() == {}


def test_a_store_can_be_pickled(store):
    store.write("file", b"x")
    assert pickle.loads(pickle.dumps(store)).read("file") == b"x"


def test_a_forked_process_can_use_a_store_and_leaves_it_working(store):
    store.write("file", b"x")
    child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(len(store.read("file")) + 40))
    child.start()
    child.join()
    assert child.exitcode == 41
    assert store.read("file") == b"x"
