"""What SLURM and torchrun do to a job that is stopped, and whether their settings leave time for a save."""

import os
import re
import signal
import subprocess
import time
from collections.abc import Sequence

from ckptmgr.log import log

_TORCHRUN_SECONDS = 30
_TORCHRUN_SIGNALS = "SIGTERM,SIGINT,SIGHUP,SIGQUIT"


def slurm_job() -> str | None:
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ.get('SLURM_ARRAY_TASK_ID', 0)}"
    return os.environ.get("SLURM_JOB_ID")


def is_batch_job() -> bool:
    return bool(slurm_job()) and os.environ.get("SLURM_JOB_NAME") not in ("bash", "interactive", "zsh")


def requeue() -> None:
    if job := slurm_job():
        try:
            subprocess.run(["scontrol", "requeue", job], check=True, timeout=60)
        except (OSError, subprocess.SubprocessError) as error:
            log.warning("The checkpoint is safe, but job %s could not be requeued: %s", job, error)
        else:
            log.info("Requeued job %s.", job)


class Launcher:
    """Warns of settings that would defeat a stop. Only the user can change them, since they are another process's."""

    def __init__(self, command: Sequence[str], *, speaks: bool) -> None:
        self._under_torchrun = "TORCHELASTIC_RUN_ID" in os.environ
        flag = re.search(r"--shutdown[-_]timeout[= ](\d+)", " ".join(command))
        chosen = flag[1] if flag else os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "")
        self._has_default_timeout = not chosen.isdigit()
        self._timeout = _TORCHRUN_SECONDS if self._has_default_timeout else int(chosen)
        self._speaks, self._watching = speaks, speaks and self._under_torchrun
        self._boundary_at = time.monotonic()

    def begin(self, warning_signal: int | None) -> None:
        self._boundary_at = time.monotonic()
        if not (self._speaks and warning_signal and is_batch_job()):
            return
        name = signal.Signals(warning_signal).name
        if "SLURM_STEP_ID" not in os.environ:
            log.warning("SLURM sends its %s to job steps only. To hear it, start this script with srun.", name)
        if not self._under_torchrun:
            return
        if name not in (handled := os.environ.get("TORCHELASTIC_SIGNALS_TO_HANDLE", _TORCHRUN_SIGNALS)):
            log.warning(
                "SLURM's %s would end torchrun with no save and no requeue. Give torchrun --signals-to-handle=%s,%s.",
                *(name, handled, name),
            )
        if self._has_default_timeout:
            log.warning(
                "torchrun kills its ranks %d s after a signal, however early SLURM sends it. "
                "Give it a --shutdown-timeout as long as the notice.",
                self._timeout,
            )

    def lap(self, save_seconds: float) -> float:
        """Call at each boundary. Returns the seconds since the last, which a stop might have had to wait."""
        before, self._boundary_at = self._boundary_at, time.monotonic()
        needed = self._boundary_at - before + save_seconds
        if self._watching and needed > self._timeout * 2 / 3:
            self._watching = False
            log.warning(
                "A stop may take %.0f s here, and torchrun kills its ranks after %d s. Raise its --shutdown-timeout.",
                *(needed, self._timeout),
            )
        return self._boundary_at - before
