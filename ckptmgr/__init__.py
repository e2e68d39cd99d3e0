"""Checkpoints for PyTorch and Lightning: never lost, resumed bit for bit, nearly free to save."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ckptmgr.errors import CheckpointError

if TYPE_CHECKING:
    from ckptmgr.interop.loading import load, load_weights
    from ckptmgr.lightning.callback import LibreCheckpoint
    from ckptmgr.lightning.loading import load_module
    from ckptmgr.manager.loop import CheckpointManager
    from ckptmgr.release import publish
    from ckptmgr.run import Checkpoint, Run
    from ckptmgr.training.ema import EMA

__version__ = "0.1.0"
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
]

# Resolved on first use, because torch and Lightning take seconds to import.
_HOMES = {
    "EMA": "training.ema",
    "Checkpoint": "run",
    "CheckpointManager": "manager.loop",
    "LibreCheckpoint": "lightning.callback",
    "Run": "run",
    "load": "interop.loading",
    "load_module": "lightning.loading",
    "load_weights": "interop.loading",
    "publish": "release",
}


def __getattr__(name: str) -> Any:
    if name == "schema":
        return import_module("ckptmgr.schema")
    if name not in _HOMES:
        raise AttributeError(f"module 'ckptmgr' has no attribute {name!r}")
    return getattr(import_module(f"ckptmgr.{_HOMES[name]}"), name)
