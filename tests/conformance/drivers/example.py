"""The `Trainer` of examples/trainer.py."""

import sys
from contextlib import nullcontext
from itertools import islice

import torch
from support.parallel import whole
lazy from torchmetrics import MeanMetric

from ckptmgr import EMA
from examples.trainer import Trainer

CANNOT = {"no close", "no directory"}
SLOW = True


class JobTrainer(Trainer):
    def __init__(self, job, model):
        self.job, self.scenario = job, (scenario := job.scenario)
        self.mean_loss = MeanMetric(sync_on_compute=False) if scenario.thorough else None
        super().__init__(
            model,
            job.make_optimizer(),
            job.make_scheduler(),
            ema=EMA(model, **scenario.ema) if scenario.ema else None,
            scaler=job.make_scaler(),
            extra={"loss": self.mean_loss} if scenario.thorough else {},
            accumulate=scenario.accumulate,
            max_batches=scenario.batch_limit or sys.maxsize,
        )

    @property
    def state(self):
        return self.core.user_state

    @property
    def index(self):
        return self.tracked.batches - 1

    def on_epoch_start(self):
        if self.scenario.thorough:
            self.mean_loss.reset()
            self.state["scale"] = 1 + 0.1 * torch.rand(()).item()
        if self.scenario.unfreeze and self.epoch == 1:
            self.job.net[0].requires_grad_(True)
            self.optimizer.add_param_group({"params": self.job.net[0].parameters(), "lr": 0.003})

    def loss(self, batch):
        cast = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self.scenario.precision)
        with torch.autocast("cpu", cast, enabled=bool(cast)):
            scale = self.state.get("scale", 1.0)
            loss = self.job.loss(batch, epoch=self.epoch, index=self.index, step=self.step, scale=scale)
        if self.scenario.thorough:
            self.mean_loss.update(loss.detach())
        return loss

    def on_step_end(self):
        if self.scenario.schedule == "step":
            super().on_step_end()
        self.job.stepped(self.step)

    def score(self, batch):
        score = self.job.score(batch, epoch=self.epoch, step=self.step)
        return {} if score is None else {self.scenario.metric: score}

    def on_epoch_end(self, scores):
        if self.scenario.thorough:
            self.job.happened.append(("validated", scores, self.mean_loss.compute().item()))
        if self.scenario.schedule == "epoch":
            self.scheduler.step()
        elif self.scenario.schedule == "plateau":
            self.scheduler.step(scores[self.scenario.metric])


class WithoutCkptmgr(JobTrainer):
    """The manager's driver cannot stand in, since it makes no step for the batches left over at an epoch's end."""

    state = index = None

    def fit(self, run, train, val, epochs, **_):
        self.state = {}
        length = min(len(train), self.max_batches) if self.accumulate > 1 else None  # a stream has none
        for self.epoch in range(epochs):
            self.model.train()
            self.set_epoch(train)
            self.on_epoch_start()
            for count, batch in enumerate(islice(train, self.max_batches), 1):
                self.index = count - 1
                self.train_batch(batch, count == length or count % self.accumulate == 0)
            with self.ema.applied() if self.ema else nullcontext():
                scores = self.validate(val)
            self.on_epoch_end(scores)


def train(run, job):
    scenario = job.scenario
    job.net.to({"bf16-true": torch.bfloat16, "fp64": torch.float64}.get(scenario.precision, torch.float32))
    if scenario.unfreeze:
        job.net[0].requires_grad_(False)
    model, loader = job.lay_out()
    trainer = job.adapter = (JobTrainer if scenario.checkpointing else WithoutCkptmgr)(job, model)
    trainer.fit(run, loader, scenario.val_loader(), scenario.epochs, publish=scenario.publish, **scenario.options)
    if scenario.thorough and trainer.ema:
        job.happened.append({name: whole(tensor).tolist() for name, tensor in trainer.ema.state_dict()["ema"].items()})
