"""Checkpoints for PyTorch and Lightning: never lost, resumed bit for bit, nearly free to save."""

from ckptmgr.errors import CheckpointError
from ckptmgr.version import __version__ as __version__
lazy import ckptmgr.schema as schema
lazy from ckptmgr.adapters.lightning.callback import LibreCheckpoint
lazy from ckptmgr.adapters.lightning.loading import load_module
lazy from ckptmgr.adapters.loop.manager import CheckpointManager
lazy from ckptmgr.interop.loading import load, load_weights
lazy from ckptmgr.release import publish
lazy from ckptmgr.run import Checkpoint, Run
lazy from ckptmgr.training.ema import EMA

__all__ = [
    "EMA",
    "Checkpoint",
    "CheckpointError",
    "CheckpointManager",
    "LibreCheckpoint",
    "Run",
    "load",
    "load_module",
    "load_weights",
    "publish",
    "schema",
]
