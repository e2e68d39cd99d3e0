"""What the script holds and never handed over (generators, counters, its split), and when to look for it."""

from collections.abc import Mapping
from typing import Any

from ckptmgr.training.data_state import DataState
from ckptmgr.training.generators import Generators
from ckptmgr.training.splits import Splits


class ScriptState:
    KEYS = ("held", "counters", "splits")
    """Its share of a state, beside that of each loader."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._loaders: list[Any] = []
        """Those that a trainer has made ahead of its loop, until it starts."""
        self.generators = Generators({**roots, "loaders": self._loaders})
        self.data_state, self.splits = DataState(), Splits()
        self._in_loop = self._has_looked_again = False
        self._snapshots = 0
        self._loaded: Mapping[str, Any] = {}

    def meet(self, loader: Any) -> None:
        if not self._in_loop:
            self._loaders.append(loader)

    def forget_loaders(self) -> None:
        self._loaders.clear()
        self.generators.forget("loaders")

    def enter_loop(self) -> None:
        """Call at the top of the loop, where all that lasts has been made and nothing has been trained."""
        if not self._in_loop:
            self._survey(final=True)
            self.generators.load(self._loaded)
            self._in_loop = True
            self._loaders.clear()

    def _survey(self, *, final: bool) -> None:
        everything = self.generators.search()
        self.splits.survey(everything, final=final)
        self.data_state.survey(everything, self.splits.put_back)

    def look_again(self) -> None:
        """Once after the first step, which may have made generators."""
        if not self._has_looked_again:
            self._has_looked_again = True
            self.generators.search()

    def rng_snapshot(self) -> dict[str, Any]:
        """What changes in the course of training."""
        self.enter_loop()
        self._snapshots += 1
        if self._snapshots > 2 and self._snapshots.bit_count() == 1:  # ever more rarely, as an epoch may be one step
            self.generators.search()
        return self._changing()

    def _changing(self) -> dict[str, Any]:
        counters = self.data_state.state()
        parts = {"held": self.generators.state(), "counters": counters and {"objects": counters}}
        return {key: state for key, state in parts.items() if state}

    def state(self) -> dict[str, Any]:
        self.look_again()
        return self._changing() | ({"splits": splits} if (splits := self.splits.state()) else {})

    def start_over(self, states: Mapping[str, Any]) -> None:
        """For a trainer, whose loop is still to come even if a loader has been iterated."""
        self._in_loop = False
        self.splits.start_over()
        self._expect(states)

    def _expect(self, states: Mapping[str, Any]) -> None:
        self.generators.expect(states.get("held", {}))
        self.splits.expect(states.get("splits", {}))

    def load(self, states: Mapping[str, Any]) -> None:
        self._expect(states)
        if not self._in_loop and (self.splits.is_expecting or "counters" in states):
            self._survey(final=False)
        self.data_state.load(states.get("counters", {}).get("objects", {}))
        self._loaded = states.get("held", {})
        self.generators.load(self._loaded)
