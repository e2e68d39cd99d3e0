"""Stops that only a script with a manager can meet, and the advice on SLURM and torchrun."""

import gc
import multiprocessing
import signal
import subprocess
import sys
import time

import pytest
from support.faults import at, debris, steps, train
from support.stops import send, with_slow_disk
from support.training import Training

from ckptmgr import Run

TORCHRUN = {"TORCHELASTIC_RUN_ID": "none"}


HANDLED = {"TORCHELASTIC_SIGNALS_TO_HANDLE": "SIGTERM,SIGUSR1"}


PATIENT = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "120"}


@pytest.mark.parametrize(
    ("variables", "advice"),
    [
        ({}, []),
        ({"SLURM_STEP_ID": None}, ["srun"]),
        ({"SLURM_STEP_ID": None, "SLURM_JOB_NAME": "interactive"}, []),
        (TORCHRUN | HANDLED | PATIENT, []),
        (TORCHRUN | PATIENT, ["--signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1"]),
        (TORCHRUN | HANDLED, ["--shutdown-timeout"]),
        (TORCHRUN | HANDLED | {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "0"}, ["A stop may take"]),
    ],
)
def test_settings_that_would_defeat_a_stop_are_named(run, slurm, monkeypatch, caplog, variables, advice):
    for name, value in variables.items():
        monkeypatch.setenv(name, value) if value else monkeypatch.delenv(name)
    train("manager", run)
    warnings = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert len(warnings) == len(advice) and all(map(str.__contains__, warnings, advice, strict=True)), warnings


def test_a_task_of_a_job_array_requeues_itself_alone(run, start, slurm, monkeypatch):
    monkeypatch.setenv("SLURM_ARRAY_JOB_ID", "70")
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "7")
    start(lambda: train("manager", run, on={"backward": at(5, send(signal.SIGUSR1))})).wait()
    assert slurm.read_text().startswith("requeue 70_7 ")


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, -signal.SIGTERM), (signal.SIGINT, 1)])
def test_a_manager_that_was_dropped_swallows_no_signal(run, start, number, code):
    def main():
        Training().manager(run)
        gc.collect()
        signal.raise_signal(number)

    assert start(main).wait() == code


def test_a_forked_child_can_be_terminated(run, start):
    def main():
        with Training().manager(run), multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply(abs, [1])
            pool.apply_async(time.sleep, [1000])

    assert start(main).wait() == 0


@pytest.mark.parametrize(("hooks", "last"), [({}, 9), ({"forward": at(4, lambda _: sys.exit())}, 3)])
def test_a_script_that_ends_without_close_finishes_its_save(run, start, hooks, last):
    child = start(with_slow_disk(run, lambda: train("manager", run, close=False, on=hooks)))
    assert child.wait() == 0, child.log
    assert (Run(run).last.step, Run(run).last.damage(), debris(run)) == (last, [], [])


SCRIPT = """
import sys, time, torch
from ckptmgr import CheckpointManager
from ckptmgr.storage import LocalStore

write = LocalStore.write
LocalStore.write = lambda *arguments: (time.sleep(0.05), write(*arguments))
CheckpointManager(sys.argv[1], model=torch.nn.Linear(2, 2)).save(step=7)
"""


def test_an_interpreter_that_shuts_down_finishes_the_save_of_a_dropped_manager(run):
    subprocess.run([sys.executable, "-c", SCRIPT, run], check=True)
    assert (steps(run), Run(run).last.damage()) == ([7], [])
