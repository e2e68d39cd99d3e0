"""Damage and divergence, where one adapter is enough to show them."""

import math
from pathlib import Path

import pytest
import torch
from support.faults import copy_of, flip

from ckptmgr import CheckpointManager, Run
from ckptmgr.run import Listing
from ckptmgr.storage import open_store


@pytest.mark.parametrize("every", [29, pytest.param(1, marks=pytest.mark.sweep)])
def test_no_bit_of_a_manifest_can_flip_unnoticed(run, uninterrupted, every):
    manifest = Path(Run(copy_of(uninterrupted("manager"), run)).last.path, "manifest.json")
    for bit in range(0, 8 * manifest.stat().st_size, every):
        flip(manifest, bit)
        listing = Listing.read(open_store(run))
        assert (listing.last.step, list(listing.unreadable)) == (6, [manifest.parent.name])
        flip(manifest, bit)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64])
def test_divergence_is_found_in_any_dtype_and_only_in_what_is_trained(run, dtype):
    model = torch.nn.Linear(3, 1, dtype=dtype)
    model.register_buffer("mask", torch.full([2], -math.inf))
    with CheckpointManager(run, model=model, keep_last=9, on_divergence="warn") as ckpt:
        for step, value in enumerate([torch.finfo(dtype).max, torch.finfo(dtype).min, math.nan, -math.inf]):
            model.weight.data[0, -1] = value
            ckpt.save(step)
    assert [item.diverged for item in Run(run).checkpoints] == [False, False, True, True]


def test_a_best_from_the_middle_of_a_step_does_not_push_out_the_last_exact_checkpoint(run):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    with CheckpointManager(run, model=model, optimizer=optimizer, keep_last=1, every_steps=1) as ckpt:
        for _ in range(2):
            optimizer.step()
            ckpt.maybe_save()
        ckpt.report({"val_loss": 1.0})
        optimizer.step()
        ckpt.wait()
        assert [item.manifest.reason for item in Run(run).checkpoints] == ["step", "best, within a step"]
