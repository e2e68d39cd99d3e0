"""Small data on which every source of randomness leaves a trace."""

import random
import time

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader


def seed_all(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, 1))


class Points(Dataset):
    """Each item is its index, a point and a target."""

    def __init__(self, size=16, *, augment=True):
        self.points = torch.randn(size, 4, generator=torch.Generator().manual_seed(size))
        self.augment, self.loads = augment, 0

    def __len__(self):
        return len(self.points)

    def noise(self):
        return 0.1 * torch.randn(4) + 0.1 * random.random() + 0.1 * np.random.rand()

    def __getitem__(self, index):
        self.loads += 1
        point = self.points[index]
        return index, point + (self.noise() if self.augment else 0), point.sum(0, keepdim=True)


class OwnGenerator(Points):
    def __init__(self):
        super().__init__()
        self.transform = {"rng": np.random.default_rng(5)}

    def noise(self):
        return float(self.transform["rng"].random())


class HiddenCounter(Points):
    def noise(self):
        return 0.01 * self.loads


class OpaqueCounter(Points):
    def __init__(self, size=16):
        super().__init__(size)
        self.count = iter(range(10**6))

    def noise(self):
        return 0.01 * next(self.count)


class Slow(Points):
    """The trainer has to wait for each batch, so that a worker that died would be missed."""

    def __getitem__(self, index):
        time.sleep(0.003)
        return super().__getitem__(index)


class Stream(IterableDataset):
    """No length, and a shuffle buffer that draws on the same generator as dropout."""

    def __init__(self, size=16):
        self.items = Points(size)

    def __iter__(self):
        worker = get_worker_info()
        buffer = []
        for index in range(worker.id if worker else 0, len(self.items), worker.num_workers if worker else 1):
            buffer.append(index)
            if len(buffer) > 3:
                yield self.items[buffer.pop(int(torch.randint(len(buffer), ())))]
        yield from (self.items[index] for index in buffer)


class StatefulStream(IterableDataset):
    def __init__(self):
        self.items, self.next = Points(), 0

    def __iter__(self):
        while self.next < len(self.items):
            self.next += 1
            yield self.items[self.next - 1]
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class LazySampler(Sampler):
    def __len__(self):
        return 16

    def __iter__(self):
        left = list(range(16))
        while left:
            yield left.pop(int(torch.randint(len(left), ())))


class CountingSampler(Sampler):
    def __init__(self):
        self.epoch = 0

    def __len__(self):
        return 16

    def __iter__(self):
        self.epoch += 1
        return iter(random.Random(self.epoch).sample(range(16), 16))


def shuffled(dataset=None, kind=DataLoader, **options):
    return kind(Points() if dataset is None else dataset, **{"batch_size": 4, "shuffle": True, **options})


LOADERS = {
    "shuffled": shuffled,
    "generator": lambda: shuffled(generator=torch.Generator().manual_seed(torch.initial_seed() * 1000)),
    "own generator": lambda: shuffled(OwnGenerator()),
    "counter": lambda: shuffled(HiddenCounter()),
    "lazy sampler": lambda: DataLoader(Points(), 4, sampler=LazySampler()),
    "sampler that counts epochs": lambda: DataLoader(Points(), 4, sampler=CountingSampler()),
    "stream": lambda: DataLoader(Stream(), 4),
    "stateful": lambda: shuffled(kind=StatefulDataLoader),
    "stateful stream": lambda: StatefulDataLoader(StatefulStream(), 4),
    "list": lambda: list(DataLoader(Points(augment=False), 4)),
}
WORKER_LOADERS = {
    "workers": lambda: shuffled(Points(28), num_workers=2),
    "persistent": lambda: shuffled(Points(28), num_workers=2, persistent_workers=True),
    "persistent with generator": lambda: shuffled(
        OwnGenerator(), num_workers=2, persistent_workers=True, generator=torch.Generator().manual_seed(3)
    ),
    "workers with hidden state": lambda: shuffled(HiddenCounter(28), num_workers=2),
    "workers with opaque state": lambda: shuffled(OpaqueCounter(28), num_workers=2),
    "persistent with a counter": lambda: shuffled(HiddenCounter(28), num_workers=2, persistent_workers=True),
    "workers with lazy sampler": lambda: DataLoader(Points(), 2, sampler=LazySampler(), num_workers=2),
    "persistent with a sampler that counts epochs": lambda: DataLoader(
        Points(), 4, sampler=CountingSampler(), num_workers=2, persistent_workers=True
    ),
    "stream with workers": lambda: DataLoader(Stream(), 4, num_workers=2),
    "persistent stream": lambda: DataLoader(Stream(), 4, num_workers=2, persistent_workers=True),
    "stateful with workers": lambda: shuffled(Points(28), StatefulDataLoader, num_workers=2),
    "stateful and persistent": lambda: shuffled(Points(28), StatefulDataLoader, num_workers=2, persistent_workers=True),
}
