"""Making gloo groups of our own.

torchrun keeps its store over restarts, so under keys that are the same each time a rank would find dead addresses.
"""

import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ckptmgr.errors import RankError, listed
from ckptmgr.log import log

_HINT_SECONDS = 60.0
_EVERY_RANK = "Every rank must create the CheckpointManager, not one alone."
_c10d: Any = dist  # its classes are missing from some builds, and so from its annotations


def connect(*timeouts: float) -> list[Any]:
    """A group of all ranks for each timeout. torch is not told of them, so they outlast the script's own groups."""
    store, place = _fresh_store(timeouts[0]), (dist.get_rank(), dist.get_world_size())
    return [
        _c10d.ProcessGroupGloo(_c10d.PrefixStore(f"group {number}", store), *place, timedelta(seconds=timeout))
        for number, timeout in enumerate(timeouts)
    ]


def _fresh_store(timeout: float) -> Any:
    """A part of the job's store that nobody has used before."""
    store = _c10d.PrefixStore("ckptmgr", _c10d.group.WORLD.get_group_store())
    ticket = str(store.add("tickets", 1))
    if rank := dist.get_rank():
        store.set(f"asks/{rank}", ticket)
        _wait(lambda: [] if store.check([f"answers/{ticket}"]) else [0], timeout)
        leading = store.get(f"answers/{ticket}").decode()
        store.set(f"{leading}/joined/{rank}", "")
        return _c10d.PrefixStore(leading, store)

    absent = list(range(1, dist.get_world_size()))

    def answer() -> list[int]:
        """Again and again, since the first ticket that it finds may be that of a rank's forerunner."""
        absent[:] = [rank for rank in absent if not store.check([f"{ticket}/joined/{rank}"])]
        for rank in absent:
            if store.check([f"asks/{rank}"]):
                store.set(f"answers/{store.get(f'asks/{rank}').decode()}", ticket)
        return absent

    _wait(answer, timeout)
    return _c10d.PrefixStore(ticket, store)


def _wait(absentees: Callable[[], list[int]], timeout: float) -> None:
    began, hinted = time.monotonic(), False
    while absent := absentees():
        waited = time.monotonic() - began
        if waited > timeout:
            raise RankError(f"Rank {listed(absent)} has not joined in {timeout:.0f} s. {_EVERY_RANK}")
        if waited > _HINT_SECONDS and not hinted:
            hinted = True
            log.warning("Waiting for rank %s. %s", listed(absent), _EVERY_RANK)
        time.sleep(min(0.001 + waited / 10, 1))
