"""At the same world size, a resume from any checkpoint is the uninterrupted run on every rank."""

from functools import partial

import pytest
import torch
from support.parallel import train
from support.ranks import check_every_resume, needs_fork, on_ranks, swept

pytestmark = needs_fork

# With two ranks a sum is the same in any order, so it takes three to show how gradients are reduced.
SETUPS = {
    "ddp": (3, "ddp", {}),
    "ddp, small buckets as views": (3, "ddp", {"bucket_cap_mb": 1e-4, "gradient_as_bucket_view": True}),
    "ddp, lazy buckets": (3, "ddp", {"lazy_bucket_allocation": True, "gradient_as_bucket_view": True}),
    "ddp, finalized by hand": (3, "ddp", {"finalized_by_hand": True}),
    "ddp, unused parameters": (3, "ddp", {"find_unused_parameters": True}),
    "ddp, accumulation over the epoch's end": (3, "ddp", {"accumulate": 2}),
    "ddp, workers": (2, "ddp", {"loader": {"num_workers": 1}}),
    "ddp in extra": (3, "ddp", {"options": {"in_extra": True}}),
    "fsdp in extra": (2, "fsdp", {"options": {"in_extra": True}}),
    "zero": (3, "zero", {}),
    "fsdp": (3, "fsdp", {}),
    "fsdp, accumulation over the epoch's end": (2, "fsdp", {"accumulate": 2, "set_to_none": False}),
    "fsdp, SGD": (2, "fsdp", {"kind": partial(torch.optim.SGD, momentum=0.9)}),
    "tp": (2, "tp", {}),
    "fsdp+tp": (4, "fsdp+tp", {}),
    "hsdp": (4, "hsdp", {}),
    "pipeline": (2, "pipeline", {}),
    "pipeline+fsdp": (4, "pipeline+fsdp", {}),
    "pipeline+zero": (4, "pipeline+zero", {}),
    "ranks that train apart": (2, "plain", {}),
}


@pytest.mark.parametrize(("name", "every"), swept(SETUPS, "ddp", "zero", "fsdp", "tp", "pipeline"))
def test_resume_from_every_point(tmp_path, name, every):
    size, layout, setup = SETUPS[name]
    on_ranks(size, check_every_resume, partial(train, layout=layout, **setup), tmp_path, every=every)
