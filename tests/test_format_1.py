"""Runs that format 1 wrote, crashed in their second epoch. Every later version must resume them. Never regenerate."""

import math
import shutil
from pathlib import Path

import pytest
from support import format_1
from support.exactness import assert_same

from ckptmgr import Run, load

FIXTURES = Path(__file__).parent / "fixtures" / "format-1"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["loop", "lightning"])
def test_a_run_in_format_1_resumes(tmp_path, kind):
    train, old, new = getattr(format_1, f"train_{kind}"), tmp_path / "old", tmp_path / "new"
    shutil.copytree(FIXTURES / kind, old)
    assert [(item.step, item.damage()) for item in Run(old).checkpoints] == [(2, []), (3, [])]
    assert train(old) == train(new)[3:]
    for which in ("last", "best"):
        keys = ["model", "train_model", "optimizer", "global_step", "epoch", "best_metric_value"]
        assert_same(load(old, which, keys=keys), load(new, which, keys=keys))
    if kind == "loop":
        assert load(old)["state"] == {"kept": {"pair": (1, b"two"), 3: {math.inf}}}
