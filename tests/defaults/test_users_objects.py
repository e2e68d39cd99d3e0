"""Saving leaves the script's objects as they were, and stores what they held when it was told."""

import copy
import pickle
from collections import defaultdict

import pytest
import torch
from support.exactness import assert_same
from support.habits import Script, points
from support.tiny import Tiny, steps
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, WeightedRandomSampler
from tqdm import tqdm

from ckptmgr import Run, load

WALKS = {
    "leaves": lambda optimizer: tree_leaves(optimizer.state),
    "attributes": lambda optimizer: tree_leaves(vars(optimizer)["state"]),
    "union": lambda optimizer: tree_leaves({} | optimizer.state),
    "copy": lambda optimizer: tree_leaves(copy.deepcopy(optimizer).state),
    "pickle": lambda optimizer: tree_leaves(pickle.loads(pickle.dumps(optimizer)).state),
}


@pytest.mark.parametrize("walk", WALKS)
def test_an_optimizer_is_what_it_was_after_a_save(run, walk):
    tiny = Tiny()
    with tiny.manager(run) as ckpt:
        tiny.step()
        before = copy.deepcopy(WALKS[walk](tiny.optimizer))
        ckpt.save()
        assert type(tiny.optimizer) is torch.optim.Adam
        assert_same(WALKS[walk](tiny.optimizer), before)
        assert type(tiny.optimizer.state) is defaultdict
    assert "__getattribute__" not in vars(torch.optim.Adam)


@pytest.mark.parametrize("left_early", [False, True])
def test_one_progress_bar_serves_every_epoch(run, left_early):
    tiny, loader = Tiny(), DataLoader(points(), 4)
    bar = tqdm(loader)
    with tiny.manager(run) as ckpt:
        for _ in ckpt.epochs(3):
            for index, _ in ckpt.batches(bar):
                tiny.step()
                if left_early and index == 2:
                    break
    assert ckpt.step == (9 if left_early else 12) and bar.iterable is loader


def test_a_reported_tensor_is_stored_as_it_was(run):
    tiny, total = Tiny(), torch.tensor(5.0)
    with tiny.manager(run) as ckpt:
        for _ in ckpt.epochs(1):
            tiny.step()
            ckpt.report({"loss": total, "val_loss": total})
            total.zero_()
    assert (load(run)["loss"], Run(run).last.metrics["val_loss"]) == (5, 5)


def test_a_loss_that_a_module_returns_and_then_clears_is_stored_as_it_was(run):
    class Manual(Script):
        def training_step(self, batch):
            self.total = torch.tensor(5.0)
            return self.total

        def on_train_epoch_end(self):
            self.total.zero_()

    script = Manual()
    script.automatic_optimization = False
    script.fit(run, 1)
    assert load(run)["loss"] == 5


@pytest.mark.parametrize("in_extra", [False, True])
def test_a_step_that_the_scaler_skipped_is_not_trained_again(run, in_extra):
    def train(crash):
        tiny, scaler, seen = Tiny(), torch.amp.GradScaler("cpu"), []
        with tiny.manager(run, **{"extra": {"scaler": scaler}} if in_extra else {"scaler": scaler}) as ckpt:
            for _ in ckpt.epochs(1):
                for index, factor in ckpt.batches([1e-3, torch.inf, 1e-3]):
                    seen.append(index)
                    scaler.scale(tiny.model[0].weight.sum() * factor).backward()
                    scaler.step(tiny.optimizer), scaler.update(), tiny.optimizer.zero_grad()
                    if index == crash:
                        ckpt.save()
                        raise InterruptedError
        return seen, scaler.get_scale()

    with pytest.raises(InterruptedError):
        train(1)
    assert train(None) == ([2], 32768)


@pytest.mark.parametrize(("option", "kept"), [("every_steps", [9, 12]), ("keep_every_steps", [6, 9, 12])])
def test_a_step_count_that_jumps_over_a_multiple(run, option, kept):
    tiny = Tiny()
    with tiny.manager(run, **{option: 4}) as ckpt:
        for _ in range(4):
            tiny.step(), tiny.step(), tiny.step()
            ckpt.maybe_save()
    assert steps(run) == kept
    assert [event.step for event in Run(run).history if event.kind == "save"] == [6, 9, 12]


@pytest.mark.parametrize("in_place", [True, False])
def test_the_weights_of_a_sampler_are_saved(run, tmp_path, in_place):
    def train(run, epochs):
        tiny, seen = Tiny(), []
        sampler = WeightedRandomSampler(torch.ones(300), 8)
        loader = DataLoader(range(300), 4, sampler=sampler)
        with tiny.manager(run) as ckpt:
            for epoch in ckpt.epochs(epochs):
                for _, batch in ckpt.batches(loader):
                    tiny.step()
                    seen.append(batch.tolist())
                sampler.weights = sampler.weights if in_place else sampler.weights.clone()
                sampler.weights[3 * epoch + 1] = 500
        return seen

    assert train(run, 2) + train(run, 4) == train(tmp_path / "whole", 4)
