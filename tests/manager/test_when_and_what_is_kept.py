import time

import pytest
import torch
from support.exactness import assert_same
from support.tiny import Tiny, steps

from ckptmgr import CheckpointManager, Run, load, load_weights


def test_saves_by_the_clock(tmp_path, monkeypatch):
    tiny, now, passed = Tiny(), time.monotonic, [0]
    monkeypatch.setattr(time, "monotonic", lambda: now() + passed[0])
    with tiny.manager(tmp_path, keep_last=9) as ckpt:
        ckpt.restore()
        for _ in range(7):
            tiny.step()
            passed[0] += 250
            ckpt.maybe_save()
            ckpt.wait()
    assert [(item.step, item.manifest.reason) for item in Run(tmp_path).checkpoints] == [
        (3, "clock"),
        (6, "clock"),
        (7, "end"),
    ]


def test_no_save_falls_within_an_accumulation(tmp_path):
    tiny = Tiny()
    with tiny.manager(tmp_path, every_minutes=1e-9, keep_last=9) as ckpt:
        for i, _ in ckpt.batches(range(7)):
            tiny.model(torch.randn(4, 2)).sum().backward()
            if i % 3 == 2:
                tiny.optimizer.step()
                tiny.optimizer.zero_grad()
            ckpt.wait()
    assert [(item.step, item.epoch) for item in Run(tmp_path).checkpoints] == [(1, -1), (2, -1), (2, 0)]


@pytest.mark.parametrize("averaged", [False, True])
def test_the_set_that_was_scored_is_released(tmp_path, averaged):
    tiny = Tiny(ema=True)
    with tiny.manager(tmp_path) as ckpt:
        for _ in ckpt.epochs(1):
            tiny.step()
            ckpt.report({"val_loss": 2 if averaged else 1})
            with tiny.ema.applied():
                ckpt.report({"val_loss": 1 if averaged else 2})
    expected = tiny.ema.state_dict()["ema"] if averaged else tiny.weights()
    assert_same(dict(load_weights(Tiny(1).model, tmp_path).state_dict()), expected)


def test_a_save_inside_applied_stores_each_set_under_its_key(tmp_path):
    tiny = Tiny(ema=True)
    tiny.step()
    live = tiny.weights()
    with tiny.manager(tmp_path) as ckpt, tiny.ema.applied():
        ckpt.save(metrics={"val_loss": 1})
        average = tiny.weights()
    assert_same(load(tmp_path)["train_model"], live)
    assert_same(load(tmp_path)["ema"], average)
    assert Run(tmp_path).best.manifest.weights == "ema"


def test_a_best_reported_before_a_step_is_captured_before_it_and_is_no_place_to_resume(tmp_path):
    def train(stop=None):
        tiny, scored = Tiny(), None
        with tiny.manager(tmp_path, every_steps=1, keep_last=9) as ckpt:
            for i, _ in ckpt.batches(range(5)):
                if i == 2:
                    scored = tiny.weights()
                    ckpt.report({"val_loss": 1})
                tiny.step()
                if i == stop:
                    raise KeyError
        return scored, tiny.weights()

    with pytest.raises(KeyError):
        train(stop=2)
    first_best = load(tmp_path, "best")["model"]
    scored, final = train()
    assert_same(first_best, scored)
    assert_same(load(tmp_path, "best")["model"], scored)
    uninterrupted = Tiny()
    for _ in range(5):
        uninterrupted.step()
    assert_same(final, uninterrupted.weights())


def test_a_loop_that_drives_itself(tmp_path):
    tiny = Tiny()
    with tiny.manager(tmp_path, monitor="score", mode="max") as ckpt:
        assert ckpt.restore() is None
        for step, score in [(100, 0.3), (200, 0.2), (300, 0.1)]:
            tiny.step()
            ckpt.state["seen"] = step
            ckpt.save(step=step, metrics={"score": score})
        tiny.step()
    assert steps(tmp_path) == [100, 200, 300]
    tiny = Tiny(1)
    with tiny.manager(tmp_path, monitor="score", mode="max") as ckpt:
        assert (ckpt.restore().step, ckpt.step, ckpt.state) == (300, 300, {"seen": 300})
        tiny.step()
        ckpt.report({"score": 0.4})
        ckpt.wait()
        assert Run(tmp_path).best.step == 301


def test_without_an_optimizer_each_batch_is_a_step(tmp_path):
    with CheckpointManager(tmp_path, model=Tiny().model, every_steps=2, keep_last=9) as ckpt:
        assert [i for i, _ in ckpt.batches("abcde")] == [0, 1, 2, 3, 4]
    assert steps(tmp_path) == [2, 4, 5]


def test_an_epoch_left_by_break_is_saved_and_published(tmp_path):
    tiny = Tiny()
    with tiny.manager(tmp_path, every_epochs=None) as ckpt:
        for epoch in ckpt.epochs(9):
            for _ in ckpt.batches(range(2)):
                tiny.step()
            ckpt.report({"val_loss": 5 - epoch})
            if epoch == 1:
                break
        release = ckpt.publish()
    assert (Run(tmp_path).best.step, Run(tmp_path).last.epoch, load(tmp_path)["best_epoch"]) == (4, 1, 2)
    assert_same(load(release)["model"], tiny.weights())


@pytest.mark.parametrize("at_the_top", [False, True])
def test_batches_left_by_break_go_on_from_there(tmp_path, at_the_top):
    def train(limit):
        tiny, seen = Tiny(), []
        with tiny.manager(tmp_path) as ckpt:
            for epoch in ckpt.epochs(2):
                for _, batch in ckpt.batches("abcd"):
                    if at_the_top and ckpt.step == limit:
                        return seen
                    tiny.step()
                    seen.append(f"{epoch}{batch}")
                    if not at_the_top and ckpt.step == limit:
                        return seen
        return seen

    assert train(2) + train(5) + train(None) == ["0a", "0b", "0c", "0d", "1a", "1b", "1c", "1d"]


def test_training_metrics_are_not_taken_for_a_validation(tmp_path):
    tiny = Tiny()
    with tiny.manager(tmp_path, monitor="val/acc") as ckpt:
        for epoch in ckpt.epochs(3):
            tiny.step()
            ckpt.report({"loss": 1, "lr": 0.1} | ({"val/acc": 0.5} if epoch == 2 else {}))
    assert Run(tmp_path).best.metrics == {"loss": 1, "lr": 0.1, "val/acc": 0.5}


LOADS = {
    "load_weights": lambda model, run: load_weights(model, run),
    "load_state_dict": lambda model, run: model.load_state_dict(load(run, 1)["model"]),
}


@pytest.mark.parametrize("how", LOADS)
@pytest.mark.parametrize("last_score", [0, 9])
def test_loading_weights_for_a_final_test_leaves_the_run_alone(tmp_path, how, last_score):
    tiny = Tiny()
    with tiny.manager(tmp_path) as ckpt:
        for epoch in ckpt.epochs(9):
            tiny.step()
            ckpt.report({"val_loss": [1, last_score][epoch]})
            if epoch == 1:
                break
            ckpt.wait()
        trained = tiny.weights()
        ckpt.wait()
        LOADS[how](tiny.model, tmp_path)
    assert_same(load(tmp_path)["model"], trained)
    assert (steps(tmp_path), Run(tmp_path).best.step) == ([1, 2], 1 if last_score else 2)
    assert not tiny.model._load_state_dict_pre_hooks


def test_loading_weights_in_a_second_loop_does_not_end_its_epoch(tmp_path):
    tiny = Tiny()
    with tiny.manager(tmp_path) as ckpt:
        for _ in ckpt.epochs(9):
            tiny.step()
            break
        for _ in ckpt.epochs(2):
            tiny.step()
            tiny.model.load_state_dict(tiny.weights())
            tiny.step()
    saves = [event.step for event in Run(tmp_path).history if event.kind == "save"]
    assert saves == [3, 5]


def test_weights_changed_after_a_break_are_not_given_the_score(tmp_path):
    tiny = Tiny()
    with tiny.manager(tmp_path) as ckpt:
        for epoch in ckpt.epochs(9):
            tiny.step()
            ckpt.report({"val_loss": -epoch})
            if epoch == 1:
                break
        trained = tiny.model[0].weight.detach().clone()
        tiny.model[0].weight.data.zero_()
    assert steps(tmp_path) == [1, 2] and Run(tmp_path).best.step == 2
    assert torch.equal(load(tmp_path, "best")["model"]["0.weight"], trained)


def test_a_training_accuracy_is_not_taken_for_a_validation(tmp_path):
    tiny = Tiny()
    with tiny.manager(tmp_path, monitor="val_acc") as ckpt:
        for epoch in ckpt.epochs(2):
            tiny.step()
            ckpt.report({"loss": 1, "acc": 0.5} | ({"val_acc": 0.5} if epoch else {}))
    assert Run(tmp_path).best.step == 2


def test_likely_mistakes_are_named(tmp_path, caplog):
    tiny = Tiny()
    tiny.optimizer.add_param_group({"params": torch.nn.Linear(2, 2).parameters()})
    torch.optim.lr_scheduler.StepLR(tiny.optimizer, 1)
    tiny.train(tmp_path, [0.5, 0.6], "val_acc", every_steps=1)
    for advice in ("Pass it as scheduler=", "Put it in extra", "give monitor= one of: val_acc", "every_steps has no"):
        assert caplog.text.count(advice) == 1


def test_an_optimizer_that_steps_through_another(tmp_path):
    class Sharpness(torch.optim.Optimizer):
        def __init__(self, base):
            super().__init__(base.param_groups, {})
            self.base_optimizer = base

    tiny = Tiny()
    with tiny.manager(tmp_path, optimizer=Sharpness(tiny.optimizer), every_steps=1) as ckpt:
        for _ in ckpt.batches(range(3)):
            tiny.step()
    assert steps(tmp_path) == [2, 3]
    assert_same(load(tmp_path)["optimizer"][1], tiny.optimizer.state_dict())
