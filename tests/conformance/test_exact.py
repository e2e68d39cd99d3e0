"""A run that is resumed from any of its checkpoints is the rest of the uninterrupted run."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from conformance.drivers import DRIVERS, driver, require, sampled
from conformance.exact import AVERAGE, exact, tell
from support.data import LOADERS, WORKER_LOADERS, Points, shuffled
from support.exactness import assert_same, check_every_resume, outcome
from support.faults import at, train
from torch.utils.data import DataLoader

from ckptmgr import Run

pytestmark = pytest.mark.filterwarnings("ignore")


def check(api, directory, caplog, every=1, **fields):
    """It is no fixture: ckptmgr searches a script's closures, and one that holds `caplog` leads to all of pytest."""
    check_every_resume(partial(tell, api, exact(api, **fields)), directory, every=every)
    assert "Not bit for bit" not in caplog.text


def cases(names, every, when_slow):
    strides = {api: when_slow if driver(api).SLOW else every for api in DRIVERS}
    return [case for api in DRIVERS for name in names for case in sampled(api, name, every=strides[api])]


@pytest.mark.parametrize("name", LOADERS)
def test_loaders(api, tmp_path, caplog, name):
    if name == "list":
        require(api, "list as loader")
    check(api, tmp_path, caplog, loader=LOADERS[name])


@pytest.mark.parametrize(("api", "name", "every"), cases(WORKER_LOADERS, 4, 5))
def test_loaders_with_workers(api, tmp_path, caplog, name, every):
    check(api, tmp_path, caplog, every, loader=WORKER_LOADERS[name])


SETUPS = {
    "accumulation": {"accumulate": 3},  # of four batches
    "epoch scheduler": {"schedule": "epoch"},
    "plateau scheduler": {"schedule": "plateau"},
    "bf16 autocast": {"precision": "bf16"},
    "bf16 weights": {"precision": "bf16-true"},
    "fp64": {"precision": "fp64"},
    "GradScaler": {"precision": "fp16"},
    "fused": {"optimizer": partial(torch.optim.AdamW, fused=True)},
    "SGD": {"optimizer": partial(torch.optim.SGD, momentum=0.9)},
    "Adafactor": {"optimizer": torch.optim.Adafactor, "schedule": "epoch"},
    "NAdam": {"optimizer": torch.optim.NAdam},
    "compiled": {"compiled": True},
    "unfrozen later": {"unfreeze": True, "schedule": "plateau"},
    "cut short": {"batch_limit": 3},
    "persistent and cut short": {"loader": WORKER_LOADERS["persistent"], "batch_limit": 2},
    "persistent validation": {"val_loader": lambda: DataLoader(Points(8), 4, num_workers=1, persistent_workers=True)},
}


@pytest.mark.parametrize(("api", "name", "every"), cases(SETUPS, 1, 3))
def test_setups(api, tmp_path, caplog, name, every):
    check(api, tmp_path, caplog, every, **SETUPS[name])


def test_ema(api, tmp_path):
    """Validation on the average gives other scores than a run without one, so both runs go through the adapter."""
    scenario = exact(api, ema=AVERAGE, schedule="plateau")
    check_every_resume(lambda run, seed: tell(api, scenario, run or tmp_path / "again", seed), tmp_path)


SCRIPT = """
import multiprocessing, os, signal, sys
from conformance.exact import exact, tell
from support.data import WORKER_LOADERS
from torch.optim.optimizer import register_optimizer_step_post_hook

api, run, seed, steps, stop = *sys.argv[1:3], int(sys.argv[3]), [int(sys.argv[4])], sys.argv[5]

def count(*_):
    steps[0] -= 1
    if steps[0] == 0:
        os.killpg(0, getattr(signal, stop))

register_optimizer_step_post_hook(count)
multiprocessing.set_forkserver_preload(["support.data"])
tell(api, exact(api, loader=WORKER_LOADERS["persistent"], schedule="plateau"), run, seed)
"""


@pytest.mark.parametrize("steps", [9, pytest.param(4, marks=pytest.mark.sweep)])
def test_a_chain_of_new_interpreters_ends_as_the_uninterrupted_run(api, run, tmp_path, steps):
    """Each has another seed, and they are ended in turn by SIGKILL and SIGTERM."""
    tell(api, exact(api, loader=WORKER_LOADERS["persistent"], schedule="plateau"), tmp_path / "whole", 0)
    tests = Path(__file__).parents[1]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tests), str(tests.parent)])}

    def launch(seed, stop):
        command = [sys.executable, "-c", SCRIPT, api, run, str(seed), str(steps), stop]
        return subprocess.run(command, env=environment, start_new_session=True).returncode

    launches = 0
    while code := launch(launches, stop := ("SIGKILL", "SIGTERM")[launches % 2]):
        assert code == {"SIGKILL": -9, "SIGTERM": 143}[stop]
        launches += 1
        if Run(run).ended == "finished":
            break
    assert launches >= 2
    assert_same(outcome(run), outcome(tmp_path / "whole"))


@pytest.mark.parametrize("first", ["the same loop", "manager"])
def test_a_resume_that_cannot_be_exact_says_so(api, first, run, caplog):
    other = first if first in DRIVERS else api

    def crash(job):
        job.settle()
        raise KeyError

    with pytest.raises(KeyError):
        train(other, run, every_steps=1, on={"forward": at(3, crash)})
    train(api, run, loader=lambda: shuffled(Points(12), batch_size=2), allow_changes=True)
    assert ("the batch size went from 4 to 2" if api == other else "another kind of loop") in caplog.text


def test_a_finished_run_says_so(api, run, caplog):
    train(api, run)
    assert train(api, run) == []
    assert "already finished, after 3 epochs and 9 steps" in caplog.text
