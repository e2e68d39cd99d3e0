"""Another trainer's run: a directory of checkpoints, of which one is the last and one may be the best."""

from collections.abc import Callable
from dataclasses import dataclass

from ckptmgr.errors import DamagedError, NotFoundError, listed
from ckptmgr.interop.source import Source
from ckptmgr.log import log
from ckptmgr.storage import Store

BEST, LAST = "best.pt", "last.pt"


@dataclass
class ForeignRun:
    store: Store
    names: list[str]
    open_checkpoint: Callable[[Store], Source | None]

    def open(self, name: str) -> Source:
        if (source := self.open_checkpoint(self.store / name)) is None:
            raise DamagedError(f"{self.store / name} holds no checkpoint")
        return source

    def newest_first(self, without: str = "") -> list[Source]:
        """By their contents: Lightning's `last.ckpt` is not always the last."""
        sources, problems = [], []
        for name in sorted(self.names, key=lambda name: not name.startswith("last")):
            try:
                sources += [] if str(self.store / name) == without else [self.open(name)]
            except DamagedError as error:
                problems.append(error)
        if problems and not sources:
            raise problems[0]
        for problem in problems:
            log.warning("%s. Passing over it.", problem)
        return sorted(sources, key=_recency, reverse=True)

    def last(self) -> Source:
        """LibreYOLO writes its `last.pt` first, in place, so that it is either the newest or damaged."""
        if LAST not in self.names:
            return self.newest_first()[0]
        try:
            return self.open(LAST)
        except DamagedError as error:
            if len(self.names) == 1:
                raise
            log.warning("%s. Using the checkpoint before.", error)
        return self.newest_first(without=str(self.store / LAST))[0]

    def select(self, which: str | int) -> Source:
        if isinstance(which, int):
            sources = self.newest_first()
            if found := next((source for source in sources if source.summary.step == which), None):
                return found
            steps = listed(sorted({source.summary.step for source in sources}, reverse=True))
            raise NotFoundError(f"{self.store} has no checkpoint at step {which}. It has steps {steps}.")
        last = self.last()
        if which == "last":
            return last
        # Where no score says better, the trainer's own choice stands.
        if BEST in self.names and (not last.summary.best or last.best_lags):
            return self.open(BEST)
        return last if which == "release" and not last.summary.best else best_of(last)


def _recency(source: Source) -> tuple[int, ...]:
    """Of two files from one step, the one that is not the best may have been saved before the score was known."""
    return source.resumable, source.summary.epoch, source.summary.step, source.holds_best


def best_of(source: Source) -> Source:
    best = source.summary.best
    if best is None:
        raise NotFoundError(f"{source.location} records no best score. Choose 'last'.")
    if (holder := source.open_best()) is None:
        score = f"{source.summary.monitor} {best.value:g}, epoch {best.epoch}"
        raise NotFoundError(f"The best weights of {source.location} ({score}) are not available. Choose 'last'.")
    return holder
