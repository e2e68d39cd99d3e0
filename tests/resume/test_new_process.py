"""Chains of resumes, each in a new interpreter with another seed, each ended by SIGKILL or SIGTERM."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.exactness import assert_same, outcome

from ckptmgr import Run

SCRIPT = """
import os, signal, sys
import {module} as setup
from support.data import WORKER_LOADERS

run, seed, steps, stop = sys.argv[1], int(sys.argv[2]), [int(sys.argv[3])], sys.argv[4]

def count(*_):
    steps[0] -= 1
    if steps[0] == 0:
        os.killpg(0, getattr(signal, stop))

from torch.optim.optimizer import register_optimizer_step_post_hook
register_optimizer_step_post_hook(count)
setup.train(run, seed, make_loader=WORKER_LOADERS["persistent"], schedule={schedule!r})
"""


@pytest.mark.parametrize("steps", [9, pytest.param(4, marks=pytest.mark.sweep)])
@pytest.mark.parametrize(
    ("module", "schedule"), [("test_exact_manager", "plateau"), ("test_exact_lightning", "train_loss_epoch")]
)
def test_a_chain_of_resumes_ends_as_the_uninterrupted_run(tmp_path, module, schedule, steps):
    here = Path(__file__).parent
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(here), str(here.parent)])}

    def launch(run, seed, steps, stop):
        command = [sys.executable, "-c", SCRIPT.format(module=module, schedule=schedule), run, seed, steps, stop]
        return subprocess.run(list(map(str, command)), env=environment, start_new_session=True).returncode

    assert launch(tmp_path / "whole", 0, 0, "SIGKILL") == 0
    launches = 0
    while code := launch(tmp_path / "parts", launches, steps, stop := ("SIGKILL", "SIGTERM")[launches % 2]):
        assert code == {"SIGKILL": -9, "SIGTERM": 143}[stop]
        launches += 1
        if Run(tmp_path / "parts").ended == "finished":
            break
    assert launches >= 2
    assert_same(outcome(tmp_path / "parts"), outcome(tmp_path / "whole"))
