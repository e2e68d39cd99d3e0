"""A source into a LightningModule, through its `on_load_checkpoint` and the callbacks'."""

from collections.abc import Collection, Mapping
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.plugins import DoublePrecision, HalfPrecision
from torch import nn

from ckptmgr.adapters.lightning import pruned
from ckptmgr.adapters.lightning.private import Internals
from ckptmgr.core import LoadHooks, load_model
from ckptmgr.engine.weights import Weights, plain_name
from ckptmgr.errors import OptionError, listed
from ckptmgr.interop.lightning_layout import to_lightning
from ckptmgr.interop.source import Source
from ckptmgr.release.huggingface import is_pretrained

_AVERAGED = ("state_dict", "current_model_state")


def network_prefix(module: LightningModule, network: nn.Module | str | None, *, has_schema: bool) -> str:
    """The prefix of the weights to release."""
    holders = {name: child for name, child in module.named_children() if next(child.parameters(), None) is not None}
    if network is None:
        if not (has_schema or any(map(is_pretrained, holders.values()))) or not holders:
            return ""
        if len(holders) > 1 or next(module.parameters(recurse=False), None) is not None:
            raise OptionError(
                f"Which part of the module is the network to release: {listed(holders)}? "
                f"Give network={next(iter(holders))!r}, say, or network='' for the whole module."
            )
        return f"{next(iter(holders))}."
    for name, child in module.named_modules():
        if child is network or name == network:
            return f"{plain_name(module, name)}." if name else ""
    shown = repr(network) if isinstance(network, str) else type(network).__name__
    raise OptionError(f"network must be a part of the module, such as {listed(holders)}, and {shown} is not.")


def has_averaging(trainer: Any) -> bool:
    return any(isinstance(callback, WeightAveraging) for callback in trainer.callbacks)


def convert_precision(trainer: Any) -> None:
    """Lightning converts the module after the restore, when fp64 weights would have passed through fp32."""
    if isinstance(trainer.precision_plugin, DoublePrecision | HalfPrecision):
        trainer.precision_plugin.convert_module(trainer.lightning_module)


class ModuleHooks(LoadHooks):
    keys = ("lightning",)

    def __init__(self, trainer: Any, internals: Internals) -> None:
        self._trainer, self._internals, module = trainer, internals, trainer.lightning_module
        self.weights, self.strict, self.keeps_average = Weights(module), module.strict_loading, has_averaging(trainer)
        self.rewrites = type(module).on_load_checkpoint is not LightningModule.on_load_checkpoint or not self.strict
        self._checkpoint: dict[str, Any] = {}
        """Lightning's dict, which each hook may change for those after it."""

    def before_load(self, names: Collection[str]) -> bool:
        if is_pruned := self._trainer.state.fn == "fit" and bool(pruned.masked(names)):
            pruned.add_masks(self._trainer, self.weights.live(), names)
        return is_pruned

    def rewrite(self, source: Source) -> Mapping[str, Any]:
        self._internals.show_to_module(self._as_checkpoint(source))
        weights: Mapping[str, Any] = self._checkpoint["state_dict"]
        return weights

    def _as_checkpoint(self, source: Source) -> dict[str, Any]:
        self._checkpoint = to_lightning(source, averaging=False)
        self._checkpoint["state_dict"] = self.weights.wrapped(source.tree["model"])
        return self._checkpoint

    def after_load(self, source: Source) -> None:
        checkpoint = self._checkpoint if self.rewrites else self._as_checkpoint(source)
        if "ema" in source.tree and self.keeps_average:
            averaged = to_lightning(source, averaging=True)
            checkpoint |= {key: self.weights.wrapped(averaged[key]) for key in _AVERAGED}
            checkpoint["averaging_state"] = averaged["averaging_state"]
        checkpoint.setdefault("callbacks", {})
        self._internals.restore_callbacks(checkpoint)


def load_for_inference(trainer: Any, internals: Internals, source: Source) -> None:
    convert_precision(trainer)
    load_model(trainer.lightning_module, source, ModuleHooks(trainer, internals))
    internals.set_path(source.location)
