"""Which checkpoints to keep, as a pure function of their manifests."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ckptmgr.run.records import Manifest, Mode, Order, Reason


def improves(value: float, on: float | None, mode: Mode) -> bool:
    """A tie does not improve, and neither does NaN or an infinity."""
    return math.isfinite(value) and (on is None or (value > on if mode == "max" else value < on))


@dataclass(frozen=True)
class Keep:
    last: int = 2
    best: int = 1
    every_steps: int | None = None

    def reasons(self, manifests: Sequence[Manifest]) -> dict[Order, list[str]]:
        """Why each checkpoint is kept. `manifests` are oldest first and not set aside. One with no entry may go."""
        if not manifests:
            return {}
        newest = manifests[-1]
        finite = [manifest for manifest in manifests if not manifest.diverged]
        diverged = [manifest for manifest in manifests if manifest.diverged]
        best = [manifest for manifest in finite if newest.best and manifest.order == newest.best.order]
        last = finite[-max(self.last, 1) :]
        exact = [manifest for manifest in finite if manifest.reason != Reason.WITHIN_A_STEP][-1:]
        rules = {
            "last": last + [item for item in exact if item not in last],
            "best": best,
            f"top {self.best}": [item for item in ranked(finite, newest)[: self.best] if item not in best],
            "milestone": _milestones(finite, self.every_steps) if self.every_steps else [],
            "diverged": diverged[:1] + diverged[1:][-1:],
        }
        reasons = defaultdict(list)
        for reason, kept in rules.items():
            for manifest in kept:
                reasons[manifest.order].append(reason)
        return dict(reasons)


def _milestones(manifests: Sequence[Manifest], every: int) -> list[Manifest]:
    """For each multiple, the first step at or past it, since the count may jump over one."""
    found: dict[int, Manifest] = {}
    for item in manifests:
        if (item.step >= every or not item.step) and item.step <= found.get(item.step // every, item).step:
            found[item.step // every] = item
    return list(found.values())


def ranked(manifests: Sequence[Manifest], newest: Manifest) -> list[Manifest]:
    """Best first, by the run's present monitor. The earlier wins a tie, and each step counts once."""
    sign = -1 if newest.mode == "max" else 1
    scores = [(sign * float(item.metrics.get(newest.monitor or "", "nan")), item) for item in manifests]
    by_step: dict[int, Manifest] = {}
    for _, manifest in sorted((pair for pair in scores if math.isfinite(pair[0])), key=lambda pair: pair[0]):
        by_step.setdefault(manifest.step, manifest)
    return list(by_step.values())
