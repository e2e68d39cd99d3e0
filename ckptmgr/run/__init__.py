"""Runs and checkpoints as they lie in a store. Nothing here imports torch."""

from ckptmgr.run.checkpoint import Checkpoint
from ckptmgr.run.listing import Listing, Run

__all__ = ["Checkpoint", "Listing", "Run"]
