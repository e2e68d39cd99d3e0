"""Simulations of stores that we have no real one of: locks kept on each machine, and copies that a server puts off."""

import errno
import fcntl
import os
import secrets
import socket
import threading
from contextlib import contextmanager

import pytest
from fsspec.implementations.memory import MemoryFileSystem
from support.inside import lease_of
from support.releases import contents, make_run, weights
from support.store_runs import Script, steps
from torch import nn

from ckptmgr import CheckpointManager, Run, publish
from ckptmgr.core import saver
from ckptmgr.errors import InUseError, StorageError
from ckptmgr.run import Listing, marks, writer
from ckptmgr.run.keep import Keep
from ckptmgr.run.marks import CLAIM, Mark
from ckptmgr.run.pruning import Pruning
from ckptmgr.storage import LocalStore, local, open_store, remote


@contextmanager
def on_another_machine(name="login-node"):
    """Which has a lock file of its own, as under Lustre's localflock."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(local, "LOCK", f".lock-{name}")
        patch.setattr(socket, "gethostname", lambda: name)
        yield


def during_the_next_save(monkeypatch, action):
    """Once its shards are written."""
    stock, actions = saver.write_file_table, [action]

    def write_file_table(directory, files):
        while actions:
            actions.pop()()
        directory.create()
        return stock(directory, files)

    monkeypatch.setattr(saver, "write_file_table", write_file_table)


def test_a_prune_from_another_machine_leaves_the_save_in_flight(tmp_path, monkeypatch, caplog):
    def prune():
        with on_another_machine():
            plans.append(Pruning.plan(open_store(tmp_path), Keep(1, 1)))
            plans[0].apply()

    script, plans = Script(tmp_path), []
    with script.manager:
        script.save()
        script.save()
        during_the_next_save(monkeypatch, prune)
        script.save()
    assert (plans[0].debris, plans[0].in_flight) == ([], ["step-00000003-1.3"])
    assert [(item.order, item.damage()) for item in Run(tmp_path).checkpoints] == [((1, 2), []), ((1, 3), [])]
    assert "failed" not in caplog.text


def test_another_machine_clears_debris_once_the_trainer_has_recorded_its_end(tmp_path):
    Script(tmp_path).train(1)
    (tmp_path / "step-00000004-1.2").mkdir()
    with on_another_machine():
        assert Pruning.plan(open_store(tmp_path)).debris == ["step-00000004-1.2"]


def test_a_starter_that_was_killed_here_does_not_vouch_for_a_trainer_elsewhere(tmp_path):
    with on_another_machine("node"):
        script = Script(tmp_path)
        script.save()
    with script.manager:
        (tmp_path / "step-00000002-1.2").mkdir()
        writer.RunWriter(open_store(tmp_path))._unlock()  # as the kernel does
        assert Pruning.plan(open_store(tmp_path)).in_flight == ["step-00000002-1.2"]


def test_a_starter_elsewhere_holds_off_a_prune_but_not_for_ever(tmp_path, monkeypatch):
    Script(tmp_path, keep_last=3).train(3)
    with on_another_machine("node"):
        starter = writer.RunWriter(open_store(tmp_path))
    with pytest.raises(InUseError, match="is starting"):
        Pruning.plan(open_store(tmp_path), Keep(1, 1))
    monkeypatch.setattr(marks, "_STARTING_SECONDS", 0)
    Pruning.plan(open_store(tmp_path), Keep(1, 1)).apply()
    starter.unlock()
    assert steps(tmp_path) == [4, 6]


@pytest.mark.parametrize("harm", [lambda it, name: it.remove(name), lambda it, name: it.put(name, b"")])
def test_a_save_that_has_lost_a_file_is_not_committed_and_prunes_nothing(url, monkeypatch, caplog, harm):
    monkeypatch.setattr("ckptmgr.core.backoff.FIRST_PAUSE", 0.01)
    script = Script(url, keep_last=1)
    with script.manager:
        script.save()
        directory = open_store(url) / "step-00000002-1.2"
        during_the_next_save(monkeypatch, lambda: harm(directory, "model-00000-00000.safetensors"))
        script.save()
    assert "went missing or changed size" in caplog.text
    assert [(item.step, item.order, item.damage()) for item in Run(url).checkpoints] == [(2, (1, 3), [])]


@pytest.fixture
def in_step(monkeypatch):
    """Runs a function on two threads, which both look at the directory before either creates a file in it."""
    barrier, stock, seen = threading.Barrier(2, timeout=30), LocalStore.write, threading.local()

    def write(store, name, data):
        if not getattr(seen, "once", False):
            seen.once = True
            barrier.wait()
        stock(store, name, data)

    def run(function):
        results = []
        threads = [threading.Thread(target=lambda: results.append(function())) for _ in range(2)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return sorted(results)

    monkeypatch.setattr(LocalStore, "write", write)
    monkeypatch.setattr(LocalStore, "lock", lambda _: lambda: None)
    return run


def test_two_writers_at_once_get_two_generations(tmp_path, in_step):
    assert in_step(lambda: writer.RunWriter(open_store(tmp_path)).generation) == [1, 2]


def test_of_two_claims_at_once_one_is_made(tmp_path, in_step):
    (tmp_path / "starts").mkdir()
    assert in_step(lambda: Mark.new().place(open_store(tmp_path), 1, CLAIM)) == [False, True]


def test_a_generation_that_was_taken_and_begun_meanwhile_is_passed_over(url, monkeypatch):
    Script(url).train(1)
    monkeypatch.setattr(writer, "newest_generation", lambda _: 0)
    late = writer.RunWriter(open_store(url))
    late.unlock()
    assert late.generation == 2


def test_a_file_system_without_locks_is_mentioned_once(tmp_path, monkeypatch, caplog):
    def flock(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", flock)
    Script(tmp_path).train(1)
    Script(tmp_path).train(2)
    assert (caplog.text.count("has no locks"), steps(tmp_path)) == (1, [2, 4])


class SlowCopies:
    """As Azure's: the call returns at once, and `pending` stands at the target until it has been looked at enough."""

    def __init__(self, monkeypatch):
        self.looks, self.pending, self.copies = 3, lambda size: b"", {}
        self.url, info = f"memory://{secrets.token_hex(4)}", MemoryFileSystem.info

        def cp_file(fs, source, target):
            fs.pipe_file(target, self.pending(fs.size(source)))
            self.copies[target] = source, self.looks

        def look(fs, path, **keywords):
            if path in self.copies:
                source, looks = self.copies[path]
                self.copies[path] = source, looks - 1
                if not looks:
                    fs.pipe_file(path, fs.cat_file(source))
            return info(fs, path, **keywords)

        monkeypatch.setattr(MemoryFileSystem, "cp_file", cp_file)
        monkeypatch.setattr(MemoryFileSystem, "info", look)
        monkeypatch.setattr(remote, "_POLL", 0.001)
        monkeypatch.setattr(remote, "_COPY_SECONDS", 0.3)


NEVER = -1


@pytest.fixture
def server(monkeypatch):
    return SlowCopies(monkeypatch)


@pytest.mark.parametrize("looks", [3, NEVER])
@pytest.mark.parametrize("mirrored", [False, True])
def test_a_checkpoint_waits_for_a_copy_or_sends_the_file_itself(server, tmp_path, looks, mirrored):
    server.looks = looks
    model = nn.Sequential(nn.Linear(400, 400).requires_grad_(False), nn.Linear(400, 1))
    places = {"directory": tmp_path, "mirror": server.url} if mirrored else {"directory": server.url}
    with CheckpointManager(model=model, **places) as ckpt:
        for step in range(4):
            ckpt.save(step)
            ckpt.wait()
            lease_of(ckpt).drain_mirror()
    assert len(server.copies) == 2
    assert [(item.step, item.damage()) for item in Run(server.url).checkpoints] == [(2, []), (3, [])]
    assert Listing.read(open_store(server.url)).unfinished == []


@pytest.mark.parametrize(("looks", "pending"), [(3, b""), (NEVER, b""), (NEVER, b"\0")], ids=["late", "never", "blank"])
def test_a_release_is_replaced_whole_whatever_becomes_of_the_copy(server, looks, pending):
    server.looks, server.pending = looks, lambda size: pending * size
    run, store = make_run("run", weights(1), weights(2)), open_store(server.url)
    publish(run, f"{server.url}/out.pt", which=1)
    publish(run, f"{server.url}/out.pt")
    publish(run, "here/out.pt")
    assert {name: store.read(name) for name in store.list()} == contents("here")


def test_a_release_that_cannot_be_put_in_place_is_kept_and_named(server, monkeypatch):
    def stream(store, name):
        if store.url == server.url:
            raise ConnectionResetError
        return stock(store, name)

    run, stock, server.looks = make_run("run", weights(1), weights(2)), remote.RemoteStore.stream, NEVER
    publish(run, f"{server.url}/out.pt", which=1)
    publish(run, "here/out.pt")
    monkeypatch.setattr(remote.RemoteStore, "stream", stream)
    with pytest.raises(StorageError, match=r"whole at .*/\.out\.pt\.ckptmgr-publish/out\.pt"):
        publish(run, f"{server.url}/out.pt")
    assert open_store(server.url).read(".out.pt.ckptmgr-publish/out.pt") == contents("here")["out.pt"]
