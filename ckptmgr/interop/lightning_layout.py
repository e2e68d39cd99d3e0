"""Lightning's checkpoint dict as a tree, and back. No tensor is copied or read."""

from importlib.metadata import version
from typing import Any

import torch

from ckptmgr.engine.lazy import materialize
from ckptmgr.engine.sanitize import sanitize
from ckptmgr.interop.source import Source, Tree
from ckptmgr.run.records import RunSummary

VERSION = "pytorch-lightning_version"
HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")
_HYPERPARAMETER_TYPES = ("hparams_type", "datamodule_hparams_type")
_AVERAGING = "averaging_state"
_SCALER_OWNER = "scaler_owner"
"""Lightning keeps a GradScaler's state under the class name of the precision plugin."""


def from_lightning(checkpoint: dict[str, Any]) -> Tree:
    rest = {key: value for key, value in checkpoint.items() if key not in _HYPERPARAMETER_TYPES}
    tree = Tree(model=rest.pop("state_dict"), lightning=rest)
    if "current_model_state" in rest and _AVERAGING in rest:
        # What remains of the averaging state marks the average as a WeightAveraging callback's.
        rest[_AVERAGING] = dict(rest[_AVERAGING])
        tree["ema_updates"] = int(materialize(rest[_AVERAGING].pop("n_averaged", 0)))
        tree["ema"], tree["model"] = tree["model"], rest.pop("current_model_state")
    if "optimizer_states" in rest:
        tree["optimizer"] = rest.pop("optimizer_states")
    if "lr_schedulers" in rest:
        tree["scheduler"] = rest.pop("lr_schedulers")
    if owner := next((key for key, value in rest.items() if _is_scaler(key, value)), None):
        tree["scaler"], rest[_SCALER_OWNER] = rest.pop(owner), owner
    rest |= {key: sanitize(rest[key]) for key in HYPERPARAMETERS if key in rest}
    return tree


def _is_scaler(key: object, value: object) -> bool:
    named = "Precision" in str(key) or key == "native_amp_scaling_state"  # a module may save a scaler of its own
    return named and isinstance(value, dict) and "_growth_tracker" in value


def to_lightning(source: Source, *, for_inference: bool = False, averaging: bool | None = None) -> dict[str, Any]:
    """For training, `state_dict` holds the live weights; for inference, those that were scored.

    `averaging` says whether a WeightAveraging callback will read the result, and so find the average in `state_dict`.
    By default it is true if one wrote the source.
    """
    tree = source.tree
    checkpoint = dict(tree.get("lightning") or _progress(source.summary))
    scaler_owner, averaging_state = checkpoint.pop(_SCALER_OWNER, "MixedPrecision"), checkpoint.pop(_AVERAGING, None)
    if for_inference:
        return {**checkpoint, "state_dict": dict(source.scored_weights())}
    checkpoint["state_dict"] = dict(tree["model"])
    if "ema" in tree and (averaging_state is not None if averaging is None else averaging):
        checkpoint["current_model_state"], checkpoint["state_dict"] = checkpoint["state_dict"], dict(tree["ema"])
        checkpoint[_AVERAGING] = {**(averaging_state or {}), "n_averaged": torch.tensor(tree.get("ema_updates", 0))}
    if source.resumable:
        checkpoint["optimizer_states"] = list(tree.get("optimizer", []))
        checkpoint["lr_schedulers"] = list(tree.get("scheduler", []))
    if tree.get("scaler"):
        checkpoint[scaler_owner] = tree["scaler"]
    return checkpoint


def _progress(summary: RunSummary) -> dict[str, Any]:
    """The counters of a trainer that has just finished an epoch, for a state that Lightning did not write."""

    def counted(total: int, current: int, *stages: str) -> dict[str, Any]:
        names = ("ready", *stages, "completed")
        return {"total": dict.fromkeys(names, total), "current": dict.fromkeys(names, current)}

    epochs, steps = summary.epoch + 1, summary.step
    optimizer = {"step": counted(steps, 0), "zero_grad": counted(steps, 0, "started")}
    fit_loop = {
        "state_dict": {},
        "epoch_progress": counted(epochs, epochs, "started", "processed"),
        "epoch_loop.state_dict": {"_batches_that_stepped": steps},
        "epoch_loop.batch_progress": {**counted(steps, 0, "started", "processed"), "is_last_batch": False},
        "epoch_loop.automatic_optimization.optim_progress": {"optimizer": optimizer},
        "epoch_loop.manual_optimization.optim_step_progress": counted(steps, 0),
    }
    loops = {"fit_loop": fit_loop, "validate_loop": {}, "test_loop": {}, "predict_loop": {}}
    # Without `callbacks`, Lightning would not show the checkpoint to any callback.
    return {"epoch": epochs, "global_step": steps, VERSION: version("lightning"), "loops": loops, "callbacks": {}}
