"""What one rank sees, all ranks act on: signals, the clock and scores."""

import logging
import os
import signal
import threading
import time
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from support.exactness import assert_same
from support.parallel import Net, Training, loop, train
from support.ranks import Exited, before_shards, logged, needs_fork, on_ranks, run_ranks, steps
from torch.distributed.algorithms.join import Join
from torch.distributed.fsdp import FullyShardedDataParallel

from ckptmgr import CheckpointManager, Run, load
from ckptmgr.engine.ranks import Ranks
from ckptmgr.errors import OptionError, RankError

pytestmark = needs_fork


@pytest.mark.parametrize(("layout", "rank", "step"), [("ddp", 0, 1), ("fsdp", 1, 2), ("ddp", 1, 3), ("ddp", 1, 6)])
def test_a_signal_to_one_rank_stops_all_at_one_step(tmp_path, layout, rank, step):
    def interrupted():
        update, calls = Training.update, iter(range(1, 9))

        def signalled(*arguments, **keywords):
            if next(calls) == step and dist.get_rank() == rank:
                os.kill(os.getpid(), signal.SIGTERM)
            update(*arguments, **keywords)

        Training.update = signalled
        train(tmp_path, 0, layout)

    assert run_ranks(2, interrupted) == [Exited(128 + signal.SIGTERM)] * 2
    assert step <= Run(tmp_path).last.step <= step + 1
    for resumed, whole in on_ranks(2, lambda: (train(tmp_path, 1, layout), train(None, 0, layout))):
        assert resumed == whole[-len(resumed) :]


@pytest.mark.parametrize(("ranks", "slow"), [((0, 1), False), ((1,), True)])
def test_a_signal_to_all_ranks_or_in_a_slow_step_stops_at_the_first_boundary(tmp_path, monkeypatch, ranks, slow):
    if slow:
        monkeypatch.setattr("ckptmgr.core.coordinator._SLOW_STEP", 0)

    def work():
        training = Training.of("ddp")
        with training.manager(tmp_path) as ckpt:
            loop(ckpt, training, 2)
            if dist.get_rank() in ranks:
                signal.raise_signal(signal.SIGTERM)
            loop(ckpt, training, 5)

    assert run_ranks(2, work) == [Exited(128 + signal.SIGTERM)] * 2
    assert steps(tmp_path) == [3]


def test_one_ranks_clock_makes_all_save(tmp_path):
    def work():
        training = Training.of("ddp")
        with training.manager(tmp_path, every_minutes=1e-9 if dist.get_rank() else 60, keep_last=99) as ckpt:
            loop(ckpt, training, 9, ckpt.wait)

    on_ranks(2, work)
    assert Counter(item.manifest.reason for item in Run(tmp_path).checkpoints)["clock"] >= 3


def test_an_ordinary_step_waits_for_no_rank(tmp_path):
    def work():
        training = Training.of("plain")
        with training.manager(tmp_path / "run") as ckpt:
            loop(ckpt, training, 1)
            for step in range(5):
                # Each rank in turn passes the boundary while the other has not begun the step.
                while step % 2 == dist.get_rank() and not (tmp_path / str(step)).exists():
                    time.sleep(0.001)
                loop(ckpt, training, 1)
                (tmp_path / str(step)).touch()

    on_ranks(2, work)


def test_training_reduces_throughout_a_slow_save(tmp_path):
    def work():
        training, gate = Training.of("fsdp"), threading.Event()
        with training.manager(tmp_path) as ckpt:
            training.step()
            expected = training.state()
            before_shards(gate.wait if dist.get_rank() == 1 else lambda: None)
            ckpt.save()
            for number in range(20):
                training.step()
                dist.all_reduce(total := torch.tensor(number + dist.get_rank()))
                assert total == 3 * number + 3
            assert steps(tmp_path) == []
            dist.barrier()
            gate.set()
        return expected

    expected, state = on_ranks(3, work)[0], load(tmp_path)
    for key, kind in (("train_model", "model"), ("ema", "ema")):
        assert_same(state[key], {name: expected[f"{kind} {name}"] for name in state[key]})
    assert_same(state["optimizer"]["state"][0]["exp_avg"], expected["exp_avg stem.0.weight"])


@pytest.mark.parametrize(("reporting", "best"), [((0, 1), (2, 1.0)), ((0,), (2, 1.0)), ((1,), (3, 0.5))])
def test_the_first_rank_with_a_score_decides(tmp_path, reporting, best):
    def work():
        training, rank = Training.of("pipeline"), dist.get_rank()
        with training.manager(tmp_path / "run", monitor="val_loss", keep_last=1) as ckpt:
            for epoch in ckpt.epochs(4):
                training.step()
                if rank in reporting:
                    ckpt.report({"val_loss": [[3, 1, 2, 4], [0.9, 0.8, 0.5, 0.7]][rank][epoch]})
            return ckpt.publish()

    assert len(set(on_ranks(2, work))) == 1
    found = Run(tmp_path / "run").best
    assert (found.step, found.metrics["val_loss"]) == best


def test_a_best_reported_before_the_update_is_saved_by_all(tmp_path):
    def work():
        training = Training.of("fsdp")
        with training.manager(tmp_path) as ckpt:
            for i, batch in ckpt.batches(training.loader):
                training.loss(batch).backward()
                if i == 1:
                    ckpt.report({"val_loss": 1})
                    scored = training.state()["model up.weight"]
                training.update()
        return scored

    assert_same(on_ranks(2, work)[0], load(tmp_path, "best")["train_model"]["up.weight"])


def test_calls_that_only_some_ranks_make_are_errors(tmp_path):
    def report_within_an_epoch(ckpt, training):
        for i, batch in ckpt.batches(training.loader):
            training.step(batch)
            if i == 1 and not dist.get_rank():
                ckpt.report({"val_loss": 1})

    def save_after_an_epoch(ckpt, training):
        for _ in ckpt.epochs(2):
            training.step()
            if not dist.get_rank():
                ckpt.save()

    def publish(ckpt, training):
        ckpt.save()
        if not dist.get_rank():
            ckpt.publish()

    mistakes = {
        report_within_an_epoch: "on every rank",
        save_after_an_epoch: "on every rank",
        publish: "Rank 0 is in publish while rank 1 is in",
        lambda ckpt, _: ckpt.save(step=dist.get_rank()): r"different steps \(0, 1\)",
    }

    def work():
        for number, (mistake, message) in enumerate(mistakes.items()):
            training = Training.of("plain")
            with pytest.raises(RankError, match=message), training.manager(tmp_path / str(number)) as ckpt:
                mistake(ckpt, training)

    on_ranks(2, work)


def test_a_save_outlives_the_scripts_process_group(tmp_path):
    def work():
        training = Training.of("ddp")
        with training.manager(tmp_path, every_steps=2) as ckpt:
            before_shards(lambda: time.sleep(0.05))
            loop(ckpt, training, 3)
            dist.destroy_process_group()

    on_ranks(2, work)
    assert steps(tmp_path) == [2, 3]


def test_messages_of_any_length():
    def work():
        channel = Ranks(60).training
        for size in (0, *range(200, 260), 1 << 20):
            assert channel.exchange(bytes(size + dist.get_rank()), lambda values: values[::-1]) == bytes(
                size + 2 - dist.get_rank()
            )

    on_ranks(3, work)


def test_what_cannot_be_exact_or_saved_is_named(tmp_path):
    def work():
        with pytest.raises(OptionError, match=r"FullyShardedDataParallel is not supported.*fully_shard"):
            CheckpointManager(tmp_path, model=FullyShardedDataParallel(Net(), device_id=torch.device("cpu")))
        training = Training.of("ddp")
        with (
            pytest.raises(OptionError, match="Join is not supported"),
            training.manager(tmp_path / "join") as ckpt,
            Join([training.model]),
        ):
            loop(ckpt, training, 1 + 2 * dist.get_rank())
        train(tmp_path, 0, "ddp", static_graph=True)
        with logged(logging.WARNING) as warnings:
            train(tmp_path, 0, "ddp", static_graph=True)
        return warnings

    (warning,), *none = on_ranks(3, work)
    assert "Not bit for bit: under static_graph=True" in warning and not any(none)
