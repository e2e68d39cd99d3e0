"""The time to get back to batch 10,000 of a shuffled map-style dataset, against the time that loading them took."""

import contextlib
import logging
import tempfile
import time

import torch
from torch.utils.data import DataLoader, Dataset

from ckptmgr import CheckpointManager

BATCH, BATCH_SIZE = 10_000, 32


class Images(Dataset):
    """Far cheaper than decoding a file, which makes the share an upper bound."""

    def __len__(self):
        return (BATCH + 10) * BATCH_SIZE

    def __getitem__(self, index):
        return torch.rand(3, 32, 32).flip(2)


def reach_the_batch(run, workers):
    """Seconds from opening the run until the loop holds the batch after the save."""
    loader = DataLoader(Images(), BATCH_SIZE, shuffle=True, num_workers=workers)
    began = time.perf_counter()
    with (
        contextlib.suppress(TimeoutError),
        CheckpointManager(run, model=torch.nn.Linear(1, 1), every_steps=BATCH) as ckpt,
    ):
        for i, _ in ckpt.batches(loader):
            if i == BATCH:
                seconds = time.perf_counter() - began
                raise TimeoutError
    return seconds


if __name__ == "__main__":
    logging.getLogger("ckptmgr").setLevel(logging.WARNING)
    print("| Workers | Loading 10,000 batches | Resuming there | Share |\n|---|---|---|---|")
    for workers in (0, 2):
        with tempfile.TemporaryDirectory() as run:
            loading, resuming = reach_the_batch(run, workers), reach_the_batch(run, workers)
        print(f"| {workers} | {loading:.1f} s | {resuming:.2f} s | {resuming / loading:.1%} |")
