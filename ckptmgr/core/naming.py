"""A directory for a run that was given none."""

import os
import secrets
import time

import psutil

from ckptmgr.run.launch import fingerprint
from ckptmgr.run.records import Launch
from ckptmgr.training.launchers import is_batch_job, slurm_job


def run_name(launch: Launch) -> str:
    """New at each launch, unless the launch is a restart of the same SLURM or torchrun job."""
    if launch.command and (job := _job()):
        return f"{job}-{fingerprint(launch)[:6]}" + (f"-{launch.ordinal}" if launch.ordinal else "")
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


def _job() -> str | None:
    # In an interactive allocation, a command that is typed again is another run.
    if is_batch_job():
        return f"slurm-{slurm_job()}"
    if (run := os.environ.get("TORCHELASTIC_RUN_ID")) is None:
        return None
    if run == "none":  # torchrun's default, so the agent itself stands for the job
        agent = psutil.Process(os.getppid())
        run = f"{agent.create_time():.0f}-{agent.pid}"
    return "torchrun-" + "".join(character if character.isalnum() else "-" for character in run[:40])
