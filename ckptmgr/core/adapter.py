"""What the core asks of an adapter."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from ckptmgr.interop.source import Source, Tree


class Counters(NamedTuple):
    """How far a loop has come. When any of these moves, there is something to save."""

    step: int = 0
    epoch: int = -1
    """The last one that has ended, counted from 0."""
    batches: int = 0
    """Any count that grows with each batch. It is not stored."""

    def reaches(self, epochs: int | None, steps: int | None) -> bool:
        """Whether training of this length is over."""
        return (epochs is not None and self.epoch + 1 >= epochs) or (steps is not None and self.step >= steps)


class LoadHooks:
    """For a framework that has a say in how weights are loaded. The defaults read them straight into the model."""

    keys: Collection[str] = ()
    """The further keys of a stored tree that `rewrite` and `after_load` need."""
    rewrites = False
    """Whether the weights are read into copies and go through `rewrite`."""
    strict = True
    """Whether `rewrite` must give every weight."""
    keeps_average = False
    """Whether the framework keeps an average itself, so that `after_load` needs the stored one."""

    def before_load(self, names: Collection[str]) -> bool:
        """Give the model the form that weights of these names need. Return whether it has changed."""
        return False

    def rewrite(self, source: Source) -> Mapping[str, Any]:
        """The weights to load."""
        return source.tree["model"]

    def after_load(self, source: Source) -> None:
        """The weights are in place. Changes to the tree's `optimizer` and `scheduler` are still taken."""


class Adapter(LoadHooks, ABC):
    """A training loop, as the core sees it. Three methods are required."""

    @abstractmethod
    def counters(self) -> Counters:
        """Where the loop is now."""

    @abstractmethod
    def save_state(self, tree: Tree) -> Tree:
        """Add the loop's position to `tree["loop"]`, under a key of its own, and return the tree."""

    @abstractmethod
    def load_state(self, loop: dict[str, Any], at: Counters) -> None:
        """Take up the stored counters and `tree["loop"]`, which is empty if another tool wrote the checkpoint."""

    def can_resume(self, loop: Mapping[str, Any]) -> bool:
        """False if this `tree["loop"]` is of a kind of loop that this one cannot continue exactly."""
        return True

    def group_counts(self, loop: Mapping[str, Any]) -> Sequence[int]:
        """How many parameter groups each optimizer had where the replay starts, if the script adds the rest again."""
        return ()

    def on_exit(self) -> None:
        """The process is ending, and the checkpointer has not been closed."""

    def on_close(self) -> None:
        """The checkpointer is closing."""
