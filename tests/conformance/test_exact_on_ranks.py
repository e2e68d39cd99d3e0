"""At the same world size, a resume from any checkpoint is the uninterrupted run on every rank."""

from functools import partial

import pytest
import torch
from conformance.drivers import DRIVERS, driver, require
from conformance.exact import exact, tell
from support.data import Points, shuffled
from support.parallel import Net, place, sharing
from support.ranks import check_every_resume, needs_fork, on_ranks
from torch.utils.data import DataLoader

pytestmark = [needs_fork, pytest.mark.filterwarnings("ignore")]

# With two ranks a sum is the same in any order, so it takes three to show how gradients are reduced.
SETUPS = {
    "ddp": (3, "ddp", {}),
    "ddp, accumulation": (3, "ddp", {"accumulate": 2}),  # of three batches
    "ddp, workers": (2, "ddp", {"workers": 1}),
    "zero": (3, "zero", {}),
    "fsdp": (3, "fsdp", {}),
    "fsdp, SGD": (2, "fsdp", {"optimizer": partial(torch.optim.SGD, momentum=0.9)}),
    "tp": (2, "tp", {}),
    "fsdp+tp": (4, "fsdp+tp", {}),
    "hsdp": (4, "hsdp", {}),
    "pipeline": (2, "pipeline", {}),
    "pipeline+fsdp": (4, "pipeline+fsdp", {}),
    "pipeline+zero": (4, "pipeline+zero", {}),
    "ranks that train apart": (2, "plain", {}),
}


def cases():
    for api in DRIVERS:
        quick = ["ddp"] if driver(api).SLOW else ["ddp", "zero", "fsdp", "tp", "pipeline"]
        yield from ((api, name, 2) for name in quick)
        yield from (pytest.param(api, name, 1, marks=pytest.mark.sweep) for name in SETUPS)


def spread(api, layout, workers=0, **fields):
    """Two epochs, of three batches on each rank."""
    return exact(
        api,
        network=Net,
        layout=layout,
        epochs=2,
        schedule=None,
        loader=lambda: shuffled(Points(6 * place()[1] // sharing(layout)), batch_size=2, num_workers=workers),
        val_loader=lambda: DataLoader(Points(8, augment=False), 4),
        **fields,
    )


@pytest.mark.parametrize(("api", "name", "every"), list(cases()))
def test_resume_from_every_point(api, tmp_path, name, every):
    size, layout, fields = SETUPS[name]
    scenario = spread(api, layout, **fields)
    require(api, *scenario.needs)
    on_ranks(size, check_every_resume, partial(tell, api, scenario), tmp_path, every=every)
