"""The two small files by which the writers of a run learn of each other, with or without locks.

A *notice* reserves a generation for a trainer that is starting, and hinders no other. A *claim* fences older writers.
"""

import secrets
import socket
import time
from contextlib import suppress

import msgspec

from ckptmgr.errors import DamagedError
from ckptmgr.run.history import STARTS, numbered
from ckptmgr.run.records import MAX_RECORD_BYTES, parse
from ckptmgr.storage import Store

NOTICE = ".notice"
CLAIM = ".claim"
_STARTING_SECONDS = 3600


class Mark(msgspec.Struct, frozen=True):
    token: str = ""
    host: str | None = None
    created: float = 0.0

    @classmethod
    def new(cls) -> Mark:
        return cls(secrets.token_hex(16), socket.gethostname(), time.time())

    @classmethod
    def read(cls, run: Store, generation: int, kind: str) -> Mark:
        """A blank one if it is gone or says nothing, as in format 1."""
        name = mark_name(generation, kind)
        with suppress(FileNotFoundError, DamagedError):
            return parse((run / STARTS).read(name, 0, MAX_RECORD_BYTES), cls, name)
        return cls()

    @property
    def is_from_here(self) -> bool:
        return self.host == socket.gethostname()

    @property
    def is_recent(self) -> bool:
        """If not, and no start has followed it, its writer died as it started."""
        return time.time() - self.created < _STARTING_SECONDS

    def place(self, run: Store, generation: int, kind: str) -> bool:
        """False if another writer was first."""
        try:
            (run / STARTS).put(mark_name(generation, kind), msgspec.json.encode(self), exclusive=True)
        except FileExistsError:
            return False
        return True


def mark_name(generation: int, kind: str) -> str:
    return f"{generation:06d}{kind}"


def newest_mark(run: Store, *kinds: str) -> int:
    return max((generation for kind in kinds for generation in numbered(run / STARTS, kind)), default=0)
