"""A driver runs a `Job` through one adapter. To add an adapter, write a module like `manager.py` and list it below.

The module has three names:

`train(run, job)` trains `job.net` as `job.scenario` says, and lets every exception and `SystemExit` through. It
  - makes its objects with `job.make_optimizer` and `job.make_scheduler`, and on several ranks with `job.lay_out`;
  - gives the adapter `run` and `scenario.options`, and sets `job.adapter` to what `support.inside.core_of` takes;
  - calls `job.loss` for each training batch, and `job.stepped` after the step and the update of the average;
  - validates after each epoch, on the average if there is one, and reports the mean of `job.score` over the batches
    as `scenario.metric`. It reports nothing if those are None;
  - does the same training without ckptmgr if `scenario.checkpointing` is false. An adapter whose loop is that of the
    manager's driver can hand such a job to it.

`CANNOT` names the `FEATURES` that the adapter lacks. A test that needs one of them is skipped with that name.

`SLOW` says that `make test` has time only for a sample of the resume points. `make sweep` then tries all.
"""

import importlib

import pytest
from conformance.scenario import FEATURES, Job

DRIVERS = {
    "manager": "conformance.drivers.manager",
    "callback": "conformance.drivers.callback",
    "example": "conformance.drivers.example",
}


def driver(api):
    """Imported on demand, so that a new interpreter pays for no other adapter's framework."""
    return importlib.import_module(DRIVERS[api])


def lacks(api, *features):
    """Those of the features that the adapter does not have."""
    cannot = driver(api).CANNOT
    assert {*features, *cannot} <= FEATURES, f"not in FEATURES: { ({*features, *cannot} - FEATURES) }"
    return sorted(cannot.intersection(features))


def require(api, *features):
    """A test that trains only in other processes calls this first, since those cannot skip it."""
    if lacking := lacks(api, *features):
        pytest.skip(f"{api} lacks: {', '.join(lacking)}")


def drive(api, run, scenario, seed=0):
    """Returns the job, once it has been trained."""
    require(api, *scenario.needs)
    driver(api).train(run, job := Job(scenario, seed))
    return job


def sampled(api, *values, every):
    """Parameters that end in a stride: `every` at all times, and 1 in the sweep."""
    quick = pytest.param(api, *values, every)
    return [quick] if every == 1 else [quick, pytest.param(api, *values, 1, marks=pytest.mark.sweep)]
