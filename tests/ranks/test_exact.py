"""Exact resume on every rank, of what only a loop of the user's own can do. tests/conformance has the layouts."""

from functools import partial

import pytest
from support.parallel import train
from support.ranks import check_every_resume, needs_fork, on_ranks, swept

pytestmark = needs_fork

# With two ranks a sum is the same in any order, so it takes three to show how gradients are reduced.
SETUPS = {
    "ddp, small buckets as views": (3, "ddp", {"bucket_cap_mb": 1e-4, "gradient_as_bucket_view": True}),
    "ddp, lazy buckets": (3, "ddp", {"lazy_bucket_allocation": True, "gradient_as_bucket_view": True}),
    "ddp, finalized by hand": (3, "ddp", {"finalized_by_hand": True}),
    "ddp, unused parameters": (3, "ddp", {"find_unused_parameters": True}),
    "ddp in extra": (3, "ddp", {"options": {"in_extra": True}}),
    "fsdp in extra": (2, "fsdp", {"options": {"in_extra": True}}),
    "fsdp, accumulation over the epoch's end": (2, "fsdp", {"accumulate": 2, "set_to_none": False}),
}


@pytest.mark.parametrize(("name", "every"), swept(SETUPS))
def test_setups(tmp_path, name, every):
    size, layout, setup = SETUPS[name]
    on_ranks(size, check_every_resume, partial(train, layout=layout, **setup), tmp_path, every=every)
