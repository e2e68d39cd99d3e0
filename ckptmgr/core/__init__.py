"""The interface between ckptmgr and a training loop. docs/reference/adapter-interface.md describes it.

An adapter imports these names, and nothing from the modules that define them.
"""

from ckptmgr.core.adapter import Adapter, Counters, LoadHooks
from ckptmgr.core.averages import ema_settings
from ckptmgr.core.checkpointer import Checkpointer, Status
from ckptmgr.core.lifecycle import State
from ckptmgr.core.loading import load_model, weights_for
from ckptmgr.core.naming import run_name
from ckptmgr.core.optimizers import Optimizers
from ckptmgr.core.spec import RunSpec, Target
from ckptmgr.options import Options
from ckptmgr.run.records import Ending, WeightSet
from ckptmgr.training.ema import EMA
from ckptmgr.training.loaders import Loaders
from ckptmgr.training.resumable_loader import ResumableLoader

__all__ = [
    "EMA",
    "Adapter",
    "Checkpointer",
    "Counters",
    "Ending",
    "LoadHooks",
    "Loaders",
    "Optimizers",
    "Options",
    "ResumableLoader",
    "RunSpec",
    "State",
    "Status",
    "Target",
    "WeightSet",
    "ema_settings",
    "load_model",
    "run_name",
    "weights_for",
]
