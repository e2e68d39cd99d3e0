"""The scenario in which an inexact resume would show."""

from dataclasses import replace

from conformance.drivers import drive, lacks
from conformance.scenario import Scenario
from support.exactness import EVERYTHING

AVERAGE = {"decay": 0.9, "tau": 3}


def exact(api, **fields):
    """Saves at every step. It has an average if the run without ckptmgr, to which it is compared, can have one too."""
    ema = None if lacks(api, "EMA", "EMA without ckptmgr") else AVERAGE
    return Scenario(**{"schedule": "step", "ema": ema, "options": EVERYTHING, "thorough": True, **fields})


def tell(api, scenario, run, seed):
    """What happened in a run, or without ckptmgr if `run` is None."""
    return drive(api, run, replace(scenario, checkpointing=bool(run)), seed).story()
