"""Host memory, as the kernel counts it."""

import re
import sys
from pathlib import Path

import pytest
import torch
from support.inside import saver_of
from support.training import Training, assert_holds, small_network
from torch import nn

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
MB = 1 << 20


def resident(field="VmRSS"):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def peak_growth(action):
    Path("/proc/self/clear_refs").write_text("5")
    before = resident()
    action()
    return resident("VmHWM") - before


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    """256 MB of state, in tensors larger than a shard."""
    small = Training()
    with small.manager(tmp_path_factory.mktemp("imports")) as manager:
        manager.save()
    large = Training(lambda parameters: torch.optim.AdamW(parameters, fused=True), small_network(4096))
    large.step()
    return large


def save(training, run, times=1, **options):
    with training.manager(run, **options) as manager:
        for _ in range(times):
            manager.save()


def test_saving_takes_one_copy_of_the_state(tmp_path, training):
    assert 0.9 * 256 * MB < peak_growth(lambda: save(training, tmp_path, 2)) < 1.1 * 256 * MB


def test_closing_gives_the_buffers_back(tmp_path, training):
    before = resident()
    with training.manager(tmp_path) as manager:
        manager.save()
    assert resident() - before < 16 * MB


def test_a_larger_state_is_streamed_through_the_budget(tmp_path, training):
    assert peak_growth(lambda: save(training, tmp_path, max_staging_bytes=32 * MB)) < 36 * MB
    assert_holds(tmp_path, "last", training.state())


def test_restoring_takes_no_second_copy(tmp_path, training):
    save(training, tmp_path)
    assert peak_growth(lambda: save(training, tmp_path, 0)) < 160 * MB


@pytest.mark.parametrize("budget", [64 << 10, 300_000])
def test_what_is_streamed_is_the_state_at_the_call(tmp_path, budget):
    training, states = Training(model=small_network(200)), {}
    with training.manager(tmp_path, max_staging_bytes=budget, keep_last=3) as manager:
        for _ in range(3):
            training.step()
            states[manager.step] = training.state()
            manager.save()
            assert saver_of(manager).save.snapshot.streaming
    for step, state in states.items():
        assert_holds(tmp_path, step, state)


@pytest.mark.parametrize("options", [{}, {"max_staging_bytes": 2 * MB}], ids=["staged", "streamed"])
def test_memory_and_objects_stay_flat_over_fifty_saves(tmp_path, options):
    model = nn.Sequential(nn.Linear(4, 128), *(nn.Linear(128, 128) for _ in range(20)))
    training, sizes, blocks = Training(model=model), [], []
    with training.manager(tmp_path, **options) as manager:
        for _ in range(60):
            training.step()
            manager.save()
            manager.wait()
            sizes.append(resident())
            blocks.append(sys.getallocatedblocks())
    assert min(sizes[-5:]) - max(sizes[5:10]) < 4 * MB  # less than one copy of the state
    assert min(blocks[-5:]) - max(blocks[5:10]) < 50 * 60  # far less than one object for each tensor and save
