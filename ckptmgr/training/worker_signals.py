"""Loader workers outlast a stop signal to the whole job, since the trainer needs batches to reach its next boundary."""

import functools
import multiprocessing
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
lazy from multiprocessing import forkserver

from ckptmgr.threads import spawn
from ckptmgr.training.signals import stop_signals

_DISMISS = getattr(signal, "SIGRTMAX", 0)
"""What `terminate` sends to a worker, which could not tell its SIGTERM from one to the whole job."""


@contextmanager
def starting_workers() -> Iterator[None]:
    """New processes inherit blocked signals, which covers workers until they reach `outlast_stop_signals`."""
    if sys.platform != "linux":
        yield
        return
    others = multiprocessing.active_children()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {*stop_signals(), _DISMISS})
    stock, forkserver.connect_to_new_process = forkserver.connect_to_new_process, _fork_worker
    try:
        yield
    finally:
        forkserver.connect_to_new_process = stock
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
        for worker in set(multiprocessing.active_children()).difference(others):
            worker._popen.terminate = functools.partial(_dismiss, worker.pid)  # type: ignore[attr-defined,arg-type]


def _dismiss(worker: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(worker, _DISMISS)


def _fork_worker(fds: Any) -> tuple[int, int]:
    """Workers count as dead once their fork server is, so that keeps the signals blocked for good.

    It is one of our own, because the script's other processes must still obey them.
    """
    server = _server_of(os.getpid())
    server.set_forkserver_preload([*forkserver._forkserver._preload_modules, "ckptmgr.training.workers"])  # type: ignore[attr-defined]
    return server.connect_to_new_process(fds)


@functools.cache
def _server_of(process: int) -> forkserver.ForkServer:
    return forkserver.ForkServer()


def outlast_stop_signals() -> None:
    """In a worker. It ends when the trainer tells it to, or is gone."""
    trainer = multiprocessing.parent_process() if sys.platform == "linux" else None
    for number in stop_signals() - (set() if trainer else {signal.SIGTERM}):
        signal.signal(number, signal.SIG_IGN)

    def follow_the_trainer() -> None:
        # torch's own watchdog watches the parent process, which may be a fork server that waits for its workers.
        while trainer and trainer.is_alive() and not signal.sigtimedwait({_DISMISS}, 1):
            pass
        os._exit(0)

    if trainer:
        spawn(follow_the_trainer)
