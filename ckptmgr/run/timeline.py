"""A run's history in order: the scores that led to its present state, abandoned branches, and its restarts."""

from collections import defaultdict
from dataclasses import dataclass

from ckptmgr.run.history import ending, read_history, read_starts
from ckptmgr.run.listing import Listing, counts
from ckptmgr.run.records import Event, Manifest, Number, Start
from ckptmgr.storage import reporting

Series = dict[int, float]
"""A metric's value at each step, in order."""


@dataclass(frozen=True)
class Timeline:
    listing: Listing
    events: list[Event]
    starts: list[Start]
    """Oldest first."""

    @classmethod
    def read(cls, listing: Listing) -> Timeline:
        with reporting(f"read the history of {listing.store}"):
            return cls(listing, read_history(listing.store), list(read_starts(listing.store))[::-1])

    @property
    def monitor(self) -> str | None:
        checkpoints = self.listing.current or self.listing.checkpoints
        return checkpoints[-1].manifest.monitor if checkpoints else None

    @property
    def metrics(self) -> list[str]:
        """Every name that was reported."""
        return list(dict.fromkeys(name for _, _, metrics in self._reports() for name in metrics))

    @property
    def saves(self) -> list[Event]:
        return [event for event in self.events if event.kind == "save"]

    @property
    def ending(self) -> Event | None:
        return ending(self.listing.start, self.events)

    def scores(self, metric: str) -> tuple[Series, list[Series]]:
        """The values that led to the run's present state, and each branch that a rollback or a kill left behind."""
        reach = self._reach()
        line: Series = {}
        branches: dict[int, Series] = defaultdict(dict)
        for generation, step, metrics in sorted(self._reports(), key=lambda report: (report[1], report[0])):
            if metric in metrics:
                (line if step <= reach.get(generation, -1) else branches[generation])[step] = float(metrics[metric])
        return line, list(branches.values())

    def restarts(self) -> list[tuple[Start, bool]]:
        """Each start but the first, and whether it was a rollback, which left committed checkpoints behind."""
        committed = {event.order for event in self.saves} | {item.order for item in self.listing.checkpoints}
        newest = dict(sorted(committed))  # the last attempt of each generation
        found = []
        for before, start in zip(self.starts, self.starts[1:], strict=False):
            reached = {**before.lineage, **{g: newest[g] for g in [before.generation] if g in newest}}
            found.append((start, not all(counts(order, start.generation, start.lineage) for order in reached.items())))
        return found

    def _reports(self) -> list[tuple[int, int, dict[str, Number]]]:
        records: list[Event | Manifest] = [*self.events, *(item.manifest for item in self.listing.checkpoints)]
        return [(record.order[0], record.step, record.metrics) for record in records]

    def _reach(self) -> dict[int, float]:
        """For each generation of the present line, the step at which the next one took over."""
        began = {start.generation: start.step for start in self.starts}
        line = [*newest.lineage, newest.order[0]] if (newest := self.listing.newest) else []
        if start := self.listing.start:
            line += [*start.lineage, start.generation]
        line = sorted(set(line))
        ends = [began.get(generation, float("inf")) for generation in line[1:]]
        return dict(zip(line, [*ends, float("inf")], strict=False))
