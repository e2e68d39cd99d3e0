"""Signals to a whole job, a disk that keeps a save in flight, and a stand-in for SLURM."""

import os
import time

import pytest
from support.faults import intercepted


def send(*numbers):
    """To the whole process group, as a terminal and a scheduler do."""

    def action(_=None):
        for number in numbers:
            os.killpg(0, number)

    return action


def slowly(perform, operation, *paths):
    time.sleep(0.01)
    return perform()


def with_slow_disk(run, action):
    def main():
        main.slow_until_exit = intercepted(run, slowly)
        main.slow_until_exit.__enter__()
        action()

    return main


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    """A job, and an `scontrol` that notes its arguments and the manifests that it sees, and then ends the job."""
    script, calls = tmp_path / "bin" / "scontrol", tmp_path / "calls"
    script.parent.mkdir()
    script.write_text(f'#!/bin/sh\necho "$@" $(find "{tmp_path}" -name manifest.json) >> "{calls}"\nkill $PPID\n')
    script.chmod(0o755)
    monkeypatch.setenv("PATH", f"{script.parent}{os.pathsep}{os.environ['PATH']}")
    job = {"JOB_ID": "77", "STEP_ID": "0", "NTASKS": "1", "JOB_NAME": "train", "PROCID": "0", "LOCALID": "0"}
    for name, value in job.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.chdir(tmp_path)
    return calls
