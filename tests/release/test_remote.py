"""Releases on object stores: a real S3 server on loopback, and memory://."""

import itertools
import os
import secrets

import pytest
import torch
from support import s3
from support.proxy import Proxy
from support.releases import METADATA, contents, make_run, released, same, weights

from ckptmgr import CheckpointError, publish
from ckptmgr.errors import InUseError, StorageError
from ckptmgr.release import average, casting
from ckptmgr.release.placing import remote
from ckptmgr.storage import open_store, s3_client, s3_parts
from ckptmgr.storage.s3 import S3Store

WRITES = [(S3Store, "write"), (s3_parts.Parts, "finish"), (S3Store, "remove"), (S3Store, "duplicate")]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with s3.serve(tmp_path_factory.mktemp("s3")) as running:
        yield running


@pytest.fixture
def s3_url(server, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
    monkeypatch.setattr(s3_parts, "PART_BYTES", 5 << 20)  # the least that S3 takes
    return server.new_url()


@pytest.fixture
def proxy(server, s3_url, monkeypatch):
    with Proxy(server.port) as running:
        monkeypatch.setenv("AWS_ENDPOINT_URL", running.endpoint)
        monkeypatch.setattr(s3_client, "PAUSES", [0.001] * 2)
        yield running


@pytest.fixture(params=["memory", "s3"])
def url(request):
    root = request.getfixturevalue("s3_url") if request.param == "s3" else f"memory://{secrets.token_hex(4)}"
    return f"{root}/r[1]"


def objects(url):
    store = open_store(url)
    return {name: None if size is None else bytes(store.read(name)) for name, size in store.list().items()}


def test_automatic_releases_are_numbered_and_a_repeat_adds_none(url):
    run = make_run(url, weights(1), weights(2))
    places = [publish(run, which=step, max_shard_size=2048) for step in (1, 1, 2, 2, 1)]
    assert [place.removeprefix(f"{url}/release") for place in places] == ["", "", "-2", "-2", "-3"]
    assert average(run, last=2) == f"{url}/release-4"
    assert os.listdir() == []
    assert objects(places[2]) == contents(publish(run, "here", max_shard_size=2048))
    assert same(released("here"), weights(2))


def test_an_automatic_pt(url):
    run = make_run(url, {"model": weights(1), "metadata": METADATA})
    assert publish(run) == publish(run) == f"{url}/release/model.pt"
    with open(publish(run, "here.pt"), "rb") as file:
        assert objects(f"{url}/release")["model.pt"] == file.read()


def test_a_damaged_release_does_not_pass_for_a_repeat(url):
    run = make_run(url, weights(1))
    store = open_store(publish(run))
    store.put("model.safetensors", bytes(len(store.read("model.safetensors"))))
    assert publish(run) == f"{url}/release-2"


def test_a_named_directory_must_be_empty_or_hold_this_very_release(url):
    run = make_run("run", weights(1), weights(2))
    assert publish(run, f"{url}/out") == publish(run, f"{url}/out") == f"{url}/out"
    before = objects(f"{url}/out")
    with pytest.raises(InUseError, match="empty prefix"):
        publish(run, f"{url}/out", which=1)
    assert objects(f"{url}/out") == before


def test_a_file_replaces_only_a_release(url):
    run = make_run("run", weights(1), weights(2))
    publish(run, f"{url}/out.pt", which=1)
    publish(run, f"{url}/out.pt")
    open_store(url).put("theirs.pt", b"precious")
    with pytest.raises(InUseError, match="not a release"):
        publish(run, f"{url}/theirs.pt")
    publish(run, "here/out.pt")
    assert objects(url) == {**contents("here"), "theirs.pt": b"precious"}


def test_an_overflow_starts_the_upload_again(url):
    run = make_run("run", {**weights(1), "large": torch.tensor([1e5])})
    options = {"dtype": "float16", "max_shard_size": 1024}
    assert objects(publish(run, url, **options)) == contents(publish(run, "here", **options))


def test_a_large_file_goes_in_parts_and_survives_passing_faults(s3_url, proxy):
    run = make_run("run", {"w": torch.randn(4_300_000)})
    rule = proxy.fail("503", "PUT", "partNumber=3", times=1)
    assert objects(publish(run, s3_url)) == contents(publish(run, "here"))
    assert rule.hits == 1


def test_a_failure_part_way_through_a_file_leaves_no_object_or_parts(s3_url, server, monkeypatch):
    monkeypatch.setattr(casting, "BATCH_BYTES", 1 << 20)
    run = make_run("run", {"good": torch.ones(13_000_000), "bad": torch.tensor([torch.nan])})
    with pytest.raises(CheckpointError, match="NaN"):
        publish(run, s3_url)
    assert server.keys(s3_url) == []
    assert not server.client.list_multipart_uploads(Bucket=s3.BUCKET).get("Uploads")


@pytest.mark.parametrize(("fault", "method"), [("403", "PUT"), ("corrupt", "GET")])
def test_a_refused_or_garbled_upload_is_withdrawn(s3_url, server, proxy, fault, method):
    run = make_run("run", weights(1), weights(2))
    publish(run, f"{s3_url}/out.pt", which=1)
    before = objects(s3_url)
    proxy.fail(fault, method, "model-00002")
    proxy.fail(fault, method, f"{remote.PENDING}/out.pt")
    for destination, options in [("out", {"max_shard_size": 2048}), ("out.pt", {})]:
        with pytest.raises(StorageError, match=r"Access Denied|does not read back"):
            publish(run, f"{s3_url}/{destination}", **options)
    assert objects(s3_url) == before


@pytest.mark.parametrize(("shard", "entry"), [(2048, "model.safetensors.index.json"), (None, "model.safetensors")])
def test_the_entry_is_uploaded_last(s3_url, proxy, shard, entry):
    publish(make_run("run", weights(1)), s3_url, max_shard_size=shard)
    uploads = [request.target.rpartition("/")[2] for request in proxy.requests if request.method == "PUT"]
    assert (uploads[0], *uploads[-2:]) == (remote.PENDING, "provenance.json", entry)


@pytest.mark.parametrize("shard", [2048, None])
def test_a_kill_at_any_write_costs_no_release_and_the_next_publish_clears_up(s3_url, killed_at, shard):
    run = make_run(s3_url, weights(1), weights(2))
    earlier = objects(publish(run, which=1))
    whole = contents(publish(run, "here", max_shard_size=shard))
    second = open_store(f"{run}/release-2")
    for count in itertools.count():
        killed = killed_at(count, WRITES, lambda: publish(run, max_shard_size=shard))
        found = objects(second.url)
        assert whole.items() <= found.items() or not {"model.safetensors", "model.safetensors.index.json"} & {*found}
        # Another layout, so that debris cannot hide under the new names.
        place = publish(run, max_shard_size=3072)
        assert objects(place) == contents(publish(run, "other", max_shard_size=3072))
        assert place == second.url or objects(second.url) == whole
        assert objects(f"{run}/release") == earlier
        for store in (second, open_store(place)):
            for name in store.list():
                store.remove(name)
        if not killed:
            break
    assert count >= 4


def test_a_kill_at_any_write_leaves_a_whole_file(s3_url, killed_at):
    run, place = make_run("run", weights(1), weights(2)), f"{s3_url}/out.pt"
    either = [contents(os.path.dirname(publish(run, f"{step}/out.pt", which=step)))["out.pt"] for step in (1, 2)]
    for count in itertools.count():
        publish(run, place, which=1)
        assert objects(s3_url) == {"out.pt": either[0]}
        killed = killed_at(count, WRITES, lambda: publish(run, place))
        assert objects(s3_url)["out.pt"] in either
        if not killed:
            break
    assert count == 3


@pytest.mark.timeout(30)
def test_a_store_with_one_connection_can_be_both_source_and_destination(monkeypatch):
    monkeypatch.setattr(casting, "BATCH_BYTES", 128 << 20)  # so that one read spans shards, and takes threads
    run = make_run(f"memory://{secrets.token_hex(4)}", weights(1, count=3, width=2100))
    assert objects(publish(run)) == contents(publish(run, "here"))
