"""What going back to a batch costs, and what happens where it cannot be exact."""

import contextlib
import multiprocessing

import lightning as L
import pytest
import torch
from support.data import OpaqueCounter, Points, Stream, shuffled
from support.tiny import Tiny
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from ckptmgr import LibreCheckpoint
from ckptmgr.training import resumable_loader

pytestmark = pytest.mark.filterwarnings("ignore")


class Killed(Exception):
    pass


def with_manager(run, loader, stop=None, epochs=1, every=1):
    tiny, seen = Tiny(), []
    with contextlib.suppress(Killed), tiny.manager(run, every_steps=every) as ckpt:
        for _ in ckpt.epochs(epochs):
            for _, (indices, *_) in ckpt.batches(loader):
                if ckpt.step == stop:
                    raise Killed
                tiny.step()
                seen += indices.tolist()
    return seen


def with_callback(run, loader, stop=None, epochs=1, every=1):
    seen = []

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            if self.global_step == stop:
                raise Killed
            seen.extend(batch[0].tolist())
            return self.net(batch[1]).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    with contextlib.suppress(Killed):
        L.Trainer(max_epochs=epochs, callbacks=[LibreCheckpoint(run, every_steps=every)], **quiet).fit(Module(), loader)
    return seen


both = pytest.mark.parametrize("train", [with_manager, with_callback])


class Counted(Points):
    def __init__(self):
        super().__init__(420)
        self.total = multiprocessing.Value("i")

    def __getitem__(self, index):
        with self.total.get_lock():
            self.total.value += 1
        return super().__getitem__(index)


@both
@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("workers", [0, 2])
def test_earlier_batches_are_not_loaded_again(tmp_path, train, kind, workers):
    first = train(tmp_path, shuffled(Counted(), kind, num_workers=workers), stop=100, every=100)
    dataset = Counted()
    rest = train(tmp_path, shuffled(dataset, kind, num_workers=workers), every=100)
    assert sorted(first + rest) == list(range(420))
    assert dataset.total.value <= len(rest) + 4 * 2 * workers


@both
@pytest.mark.parametrize("sizes", [(4, 6, 6), (6, 4, 5), (4, 8, 2)])
@pytest.mark.parametrize("workers", [0, 1])
def test_another_batch_size_loses_and_repeats_no_sample(tmp_path, train, sizes, workers, caplog):
    seen = []
    for size, stop in zip(sizes, (3, 5, None), strict=True):
        seen += train(tmp_path, shuffled(Points(60), batch_size=size, num_workers=workers), stop, epochs=2)
    assert sorted(seen[:60]) == sorted(seen[60:]) == list(range(60))
    assert f"batch size went from {sizes[0]} to {sizes[1]}" in caplog.text


@both
def test_another_number_of_workers_is_said(tmp_path, train, caplog):
    seen = train(tmp_path, shuffled(num_workers=2), stop=1) + train(tmp_path, shuffled())
    assert sorted(seen) == list(range(16))
    assert caplog.text.count("Not bit for bit") == caplog.text.count("workers went from 2 to 0") == 1


@both
def test_persistent_workers_with_state_of_their_own_are_said(tmp_path, train, caplog):
    def loader():
        return shuffled(OpaqueCounter(), num_workers=2, persistent_workers=True)

    seen = train(tmp_path, loader(), stop=6, epochs=2) + train(tmp_path, loader(), epochs=2)
    assert sorted(seen[16:]) == list(range(16))
    assert caplog.text.count("Not bit for bit") == caplog.text.count("state of their own") == 1


@both
def test_a_replay_shows_its_progress(tmp_path, train, caplog, monkeypatch):
    monkeypatch.setattr(resumable_loader, "_PROGRESS_SECONDS", 0)
    seen = train(tmp_path, DataLoader(Stream(), 4), stop=2) + train(tmp_path, DataLoader(Stream(), 4))
    assert sorted(seen) == list(range(16))
    assert "Going back through the data: batch 2 of" in caplog.text


@both
def test_loaders_are_left_as_they_were(tmp_path, train):
    stock, loader = DataLoader.__iter__, shuffled(num_workers=1, persistent_workers=True)
    attributes = {name: value for name, value in vars(loader).items() if name != "_iterator"}
    train(tmp_path, loader)
    assert DataLoader.__iter__ is stock
    assert {name: vars(loader)[name] for name in attributes} == attributes
    assert sorted(index for indices, _, _ in loader for index in indices.tolist()) == list(range(16))


@both
@pytest.mark.parametrize("stop", [1, None])
def test_no_worker_outlives_the_training(tmp_path, train, stop):
    before = set(multiprocessing.active_children())
    train(tmp_path, shuffled(num_workers=2), stop)
    assert set(multiprocessing.active_children()) <= before
