"""Stored weights into a model, by way of a framework's `LoadHooks`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from ckptmgr.core.adapter import LoadHooks
from ckptmgr.core.state import TrainingState
from ckptmgr.engine.lazy import ReadBatch
from ckptmgr.interop.source import Source, Tree
from ckptmgr.training.ema import EMA


def check_weights(state: TrainingState, hooks: LoadHooks, source: Source, *, weights_only: bool = False) -> Tree:
    if hooks.before_load(source.tree["model"].keys()):
        state.weights.look_again()
    stored = state.aligned(source, weights_only=weights_only)
    if not hooks.rewrites:
        state.check(stored, source.location)
    return stored


def request_weights(state: TrainingState, hooks: LoadHooks, source: Source, stored: Tree, reads: ReadBatch) -> Tree:
    own: Any = {key: reads.tree(source.tree.get(key, {})) for key in hooks.keys}
    tree: Tree = own | (
        Tree(model=reads.tree(stored["model"], state.weights.live()))
        if hooks.rewrites
        else state.request_weights(stored, reads)
    )
    if "ema" in stored and (hooks.keeps_average or (state.ema and hooks.rewrites)):
        tree |= Tree(ema=reads.tree(stored["ema"], state.weights.live()), ema_updates=stored.get("ema_updates", 0))
    return tree


def finish_weights(state: TrainingState, hooks: LoadHooks, source: Source, stored: Tree) -> None:
    """`source` holds what has been read."""
    if hooks.rewrites:
        weights = hooks.rewrite(source)
        state.weights.look_again()
        _load_rewritten(state, source, state.weights.rename(weights), strict=hooks.strict)
    else:
        state.finish_weights(stored, source.tree)


def _load_rewritten(state: TrainingState, source: Source, weights: Mapping[str, Any], *, strict: bool) -> None:
    """The average follows each key that the hook has renamed."""
    tree, live = source.tree, state.weights.live()
    weights = dict(weights) if strict else {name: weights.get(name, value) for name, value in live.items()}
    state.weights.load(weights, source.location)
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


def load_model(model: nn.Module, source: Source, hooks: LoadHooks) -> None:
    """Load the weights that `source` would release, for a test or a prediction. It needs no run."""
    state, reads = TrainingState(model), ReadBatch()
    stored = check_weights(state, hooks, source, weights_only=True)
    read = replace(source, tree=request_weights(state, hooks, source, stored, reads))
    reads.read()
    finish_weights(state, hooks, read, stored)
    hooks.after_load(read)


def weights_for(model: nn.Module, source: Source, *, check: bool) -> dict[str, Any]:
    """The weights of `source` under the names of `model.state_dict()`. If `check`, they must fit."""
    state = TrainingState(model)
    weights = state.aligned(source)["model"]
    if check:
        state.weights.check(weights, source.location)
    return state.weights.wrapped(weights)
