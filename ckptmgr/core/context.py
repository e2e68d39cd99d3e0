"""The parts of a checkpointer that last as long as it does, whatever is restored meanwhile."""

from dataclasses import dataclass

from ckptmgr.core.adapter import Adapter
from ckptmgr.core.capture import Capture
from ckptmgr.core.completion import Completion
from ckptmgr.core.extras import Extras
from ckptmgr.core.lease import RunLease
from ckptmgr.core.resume_check import ResumeCheck
from ckptmgr.core.state import TrainingState
from ckptmgr.engine.ranks import Ranks
from ckptmgr.interop.source import Tree
from ckptmgr.options import Options
from ckptmgr.training import rng
from ckptmgr.training.launchers import Launcher
from ckptmgr.training.loaders import Loaders
from ckptmgr.training.signals import StopSignals


@dataclass(kw_only=True)
class Context:
    adapter: Adapter
    options: Options
    ranks: Ranks
    state: TrainingState
    extras: Extras
    loaders: Loaders
    capture: Capture
    check: ResumeCheck
    completion: Completion
    signals: StopSignals
    launcher: Launcher
    constants: Tree
    lease: RunLease

    def tree(self) -> Tree:
        """The state to resume from. Its tensors are the live ones."""
        tree = self.state.tree() | self.constants | Tree(rng_state=rng.capture())
        tree["loop"] |= {"loaders": self.loaders.state(), "open_iterators": self.loaders.open_iterators()}
        self.extras.complete(tree)
        if self.state.loss is not None:
            tree["loss"] = float(self.state.loss)
        return self.adapter.save_state(tree)
