"""Runs that crashed within an epoch, with loader workers, a scheduler and pending gradients. Never regenerate them."""

import shutil
from pathlib import Path

import pytest
from support.exactness import assert_same
from support.stored_runs import CRASH, TRAININGS

from ckptmgr import Run, load

FIXTURES = Path(__file__).parent / "fixtures"
FORMATS = {"format-1-mid-epoch": 1, "format-2": 2}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("folder", FORMATS)
@pytest.mark.parametrize("kind", TRAININGS)
def test_a_stored_run_resumes_bit_for_bit(tmp_path, kind, folder, caplog):
    train, old, new = TRAININGS[kind], tmp_path / "old", tmp_path / "new"
    shutil.copytree(FIXTURES / folder / kind, old)
    assert [(item.manifest.format, item.epoch, item.damage()) for item in Run(old).checkpoints] == [
        (FORMATS[folder], 0, [])
    ]
    assert train(old, seed=1) == train(new)[CRASH:]
    assert "Not bit for bit" not in caplog.text
    keys = ["model", "optimizer", "scheduler", "global_step", "epoch"]
    assert_same(load(old, keys=keys), load(new, keys=keys))


@pytest.mark.parametrize("folder", FORMATS)
@pytest.mark.parametrize("kind", TRAININGS)
def test_a_stored_run_names_no_machine(kind, folder):
    (start,) = (FIXTURES / folder / kind).glob("starts/*.json")
    assert '"command":["python","train.py"],"directory":".","ordinal":0,"named":null' in start.read_text()
