"""A state larger than the budget is copied behind the next step too, as fast as the store makes room."""

import signal
import threading

import pytest
from support.inside import saver_of
from support.meddling import CHANGES
from support.training import Training, assert_holds, small_network

from ckptmgr import Run
from ckptmgr.engine.snapshot import Snapshot
from ckptmgr.storage import LocalStore

pytestmark = pytest.mark.filterwarnings("ignore")
BUDGET = 600_000  # the weights fit, and the whole state does not


class HeldWrites:
    """No shard is written until the gate opens, which it does when somebody waits for the copy."""

    def __init__(self):
        self.gate, self.opens_for_waiters, self.error = threading.Event(), True, None


@pytest.fixture
def store(monkeypatch):
    held, write, wait = HeldWrites(), LocalStore.write, Snapshot.wait_for_copy

    def held_write(store, name, data):
        if name.endswith(".safetensors"):
            assert held.gate.wait(60)
            if held.error:
                raise held.error
        write(store, name, data)

    def opening_wait(snapshot):
        if held.opens_for_waiters and uncopied(snapshot):
            held.gate.set()
        wait(snapshot)

    monkeypatch.setattr(LocalStore, "write", held_write)
    monkeypatch.setattr(Snapshot, "wait_for_copy", opening_wait)
    yield held
    held.gate.set()


def uncopied(snapshot):
    return [item for item in snapshot.shards if not item.copied.is_set()]


def save_with_a_rest(training, manager):
    training.step()
    expected = training.state()
    manager.save()
    snapshot = saver_of(manager).save.snapshot
    assert snapshot.streaming and uncopied(snapshot)
    return expected


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_right_after_the_save_is_not_in_it(tmp_path, store, change):
    training = Training(model=small_network(200))
    with training.manager(tmp_path, max_staging_bytes=BUDGET) as manager:
        expected = save_with_a_rest(training, manager)
        CHANGES[change](training)
        store.gate.set()
        manager.wait()
        assert_holds(tmp_path, 1, expected)


def test_a_store_that_fails_lets_the_step_go_on(tmp_path, store):
    training, store.error = Training(model=small_network(200)), OSError("no space")
    with training.manager(tmp_path, max_staging_bytes=BUDGET) as manager:
        save_with_a_rest(training, manager)
        training.step()
        saver_of(manager).save.wake.set()
        assert saver_of(manager).save.done.wait(60)
        store.error = None
        store.gate.clear()
        expected = save_with_a_rest(training, manager)  # the failure has not ended the overlap
        store.gate.set()
    assert [checkpoint.step for checkpoint in Run(tmp_path).checkpoints] == [3]
    assert_holds(tmp_path, 3, expected)


def test_a_store_that_stalls_lets_the_step_go_on(tmp_path, store, monkeypatch):
    monkeypatch.setattr("ckptmgr.core.saver._STALL_SECONDS", 0.5)
    training, store.opens_for_waiters = Training(model=small_network(200)), False
    with training.manager(tmp_path, max_staging_bytes=BUDGET) as manager:
        save_with_a_rest(training, manager)
        training.step()
        assert "stalled" in saver_of(manager).save.snapshot.spoiled
        store.gate.set()
        monkeypatch.setattr("ckptmgr.core.saver._STALL_SECONDS", 60)
        expected = training.state()
        manager.save()
    assert [checkpoint.step for checkpoint in Run(tmp_path).checkpoints] == [2]
    assert_holds(tmp_path, 2, expected)


def test_a_change_behind_our_back_drops_the_attempt_and_ends_the_overlap(tmp_path, store, caplog):
    training = Training(model=small_network(200))
    with training.manager(tmp_path, max_staging_bytes=BUDGET) as manager:
        save_with_a_rest(training, manager)
        for entry in object.__getattribute__(training.optimizer, "state").values():
            entry["exp_avg_sq"].zero_()
        training.step()
        expected = training.state()
        manager.save()
        assert not uncopied(saver_of(manager).save.snapshot)
    assert [checkpoint.step for checkpoint in Run(tmp_path).checkpoints] == [2]
    assert_holds(tmp_path, 2, expected)
    assert "was dropped" in caplog.text


def test_a_forward_and_backward_pass_do_not_wait_for_the_store(tmp_path, store):
    training = Training(model=small_network(200))
    with training.manager(tmp_path, max_staging_bytes=BUDGET) as manager:
        save_with_a_rest(training, manager)
        training.backward()
        assert not store.gate.is_set()
        training.optimizer.step()
        assert store.gate.is_set()


@pytest.mark.parametrize("in_background", [True, False])
def test_an_interrupt_while_the_step_waits_drops_the_save_at_once(tmp_path, store, monkeypatch, in_background):
    training, store.opens_for_waiters = Training(model=small_network(200)), False
    manager, copy_deferred = training.manager(tmp_path, max_staging_bytes=BUDGET), Snapshot.copy_deferred
    if not in_background:  # the step then finds the copy not yet begun, and makes it itself
        monkeypatch.setattr(Snapshot, "copy_deferred", lambda snapshot: store.gate.wait(60) and copy_deferred(snapshot))
    save_with_a_rest(training, manager)
    training.backward()
    handler = signal.signal(signal.SIGUSR2, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.5, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR2]).start()
            training.optimizer.step()
    finally:
        signal.signal(signal.SIGUSR2, handler)
    assert "interrupted" in saver_of(manager).save.snapshot.spoiled
    store.gate.set()
    manager.close()
    assert [checkpoint.step for checkpoint in Run(tmp_path).checkpoints] == [1]


def test_a_handler_may_look_at_the_state_in_the_middle_of_a_save(tmp_path, monkeypatch):
    training, copy = Training(model=small_network(200)), Snapshot._copy

    def interrupted_copy(*given):
        if threading.current_thread() is threading.main_thread():
            training.state()
        copy(*given)

    with training.manager(tmp_path, max_staging_bytes=64 << 10) as manager:
        training.step()
        expected = training.state()
        monkeypatch.setattr(Snapshot, "_copy", interrupted_copy)
        manager.save()
        assert not saver_of(manager).save.snapshot.spoiled
        monkeypatch.undo()
    assert_holds(tmp_path, 1, expected)


def test_an_error_in_the_next_forward_pass_does_not_cost_the_save(tmp_path, store):
    training = Training(model=small_network(200))
    with pytest.raises(ZeroDivisionError), training.manager(tmp_path, max_staging_bytes=BUDGET) as manager:
        expected = save_with_a_rest(training, manager)
        threading.Timer(0.2, store.gate.set).start()
        raise ZeroDivisionError
    assert_holds(tmp_path, 1, expected)
