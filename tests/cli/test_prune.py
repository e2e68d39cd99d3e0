import math
import shutil
import threading
from pathlib import Path

import pytest
from support.cli import at, contents, flip, manager, save, shard, steps, train

import ckptmgr
from ckptmgr.errors import InUseError
from ckptmgr.run import Listing
from ckptmgr.run.keep import Keep
from ckptmgr.run.pruning import Pruning
from ckptmgr.run.writer import RunWriter
from ckptmgr.storage import open_store


def leave_debris(location, name):
    directory = open_store(location) / name
    directory.create()
    directory.write("model-00000-00000.safetensors", b"half")
    return directory


def test_rules_not_given_are_the_runs_own(cli):
    train([0.1, 0.9, 0.8, 0.2, 0.3, 0.4], keep_every_steps=40)
    before = contents("run")
    assert "Nothing to delete" in cli("prune", "run").out
    planned = cli("prune", "run", "--keep-last", "1", "--dry-run", "--json").json
    assert [entry["step"] for entry in planned["deleted"]] == [10, 30, 50] and contents("run") == before
    assert "Deleted 3 checkpoints" in cli("prune", "run", "--keep-last", "1").out
    assert steps("run") == [20, 40, 60]
    cli("prune", "run", "--keep-last", "0", "--keep-best", "0", "--keep-every-steps", "0")
    assert steps("run") == [20, 60]
    cli("verify", "run")


def test_set_aside_checkpoints_go_only_on_request(cli):
    train([0.1, 0.2, 0.3])
    train([0.5], resume=10)
    assert "--set-aside" in cli("prune", "run", "--keep-last", "1").out
    assert [(item.step, item.set_aside) for item in ckptmgr.Run("run").checkpoints] == [
        (20, True),
        (30, True),
        (20, False),
    ]
    cli("prune", "run", "--set-aside")
    assert [item.metrics for item in ckptmgr.Run("run").checkpoints] == [{"val/acc": 0.5}]


def test_set_aside_checkpoints_stay_if_nothing_else_is_left(cli):
    train([0.1, 0.2])
    train([], resume=10)
    shutil.rmtree(at("run", 10))
    assert "none is deleted" in cli("prune", "run", "--set-aside", code=1).err
    assert steps("run") == [20]


def test_a_damaged_last_or_best_does_not_take_the_place_of_a_good_one(cli):
    train([0.1, 0.9, 0.8, 0.2, 0.3, 0.4])
    flip(shard(at("run", 60)))
    flip(shard(at("run", 20)))
    assert cli("prune", "run", "--keep-last", "1", code=1).err.count("checksum") == 2
    assert steps("run") == [20, 30, 50, 60]


def test_the_last_finite_checkpoint_outlives_diverged_ones(cli):
    ckpt, model = manager(monitor=None)
    with ckpt:
        ckpt.restore()
        for step in (10, 20):
            save(ckpt, model, step, None)
        model.weight.data.fill_(math.nan)
        ckpt.save(step=30)
    cli("prune", "run", "--keep-last", "1")
    assert steps("run") == [20, 30]


def test_what_is_not_ours_stays(cli):
    train([0.1, 0.2, 0.3])
    at("run", 10).rename("run/my-favourite")
    leave_debris("run", "notes")
    Path("run/log.txt").write_text("mine")
    cli("prune", "run", "--keep-last", "1")
    assert steps("run") == [10, 30] and {"log.txt", "notes/model-00000-00000.safetensors"} <= contents("run").keys()
    shutil.rmtree("run/starts")
    assert "no keep rules" in cli("prune", "run").out


@pytest.mark.parametrize("location", ["run", "memory://prune-debris/run"])
def test_debris_goes_but_a_live_writers_save_stays(cli, location):
    train([0.1], location)
    ckpt, _ = manager(location)
    with ckpt:
        ckpt.restore()
        old, new = leave_debris(location, "step-00000020-1.9"), leave_debris(location, "step-00000020-2.9")
        report = cli("prune", location, "--json").json
        assert (report["debris"], report["in_flight"]) == ([], ["step-00000020-1.9", "step-00000020-2.9"])
        assert old.list() and new.list()  # a mirror sends checkpoints of earlier generations too
    cli("prune", location)
    assert not old.list() and not new.list()


def test_a_killed_writers_debris_goes_only_where_a_lock_tells(cli):
    for location, remains in (("run", False), ("memory://prune-killed/run", True)):
        writer = RunWriter(open_store(location))
        writer.begin(writer.next_start(Listing.read(writer.store), None))
        writer.unlock()  # as the kernel does for a killed process
        debris = leave_debris(location, "step-00000010-1.1")
        cli("prune", location)
        assert bool(debris.list()) == remains


def test_a_trainer_that_is_starting_keeps_every_checkpoint(cli):
    run = train([0.1, 0.2, 0.3])
    plan = Pruning.plan(run.store, Keep(1, 1))
    writer = RunWriter(run.store)
    with pytest.raises(InUseError):
        plan.apply()
    assert "is starting" in cli("prune", "run", "--keep-last", "1", code=1).err
    writer.unlock()
    assert steps("run") == [10, 20, 30]


def test_a_claim_of_format_1_that_no_start_followed_does_not_block_a_prune(cli):
    train([0.1, 0.2, 0.3])
    Path("run/starts/000002.claim").write_text("0123456789abcdef" * 2)
    cli("prune", "run", "--keep-last", "1")
    assert steps("run") == [30]


def test_pruning_all_through_a_live_run(cli):
    ckpt, model = manager(keep_last=3)

    def work():
        for step in range(2, 41):
            save(ckpt, model, step, 1 / (1 + abs(step - 15)))

    with ckpt:
        ckpt.restore()
        save(ckpt, model, 1, 0.0)
        (trainer := threading.Thread(target=work)).start()
        while trainer.is_alive():
            cli("prune", "run", "--keep-last", "1")
            assert all("damaged" not in entry["kept"] for entry in cli("ls", "run", "--json").json)
            cli("verify", "run")
    cli("prune", "run", "--keep-last", "1")
    assert steps("run") == [15, 40]
    cli("verify", "run")
