"""Readers beside a writer, and training beside a slow one."""

import threading
import time

import numpy as np
import psutil
import pytest
import torch
from support.faults import intercepted, train, until
from support.training import Training, assert_holds

from ckptmgr import CheckpointManager, Run, load
from ckptmgr.errors import DamagedError
from ckptmgr.run import Listing
from ckptmgr.run.verifying import verify_run
from ckptmgr.storage import LocalStore, open_store


def test_a_manager_that_was_dropped_blocks_nothing(run):
    training = Training()
    ckpt = training.manager(run)
    ckpt.save(1)
    ckpt.wait()
    del ckpt
    with training.manager(run) as ckpt:
        assert ckpt.step == 1


def filled(ckpt, model, step):
    for parameter in model.parameters():
        parameter.data.fill_(step)
    ckpt.save(step, {"val_loss": step})


def assert_whole(state):
    assert all((tensor == state["global_step"]).all() for tensor in state["model"].values())


def test_a_reader_that_is_overtaken_at_any_read_gets_the_newer_checkpoint(run, monkeypatch):
    model, stock, outcomes = torch.nn.Linear(2, 2), LocalStore.read, []

    def overtaken(store, name, *arguments):
        nonlocal reads_left
        if threading.current_thread() is threading.main_thread() and (reads_left := reads_left - 1) == -1:
            filled(ckpt, model, ckpt.step + 1)
            ckpt.wait()
        return stock(store, name, *arguments)

    with CheckpointManager(run, model=model, keep_last=1) as ckpt:
        for step in (1, 2):
            filled(ckpt, model, step)
        ckpt.wait()
        monkeypatch.setattr(LocalStore, "read", overtaken)
        monkeypatch.setattr(LocalStore, "threads", 1)
        reads_left = -1
        while reads_left < 0:
            reads_left, before = len(outcomes), ckpt.step
            assert_whole(state := load(run))
            outcomes.append(state["global_step"] - before)
    assert len(outcomes) > 6 and set(outcomes) == {0, 1}


def test_readers_beside_a_writer_that_prunes_as_fast_as_it_can(run, start):
    def write():
        model = torch.nn.Linear(64, 64)
        with CheckpointManager(run, model=model, keep_last=1) as ckpt:
            while True:
                filled(ckpt, model, ckpt.step + 1)

    start(write)
    until(lambda: Run(run).last)
    reads = 0
    while reads < 30 or Run(run).last.step < 30:
        try:
            assert_whole(load(run))
            reads += 1
        except DamagedError as error:
            assert "pruned" in str(error)
        assert [item.problems for item in verify_run(Listing.read(open_store(run))) if item.problems] == []


@pytest.fixture
def gate(run):
    """Holds the writer back at its first write for as long as it is clear."""
    gate = threading.Event()

    def held(perform, operation, *paths):
        if paths[-1].name.startswith("step-"):
            gate.wait()
        return perform()

    with intercepted(run, held):
        yield gate
        gate.set()


def test_what_is_stored_is_the_state_at_the_call(run, gate):
    training, extra = Training(), torch.zeros(3)
    with training.manager(run, extra={"tensor": extra}) as ckpt:
        training.step()
        expected = training.state()
        ckpt.state.update(small=np.zeros(3), large=np.zeros(1000), numbers=[0], nested={"texts": ["a"]})
        metrics = {"val_loss": 1.0}
        ckpt.save(metrics=metrics)
        for _ in range(5):
            training.step()
        for value in (extra, ckpt.state["small"], ckpt.state["large"], ckpt.state["numbers"]):
            value[0] = 1
        ckpt.state["nested"]["texts"].append("b")
        metrics["val_loss"] = 9.0
        assert Run(run).checkpoints == []
        gate.set()
    last, stored = Run(run).last, load(run)
    assert (last.step, last.metrics, last.manifest.name) == (1, {"val_loss": 1.0}, "step-00000001-1.1")
    assert_holds(run, 1, expected)
    assert not any(stored["state"][key][0] for key in ("small", "large", "numbers"))
    assert (stored["extra"]["tensor"].tolist(), stored["state"]["nested"]) == ([0, 0, 0], {"texts": ["a"]})


def test_a_path_is_announced_only_once_it_loads(run, gate):
    seen = []

    def look(step, job):
        callback = job.adapter
        paths = [callback.best_model_path, callback.last_model_path]
        seen.append([path and load(path)["global_step"] for path in paths])
        if step == 5:
            gate.set()
        if step >= 5:
            job.settle()

    train("callback", run, on={"forward": lambda step, job: (step < 6 or job.settle(), look(step, job))})
    assert seen == [["", ""]] * 5 + [[3, 3]] + [[6, 6]] * 3


def test_a_slow_writer_holds_one_snapshot(run):
    model, process, used = torch.nn.Linear(1024, 1024), psutil.Process(), []

    def slowly(perform, operation, *paths):
        time.sleep(0.01 * (operation == "mkdir"))
        return perform()

    with intercepted(run, slowly), CheckpointManager(run, model=model) as ckpt:
        for step in range(50):
            filled(ckpt, model, step)
            used.append(process.memory_info().rss)
    assert max(used) - used[3] < 3 * model.weight.nbytes
