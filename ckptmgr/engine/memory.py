"""How much host memory staging may take, and when the garbage collector runs."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

LEAST_BUDGET = 128 << 20


@contextmanager
def collector_paused() -> Iterator[None]:
    """Thousands of short-lived objects would set off a full collection, which takes longer than a save."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def default_budget() -> int:
    """Half of what is free, on the machine and under the job's limit, shared among the ranks of this machine."""
    neighbours = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("SLURM_NTASKS_PER_NODE") or "1"
    free = min([psutil.virtual_memory().available, *_cgroup_room()])
    return max(free // 2 // (int(neighbours) if neighbours.isdigit() else 1), LEAST_BUDGET)


def _cgroup_room() -> list[int]:
    """A container or a batch job is killed at its own limit, however much the machine has free."""
    room = []
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, group = line.split(":", 2)
            if controller not in ("", "memory"):
                continue
            limit, used = ("memory.limit_in_bytes", "total_rss") if controller else ("memory.max", "anon")
            for level in (Path(group), *Path(group).parents):
                directory = Path(f"/sys/fs/cgroup/{controller}{level}")
                with suppress(OSError, ValueError, KeyError):
                    counters = dict(row.split() for row in (directory / "memory.stat").read_text().splitlines())
                    room.append(int((directory / limit).read_text()) - int(counters[used]))
    return room
