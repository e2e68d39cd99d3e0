"""Daemon threads for storage calls. A pool's threads are joined at exit, so one stalled call would hang the process."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from queue import Queue, ShutDown, SimpleQueue


def parallel_map[Item, Result](function: Callable[[Item], Result], items: Iterable[Item], threads: int) -> list[Result]:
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


def pipeline[Item, Result](
    make: Callable[[Item], Result],
    use: Callable[[Item, Result], object],
    items: Sequence[Item],
    *,
    makers: int,
    users: int,
    ahead: int,
) -> None:
    """Make each item's result on some threads and use it on others, with at most `ahead` items between the two.

    Threads that did both would fall into step, and leave the store idle while they all worked.
    """
    if min(ahead, len(items)) < 2:
        for item in items:
            use(item, make(item))
        return
    waiting = deque(items)
    in_flight: Queue[None] = Queue(ahead)
    ready: SimpleQueue[Callable[[], object] | BaseException] = SimpleQueue()

    def keep_making() -> None:
        with suppress(IndexError, ShutDown):
            while True:
                in_flight.put(None)  # before the item is taken, so that items start in order
                item = waiting.popleft()
                try:
                    ready.put(partial(use, item, make(item)))
                except BaseException as error:
                    ready.put(error)

    def use_next(_: object) -> None:
        try:
            if isinstance(job := ready.get(), BaseException):
                raise job
            job()
        finally:
            in_flight.get()

    try:
        for _ in range(min(makers, ahead, len(items))):
            spawn(keep_making)
        parallel_map(use_next, items, users)
    finally:
        in_flight.shutdown()


def spawn(function: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=function, name="ckptmgr", daemon=True)
    thread.start()
    return thread
