"""Ranks that die, fall silent, cannot write or find damage."""

import logging
import os
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support.exactness import assert_same
from support.parallel import Training, loop
from support.ranks import Exited, before_shards, first, logged, needs_fork, on_ranks, run_ranks, steps

from ckptmgr import Run, load
from ckptmgr.core import lease
from ckptmgr.engine import rendezvous
from ckptmgr.engine.ranks import Ranks
from ckptmgr.errors import RankError, StorageError, UnstorableError

pytestmark = needs_fork


@pytest.mark.parametrize("dying", [0, 2])
def test_a_rank_that_dies_commits_nothing(tmp_path, dying):
    def work():
        training = Training.of("ddp")
        with pytest.raises(RankError, match=f"Rank {dying} has died"), training.manager(tmp_path) as ckpt:
            training.step()
            ckpt.save()
            ckpt.wait()
            training.step()
            if dist.get_rank() == dying:
                before_shards(lambda: os.kill(os.getpid(), signal.SIGKILL))
            ckpt.save()
            ckpt.wait()

    assert run_ranks(3, work) == [Exited(-signal.SIGKILL) if rank == dying else None for rank in range(3)]
    assert steps(tmp_path) == [1]


def test_ranks_that_train_apart_hear_of_a_death_at_the_next_steps(tmp_path):
    def work():
        training = Training.of("plain")
        with pytest.raises(RankError, match="has died"), training.manager(tmp_path) as ckpt:
            loop(ckpt, training, 6, lambda: ckpt.step == 3 and dist.get_rank() == 1 and os._exit(7))

    assert run_ranks(4, work) == [None, Exited(7), None, None]


def test_a_silent_rank_is_named_after_the_timeout():
    def work():
        ranks = Ranks(write_timeout=3)
        if dist.get_rank() != 1:
            with pytest.raises(RankError, match="does not answer") as raised:
                ranks.writing.agree(None, any)
            assert dist.get_rank() or "Rank 1" in str(raised.value)
        dist.barrier()

    on_ranks(3, work)


def test_an_error_on_one_rank_lets_the_save_in_flight_finish(tmp_path):
    def work():
        training = Training.of("ddp")
        with pytest.raises((ZeroDivisionError, RuntimeError, RankError)), training.manager(tmp_path) as ckpt:
            training.step()
            before_shards(lambda: time.sleep(0.1))
            ckpt.save()
            loop(ckpt, training, 3, lambda: 1 / dist.get_rank())

    on_ranks(2, work)
    assert steps(tmp_path) == [1]


def test_a_rank_that_leaves_with_an_error_holds_up_no_other(tmp_path):
    def work():
        training = Training.of("plain")
        with (
            pytest.raises(ZeroDivisionError if dist.get_rank() == 1 else RankError),
            training.manager(tmp_path) as ckpt,
        ):
            loop(ckpt, training, 2, lambda: ckpt.step == 2 and 1 / (dist.get_rank() - 1))
            ckpt.save()
        dist.barrier()

    on_ranks(3, work)


def test_ranks_find_each_other_in_the_store_of_an_earlier_attempt(tmp_path):
    def attempt(late):
        rank, size = dist.get_rank(), dist.get_world_size()
        store = dist.FileStore(str(tmp_path / "kept"), 100)
        dist.ProcessGroup.get_group_store = lambda _: store
        if late is None:  # rank 0 fails before it joins, and the others' requests stay behind
            if rank:
                with pytest.raises(RankError, match="Rank 0 has not joined"):
                    rendezvous.connect(0.05)
            return
        time.sleep(0.2 * (rank == late))
        assert Ranks(60).writing.agree(rank, sum) == sum(range(size))

    for size, late in ((3, 0), (3, None), (3, 2), (2, 0)):
        on_ranks(size, attempt, late)


def test_a_rank_that_cannot_write(tmp_path):
    def work():
        training, failures = Training.of("fsdp"), []

        def write():
            if failures and dist.get_rank() == 1 and failures.pop():
                raise OSError("No space left on device")

        before_shards(write)
        with (
            pytest.raises(StorageError, match=r"On rank 1: .*No space.*safe checkpoint is at step 1"),
            training.manager(tmp_path) as ckpt,
        ):
            for count in (1, 1000):  # it passes, and then it lasts
                failures += [True] * count
                training.step()
                ckpt.save()
                ckpt.wait()

    on_ranks(2, work)
    assert steps(tmp_path) == [1]


def test_a_state_that_one_rank_streams(tmp_path):
    def work():
        training, failures = Training.of("fsdp", width=20_000), [True] * (dist.get_rank() == 1)
        before_shards(lambda: failures and failures.pop() and 1 / 0)
        with training.manager(tmp_path, max_staging_bytes=1 << 17 if dist.get_rank() else None) as ckpt:
            training.step()
            ckpt.save()
            ckpt.wait()
        return training.state()

    assert_same(on_ranks(2, work)[0]["model up.weight"], load(tmp_path)["train_model"]["up.weight"])


def test_what_one_rank_cannot_store_is_refused_on_all(tmp_path):
    def work():
        with (
            pytest.raises(UnstorableError, match="On rank 1: Cannot save state/odd"),
            Training.of("ddp").manager(tmp_path) as ckpt,
        ):
            ckpt.state["odd"] = object() if dist.get_rank() else 1
            ckpt.save()

    on_ranks(2, work)


@pytest.mark.parametrize("pattern", ["model-00001-*", "optimizer-00001-*", "state-00001.json"])
def test_damage_that_one_rank_sees_makes_all_fall_back(tmp_path, pattern):
    def damage():
        path = next(Path(Run(tmp_path).last.path).glob(pattern))
        data = bytearray(path.read_bytes())
        data[-2] ^= 1
        path.write_bytes(data)

    def work():
        training, states = Training.of("fsdp"), []
        with training.manager(tmp_path, every_steps=1) as ckpt:
            loop(ckpt, training, 2, lambda: states.append(training.state()))
        first(damage)
        training = Training.of("fsdp", seed=1)
        with logged(logging.WARNING) as warnings, training.manager(tmp_path) as ckpt:
            assert ckpt.restore().step == 1
        assert_same(training.state(), states[0])
        return warnings

    (warning,), none = on_ranks(2, work)
    assert "00001" in warning and "Passing over step 2" in warning and not none


def test_divergence_in_one_shard_marks_the_checkpoint(tmp_path):
    def work():
        training = Training.of("fsdp")
        with training.manager(tmp_path, every_steps=1) as ckpt:
            loop(ckpt, training, 1)
            training.model.up.weight.to_local().detach()[0, 0] = torch.nan if dist.get_rank() else 0
            ckpt.save(step=2)

    on_ranks(2, work)
    assert [item.diverged for item in Run(tmp_path).checkpoints] == [False, True]


@pytest.mark.parametrize("name", ["run", "memory://run"])
def test_ranks_that_do_not_share_the_directory_are_told(tmp_path, name):
    def work():
        lease._VISIBLE_SECONDS = 0.1
        (own := tmp_path / str(dist.get_rank() // 2)).mkdir(exist_ok=True)
        os.chdir(own)
        with pytest.raises(StorageError, match="All ranks must share the directory"):
            Training.of("ddp").manager(name)

    on_ranks(3, work)
