"""A trainer that owns its loop, as an adapter on `ckptmgr.core`. Subclass it, and implement `loss`.

python examples/trainer.py runs/trainer
"""

import sys
from abc import abstractmethod
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ckptmgr import EMA
from ckptmgr.core import Adapter, Checkpointer, Counters, Optimizers, Options


@dataclass(eq=False)
class Trainer(Adapter):
    """Make one for each `fit`. On several ranks, wrap or shard the model first, and use a `DistributedSampler`."""

    model: nn.Module
    optimizer: torch.optim.Optimizer
    scheduler: torch.optim.lr_scheduler.LRScheduler | None = None
    ema: EMA | None = None
    scaler: torch.amp.GradScaler = field(default_factory=lambda: torch.amp.GradScaler(enabled=False))
    extra: dict[str, Any] = field(default_factory=dict)  # further objects to save
    accumulate: int = 1  # batches in a step
    max_batches: int = sys.maxsize  # in an epoch

    def __post_init__(self) -> None:
        self.step = self.epoch = self.seen = 0  # the steps, epochs and batches that have ended
        self.within_epoch, self.position, self.tracked = False, None, None

    @abstractmethod
    def loss(self, batch: Any) -> torch.Tensor: ...

    def score(self, batch: Any) -> dict[str, float]:
        return {"val_loss": self.loss(batch).item()}

    def on_epoch_start(self) -> None:
        """A resume within the epoch skips this, so keep what it sets in `extra` or `core.user_state`."""

    def on_step_end(self) -> None:
        if self.scheduler:
            self.scheduler.step()

    def on_epoch_end(self, scores: dict[str, float]) -> None:
        """Step a scheduler that counts epochs here, and not in `on_step_end`."""

    def counters(self) -> Counters:
        return Counters(self.step, self.epoch - 1, self.seen)

    def save_state(self, tree: dict[str, Any]) -> dict[str, Any]:
        tree["loop"]["trainer"] = self.tracked.position() if self.within_epoch else None
        return tree

    def can_resume(self, loop: dict[str, Any]) -> bool:
        return "trainer" in loop

    def load_state(self, loop: dict[str, Any], at: Counters) -> None:
        self.step, self.epoch, self.position = at.step, at.epoch + 1, loop.get("trainer")
        self.within_epoch = self.position is not None

    def on_close(self) -> None:
        if self.tracked is not None:  # left to the garbage collector, each worker would take five seconds to end
            self.tracked.release()
            self.tracked = None

    def fit(self, run: str, train: Iterable, val: Iterable, epochs: int, publish: bool = True, **options: Any) -> None:
        """Train until the run has had `epochs` epochs. The `options` are ckptmgr's."""
        core = self.core = Checkpointer(run, self, self.model, Options.of(options), ema=self.ema, extra=self.extra)
        try:
            core.bind(Optimizers(self.optimizer, self.scheduler, self.scaler))
            core.set_length(epochs)
            core.load()
            core.check_trial({"train": train})
            core.note_data({"train": train})
            core.start()
            self.tracked = core.track(train)
            if self.within_epoch:
                self.set_epoch(train)
                self.tracked.resume(self.position)
            core.arrive()
            while self.epoch < epochs:
                self.train_epoch(train)
                core.stop_if_signalled()
                with self.ema.applied() if self.ema else nullcontext():
                    core.report(scores := self.validate(val))
                self.on_epoch_end(scores)
                self.epoch, self.within_epoch = self.epoch + 1, False
                core.epoch_end(final=self.epoch == epochs)
            core.require_monitor(final=True)
            core.finish()
            if publish:
                core.publish()
        except BaseException:
            core.close(failed=True)
            raise
        core.close()

    def set_epoch(self, loader: Iterable) -> None:
        if hasattr(sampler := getattr(loader, "sampler", None), "set_epoch"):
            sampler.set_epoch(self.epoch)

    def train_epoch(self, loader: Iterable) -> None:
        tracked = self.tracked
        if not self.within_epoch:
            self.model.train()
            self.set_epoch(loader)
            self.on_epoch_start()
            iter(tracked)
            self.within_epoch = True
        for batch in islice(tracked.remaining(), max(self.max_batches - tracked.batches, 0)):
            is_last = tracked.batches in (tracked.total, self.max_batches)
            steps = is_last or tracked.batches % self.accumulate == 0
            self.core.note_loss(self.train_batch(batch, steps))
            if steps:
                self.core.step_end(last_of_epoch=is_last)
        tracked.finish()

    def train_batch(self, batch: Any, steps: bool) -> torch.Tensor:
        with nullcontext() if steps else getattr(self.model, "no_sync", nullcontext)():
            loss = self.loss(batch)
            self.scaler.scale(loss / self.accumulate).backward()
        self.seen += 1
        if steps:
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.zero_grad()
            if self.ema:
                self.ema.update()
            self.step += 1
            self.on_step_end()
        return loss.detach()

    @torch.no_grad()
    def validate(self, loader: Iterable) -> dict[str, float]:
        """The mean of each score over the batches of all ranks."""
        self.model.eval()
        rows = [self.score(batch) for batch in loader]
        if dist.is_initialized():
            dist.all_gather_object(ranks := [[]] * dist.get_world_size(), rows)
            rows = [row for rank in ranks for row in rank]
        return {name: sum(row[name] for row in rows) / len(rows) for name in rows[0]}


if __name__ == "__main__":

    class Regression(Trainer):
        def loss(self, batch: Any) -> torch.Tensor:
            return nn.functional.mse_loss(self.model(batch[0]), batch[1])

    torch.manual_seed(0)
    model = nn.Linear(4, 1)
    train, val = (DataLoader(TensorDataset(x, x.sum(1, True)), 16, shuffle=True) for x in torch.randn(2, 128, 4))
    Regression(model, torch.optim.SGD(model.parameters(), 0.1)).fit(sys.argv[1], train, val, epochs=5)
