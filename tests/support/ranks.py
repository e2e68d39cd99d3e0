"""Real gloo ranks on the loopback interface. They are forked, which spares each of them the imports."""

import faulthandler
import logging
import multiprocessing
import os
import pickle
import shutil
import sys
import tempfile
import traceback
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

import pytest
import torch._dynamo  # the first optimizer step would import it in every rank
import torch.distributed as dist
from support.exactness import assert_same, outcome

from ckptmgr import Run
from ckptmgr.storage import LocalStore

needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="the ranks are forked")
_SECONDS = 100


class Exited(NamedTuple):
    code: int


def run_ranks(size, function, *arguments, **keywords):
    """Each rank's result, or `Exited` for one that exited or was killed. An exception on any rank fails the test."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)

        def main(rank):
            faulthandler.dump_traceback_later(_SECONDS, exit=True, file=sys.__stderr__)
            torch.set_num_threads(1)
            store = dist.FileStore(str(directory / "store"), size)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=90))
            try:
                (directory / f"result-{rank}").write_bytes(pickle.dumps(function(*arguments, **keywords)))
            except SystemExit:
                raise
            except BaseException:
                (directory / f"error-{rank}").write_text(f"Rank {rank}: {traceback.format_exc()}")
            os._exit(0)

        processes = [multiprocessing.get_context("fork").Process(target=main, args=[rank]) for rank in range(size)]
        try:
            for process in processes:
                process.start()
            while running := [process.sentinel for process in processes if process.is_alive()]:
                wait(running, 1)
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
        if errors := sorted(directory.glob("error-*"), key=lambda path: path.stat().st_mtime_ns):
            pytest.fail(errors[0].read_text(), pytrace=False)
        results = [directory / f"result-{rank}" for rank in range(size)]
        return [
            pickle.loads(path.read_bytes()) if path.exists() else Exited(process.exitcode)
            for path, process in zip(results, processes, strict=True)
        ]


def on_ranks(size, function, *arguments, **keywords):
    """As `run_ranks`, where every rank must return."""
    results = run_ranks(size, function, *arguments, **keywords)
    assert not any(isinstance(result, Exited) for result in results), results
    return results


def first(action):
    """Act on rank 0 while the others wait."""
    dist.barrier()
    if not dist.get_rank():
        action()
    dist.barrier()


def swept(setups, *quick):
    """Parameters: each setup from every checkpoint in the sweep, and the quick ones from every other at all times."""
    return [*((name, 2) for name in quick), *(pytest.param(name, 1, marks=pytest.mark.sweep) for name in setups)]


def check_every_resume(train, directory, *, every=1):
    """On each rank: `train(run, seed)`, resumed from any checkpoint, must be the rest of the uninterrupted run."""
    whole = directory / "whole"
    expected = train(whole, 0)
    assert train(None, 0) == expected, "ckptmgr has changed the training"
    checkpoints = Run(whole).checkpoints[:-1]
    assert len(checkpoints) >= 3
    for number, checkpoint in list(enumerate(checkpoints))[::every]:
        run = directory / f"from-{number}"
        first(partial(shutil.copytree, checkpoint.path, run / checkpoint.manifest.name))
        happened = train(run, number + 1)
        where = f"resumed from step {checkpoint.step}, epoch {checkpoint.epoch}"
        assert 1 < len(happened) < len(expected), where
        assert_same(happened, expected[-len(happened) :], where)
        assert_same(outcome(run), outcome(whole), where)


@contextmanager
def logged(level):
    """The list of what this rank logs from `level` up."""
    messages, handler = [], logging.Handler(level)
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("ckptmgr").addHandler(handler)
    try:
        yield messages
    finally:
        logging.getLogger("ckptmgr").removeHandler(handler)


def before_shards(action):
    """On this rank, act before each shard is written."""
    write = LocalStore.write

    def acting(store, name, data):
        if name.endswith(".safetensors"):
            action()
        write(store, name, data)

    LocalStore.write = acting


def steps(run):
    return [checkpoint.step for checkpoint in Run(run).checkpoints]
