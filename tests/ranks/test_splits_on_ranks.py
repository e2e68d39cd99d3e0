"""A rank's share of the data is not a changed split, and a changed split is refused on every rank."""

import pytest
import torch
import torch.distributed as dist
from support.ranks import needs_fork, on_ranks
from torch.utils.data import DataLoader, Subset, TensorDataset

from ckptmgr import CheckpointManager
from ckptmgr.errors import MismatchError

pytestmark = needs_fork


def train(run, epochs, seed=0):
    rows = torch.randperm(60, generator=torch.Generator().manual_seed(seed))[:48]
    dataset = TensorDataset(torch.arange(60.0)[rows, None].repeat(1, 2))
    loader = DataLoader(Subset(dataset, list(range(dist.get_rank(), 48, dist.get_world_size()))), 4)
    with CheckpointManager(run, model=torch.nn.Linear(2, 1)) as ckpt:
        return sum(len(x) for _ in ckpt.epochs(epochs) for _, (x,) in ckpt.batches(loader))


def test_shares_follow_the_number_of_ranks(tmp_path):
    for epochs, size in enumerate([2, 3, 2], 1):
        assert on_ranks(size, train, tmp_path, epochs) == [48 // size] * size


def test_every_rank_refuses_another_split(tmp_path):
    def refused():
        with pytest.raises(MismatchError) as caught:
            train(tmp_path, 2, seed=1)
        return "other samples" in str(caught.value)

    on_ranks(2, train, tmp_path, 1)
    assert on_ranks(2, refused) == [True, True]
