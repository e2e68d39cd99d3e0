"""What every reader returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypedDict

from ckptmgr.run import Checkpoint
from ckptmgr.run.records import RunSummary


class Tree(TypedDict, total=False):
    """A training state, as a checkpoint stores it. Only `model` is always there. Any tensor may be lazy.

    Reading checks these types, so they must admit whatever a user's objects can have saved.
    """

    model: dict[str, Any]
    """The live weights, under plain names."""
    ema: dict[str, Any]
    ema_updates: int
    scored: dict[str, Any]
    """The weights to release, if they are neither of those."""
    optimizer: list[dict[str, Any]]
    """The state dict of each optimizer, as torch lays it out."""
    parameter_names: list[list[str]]
    """For each optimizer, the name of the parameter at each position. Without it they are matched by position."""
    scheduler: list[Any]
    scaler: Any
    config: Any
    loss: float
    metadata: dict[str, Any]
    """What a release carries: the schema v1.0 keys but `model`, and the user's own."""
    rng_state: dict[str, Any]
    """In LibreYOLO's layout, with `python` added."""
    extra: dict[Any, Any]
    state: dict[Any, Any]
    network: str
    """The prefix, such as `"net."`, of the weights to release."""
    files: dict[str, str]
    """Text files that go beside a directory release, such as a Hugging Face model's `config.json`."""
    lightning: dict[Any, Any]
    """A Lightning checkpoint, less its weights, optimizers and schedulers."""
    settings: dict[str, str]
    """What must not change unnoticed on resume."""
    loop: dict[str, Any]
    """What an exact resume needs beyond the rest: the data position, pending gradients and running metrics."""
    carried: dict[Any, Any]
    """Keys of a foreign file that mean nothing here. `load` and `convert` hand them on; a release does not."""


@dataclass
class Source:
    location: str
    """For messages, so without credentials."""
    kind: str
    """What it is, in a few words."""
    tree: Tree
    summary: RunSummary = field(default_factory=RunSummary)
    resumable: bool = False
    checkpoint: Checkpoint | None = None
    """Set for our own format."""
    open_best: Callable[[], Source | None] = lambda: None
    """The source that holds the weights of `summary.best`: this one, one beside it, or none."""
    widen: Callable[[], None] = lambda: None
    """If `tree` is one rank's, adds to it what only the other ranks held."""
    remarks: list[str] = field(default_factory=list)
    """Sentences about what a foreign file lacks, which are said once, in one warning."""
    schema_errors: list[str] = field(default_factory=list)
    """Of a LibreYOLO file as it is stored, before a reader has mended its metadata."""
    best_lags: bool = False
    """Before 1.2, LibreYOLO wrote down its best before it had compared the epoch's own score."""

    @property
    def holds_best(self) -> bool:
        """Whether these very weights have the best score."""
        summary = self.summary
        return summary.best is not None and summary.metrics.get(summary.monitor or "") == summary.best.value

    def scored_weights(self) -> dict[str, Any]:
        """The set that was scored, or else the average."""
        if "scored" in self.tree:
            return self.tree["scored"]
        return self.tree["ema"] if "ema" in self.tree and self.summary.weights == "ema" else self.tree["model"]

    def released_weights(self) -> dict[str, Any]:
        return self.in_network(self.scored_weights())

    def in_network(self, weights: dict[str, Any]) -> dict[str, Any]:
        prefix = self.tree.get("network", "")
        return {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}

    def flat(self) -> dict[str, Any]:
        """The flat dict that `load` returns, with LibreYOLO's meanings."""
        tree, summary, best = self.tree, self.summary, self.summary.best
        live = self.in_network(tree["model"])
        flat = {**tree.get("carried", {}), **tree.get("metadata", {}), "model": live}
        if self.resumable:
            flat |= {
                "epoch": summary.epoch,
                "global_step": summary.step,
                "optimizer": _one_or_many(tree.get("optimizer", [])),
                "scheduler": _one_or_many(tree.get("scheduler", [])),
                "scaler": tree.get("scaler"),
                "config": tree.get("config"),
                "loss": tree.get("loss"),
                "best_metric_key": summary.monitor,
                "best_metric_value": best.value if best else None,
                "best_metric_mode": summary.mode,
                "best_epoch": best.epoch if best else 0,
                "is_ema_weights": "ema" in tree,
                "rng_state": tree.get("rng_state"),
                "extra": tree.get("extra", {}),
                "state": tree.get("state", {}),
            }
        if "ema" in tree:
            average = self.in_network(tree["ema"])
            flat |= {"model": average, "ema": average, "train_model": live, "ema_updates": tree.get("ema_updates", 0)}
        if "scored" in tree:
            flat |= {"model": self.released_weights(), "train_model": live, "is_ema_weights": False}
        return flat


def _one_or_many(states: list[dict[str, Any]]) -> Any:
    return states if len(states) > 1 else states[0] if states else None
