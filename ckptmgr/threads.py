"""Daemon threads for storage calls. A pool's threads are joined at exit, so one stalled call would hang the process."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def parallel_map(function: Callable[[Item], Result], items: Iterable[Item], threads: int) -> list[Result]:
    """Map in order. After an error nothing new starts, and it is raised once the running calls have ended."""
    waiting = deque(enumerate(items))
    results: dict[int, Result] = {}
    errors: list[BaseException] = []

    def work() -> None:
        while not errors:
            try:
                position, item = waiting.popleft()
            except IndexError:
                return
            try:
                results[position] = function(item)
            except BaseException as error:
                errors.append(error)

    helpers = [spawn(work) for _ in range(min(threads, len(waiting)) - 1)]
    work()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]
    return [results[position] for position in range(len(results))]


def spawn(function: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=function, name="ckptmgr", daemon=True)
    thread.start()
    return thread
