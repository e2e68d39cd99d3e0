"""A start that trains nothing is the same run or is refused, and `"last"` finds what stock Lightning would."""

import shutil
import sys

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from support.exactness import assert_same
from support.faults import contents
from support.habits import QUIET, Script, weights
from support.tiny import Tiny
from torch.optim.lr_scheduler import ExponentialLR
from torch.utils.data import DataLoader

from ckptmgr import EMA, LibreCheckpoint, Run, load
from ckptmgr.core import trial
from ckptmgr.errors import MismatchError, OptionError


@pytest.fixture
def command(monkeypatch):
    """Stands for a new process with these arguments."""

    def start(*arguments):
        monkeypatch.setattr(sys, "argv", ["train.py", *map(str, arguments)])
        trial._first_models.clear()

    start()
    return start


@pytest.mark.parametrize(
    ("other", "named"), [({"seed": 1}, "seed: 0 -> 1"), ({"data": 1}, "data"), ({"seed": None}, "weights")]
)
def test_the_next_trial_is_refused_and_changes_nothing(api, run, other, named):
    Script().run(api, run, 2)
    before = contents(run)
    with pytest.raises(MismatchError, match=rf"finished by another start \({named}.*directory of its own"):
        Script(**other).run(api, run, 2)
    assert contents(run) == before and Run(run).ended == "finished"


@pytest.mark.parametrize(
    ("arguments", "refused"),
    [
        (["--dropout", "0.2", "--fold=a"], "command.dropout: 0.1 -> 0.2"),
        (["--dropout", "0.1", "--fold=b"], "command.fold: another value -> b"),
        (["--dropout", "0.1", "--fold=a", "--mixup"], "command.mixup"),
        (["--fold", "a", "--dropout=0.1"], None),
        (["--dropout", "0.1", "--fold=a", "--resume", "--num-workers", "8", "--epochs", "2"], None),
    ],
)
def test_the_command_line_is_compared(api, run, command, arguments, refused):
    command("--dropout", "0.1", "--fold=a")
    Script().run(api, run, 2)
    command(*arguments)
    if refused:
        with pytest.raises(MismatchError, match=refused):
            Script().run(api, run, 2)
    assert Script().run(api, run, 2, allow_changes=refused and "command").rates == []


def test_a_run_that_has_moved_or_has_no_seed_is_the_same_run(api, run, tmp_path, command):
    command(run)
    torch.seed()
    Script(None).run(api, run, 2)
    shutil.move(run, tmp_path / "moved")
    command(tmp_path / "moved")
    torch.seed()
    assert Script(None).run(api, tmp_path / "moved", 2).rates == []


def test_a_start_that_trains_is_not_compared(api, run, command):
    Script().run(api, run, 2)
    command("--more")
    assert len(Script(1).run(api, run, 3).rates) == 4


def test_a_trial_with_fewer_epochs_is_refused_too(run):
    Script().loop(run, 3)
    with pytest.raises(MismatchError, match="seed"):
        Script(1).loop(run, 2)


def test_a_later_loop_may_train_after_one_that_does_not(run):
    for seed, limits in [(0, (1, 2)), (1, (1, 4))]:
        tiny = Tiny(seed)
        with tiny.manager(run) as ckpt:
            for limit in limits:
                for _ in ckpt.epochs(limit):
                    tiny.step()
    assert Run(run).last.step == 4


def test_an_identical_rerun_says_so_and_has_the_final_metrics(api, run, caplog):
    first = Script().run(api, run, 2)
    again = Script().run(api, run, 2)
    assert again.rates == [] and "already finished" in caplog.text and Run(run).ended == "finished"
    assert_same(weights(again), weights(first))
    if api == "callback":
        assert_same(dict(again.trainer.callback_metrics), dict(first.trainer.callback_metrics))


def test_a_fit_that_stopped_early_is_finished_too(run):
    def fit(seed):
        return Script(seed).run("callback", run, 9, callbacks=[EarlyStopping("val_loss", 100, patience=1)])

    assert fit(0).scores[-1] == fit(0).trainer.callback_metrics["val_loss"]
    with pytest.raises(MismatchError, match="seed"):
        fit(1)


@pytest.mark.parametrize("limit", [3, 4, 6])
def test_max_steps_ends_a_loop_and_more_steps_go_on_exactly(run, tmp_path, limit):
    def script():
        return Script(schedule=lambda optimizer: ExponentialLR(optimizer, 0.5))

    first = script().run("manager", run, 5, limit)
    assert (len(first.rates), Run(run).last.step, Run(run).ended) == (limit, limit, "finished")
    assert Run(run).last.metrics == {"val_loss": first.scores[-1]}
    assert script().run("manager", run, 5, limit).rates == []
    whole, rest = script().run("manager", tmp_path / "whole", None, 11), script().run("manager", run, None, 11)
    assert first.rates + rest.rates == whole.rates
    assert_same(weights(rest), weights(whole))


def test_the_nearer_limit_ends_the_run(run):
    assert len(Script().run("manager", run, 1, 100).rates) == 4
    with Tiny().manager(run.with_name("other")) as ckpt, pytest.raises(OptionError, match="max_steps"):
        ckpt.epochs(1, max_steps=-1)


@pytest.mark.parametrize("how", ["and break", "alone", "after the loop"])
def test_finish_marks_an_early_stop(run, how):
    def train(epochs, seed=0):
        tiny, seen = Tiny(seed), []
        with tiny.manager(run) as ckpt:
            for epoch in ckpt.epochs(epochs):
                tiny.step()
                seen.append(epoch)
                if epoch == 1 and how != "after the loop":
                    ckpt.finish()
                if epoch == 1 and how != "alone":
                    break
            if how == "after the loop":
                ckpt.finish()
        return seen

    assert (train(5), Run(run).ended, load(run)["epoch"]) == ([0, 1], "finished", 1)
    assert train(5) == []
    with pytest.raises(MismatchError, match="seed"):
        train(5, seed=1)
    assert train(6) == [2, 3, 4, 5]


def test_finish_tells_the_trials_of_a_loop_that_drives_itself_apart(run):
    def train(seed):
        tiny = Tiny(seed)
        with tiny.manager(run) as ckpt:
            ckpt.restore()
            while ckpt.step < 3:
                tiny.step()
                ckpt.maybe_save()
            ckpt.finish()

    train(0), train(0)
    assert (Run(run).ended, Run(run).last.step) == ("finished", 3)
    with pytest.raises(MismatchError, match="seed"):
        train(1)


def fit(callback, epochs, ckpt_path=None, **options):
    script = Script()
    trainer = L.Trainer(callbacks=[callback], max_epochs=epochs, **QUIET | options)
    trainer.fit(script, DataLoader(script.data, 4), DataLoader([0]), ckpt_path=ckpt_path)
    return script


def test_last_is_the_newest_run_in_the_default_directory():
    assert len(fit(LibreCheckpoint(), 3, "last").rates) == 12
    fit(newest := LibreCheckpoint(), 1)
    resumed = fit(callback := LibreCheckpoint(), 2, "last")
    assert len(resumed.rates) == 4 and callback.directory == newest.directory
    tested = Script(1)
    L.Trainer(callbacks=[LibreCheckpoint()], **QUIET).validate(tested, DataLoader([0]), "last", verbose=False)
    assert_same(weights(tested), weights(resumed))


@pytest.mark.parametrize(
    ("directory", "options"),
    [("ck", dict), (None, dict), (None, lambda: {"logger": CSVLogger("logs", version="fixed")})],
    ids=["named", "default", "logger's"],
)
def test_last_is_the_file_that_the_stock_callback_left(directory, options):
    fit(ModelCheckpoint(directory, save_last=True), 1, **options())
    fit(ModelCheckpoint(directory, save_last=True), 2, **options())  # it writes last-v1.ckpt
    assert len(fit(LibreCheckpoint(directory), 3, "last", **options()).rates) == 4
    resumed = fit(LibreCheckpoint(directory), 4, "last", **options())
    assert len(resumed.rates) == 4
    assert_same(weights(resumed), weights(fit(LibreCheckpoint("whole"), 4)))


def test_a_start_that_asks_for_no_epoch_is_no_trial(run, command):
    Script().loop(run, 2)
    command("--eval-only")
    assert Script(1).run("manager", run, 0).rates == []


def test_a_trial_that_leaves_its_loop_at_once_is_refused(run):
    def train(seed):
        tiny = Tiny(seed)
        with tiny.manager(run) as ckpt:
            for _ in ckpt.epochs(9):
                if ckpt.state.get("bad epochs", 0) == 2:
                    break
                tiny.step()
                ckpt.state["bad epochs"] = ckpt.state.get("bad epochs", 0) + 1

    train(0), train(0)
    with pytest.raises(MismatchError, match="seed"):
        train(1)


def test_an_average_that_is_updated_after_the_last_step_goes_on_exactly(run, tmp_path):
    def train(run, limit):
        tiny = Tiny()
        ema = EMA(tiny.model, 0.5, tau=0)
        with tiny.manager(run, ema=ema) as ckpt:
            for _ in ckpt.epochs(None, limit):
                for _ in ckpt.batches(range(2)):
                    tiny.step()
                ema.update()
                with ema.applied():
                    ckpt.report({"val_loss": -ckpt.step})
                    scored = tiny.weights()
            assert_same(dict(load(ckpt.publish())["model"]), scored)
        return ema.state_dict()

    train(run, 3)
    assert_same(train(run, 6), train(tmp_path / "whole", 6))
