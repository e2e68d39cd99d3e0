"""A trainer that starts beside a live one, where no lock keeps them apart."""

import errno
import fcntl
import os
import secrets
import threading

import lightning
import pytest
import torch
import torch.distributed as dist
from support.ranks import needs_fork, on_ranks
from support.store_runs import Script, damage, steps, until
from torch import nn

from ckptmgr import CheckpointManager, LibreCheckpoint, Run, load
from ckptmgr.core import checkpointer, lease
from ckptmgr.core.mirror import Mirror
from ckptmgr.errors import DamagedError, InUseError, MismatchError, NotFoundError, StorageError
from ckptmgr.run import Checkpoint, Listing, writer
from ckptmgr.run.marks import CLAIM, Mark
from ckptmgr.run.verifying import verify_run
from ckptmgr.storage import open_store
from ckptmgr.training.signals import StopSignals

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def no_locks(monkeypatch):
    """A simulation of a file system that is mounted without them."""

    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)


@pytest.fixture(params=["local", "memory", "s3"])
def run(request, tmp_path):
    if request.param == "local":
        request.getfixturevalue("no_locks")
        return str(tmp_path / "run")
    return request.getfixturevalue("s3_url") if request.param == "s3" else f"memory://{secrets.token_hex(4)}"


def names(location):
    store = open_store(location)
    return {name: size or sorted((store / name).list()) for name, size in store.list().items()}


def before(monkeypatch, owner, name, action, *, times=1, when=lambda *_: True):
    """Act before the next calls of a method."""
    stock, left = getattr(owner, name), [None] * times

    def method(*arguments, **keywords):
        if left and when(*arguments):
            left.pop()
            action()
        return stock(*arguments, **keywords)

    monkeypatch.setattr(owner, name, method)


def is_claim(mark, run, generation, kind):
    return kind == CLAIM


def is_reading_weights(checkpoint, file, *_):
    return file.name.startswith("model")


def enter(manager, action=CheckpointManager.restore):
    with manager:
        return action(manager)


def wrong_model(run, **options):
    return enter(CheckpointManager(run, model=nn.Linear(3, 3), **options))


def crash(run):
    with Script(run).manager:
        raise KeyError("the script's own")


REFUSALS = {
    "another model": (MismatchError, wrong_model),
    "other settings": (MismatchError, lambda run: enter(Script(run, config={"size": 2}).manager)),
    "never": (InUseError, lambda run: Script(run, resume="never")),
    "no restore": (InUseError, lambda run: enter(Script(run).manager, CheckpointManager.save)),
    "no such step": (NotFoundError, lambda run: enter(Script(run, resume=77).manager)),
    "another source": (InUseError, lambda run: enter(Script(run, init_from="elsewhere").manager)),
    "a crash": (KeyError, crash),
}


@pytest.mark.parametrize("refusal", REFUSALS)
def test_a_refused_starter_leaves_the_run_and_its_trainer_as_they_were(run, refusal):
    error, start = REFUSALS[refusal]
    live = Script(run)
    with live.manager:
        live.save()
        until(lambda: Run(run).history)
        there = names(run)
        with pytest.raises(error):
            start(run)
        assert names(run) == there
        live.save()
    assert [item.order for item in Run(run).checkpoints] == [(1, 1), (1, 2)]


def test_a_starter_that_is_killed_before_it_begins_stops_nobody_and_is_cleared_away(run):
    live = Script(run)
    with live.manager:
        live.save()
        writer.RunWriter(open_store(run))
        live.save()
    assert enter(Script(run).manager).step == 2
    assert names(run)["starts"] == ["000001.claim", "000001.json", "000003.claim", "000003.json"]


class Module(lightning.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.net, self.lr = nn.Linear(4, 1), lr

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


def fit(run, epochs, lr=0.1, each_epoch=lambda epoch: None, **options):
    hook = lightning.pytorch.callbacks.LambdaCallback(on_train_epoch_start=lambda it, _: each_epoch(it.current_epoch))
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    callbacks = [hook, LibreCheckpoint(run, publish=False, **options)]
    trainer = lightning.Trainer(max_epochs=epochs, callbacks=callbacks, **quiet)
    trainer.fit(Module(lr), torch.utils.data.DataLoader(torch.ones(2, 4)))


def test_a_fit_that_is_refused_after_it_has_read_everything_stops_nobody(run):
    def intrude(epoch):
        if epoch == 1:
            until(lambda: Run(run).last)
            with pytest.raises(MismatchError, match="lr"):
                fit(run, 3, lr=0.5)

    fit(run, 3, each_epoch=intrude)
    assert (Run(run).last.order, names(run)["starts"]) == ((1, 3), ["000001.claim", "000001.json"])


def test_a_source_that_is_refused_after_it_was_copied_in_stops_nobody_and_leaves_nothing(run, tmp_path):
    fit(tmp_path / "source", 1)
    live = Script(run)
    with live.manager:
        live.manager.restore()
        there = names(run)
        with pytest.raises(MismatchError, match="lr"):
            fit(run, 3, lr=0.5, resume=tmp_path / "source")
        assert names(run) == there
        live.save()
    assert [item.order for item in Run(run).checkpoints] == [(1, 1)]


def test_a_damaged_source_stops_nobody_and_leaves_nothing(run, tmp_path):
    Script(tmp_path / "source").train(1)
    damage(Run(tmp_path / "source").last)
    live = Script(run)
    with live.manager:
        live.manager.restore()
        there = names(run)
        with pytest.raises(DamagedError, match="checksum"):
            enter(Script(run, resume=tmp_path / "source").manager)
        assert names(run) == there
        live.save()
    assert steps(run) == [1]


def test_a_refused_mirror_stops_neither_its_own_trainer_nor_the_runs(run, tmp_path, monkeypatch):
    live, stranger = Script(run), Script(tmp_path / "stranger")
    with live.manager, stranger.manager:
        live.save()
        stranger.manager.restore()
        before(monkeypatch, Mirror, "begin", stranger.save)  # so that it shows only when the run has been claimed
        with pytest.raises(InUseError, match="holds another run"):
            enter(Script(run, mirror=tmp_path / "stranger").manager)
        live.save()
        stranger.save()
    assert (steps(run), steps(tmp_path / "stranger")) == ([1, 2], [1, 2])


@pytest.mark.parametrize("resume", ["auto", "best"])
def test_a_starter_whose_checkpoint_is_pruned_as_it_reads_goes_on_from_the_newer(run, monkeypatch, resume):
    def improve():
        live.step()
        live.manager.save(metrics={"val_loss": 1 / live.manager.step})
        live.manager.wait()

    live = Script(run, keep_last=1)
    improve()
    starter = Script(run, resume=resume)
    before(monkeypatch, Checkpoint, "read_unchecked", improve, when=is_reading_weights)
    assert enter(starter.manager).step == 2
    assert (starter.weights(), steps(run), Run(run).best.step) == (live.weights(), [2], 2)
    with pytest.raises(InUseError, match="newer writer"), live.manager:
        live.save()


def test_a_commit_during_the_read_is_not_set_aside(run, monkeypatch):
    live = Script(run)
    live.save()
    starter = Script(run)
    before(monkeypatch, Checkpoint, "read_unchecked", live.save, when=is_reading_weights)
    assert enter(starter.manager).step == 2
    assert (starter.weights(), steps(run)) == (live.weights(), [1, 2])
    live.manager.close()


def test_a_starter_that_is_overtaken_again_and_again_gives_way(run, monkeypatch):
    live = Script(run, keep_last=1)
    with live.manager:
        live.save()
        before(monkeypatch, lease.RunLease, "_open", live.save, times=99)
        with pytest.raises(InUseError, match="changed while this trainer was starting"):
            enter(Script(run).manager)
        live.save()
    assert steps(run) == [5]


MOMENTS = {
    "after the read": (checkpointer.Checkpointer, "start", lambda *_: True),
    "at the claim": (Mark, "place", is_claim),
}


@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize("saves", [0, 1], ids=["fresh", "used"])
def test_a_commit_between_the_read_and_the_claim_refuses_the_starter(run, monkeypatch, moment, saves):
    live = Script(run, keep_last=1)
    with live.manager:
        live.manager.restore()
        for _ in range(saves):
            live.save()
        owner, name, when = MOMENTS[moment]
        before(monkeypatch, owner, name, live.save, when=when)
        with pytest.raises(InUseError, match="has not been disturbed"):
            enter(Script(run).manager)
        assert steps(run) == [saves + 1]
        live.save()
    assert (steps(run), names(run)["starts"]) == ([saves + 2], ["000001.claim", "000001.json"])


def test_a_rollback_whose_checkpoint_is_pruned_before_the_claim_is_refused(run, monkeypatch):
    Script(run, keep_last=3).train(3)
    first = Run(run).checkpoints[0]
    before(monkeypatch, Mark, "place", lambda: first.store.remove("manifest.json"), when=is_claim)
    with pytest.raises(InUseError, match="changed while"):
        enter(Script(run, resume=2).manager)
    assert steps(run) == [4, 6]


def test_a_live_trainer_waits_for_a_claim_that_is_then_taken_back(run, monkeypatch):
    live, waiting = Script(run), threading.Event()

    def refuse():
        live.step()
        live.manager.save()
        assert waiting.wait(30)
        assert steps(run) == [1]
        raise MismatchError("No.")

    with live.manager:
        live.save()
        before(monkeypatch, writer, "numbered", waiting.set, when=lambda _, suffix: suffix == ".json")
        starter, listing = writer.RunWriter(open_store(run)), Listing.read(open_store(run))
        with pytest.raises(MismatchError):
            starter.begin(starter.next_start(listing, listing.last), refuse)
    assert steps(run) == [1, 2]


def test_a_claim_that_stays_undecided_fences_in_the_end(run, monkeypatch):
    monkeypatch.setattr(writer, "_UNDECIDED_SECONDS", 0.05)
    live = Script(run)
    live.save()
    Mark.new().place(open_store(run), 2, CLAIM)
    with pytest.raises(InUseError, match="newer writer"), live.manager:
        live.save()
    assert steps(run) == [1]


def test_a_manifest_that_lands_after_a_takeover_is_not_reported_as_safe(run, monkeypatch):
    live = Script(run)
    live.save()
    starter, kind = Script(run), type(open_store(run))

    def take_over():
        assert starter.manager.restore().step == 1
        (open_store(run) / "step-00000002-1.2").create()

    before(monkeypatch, kind, "put", take_over, when=lambda _, name, *__: name == "manifest.json")
    monkeypatch.setattr(StopSignals, "listen", lambda _: None)  # the takeover is on the writer's thread
    with pytest.raises(InUseError, match="newer writer"), live.manager:
        live.save()
    with starter.manager:
        starter.save()
    assert [item.order for item in Run(run).checkpoints] == [(1, 1), (2, 1)]
    assert [item.problems for item in verify_run(Listing.read(open_store(run)))] == [[], []]


def test_of_two_starters_that_read_together_one_trains(run):
    Script(run).train(1)
    first, second = Script(run), Script(run)
    with first.manager, second.manager:
        assert second.manager.restore().step == 2
        with pytest.raises(InUseError, match="newer writer"):
            first.manager.restore()
        second.save()
    assert Run(run).last.order == (3, 1)


def test_a_start_that_was_refused_is_no_obstacle_to_the_next(run, tmp_path):
    expected = Script(tmp_path / "uninterrupted").train(3)
    Script(run).train(1)
    with pytest.raises(MismatchError):
        wrong_model(run)
    assert Run(run).ended == "finished"
    assert Script(run).train(3) == expected


def mirrored_save(script, mirror):
    script.save()
    until(lambda: steps(mirror)[-1:] == [script.manager.step])


def test_a_refused_starter_on_another_machine_leaves_the_mirror_to_its_trainer(run, tmp_path):
    live = Script(tmp_path / "one", mirror=run)
    with live.manager:
        mirrored_save(live, run)
        with pytest.raises(MismatchError):
            wrong_model(tmp_path / "two", mirror=run)
        mirrored_save(live, run)
    assert (steps(run), names(run)["starts"]) == ([1, 2], ["000001.claim", "000001.json"])


def test_a_checkpoint_that_the_mirror_prunes_as_it_is_fetched_gives_way_to_the_newer(run, tmp_path, monkeypatch):
    def replace_it():
        mirrored_save(live, run)
        until(lambda: "step-00000001-1.1" not in open_store(run).list())

    live = Script(tmp_path / "one", mirror=run, keep_last=1)
    mirrored_save(live, run)
    starter = Script(tmp_path / "two", mirror=run)
    before(monkeypatch, Mirror, "pull", replace_it)
    assert enter(starter.manager).step == 2
    assert (starter.weights(), steps(run)) == (live.weights(), [2])
    live.manager.close()


def test_an_upload_between_the_fetch_and_the_claim_refuses_the_starter(run, tmp_path, monkeypatch):
    live = Script(tmp_path / "one", mirror=run, keep_last=1)
    with live.manager:
        mirrored_save(live, run)
        before(monkeypatch, Mark, "place", lambda: mirrored_save(live, run), when=is_claim)
        with pytest.raises(InUseError, match="in its mirror"):
            enter(Script(tmp_path / "two", mirror=run).manager)
        mirrored_save(live, run)
    assert (steps(run), load(run)["global_step"]) == ([3], 3)
    assert enter(Script(tmp_path / "two", mirror=run).manager).step == 3


@needs_fork
@pytest.mark.usefixtures("no_locks")
def test_ranks_that_do_not_share_the_directory_stop_nobody(tmp_path):
    def work():
        lease._VISIBLE_SECONDS = 0.1
        os.chdir(tmp_path / str(dist.get_rank()))
        with pytest.raises(StorageError, match="All ranks must share the directory"):
            CheckpointManager("run", model=nn.Linear(1, 1))

    (tmp_path / "1").mkdir()
    live = Script(tmp_path / "0" / "run")
    with live.manager:
        live.save()
        on_ranks(2, work)
        live.save()
    assert steps(tmp_path / "0" / "run") == [1, 2]
