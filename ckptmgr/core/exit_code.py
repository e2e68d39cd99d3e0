"""A process that has lost work must not exit with 0, even if its script has already ended."""

import ctypes
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable

from ckptmgr.errors import CheckpointError
from ckptmgr.log import log

_losses: dict[object, str] = {}
os.register_at_fork(after_in_child=_losses.clear) if hasattr(os, "register_at_fork") else None


def note_loss(key: object, message: str) -> None:
    _losses[key] = message


def forget_loss(key: object) -> None:
    """Call once the work is saved after all, or the script has been told."""
    _losses.pop(key, None)


def at_exit(action: Callable[[], None]) -> None:
    """The last to be given acts first. What it raises is a loss."""
    process = os.getpid()

    def act() -> None:
        if os.getpid() == process:
            try:
                action()
            except CheckpointError as error:
                note_loss(action, str(error))

    # atexit would be too late: by then the pools that the storage drivers use have been shut down.
    threading._register_atexit(act)  # type: ignore[attr-defined]


def _fail_if_work_was_lost() -> None:
    for message in set(_losses.values()):
        log.error("%s", message)
    if not _losses:
        return
    if sys.platform != "win32" and multiprocessing.parent_process() is None:
        # Python has chosen its exit code by now. This runs after all of its clean-up, such as the flushing of files.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(1), None)
    else:
        sys.stdout.flush()
        os._exit(1)


threading._register_atexit(_fail_if_work_was_lost)  # type: ignore[attr-defined]
