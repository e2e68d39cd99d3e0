"""S3 in particular: a faulty network, large files, settings and credentials."""

import os
import random
import re
import subprocess
import sys
import traceback
import tracemalloc

import pytest
from support.s3 import BUCKET, KEY, SECRET, free_port

from ckptmgr import Run
from ckptmgr.errors import OptionError, StorageError
from ckptmgr.storage import aligned_buffer, open_store, s3_parts

IMPATIENT = {"config_kwargs": {"read_timeout": 0.3}}
SIZES = [100, 12 << 20]  # sent in one piece, and as a stream that outgrows the sockets' buffers


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("fault", ["503", "reset", "lose reply"])
def test_a_passing_fault_is_retried(proxy, s3_url, fault, size):
    store, data = open_store(s3_url), os.urandom(size)
    rules = [proxy.fail(fault, method, times=2) for method in ("PUT", "GET", "DELETE")]
    store.write("file", data)
    assert bytes(store.read("file")) == data
    store.remove("file")
    assert [rule.hits for rule in rules] == [2, 2, 2]
    assert store.list() == {}


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("fault", ["stall", "deaf"])
def test_a_stall_ends_and_is_retried(proxy, s3_url, fault, size):
    store, data = open_store(s3_url, {"config_kwargs": {"read_timeout": 1}}), os.urandom(size)
    rules = [proxy.fail(fault, method, times=1) for method in ("PUT", "GET")]
    store.write("file", data)
    assert bytes(store.read("file")) == data
    assert [rule.hits for rule in rules] == [1, 1]


def test_a_lasting_stall_is_given_up_after_three_tries(proxy, s3_url):
    rule = proxy.fail("deaf")
    with pytest.raises(TimeoutError, match="stopped answering"):
        open_store(s3_url, IMPATIENT).write("file", bytes(2 << 20))
    assert rule.hits == 3


def test_a_slow_upload_is_not_taken_for_a_stall(proxy, s3_url):
    proxy.bytes_per_second = 8e6
    open_store(s3_url, {"config_kwargs": {"read_timeout": 2}}).write("file", bytes(24 << 20))
    assert [request.method for request in proxy.requests] == ["PUT"]


def test_retries_leave_the_random_stream_alone(proxy, s3_url):
    proxy.fail("503", times=2)
    state = random.getstate()
    open_store(s3_url).write("file", b"x")
    assert random.getstate() == state


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.usefixtures("one_try")
def test_an_upload_that_is_cut_off_leaves_no_file(proxy, s3_url, s3_server, size):
    proxy.fail("reset", "PUT")
    with pytest.raises(ConnectionError):
        open_store(s3_url).write("file", bytes(size))
    assert s3_server.keys(s3_url) == []


def test_an_upload_that_is_corrupted_on_the_way_is_sent_again(proxy, s3_url, s3_server):
    if not s3_server.is_minio:
        pytest.skip("moto does not check checksums")
    rule, store, data = proxy.fail("corrupt", "PUT", times=1), open_store(s3_url), os.urandom(2 << 20)
    store.write("file", data)
    assert rule.hits == 1
    assert bytes(store.read("file")) == data


def test_an_exclusive_put_whose_reply_is_lost_does_not_conflict_with_itself(proxy, s3_url):
    rule = proxy.fail("lose reply", "PUT", times=1)
    open_store(s3_url).put("claim", b"mine", exclusive=True)
    assert rule.hits == 1


def test_an_exclusive_put_works_without_conditional_writes(proxy, s3_url):
    store = open_store(s3_url)
    proxy.fail("501", header="if-none-match")
    store.put("claim", b"first", exclusive=True)
    with pytest.raises(FileExistsError):
        store.put("claim", b"second", exclusive=True)
    assert store.read("claim") == b"first"


@pytest.mark.parametrize("fault", ["503", "403", "reset", "deaf", "web page"])
@pytest.mark.usefixtures("one_try")
def test_a_failing_server_is_not_an_empty_run(proxy, s3_url, fault):
    proxy.fail(fault)
    with pytest.raises(StorageError, match=f"Cannot list {s3_url}"):
        _ = Run(s3_url, IMPATIENT).last


@pytest.mark.usefixtures("one_try")
def test_a_web_page_is_neither_a_file_nor_a_receipt(proxy, s3_url):
    proxy.fail("web page")
    with pytest.raises(ConnectionError, match="did not come from an S3 server"):
        open_store(s3_url).write("file", b"x")
    with pytest.raises(ConnectionError, match="did not come from an S3 server"):
        open_store(s3_url).read("file", 0, 100)


@pytest.mark.usefixtures("one_try")
def test_a_closed_port_is_not_an_empty_run(proxy, s3_url):
    with pytest.raises(StorageError, match="Could not connect"):
        _ = Run(s3_url, {"endpoint_url": f"http://127.0.0.1:{free_port()}"}).last


def test_a_missing_bucket_is_not_an_empty_run(s3_url):
    with pytest.raises(StorageError, match="NoSuchBucket"):
        _ = Run("s3://mistyped/run").last


def test_a_refusal_is_not_retried(proxy, s3_url):
    rule = proxy.fail("403")
    with pytest.raises(OSError, match="AccessDenied"):
        open_store(s3_url).write("file", b"x")
    assert rule.hits == 1


def test_each_operation_is_one_request(proxy, s3_url):
    store = open_store(s3_url)
    store.create()
    store.write("file", b"x")
    store.read("file")
    (store / "copy").duplicate("file", store)
    (store / "absent").list()
    store.remove("file")
    assert [request.method for request in proxy.requests] == ["PUT", "GET", "PUT", "GET", "DELETE"]


def test_transfers_make_no_copy_of_the_data(s3_url):
    store, buffer = open_store(s3_url), aligned_buffer(32 << 20)
    store.write("warm", b"x")
    tracemalloc.start()
    try:
        store.write("file", buffer)
        store.read("file", scratch=buffer)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 << 20


def test_a_large_file_goes_in_parts_and_a_failure_leaves_none(proxy, s3_url, s3_server, monkeypatch):
    monkeypatch.setattr(s3_parts, "PART_BYTES", 5 << 20)
    store, data = open_store(s3_url), os.urandom((10 << 20) + 1)
    store.write("file", data)
    assert sum("partNumber" in request.target for request in proxy.requests) == 3
    assert bytes(store.read("file")) == data
    proxy.fail("403", "PUT", "partNumber=2")
    with pytest.raises(OSError, match="AccessDenied"):
        store.write("failed", data)
    assert s3_server.keys(s3_url) == ["file"]
    assert not s3_server.client.list_multipart_uploads(Bucket=BUCKET).get("Uploads")


def test_a_file_too_large_for_one_copy_request_is_copied_in_parts(proxy, s3_url, monkeypatch):
    monkeypatch.setattr(s3_parts, "COPY_BYTES", 5 << 20)
    store, data = open_store(s3_url), os.urandom((5 << 20) + 1)
    store.write("file", data)
    proxy.fail("400", header="x-amz-copy-source", times=1)
    (store / "copy").duplicate("file", store)
    assert sum("partNumber" in request.target for request in proxy.requests) == 2
    assert bytes((store / "copy").read("file")) == data


def test_a_listing_follows_its_pages_and_skips_folder_markers(proxy, s3_url, s3_server):
    for name in ("", "a", "b", "c", "d/", "e/f"):
        s3_server.client.put_object(Bucket=BUCKET, Key=f"{s3_url.split('/')[-1]}/{name}", Body=b"")
    store = open_store(s3_url, {"s3_additional_kwargs": {"MaxKeys": 2}})
    assert store.list() == {"a": 0, "b": 0, "c": 0, "d": None, "e": None}
    assert len(proxy.requests) > 1


def test_a_run_may_be_a_whole_bucket(s3_url, s3_server):
    s3_server.client.create_bucket(Bucket="whole")
    store = open_store("s3://whole/")
    store.write("file", b"x")
    assert store.list() == {"file": 1}


def test_storage_options_reach_the_server(proxy, s3_url):
    options = {
        "s3_additional_kwargs": {"Metadata": {"team": "vision"}},
        "config_kwargs": {"request_checksum_calculation": "when_required"},
    }
    open_store(s3_url, options).write("plain", bytes(2 << 20))
    open_store(s3_url).write("checked", b"x")
    plain, checked = (request.headers for request in proxy.requests)
    assert plain["x-amz-meta-team"] == "vision"
    assert "x-amz-checksum-crc32" not in plain
    assert "x-amz-checksum-crc32" in checked


def test_keys_that_were_renewed_on_disk_are_picked_up(s3_url, s3_server, tmp_path, monkeypatch):
    if not s3_server.is_minio:
        pytest.skip("moto does not check keys")
    keys = tmp_path / "credentials"
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(keys))
    keys.write_text("[default]\naws_access_key_id = stale\naws_secret_access_key = stale\n")
    store = open_store(s3_url)
    with pytest.raises(OSError, match="InvalidAccessKeyId"):
        store.list()
    keys.write_text(f"[default]\naws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n")
    assert store.list() == {}


def test_a_host_name_is_still_found_after_the_main_thread_has_ended(s3_url, s3_server):
    script = "import atexit, sys, concurrent.futures.thread, ckptmgr.storage as s; "
    script += "atexit.register(s.open_store(sys.argv[1]).write, 'late', b'x')"
    environment = {**os.environ, "AWS_ENDPOINT_URL": f"http://localhost:{s3_server.port}"}
    subprocess.run([sys.executable, "-c", script, s3_url], env=environment, check=True)
    assert s3_server.keys(s3_url) == ["late"]


@pytest.mark.usefixtures("one_try")
def test_credentials_reach_no_message(proxy, s3_url):
    password = "open" + "/sesame"
    with pytest.raises(OptionError, match="storage_options") as in_url:
        open_store(f"s3://me:{password}@bucket/run")
    endpoint = f"http://me:{password.replace('/', '')}@127.0.0.1:{free_port()}"
    with pytest.raises(StorageError) as in_endpoint:
        _ = Run(s3_url, {"endpoint_url": endpoint, "key": KEY, "secret": password}).last
    for caught in (in_url, in_endpoint):
        assert "sesame" not in "".join(traceback.format_exception(caught.value))


def test_a_missing_driver_names_the_extra():
    """In a process of its own, since a lazy import that has once succeeded is not made again."""
    code = "import sys; sys.modules['s3fs'] = None; import ckptmgr.storage as it; it.open_store('s3://bucket/run')"
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert re.search(r"StorageError: .*pip install s3fs .*\[s3\]", said), said


def test_an_unknown_protocol_is_named():
    with pytest.raises(StorageError, match="nonesuch"):
        open_store("nonesuch://place/run")
