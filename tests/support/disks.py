"""A disk that fails or stalls on request."""

import errno
import threading

import pytest
from support.faults import intercepted

STREAMED = {"frozen": True, "max_staging_bytes": 65536}


class Disk:
    """Fails or stalls on request, in the operations that `only` picks."""

    def __init__(self):
        self.only, self.failing, self.failures, self.answering = (
            lambda operation, path: True,
            False,
            0,
            threading.Event(),
        )
        self.answering.set()

    def __call__(self, perform, operation, *paths):
        if self.only(operation, paths[-1]):
            self.answering.wait()
            if self.failing:
                self.failures += 1
                raise OSError(errno.EIO, "Input/output error")
        return perform()

    def fail(self, job=None):
        if job:
            job.settle()
        self.failing = True

    def heal(self, _=None):
        self.failing = False
        self.answering.set()

    def stall(self, job=None):
        if job:
            job.settle()
        self.answering.clear()


@pytest.fixture
def disk(run):
    disk, before = Disk(), set(threading.enumerate())
    with intercepted(run, disk):
        yield disk
        disk.heal()
        for thread in set(threading.enumerate()) - before:
            if thread.name == "ckptmgr":
                thread.join(5)


def schedule(**actions):
    """`at_4=action` acts in the forward pass of step 4."""
    return {"forward": lambda step, job: actions.get(f"at_{step}", lambda _: None)(job)}
