import threading
import time

import pytest

from ckptmgr.engine.snapshot import Snapshot


class HeldCopies:
    """The background thread takes up a shard, and then stands still until somebody waits for it."""

    def __init__(self):
        self.taken_up, self.copying = threading.Event(), 0
        self.hold_again()

    def hold_again(self):
        self.snapshots, self._gates, self.holding = [], {}, True

    def let_pass(self):
        self.holding = False
        self.release()

    def gate(self, snapshot):
        return self._gates.setdefault(snapshot, threading.Event())

    def release(self):
        for snapshot in self.snapshots:
            self.gate(snapshot).set()

    def pending(self):
        """The groups of the newest save that have not been copied yet."""
        shards = (item.shard.name for item in self.snapshots[-1].shards if not item.copied.is_set())
        return {name.rsplit("-", 2)[0] for name in shards}


@pytest.fixture
def held(monkeypatch):
    copies = HeldCopies()
    take, copy, wait = Snapshot.take, Snapshot._copy, Snapshot.wait_for_copy

    def noted_take(snapshot):
        take(snapshot)
        copies.snapshots.append(snapshot)

    def slow_copy(snapshot, item, *how):
        if snapshot in copies.snapshots and threading.current_thread() is not threading.main_thread():
            copies.copying += 1
            copies.taken_up.set()
            copies.gate(snapshot).wait(60 if copies.holding else 0)
            time.sleep(0.02)
            copies.copying -= 1
        copy(snapshot, item, *how)

    def releasing_wait(snapshot):
        copies.gate(snapshot).set()
        wait(snapshot)

    monkeypatch.setattr(Snapshot, "take", noted_take)
    monkeypatch.setattr(Snapshot, "_copy", slow_copy)
    monkeypatch.setattr(Snapshot, "wait_for_copy", releasing_wait)
    yield copies
    copies.release()
