"""The parts of a checkpointer that last as long as it does, whatever is restored meanwhile."""

from ckptmgr.core.adapter import Adapter
from ckptmgr.core.capture import Capture
from ckptmgr.core.completion import Completion
from ckptmgr.core.extras import Extras
from ckptmgr.core.lease import RunLease
from ckptmgr.core.resume_check import ResumeCheck
from ckptmgr.core.spec import Target
from ckptmgr.engine.ranks import Ranks
from ckptmgr.engine.sanitize import sanitize
from ckptmgr.engine.weights import unwrapped
from ckptmgr.interop.source import Tree
from ckptmgr.options import Options
from ckptmgr.schema import checked_metadata
from ckptmgr.training import rng
from ckptmgr.training.launchers import Launcher
from ckptmgr.training.loaders import Loaders
from ckptmgr.training.signals import StopSignals


class Context:
    def __init__(
        self,
        target: Target,
        adapter: Adapter,
        options: Options,
        extras: Extras,
        loaders: Loaders | None,
        requeue_on: int | None,
    ) -> None:
        self.adapter, self.options, self.extras, self.state = adapter, options, extras, extras.state
        self._constants = Tree(metadata=checked_metadata(options.metadata), config=sanitize(options.config))
        self.loaders = loaders or Loaders(model=unwrapped(self.state.model), extra=self.state.extra)
        self.loaders.script.splits.allow_changes = options.allowed is True or "data" in (options.allowed or ())
        # A rank that is retrying a write may keep the others waiting for its longest pause, and for the write itself.
        self.ranks = ranks = Ranks(write_timeout=options.retry_minutes * 60 + 180)
        self.signals, self.launcher = StopSignals(requeue_on), Launcher(target.launch.command, speaks=not ranks.rank)
        self.capture = Capture(self.state, options, ranks.training)
        try:
            self.check = ResumeCheck(target, self.state.model, options, ranks.training)
            self.lease = RunLease(target, options, ranks.training)
        except BaseException:
            ranks.close()
            raise
        self.completion = Completion(self.check)

    def tree(self) -> Tree:
        """The state to resume from. Its tensors are the live ones."""
        tree = self.state.tree() | self._constants | Tree(rng_state=rng.capture())
        tree["loop"] |= {"loaders": self.loaders.state(), "open_iterators": self.loaders.open_iterators()}
        self.extras.complete(tree)
        if self.state.loss is not None:
            tree["loss"] = float(self.state.loss)
        return self.adapter.save_state(tree)
