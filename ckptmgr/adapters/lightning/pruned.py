"""`ModelPruning`, which leaves its masks out of a checkpoint, so that pruned weights would grow back after a resume."""

from collections.abc import Collection
from typing import Any

from lightning.pytorch.callbacks import ModelPruning
from torch import nn
from torch.nn.utils import prune


def is_pruning(trainer: Any) -> bool:
    return any(isinstance(callback, ModelPruning) for callback in trainer.callbacks)


def masked(names: Collection[str]) -> list[str]:
    """The weights that torch's pruning has split into an original and a mask."""
    stems = (name.removesuffix("_mask") for name in names if name.endswith("_mask"))
    return [stem for stem in stems if f"{stem}_orig" in names]


def add_masks(trainer: Any, live: Collection[str], stored: Collection[str]) -> None:
    """Give the module the form that it had, for the stored masks to be read into."""
    for stem in filter(live.__contains__, masked(stored)):
        owner, _, name = stem.rpartition(".")
        prune.identity(trainer.lightning_module.get_submodule(owner), name)
    # On the CPU, a reset to the lottery ticket leaves the weights sharing its memory, so later resets change nothing.
    for callback in trainer.callbacks if trainer.strategy.root_device.type == "cpu" else ():
        resets = isinstance(callback, ModelPruning) and callback._use_lottery_ticket_hypothesis is True
        if resets and not callback._resample_parameters:
            callback.apply_lottery_ticket_hypothesis()


def apply_masks(module: nn.Module) -> None:
    """Otherwise only the next forward pass would."""
    for member in module.modules():
        for hook in member._forward_pre_hooks.values():
            if isinstance(hook, prune.BasePruningMethod):
                hook(member, ())
