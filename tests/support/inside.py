"""The only way by which tests reach past the public surface of an adapter."""

from ckptmgr import CheckpointManager
from ckptmgr.core import Adapter


def core_of(adapter):
    """A callback has one only during a fit."""
    if isinstance(adapter, Adapter):  # the example's trainer
        return adapter.core
    return adapter._core if isinstance(adapter, CheckpointManager) else adapter._fit.core


def saver_of(adapter):
    return core_of(adapter)._saves.saver


def ema_of(adapter):
    return core_of(adapter)._context.state.ema


def lease_of(adapter):
    return core_of(adapter)._context.lease
