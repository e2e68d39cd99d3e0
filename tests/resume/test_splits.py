"""A split that is drawn anew is put back or refused, and data that changes in ordinary ways is neither."""

import random
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler
from support.data import seed_all
from support.scripts import Setup, both, with_manager
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    random_split,
)

from ckptmgr import CheckpointManager, Run
from ckptmgr.errors import MismatchError

pytestmark = pytest.mark.filterwarnings("ignore")
within_and_between_epochs = pytest.mark.parametrize("crash", [2, 4])
X = torch.randn(48, 4, generator=torch.Generator().manual_seed(0))


def seeded(kind, seed, **attributes):
    seed_all(seed)
    return type(kind.__name__, (kind,), attributes)()


class Wrapper(Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


class Rows(Wrapper):
    def __getitem__(self, index):
        return X[int(self.inner[index])]


class Files(Wrapper):
    def __getitem__(self, index):
        return X[int(str(self.inner[index]).rpartition("/")[2].removesuffix(".jpg"))]


class Split(Setup):
    def build(self):
        self.loader, self.validation = map(self.load, self.split())

    def split(self):
        order = torch.randperm(48)
        return order[:32], order[32:]


class Nested(Split):
    def split(self):
        return random_split(X, [32, 16])

    def load(self, part):
        return DataLoader(Wrapper(ConcatDataset([Wrapper(part)])), 8, shuffle=True)


class Sampled(Split):
    def load(self, part):
        return DataLoader(X, 8, sampler=SubsetRandomSampler(part))


class Listed(Split):
    def load(self, part):
        return DataLoader(X, 8, sampler=part.tolist())


class OnTheDataset(Split):
    def load(self, part):
        return DataLoader(Rows(part.numpy()), 8)


class ShuffledInPlace(Split):
    def load(self, part):
        return DataLoader(Rows(part.tolist()), 8)

    def end_epoch(self, epoch):
        random.shuffle(self.loader.dataset.inner)


@both
@within_and_between_epochs
@pytest.mark.parametrize("kind", [Nested, Sampled, Listed, OnTheDataset, ShuffledInPlace])
def test_a_split_whose_parts_are_all_known_is_put_back(tmp_path, train, kind, crash):
    whole = seeded(kind, 0)
    expected = train(tmp_path / "whole", whole)
    steps = train(tmp_path / "parts", seeded(kind, 0), crash) + train(tmp_path / "parts", seeded(kind, 1), 9)
    last = seeded(kind, 2)
    assert steps + train(tmp_path / "parts", last) == expected
    assert sorted(torch.cat(list(last.validation)).tolist()) == sorted(torch.cat(list(whole.validation)).tolist())


class Materialised(Split):
    def split(self):
        return train_test_split(X.numpy(), train_size=32)

    def load(self, part):
        return DataLoader(TensorDataset(torch.tensor(part)), 8)


class Standardised(Materialised):
    def split(self):
        parts = super().split()
        return map(StandardScaler().fit(parts[0]).transform, parts)


class FileLists(Split):
    root = "/data"

    def load(self, part):
        return DataLoader(Files([f"{self.root}/{row}.jpg" for row in part.tolist()]), 8)


class Samples(Split):
    def load(self, part):
        return DataLoader([(X[row], 0) for row in part], 8)


class ListOfBatches(Split):
    def build(self):
        self.loader = list(X[self.split()[0]].split(8))


class ValidatesOnACopy(Split):
    def build(self):
        part, rest = random_split(X, [32, 16])
        self.loader, self.validation, self.copy = DataLoader(part, 8), DataLoader(rest, 8), X[rest.indices]


class KeepsATestSet(Split):
    def build(self):
        self.loader, self.validation = (DataLoader(part, 8) for part in random_split(X, [32, 8, 8])[:2])


class LoaderForEachEpoch(Split):
    reloads = 1

    def build(self):
        self.rows = self.split()[0].numpy()

    def batches(self, epoch):
        return DataLoader(Subset(X, self.rows.tolist()), 8)


class ByChance(Materialised):
    def split(self):
        chosen = torch.rand(48) < 0.65
        return X[chosen].numpy(), X[~chosen].numpy()


REFUSED = [Materialised, Standardised, FileLists, Samples, ListOfBatches, ValidatesOnACopy, KeepsATestSet]


@both
@within_and_between_epochs
@pytest.mark.parametrize("kind", [*REFUSED, LoaderForEachEpoch, ByChance])
def test_any_other_is_refused_before_a_step_and_its_seed_leads_back(tmp_path, train, kind, crash):
    expected = train(tmp_path / "whole", seeded(kind, 7), epochs=2)
    steps = train(tmp_path / "parts", seeded(kind, 7), crash)
    with pytest.raises(MismatchError, match=r"torch\.manual_seed\(7\).*allow_changes"):
        train(tmp_path / "parts", seeded(kind, 8))
    assert Run(tmp_path / "parts").last.step == crash
    assert steps + train(tmp_path / "parts", seeded(kind, 7), epochs=2) == expected


@both
def test_a_change_that_is_allowed_becomes_the_split(tmp_path, train):
    train(tmp_path, seeded(Materialised, 0), 4)
    setup = seeded(Materialised, 1)
    steps = train(tmp_path, setup, 8, allow_changes=["data"])
    assert [row for x, _ in steps for row in x] == setup.loader.dataset.tensors[0].tolist()
    with pytest.raises(MismatchError, match=r"manual_seed\(1\)"):
        train(tmp_path, seeded(Materialised, 0))
    assert len(train(tmp_path, seeded(Materialised, 1))) == 4


def test_a_loop_that_drives_itself_is_refused_by_restore(tmp_path):
    def train(setup):
        with CheckpointManager(tmp_path, model=setup.network) as ckpt:
            ckpt.restore()
            next(iter(setup.loader))
            ckpt.save(step=1)

    train(seeded(Materialised, 0))
    with pytest.raises(MismatchError):
        train(seeded(Materialised, 1))


def test_a_generator_of_batches_is_looked_into(tmp_path):
    class Generated(Split):
        def build(self):
            self.rows = X[self.split()[0]]

        def batches(self, epoch):
            return (lambda rows: (yield from rows.split(8)))(self.rows)

    with_manager(tmp_path, seeded(Generated, 0), 2)
    with pytest.raises(MismatchError):
        with_manager(tmp_path, seeded(Generated, 1))


UNSEEDED = """
import sys, numpy as np, torch
from ckptmgr import CheckpointManager
exec(sys.argv[2])
x = np.arange(400, dtype=np.float32).reshape(100, 4)[np.random.permutation(100)[:90]]
loader = torch.utils.data.DataLoader(torch.tensor(x)[torch.randperm(90)[:80]], 40)
with CheckpointManager(sys.argv[1], model=torch.nn.Linear(4, 1)) as ckpt:
    for epoch in ckpt.epochs(int(sys.argv[3])):
        print(epoch, [batch.sum().item() for _, batch in ckpt.batches(loader)])
"""


def test_the_calls_in_the_message_bring_back_a_split_that_had_no_seed(tmp_path):
    def start(seeding, epochs):
        return subprocess.run(
            [sys.executable, "-c", UNSEEDED, tmp_path, seeding, epochs], capture_output=True, text=True
        )

    first, refused = start("", "1"), start("", "2")
    calls = re.search("call (.*) at the top", refused.stderr)[1].replace(" and ", "; ")
    assert refused.returncode and not refused.stdout
    assert start(calls, "2").stdout == first.stdout.replace("0", "1", 1)


class Redrawn(Setup):
    reloads = 1

    def batches(self, epoch):
        return DataLoader(Subset(X, torch.randperm(48)[:32].tolist()), 8)


class RedrawnByItsOwnGenerator(Redrawn):
    def build(self):
        self.rng = np.random.default_rng(torch.initial_seed())

    def batches(self, epoch):
        return DataLoader(Subset(X, self.rng.permutation(48)[:32]), 8)


class RedrawnInPlace(Setup):
    def build(self):
        self.loader = DataLoader(Subset(X, list(range(32))), 8)

    def start_epoch(self, epoch):
        self.loader.dataset.indices = torch.randperm(48)[:32].tolist()


class Grows(RedrawnInPlace):
    def start_epoch(self, epoch):
        pass

    def end_epoch(self, epoch):
        indices = self.loader.dataset.indices
        indices += random.sample(sorted({*range(48)} - {*indices}), 4)


class Phases(Setup):
    reloads = 1

    def build(self):
        self.loaders = [DataLoader(Subset(X, range(start, start + 32)), 8) for start in (0, 8, 16)]

    def batches(self, epoch):
        return self.loaders[epoch]


@both
@pytest.mark.parametrize("crashes", [(2, 8), (4, 6)])
@pytest.mark.parametrize("kind", [Redrawn, RedrawnByItsOwnGenerator, RedrawnInPlace, Grows, Phases])
def test_what_the_loop_draws_or_grows_resumes_exactly(tmp_path, train, kind, crashes, caplog):
    expected = train(tmp_path / "whole", seeded(kind, 0))
    starts = [train(tmp_path / "parts", seeded(kind, seed), crash) for seed, crash in enumerate([*crashes, None])]
    assert [step for steps in starts for step in steps] == expected
    assert "bit for bit" not in caplog.text


class Whole(Setup):
    size, scale, mean = 32, 1.0, 0.5

    def build(self):
        self.loader = DataLoader(Wrapper(X[: self.size] * self.scale), 8)
        self.loader.dataset.mean = [self.mean] * 3


class Resplit(Split):
    size = 40

    def build(self):
        self.loader, self.validation = (DataLoader(part, 8) for part in random_split(X[: self.size], [0.8, 0.2]))


@both
@pytest.mark.parametrize(
    ("kind", "change", "steps"),
    [
        (FileLists, {"root": "/mnt/moved/elsewhere"}, 8),
        (Whole, {"mean": 0.4}, 8),
        (Whole, {"scale": 1 + 2e-7}, 8),
        (Whole, {"size": 48}, 12),
        (Resplit, {"size": 48}, 10),
    ],
)
def test_ordinary_changes_are_not_refused(tmp_path, train, kind, change, steps):
    train(tmp_path, seeded(kind, 0), 4)
    assert len(train(tmp_path, seeded(kind, 0, **change))) == steps


class MadeUp(Setup):
    def build(self):
        self.loader = DataLoader(TensorDataset(torch.randn(32, 4), torch.randint(3, (32,))), 8)


class ListedInAnyOrder(Setup):
    def build(self):
        self.loader = DataLoader(Files([f"/data/{row}.jpg" for row in random.sample(range(32), 32)]), 8)


@both
@pytest.mark.parametrize(("kind", "said"), [(MadeUp, "shares no sample"), (ListedInAnyOrder, "in another order")])
def test_data_that_cannot_leak_goes_on_and_is_said(tmp_path, train, kind, said, caplog):
    train(tmp_path, seeded(kind, 0), 4)
    assert len(train(tmp_path, seeded(kind, 1))) == 8
    assert caplog.text.count(said) == 1
