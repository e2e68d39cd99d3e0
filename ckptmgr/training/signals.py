"""Stop signals, which only set a flag, so that training stops where its state is whole."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing import resource_tracker
from types import FrameType
from typing import Any

from ckptmgr.log import log
from ckptmgr.threads import spawn

WARNING_SIGNAL: int | None = getattr(signal, "SIGUSR1", None)
_STOPS = {number for number in (signal.SIGTERM, signal.SIGINT, WARNING_SIGNAL) if number}


class StopSignals:
    def __init__(self, requeue_on: int | None = WARNING_SIGNAL) -> None:
        """`requeue_on` is the signal with which SLURM warns that time is running out."""
        self.received = 0
        self.requeue_on = requeue_on
        self.handlers: dict[int, _Handler] = {}
        self._interrupted = False

    def listen(self) -> None:
        if self.handlers or threading.current_thread() is not threading.main_thread():
            return
        for number in filter(None, {signal.SIGTERM, signal.SIGINT, self.requeue_on}):
            previous = _first_in_use(signal.getsignal(number))
            taken = number == self.requeue_on and callable(previous) and not isinstance(previous, _Handler)
            if previous not in (signal.SIG_IGN, None) and not taken:
                self.handlers[number] = _Handler(self, previous)
                signal.signal(number, self.handlers[number])

    def stop_listening(self) -> None:
        handlers, self.handlers = self.handlers, {}
        for number, handler in handlers.items():
            if signal.getsignal(number) is handler and threading.current_thread() is threading.main_thread():
                signal.signal(number, _first_in_use(handler))

    def hear(self, number: int) -> None:
        if number == signal.SIGINT and self._interrupted:
            raise KeyboardInterrupt
        self._interrupted |= number == signal.SIGINT
        if not self.received or number == signal.SIGINT:
            self.received = self.received or number
            overlook_dead_workers()
            again = " Press Ctrl-C again to stop at once." if number == signal.SIGINT else ""
            # The signal may have interrupted a write to sys.stderr, which cannot be entered twice, or ended its reader.
            with suppress(OSError):
                os.write(2, f"\nckptmgr: {signal.Signals(number).name}. Saving at the next step.{again}\n".encode())


class _Handler:
    """It outlives its use in a forked child, under a later handler, and where a manager was dropped unclosed."""

    def __init__(self, listener: StopSignals, previous: Any) -> None:
        self._listener, self._process, self.previous = weakref.ref(listener), os.getpid(), previous

    @property
    def listener(self) -> StopSignals | None:
        listener = self._listener()
        return listener if listener and self in listener.handlers.values() and os.getpid() == self._process else None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        listener, previous = self.listener, _first_in_use(self.previous)
        if listener:
            listener.hear(number)
        if callable(previous) and not (listener and previous is signal.default_int_handler):
            previous(number, frame)
        elif not listener:
            signal.signal(number, previous)
            signal.raise_signal(number)


def _first_in_use(handler: Any) -> Any:
    while isinstance(handler, _Handler) and not handler.listener:
        handler = handler.previous
    return handler


def overlook_dead_workers() -> None:
    """torch raises wherever the main thread happens to be when a loader worker dies, which would spoil the save."""
    if sys.platform != "win32" and threading.current_thread() is threading.main_thread():
        handler = signal.getsignal(signal.SIGCHLD)
        if getattr(handler, "__module__", "").startswith("torch."):
            signal.signal(signal.SIGCHLD, lambda *_: None)


@contextmanager
def starting_workers(context: Any) -> Iterator[None]:
    """Workers inherit blocked signals, which covers them until they reach `outlast_stop_signals`."""
    method = (context or multiprocessing).get_start_method()
    if sys.platform != "linux" or method == "forkserver":  # the server would hand them on to all its later children
        yield
        return
    if method == "spawn":
        resource_tracker.ensure_running()  # its start unblocks them
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def outlast_stop_signals() -> None:
    """In a loader worker: a signal to the whole job must not end it before the trainer has reached a boundary."""
    inherited = {number for number in signal.valid_signals() if isinstance(signal.getsignal(number), _Handler)}
    for number in (_STOPS | inherited) - {signal.SIGTERM}:
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux" and (trainer := multiprocessing.parent_process()):
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})

        def obey_the_parent() -> None:
            while signal.sigwaitinfo({signal.SIGTERM}).si_pid != trainer.pid:
                pass
            os._exit(0)

        spawn(obey_the_parent)


def slurm_job() -> str | None:
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ.get('SLURM_ARRAY_TASK_ID', 0)}"
    return os.environ.get("SLURM_JOB_ID")


def requeue() -> None:
    if job := slurm_job():
        try:
            subprocess.run(["scontrol", "requeue", job], check=True, timeout=60)
        except (OSError, subprocess.SubprocessError) as error:
            log.warning("The checkpoint is safe, but job %s could not be requeued: %s", job, error)
        else:
            log.info("Requeued job %s.", job)
