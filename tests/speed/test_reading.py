"""Reads run ahead of the copies, within a bound, and stop cleanly."""

import threading
import time

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.exactness import assert_same
from torch import nn

from ckptmgr import CheckpointManager, load
from ckptmgr.engine import reading
from ckptmgr.run.records import CHUNK, File
from ckptmgr.storage.remote import RemoteStore
from ckptmgr.threads import pipeline


def wait_for_threads_to_end(before):
    deadline = time.monotonic() + 60
    while set(threading.enumerate()) - before:
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize(("makers", "users", "ahead"), [(1, 1, 1), (1, 4, 2), (8, 1, 3), (6, 3, 12)])
def test_each_item_is_used_once_and_few_are_ahead(makers, users, ahead):
    before, waiting, most, used = set(threading.enumerate()), set(), [], []

    def make(item):
        waiting.add(item)
        most.append(len(waiting))
        return -item

    def use(item, result):
        time.sleep(0.001)
        used.append((item, result))
        waiting.remove(item)

    pipeline(make, use, range(50), makers=makers, users=users, ahead=ahead)
    assert sorted(used) == [(item, -item) for item in range(50)]
    assert max(most) <= ahead
    wait_for_threads_to_end(before)


@pytest.mark.parametrize("failing", ["make", "use"])
@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
@pytest.mark.parametrize("at", [0, 7, 49])
def test_nothing_is_used_once_an_error_has_been_raised(failing, error, at):
    before, used = set(threading.enumerate()), []

    def stage(name, item):
        if (name, item) == (failing, at):
            raise error

    def use(item, _):
        stage("use", item)
        time.sleep(0.001)
        used.append(item)

    with pytest.raises(error):
        pipeline(lambda item: stage("make", item), use, range(50), makers=3, users=3, ahead=4)
    when_raised = used.copy()
    wait_for_threads_to_end(before)
    assert used == when_raised and at not in used


@settings(derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
@given(
    st.lists(st.tuples(st.integers(0, 2 * CHUNK), st.integers(1, 3 * CHUNK), st.booleans()), min_size=1, max_size=6),
    st.sampled_from([CHUNK, 3 * CHUNK]),
)
def test_reads_cover_what_is_needed_once_and_nothing_else(layout, unit):
    needs, end = [], 0
    for gap, size, movable in layout:
        first, end = end + gap, end + gap + size
        needs.append(reading._Move(first, end, first) if movable else reading._Copy(first, end, None, [], None))
    spans = list(reading._spans(File("shard", end, ("",) * -(-end // CHUNK)), needs, unit))

    def chunks(ranges):
        return [chunk for first, last in ranges for chunk in range(first // CHUNK, -(-last // CHUNK))]

    assert chunks((span.start, span.stop) for span in spans) == sorted({*chunks((n.first, n.last) for n in needs)})
    parts = [(span, need) for span in spans for need in span.needs]
    assert all(span.start <= need.first < need.last <= span.stop <= end for span, need in parts)
    assert all(need.address == need.first for _, need in parts if isinstance(need, reading._Move))
    assert sum(need.last - need.first for _, need in parts) == sum(size for _, size, _ in layout)
    assert not all(movable for *_, movable in layout) or all(span.stop - span.start <= unit for span in spans)


def test_a_remote_restore_holds_a_bounded_number_of_bytes(monkeypatch):
    url, sizes, read = "memory://bounded-restore", [], RemoteStore.read
    model = nn.Embedding(20_000, 1024)
    with CheckpointManager(url, model=model) as manager:
        manager.save()
    monkeypatch.setattr(RemoteStore, "read", lambda *given: sizes.append(len(data := read(*given))) or data)
    assert_same(load(url)["model"]["weight"], model.weight.detach())
    assert max(sizes) * RemoteStore.threads < 256e6


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["moved", "cast"])
def test_a_long_read_from_a_disk_lands_whole(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(reading, "_BYTES_PER_BUFFER", CHUNK)
    monkeypatch.setattr(reading, "_BYTES_PER_THREAD", CHUNK)
    monkeypatch.setattr(reading, "_MOST_THREADS", 4)
    saved, restored = (nn.Sequential(nn.Embedding(9001, 1023), *(nn.Linear(77, 1001) for _ in range(40))) for _ in "ab")
    with CheckpointManager(tmp_path, model=saved) as manager:
        manager.save()
    with CheckpointManager(tmp_path, model=restored.to(dtype)) as manager:
        manager.restore()
    assert_same(restored.state_dict(), saved.to(dtype).state_dict())
