"""A source into a LightningModule, through its `on_load_checkpoint` and the callbacks'."""

from dataclasses import replace
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.plugins import DoublePrecision, HalfPrecision
from torch import nn

from ckptmgr.adapters.lightning.private import Internals
from ckptmgr.core.state import TrainingState
from ckptmgr.engine.lazy import ReadBatch
from ckptmgr.engine.weights import plain_name
from ckptmgr.errors import OptionError, listed
from ckptmgr.interop.lightning_layout import to_lightning
from ckptmgr.interop.source import Source, Tree
from ckptmgr.release.huggingface import is_pretrained
from ckptmgr.training.ema import EMA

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


def adapts_checkpoints(module: LightningModule) -> bool:
    """Whether the module may change the stored weights, or itself, before they are loaded."""
    return type(module).on_load_checkpoint is not LightningModule.on_load_checkpoint or not module.strict_loading


def read_module(
    trainer: Any, internals: Internals, state: TrainingState, source: Source, stored: Tree, reads: ReadBatch, rest: Tree
) -> tuple[dict[str, Any], Tree]:
    """Load the weights, along with the `rest` that `reads` is to read. Returns Lightning's checkpoint and the tree."""
    module, where = trainer.lightning_module, source.location
    tree = rest | Tree(lightning=reads.tree(source.tree.get("lightning", {})))
    in_place = not adapts_checkpoints(module)
    if in_place:
        tree |= state.request_weights(stored, reads)
    else:
        tree["model"] = reads.tree(stored["model"], state.weights.live())
    if "ema" in stored and (has_averaging(trainer) or (state.ema and not in_place)):
        tree |= Tree(ema=reads.tree(stored["ema"], state.weights.live()), ema_updates=stored.get("ema_updates", 0))
    reads.read()

    checkpoint = to_lightning(replace(source, tree=tree), averaging=False)
    checkpoint["state_dict"] = state.weights.wrapped(tree["model"])
    if in_place:
        state.finish_weights(stored, tree)
    else:
        internals.show_to_module(checkpoint)
        state.weights.look_again()
        _load_adapted(state, tree, state.weights.rename(checkpoint["state_dict"]), where, strict=module.strict_loading)
    if "ema" in tree and has_averaging(trainer):
        averaged = to_lightning(replace(source, tree=tree), averaging=True)
        checkpoint |= {key: state.weights.wrapped(averaged[key]) for key in _AVERAGED}
        checkpoint["averaging_state"] = averaged["averaging_state"]
    return checkpoint, tree


def _load_adapted(state: TrainingState, tree: Tree, weights: dict[str, Any], where: str, *, strict: bool) -> None:
    """The average follows each key that the hook has renamed."""
    live = state.weights.live()
    if not strict:
        weights = {name: weights.get(name, value) for name, value in live.items()}
    state.weights.load(weights, where)
    if "ema" in tree:
        old_names = {id(value): name for name, value in tree["model"].items()}
        stored_as = {name: old_names.get(id(value), name) for name, value in weights.items()}
        average = {name: tree["ema"][old] for name, old in stored_as.items() if old in tree["ema"]}
        tree["ema"] = average if strict else weights | average
    if not tree["model"].keys() <= weights.keys():
        tree["parameter_names"] = []  # they are the old ones, so the moments are matched by position
    tree["model"] = weights
    if isinstance(state.ema, EMA):
        state.ema.reset()
        if "ema" in tree:
            state.ema.load_state_dict(tree)


def load_for_inference(trainer: Any, internals: Internals, source: Source) -> None:
    convert_precision(trainer)
    state = TrainingState(trainer.lightning_module)
    stored = state.aligned(source, weights_only=True)
    if not adapts_checkpoints(trainer.lightning_module):
        state.weights.check(stored["model"], source.location)
    checkpoint, _ = read_module(trainer, internals, state, source, stored, ReadBatch(), Tree())
    checkpoint.setdefault("callbacks", {})
    internals.restore_callbacks(checkpoint)
    internals.set_path(source.location)
