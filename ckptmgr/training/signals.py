"""Stop signals, which only set a flag, so that training stops where its state is whole."""

import os
import signal
import sys
import threading
import weakref
from contextlib import suppress
from types import FrameType
from typing import Any

WARNING_SIGNAL: int | None = getattr(signal, "SIGUSR1", None)


def stop_signals() -> set[int]:
    """The usual ones, and any other that a run of this process listens for."""
    heard = {number for number in signal.valid_signals() if isinstance(signal.getsignal(number), _Handler)}
    return {*filter(None, (signal.SIGTERM, signal.SIGINT, WARNING_SIGNAL)), *heard}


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
