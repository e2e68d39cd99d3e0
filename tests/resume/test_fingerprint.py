"""A loader's fingerprint tells its samples from any others, and nothing else."""

import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from support.data import LOADERS, Points, seed_all, shuffled
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, SubsetRandomSampler, TensorDataset

from ckptmgr.training import rng
from ckptmgr.training.datasets import fingerprint


class Files(Dataset):
    def __init__(self, root, numbers):
        self.root, self.samples = root, [(f"{root}/{number % 2}/{number // 2}.jpg", number % 2) for number in numbers]
        self.images, self.sizes, self.cache, self.log = [None] * len(numbers), np.zeros(len(numbers)), {}, []

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        self.images[index] = self.cache[index] = torch.rand(16)
        self.sizes[index] = 16
        self.log.append(index)
        random.shuffle(self.samples)
        return self.images[index]


X = torch.randn(40, 3, 5, generator=torch.Generator().manual_seed(0))
FOLDS = {
    "subset": lambda rows: DataLoader(ConcatDataset([Subset(Points(40), rows)])),
    "sampler": lambda rows: DataLoader(X, sampler=SubsetRandomSampler(rows)),
    "list as sampler": lambda rows: DataLoader(X, sampler=rows),
    "tensors": lambda rows: DataLoader(TensorDataset(X[rows].bfloat16())),
    "array": lambda rows: DataLoader(X[rows].numpy()),
    "files": lambda rows: DataLoader(Files("/data", rows)),
    "batches": lambda rows: [{"x": X[row], "y": 0} for row in rows],
    "few batches": lambda rows: list(X[rows].split(8)),
}


@pytest.mark.parametrize("make", FOLDS.values(), ids=FOLDS)
def test_folds_differ_and_training_changes_nothing(make):
    loaders = [make([row for row in range(40) if row % 5 != fold]) for fold in (0, 1, 2, 0)]
    marks = [fingerprint(loader) for loader in loaders]
    assert len(set(marks)) == 3 and marks[0] == marks[3]
    list(loaders[0])
    assert fingerprint(loaders[0]) == marks[0]


@pytest.mark.parametrize("make", [*LOADERS.values(), lambda: iter(shuffled())], ids=[*LOADERS, "iterator"])
def test_it_draws_and_consumes_nothing(make):
    seed_all(0)
    loader = make()
    before = rng.packed()
    mark = fingerprint(loader)
    assert rng.packed() == before
    assert len(list(loader)) == 4
    assert fingerprint(loader) == mark


def test_the_directory_and_the_settings_do_not_count():
    moved = shuffled(Files("/mnt/other/place", range(20)), num_workers=2)
    assert fingerprint(DataLoader(Files("/data", range(20)))) == fingerprint(moved)


def test_it_is_the_same_in_another_process():
    code = "from ckptmgr.training.datasets import fingerprint; print(fingerprint([(f'{i}.jpg', i) for i in range(20)]))"
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.strip() == fingerprint([(f"{i}.jpg", i) for i in range(20)])
