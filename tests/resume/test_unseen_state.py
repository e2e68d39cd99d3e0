"""Generators and counters that the script never handed over are saved, and its settings are left to it."""

import random

import numpy as np
import pytest
import torch
from support.data import Points, Stream, seed_all, shuffled
from support.scripts import Setup, both, with_manager
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Sampler, default_collate
from torchdata.stateful_dataloader import StatefulDataLoader

from ckptmgr import CheckpointManager

pytestmark = pytest.mark.filterwarnings("ignore")
GLOBAL = np.random.default_rng(0)


def made(kind, seed=0, **attributes):
    global GLOBAL
    seed_all(seed)
    GLOBAL = np.random.default_rng(seed)
    return type(kind.__name__, (kind,), attributes)()


def jitter():
    return float(GLOBAL.random())


class Items(Dataset):
    def __init__(self, size=16, **attributes):
        self.size = size
        vars(self).update(attributes)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return torch.full((4,), index / 16 + self.noise())

    def noise(self):
        return 0


class Counting(Items):
    def noise(self):
        self.count = getattr(self, "count", 0) + 1
        return self.count / 100


class Case(Setup):
    def build(self):
        self.loader = shuffled(Items())


class OnALayer(Case):
    class Noisy(nn.Linear):
        def forward(self, x):
            if self.generator is None:
                self.generator = torch.Generator().manual_seed(5)
            return super().forward(x + torch.rand(4, generator=self.generator) + self.other.random())

    def build(self):
        super().build()
        self.network = nn.Sequential(*(nn.Identity() for _ in range(70)), self.Noisy(4, 1))
        self.network[-1].generator, self.network[-1].other = None, random.Random(torch.initial_seed())


class InAHook(Case):
    def build(self):
        super().build()
        draw = np.random.RandomState(torch.initial_seed()).rand
        self.network.register_forward_hook(lambda module, inputs, output: output + draw())


class GlobalInTheStep(Case):
    def inputs(self, x):
        return x + jitter()


class GlobalInTheData(Case):
    class Jittered(Items):
        def noise(self):
            return jitter()

    def build(self):
        self.loader = shuffled(self.Jittered())


class GlobalInAStreamAndTheStep(Case):
    class Drawn(IterableDataset):
        def __iter__(self):
            walk = 0
            for _ in range(16):
                walk += jitter() / 16
                yield torch.full((4,), walk)

    def build(self):
        self.loader = DataLoader(self.Drawn(), 4)

    def inputs(self, x):
        return x + jitter()


class GlobalInPersistentWorkers(Case):
    def build(self):
        self.loader = shuffled(GlobalInTheData.Jittered(), num_workers=1, persistent_workers=True)


class InACollateClosure(Case):
    def build(self):
        own = random.Random(torch.initial_seed())
        self.loader = shuffled(Items(), collate_fn=lambda samples: default_collate(samples) + own.random())


class OnAClass(Case):
    def build(self):
        shared = {"rng": random.Random(torch.initial_seed()), "noise": lambda self: self.rng.random()}
        self.loader = shuffled(type("Shared", (Items,), shared)())


class Concatenated(Case):
    def build(self):
        parts = [Items(1, noise=np.random.default_rng([torch.initial_seed(), i]).random) for i in range(300)]
        self.loader = shuffled(ConcatDataset(parts), batch_size=75)


class MadeOnFirstUse(Case):
    class Lazy(Items):
        def noise(self):
            self.rng = self.rng or np.random.default_rng(3)
            return self.rng.random()

    def build(self):
        self.loader = shuffled(self.Lazy(rng=None))


class LastsUnderNewLoaders(Case):
    reloads = 1

    def build(self):
        self.dataset = ConcatDataset([Counting(8), Items(8, noise=np.random.default_rng(0).random)])

    def batches(self, epoch):
        return shuffled(self.dataset, generator=torch.Generator().manual_seed(epoch))


class StartsOverEachEpoch(Case):
    reloads = 1

    def batches(self, epoch):
        return shuffled(Counting())


class CountsBesideACache(Case):
    class Caching(Counting):
        def noise(self):
            if not self.is_filled:
                self.cache["offset"], self.is_filled = 0.5, True
            return self.cache["offset"] + super().noise()

    def build(self):
        self.loader = shuffled(self.Caching(cache={}, is_filled=False))


class WarmsUpATransform(Case):
    class Ramp:
        strength = 0.0

        def __call__(self):
            self.strength += 0.01
            return self.strength

    def build(self):
        self.loader = shuffled(Items(noise=self.Ramp()))


class SwitchedByTheScript(Case):
    def build(self):
        self.loader = shuffled(Items(level=0))

    def inputs(self, x):
        return x + self.loader.dataset.level

    def end_epoch(self, epoch):
        self.loader.dataset.level += 1


class KeepsItsPlace(Case):
    workers = 0

    class Endless(Sampler):
        def __init__(self):
            self.order, self.place = list(range(11)), 0

        def __len__(self):
            return 16

        def __iter__(self):
            for _ in range(16):
                if self.place == len(self.order):
                    random.shuffle(self.order)
                    self.place = 0
                self.place += 1
                yield self.order[self.place - 1]

    def build(self):
        self.loader = DataLoader(Items(), 4, sampler=self.Endless(), num_workers=self.workers)


class ShufflesItsFiles(Case):
    class Named(Items):
        def __getitem__(self, index):
            return super().__getitem__(int(self.names[index][:-4]))

    def build(self):
        self.loader = DataLoader(self.Named(names=[f"{i}.jpg" for i in range(16)]), 4)

    def end_epoch(self, epoch):
        random.shuffle(self.loader.dataset.names)


@both
@pytest.mark.parametrize("kind", Case.__subclasses__())
def test_it_resumes_exactly(tmp_path, train, kind, caplog):
    expected = train(tmp_path / "whole", made(kind))
    starts = [train(tmp_path / "parts", made(kind, seed), crash) for seed, crash in enumerate([1, 4, 6, 10, None])]
    assert [step for steps in starts for step in steps] == expected
    assert "bit for bit" not in caplog.text


def test_variables_of_the_loop_and_modules_in_extra(tmp_path):
    def train(run, seed, stop=None):
        seed_all(seed)
        lasting, helper, drawn = random.Random(seed), nn.Identity(), []
        helper.rng = np.random.default_rng(seed)
        with CheckpointManager(run, model=nn.Linear(1, 1), extra={"helper": helper}, every_steps=1) as ckpt:
            for epoch in ckpt.epochs(6):
                fresh, holder = np.random.default_rng(epoch), Items(rng=random.Random(epoch))
                for _ in ckpt.batches(range(3)):
                    if ckpt.step == stop:
                        raise KeyError(drawn)
                    drawn.append((lasting.random(), helper.rng.random(), fresh.random(), holder.rng.random()))
        return drawn

    with pytest.raises(KeyError) as crash:
        train(tmp_path / "parts", 0, stop=14)
    assert crash.value.args[0] + train(tmp_path / "parts", 1) == train(tmp_path / "whole", 0)


def test_a_generator_that_training_never_drew_from_is_left_alone(tmp_path):
    sweep = random.Random(0)
    with_manager(tmp_path, made(Case), 6)
    sweep.seed(1)
    with_manager(tmp_path, made(Case))
    assert sweep.getstate() == random.Random(1).getstate()


@both
@pytest.mark.parametrize("crash", [4, 6])
def test_an_edited_setting_is_kept_beside_a_counter(tmp_path, train, crash):
    def setup(strength):
        result = made(Case)
        result.loader = shuffled(Counting(strength=strength, sizes=[strength] * 2))
        return result

    train(tmp_path, setup(1), crash)
    train(tmp_path, edited := setup(2))
    assert vars(edited.loader.dataset) == {"size": 16, "strength": 2, "sizes": [2, 2], "count": 48}


@both
def test_the_number_of_a_loaded_shard_is_not_restored_without_the_shard(tmp_path, train, caplog):
    class Sharded(Items):
        def __getitem__(self, index):
            if self.number != index // 8:
                self.number, self.shard = index // 8, torch.arange(64.0).view(2, 8, 4)[index // 8] / 64
            return self.shard[index % 8]

    def setup():
        result = made(Case)
        result.loader = DataLoader(Sharded(number=-1, shard=None), 4)
        return result

    assert train(tmp_path / "a", setup(), 7) + train(tmp_path / "a", setup()) == train(tmp_path / "b", setup())
    assert "if samples depend on number of Sharded" in caplog.text


@both
@pytest.mark.parametrize("workers", [(2, 0), (0, 1), (2, 1)])
def test_another_number_of_workers_keeps_the_order(tmp_path, train, workers):
    def setup(count):
        result, generator = made(Case), torch.Generator().manual_seed(0)
        result.loader = shuffled(Items(), generator=generator, num_workers=count, persistent_workers=count > 0)
        return result

    expected = train(tmp_path / "whole", setup(workers[0]), epochs=2)
    assert train(tmp_path / "a", setup(workers[0]), 6) + train(tmp_path / "a", setup(workers[1]), epochs=2) == expected


@pytest.mark.parametrize("workers", [(2, 0), (0, 2), (2, 1)])
@pytest.mark.parametrize("is_stream", [False, True])
def test_a_stateful_loader_in_extra_takes_another_number_of_workers(tmp_path, workers, is_stream):
    def train(count, stop):
        dataset, seen = Stream(24) if is_stream else Points(24), []
        loader = StatefulDataLoader(dataset, 4, not is_stream, num_workers=count, snapshot_every_n_steps=2)
        with CheckpointManager(tmp_path, model=nn.Linear(1, 1), extra={"loader": loader}) as ckpt:
            ckpt.restore()
            for indices, _, _ in loader:
                seen += indices.tolist()
                ckpt.save(step=ckpt.step + 1)
                if ckpt.step == stop:
                    break
        return seen

    seen = train(workers[0], 3) + train(workers[1], None)
    assert len(seen) == 24
    assert is_stream or sorted(seen) == list(range(24))
