"""LibreYOLO's own trainer as the judge. Set LIBREYOLO_PYTHON to a Python that has it, with torchvision."""

import os
import subprocess
from pathlib import Path

import pytest
import torch
from support.foreign import same

from ckptmgr.release.convert import convert

PYTHON = os.environ.get("LIBREYOLO_PYTHON")
DRIVER = Path(__file__).parent.parent / "support" / "libreyolo_driver.py"


@pytest.mark.sweep
@pytest.mark.skipif(not PYTHON, reason="needs a full LibreYOLO install")
def test_libreyolo_trains_on_from_our_file_as_from_its_own():
    subprocess.run([PYTHON, DRIVER, "start", "theirs"], check=True)
    convert(convert("theirs", "run"), "ours/weights/last.pt")
    ends = []
    for run in ("theirs", "ours"):
        subprocess.run([PYTHON, DRIVER, "resume", run], check=True)
        end = torch.load(f"{run}/weights/last.pt")
        ends.append({key: value for key, value in end.items() if key != "config"})
    assert (ends[1]["epoch"], ends[1]["ema_updates"]) == (2, 12)
    assert same(*ends)
