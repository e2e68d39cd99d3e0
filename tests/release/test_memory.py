"""Memory does not grow with the model, with its largest tensor, or with the number of checkpoints averaged."""

import sys
from pathlib import Path

import pytest
import torch
from support.releases import make_run

from ckptmgr import publish
from ckptmgr.release import average

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")


def growth_in_mb(action):
    def status(field):
        return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1000

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status("VmRSS")
    action()
    return status("VmHWM") - before


def test_publish():
    run = make_run("run", {"embedding": torch.ones(1).expand(100_000, 1000)})  # 400 MB
    assert growth_in_mb(lambda: publish(run, dtype="bfloat16")) < 250
    assert Path("run/release/model.safetensors").stat().st_size > 200e6


def test_average():
    run = make_run("run", *[{"w": torch.ones(8_000_000)}] * 16)  # 512 MB
    assert growth_in_mb(lambda: average(run, last=16)) < 350
