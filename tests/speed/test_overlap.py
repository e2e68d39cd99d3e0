"""The copy behind the next step happens where it is safe, and never commits a torn snapshot."""

import weakref
from functools import partial

import lightning as L
import pytest
import torch
from support.meddling import CHANGES, first_entry, moments, step_at_once
from support.training import Training, assert_holds, copy_of_state, small_network
from torch.utils.data import DataLoader

from ckptmgr import LibreCheckpoint, Run

pytestmark = pytest.mark.filterwarnings("ignore")
AVERAGE = {"ema", "ema-buffers"}
BOTH = {*AVERAGE, "optimizer"}
HOLDS = {
    "moments": lambda t: moments(t),
    "views": lambda t: [moment.view(-1) for moment in moments(t)],
    "data": lambda t: [moment.data for moment in moments(t)],
    "arrays": lambda t: [moment.numpy() for moment in moments(t)],
    "storages": lambda t: [moment.untyped_storage() for moment in moments(t)],
    "an entry": first_entry,
    "the state": lambda t: t.optimizer.state,
    "a state dict": lambda t: t.optimizer.state_dict()["state"],
    "the attributes": lambda t: vars(t.optimizer),
    "weak references": lambda t: [weakref.ref(moment) for moment in moments(t)],
    "the average": lambda t: t.ema.state_dict()["ema"],
    "the averages": lambda t: t.ema.averages(),
}


def overwrite(value):
    if isinstance(value, dict | list):
        value = value["state"] if isinstance(value, dict) and "param_groups" in value else value
        for child in value.values() if isinstance(value, dict) else value:
            overwrite(child)
    elif isinstance(value, weakref.ref):
        value().data.zero_()
    elif isinstance(value, torch.UntypedStorage):
        value.fill_(0)
    else:
        (value.numpy() if torch.is_tensor(value) else value).fill(0)


def save_and_change(training, run, held, change, before=lambda: None):
    """Returns what was left to the background."""
    with training.manager(run, keep_last=10) as manager:
        for _ in range(2):  # the second save finds everything cached
            training.step()
            expected, step, kept = training.state(), manager.step, before()
            manager.save()
            pending = held.pending()
            change(training) if kept is None else change(kept)
            held.release()
            manager.wait()
            assert_holds(run, step, expected)
            del kept
    return pending


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_a_change_right_after_the_save_is_not_in_it(tmp_path, held, change, options):
    pending = save_and_change(Training(partial(torch.optim.AdamW, **options)), tmp_path, held, CHANGES[change])
    assert pending == BOTH


@pytest.mark.parametrize("hold", HOLDS)
def test_what_is_held_from_before_the_save_is_copied_at_once(tmp_path, held, hold):
    training = Training()
    pending = save_and_change(training, tmp_path, held, overwrite, lambda: HOLDS[hold](training))
    assert pending == ({"optimizer"} if hold.startswith("the average") else AVERAGE)


def test_the_average_is_deferred_again_once_its_state_dict_is_let_go(tmp_path, held):
    training = Training()
    with training.manager(tmp_path) as manager:
        training.step()
        kept = training.ema.state_dict()["ema"]["0.weight"]
        for pending in ({"optimizer"}, {"optimizer"}, BOTH):
            kept = None if pending == BOTH else kept
            manager.save()
            assert held.pending() == pending
            held.release()


class Eager(torch.optim.SGD):
    """Changes its state before the closure, by a way of its own."""

    def step(self, closure):
        for entry in getattr(self, "entries", ()):
            entry["momentum_buffer"].numpy().fill(0)
        super().step(closure)
        self.entries = list(self.state.values())


@pytest.mark.parametrize("make", [torch.optim.LBFGS, partial(Eager, lr=0.1, momentum=0.9)], ids=["LBFGS", "unknown"])
def test_other_optimizers_are_copied_at_once(tmp_path, held, make):
    assert save_and_change(Training(make), tmp_path, held, Training.step) == AVERAGE


@pytest.mark.parametrize("name", ["Adadelta", "Adafactor", "Adagrad", "Adamax", "ASGD", "NAdam", "RMSprop", "Rprop"])
def test_the_stock_optimizers_wait_for_the_copy(tmp_path, held, name):
    assert save_and_change(Training(getattr(torch.optim, name)), tmp_path, held, step_at_once) == BOTH


@pytest.mark.parametrize("compiled_first", [True, False])
def test_a_compiled_step(tmp_path, held, compiled_first):
    torch.compiler.reset()
    training = Training()
    step = torch.compile(lambda: training.optimizer.step(), backend="eager")

    def compiled_step(training):
        training.backward()
        step()

    if compiled_first:  # before the manager exists, and so before it can notice
        compiled_step(training)
        compiled_step(training)
    save_and_change(training, tmp_path, held, compiled_step)


def test_the_copy_lasts_through_the_next_backward_pass(tmp_path, held):
    training = Training()
    scheduler = torch.optim.lr_scheduler.OneCycleLR(training.optimizer, 0.1, 10)
    with training.manager(tmp_path, scheduler=scheduler) as manager:
        training.step()
        manager.save()
        scheduler.step()
        training.backward()
        torch.nn.utils.clip_grad_norm_(training.model.parameters(), 1)
        assert held.pending() == BOTH
        training.optimizer.step()
        assert not held.pending()
        assert isinstance(training.optimizer.state, dict)


def test_a_resumed_run_defers_too(tmp_path, held):
    for _ in range(2):
        assert save_and_change(Training(), tmp_path, held, step_at_once) == BOTH


def test_nothing_is_deferred_without_overlap(tmp_path, held):
    training = Training()
    with training.manager(tmp_path, overlap=False) as manager:
        training.step()
        manager.save()
        assert not held.pending()


def test_a_new_bests_weights_are_copied_at_once(tmp_path, held):
    training = Training()
    with training.manager(tmp_path) as manager:
        training.step()
        with training.ema.applied():
            manager.save(metrics={"val_loss": 1.0})
        assert held.pending() == {"optimizer"}
        held.release()


def test_a_change_behind_our_back_drops_the_attempt_and_ends_the_overlap(tmp_path, held, caplog):
    training = Training()
    with training.manager(tmp_path) as manager:
        training.step()
        manager.save()
        for entry in object.__getattribute__(training.optimizer, "state").values():
            entry["exp_avg"].zero_()
        training.step()
        expected = training.state()
        manager.save()
        assert not held.pending()
        manager.wait()
    assert [checkpoint.step for checkpoint in Run(tmp_path).checkpoints] == [2]
    assert_holds(tmp_path, 2, expected)
    assert "was dropped" in caplog.text


def test_a_spoiled_copy_has_ended_before_the_buffer_is_used_again(tmp_path, held):
    training = Training()
    with training.manager(tmp_path) as manager:
        training.step()
        manager.save()
        snapshot = held.snapshots[-1]
        held.taken_up.wait(60)
        snapshot.spoil("by the test")
        snapshot.wait_for_copy()
        assert held.copying == 0
        training.step()
        manager.save()


class Module(L.LightningModule):
    """Meddles at the first hook after each save."""

    def __init__(self, callback, held, change, make_optimizer):
        super().__init__()
        self.network, self.callback, self.held = small_network(), callback, held
        self.change, self.make_optimizer = change, make_optimizer
        self.expected, self.pending = {}, {}

    model = property(lambda self: self)
    optimizer = property(lambda self: self.trainer.optimizers[0])
    ema = property(lambda self: self.callback.ema)

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())

    def training_step(self, batch):
        return self.network(batch).square().mean()

    def on_save_checkpoint(self, checkpoint):
        self.expected[self.global_step] = copy_of_state(self, self.optimizer, self.ema)

    def on_train_batch_start(self, batch, index):
        if index and self.change:
            self.change(self)

    def on_after_backward(self):
        if self.held.snapshots:
            self.pending.setdefault(self.global_step, self.held.pending())

    def on_train_batch_end(self, outputs, batch, index):
        if self.global_step == self.trainer.max_steps:  # nobody waits for the last copy
            self.held.let_pass()


def fit(run, held, change=None, make_optimizer=torch.optim.AdamW, steps=3):
    callback = LibreCheckpoint(run, ema={"decay": 0.9, "tau": 0}, every_steps=1, keep_last=10, publish=False)
    module = Module(callback, held, change, make_optimizer)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = L.Trainer(callbacks=[callback], max_steps=steps, accelerator="cpu", gradient_clip_val=1, **quiet)
    trainer.fit(module, DataLoader(torch.randn(60, 4), 6))
    assert steps in module.expected
    for step, expected in module.expected.items():
        assert_holds(run, step, expected)
    return module.pending


@pytest.mark.parametrize("fused", [False, True])
def test_under_lightning_the_copy_lasts_through_the_backward_pass(tmp_path, held, fused):
    assert fit(tmp_path, held, make_optimizer=partial(torch.optim.AdamW, fused=fused)) == {1: BOTH, 2: BOTH}


def test_a_resumed_fit_defers_too(tmp_path, held):
    fit(tmp_path, held)
    held.hold_again()
    assert fit(tmp_path, held, steps=6) == {4: BOTH, 5: BOTH}


@pytest.mark.parametrize(
    "change",
    ["clips weights", "resets moments", "reloads the optimizer", "swaps in the average", "changes the average"],
)
def test_under_lightning_a_change_right_after_the_save_is_not_in_it(tmp_path, held, change):
    fit(tmp_path, held, CHANGES[change])


def test_under_lightning_lbfgs_is_copied_at_once(tmp_path, held):
    assert fit(tmp_path, held, make_optimizer=torch.optim.LBFGS) == {1: AVERAGE, 2: AVERAGE}


def test_what_a_hook_keeps_of_the_checkpoint_is_copied_at_once(tmp_path, held, monkeypatch):
    note = Module.on_save_checkpoint

    def keep(module, checkpoint):
        note(module, checkpoint)
        module.kept = checkpoint["optimizer_states"][0]["state"]

    monkeypatch.setattr(Module, "on_save_checkpoint", keep)
    fit(tmp_path, held, lambda module: overwrite(module.kept))
