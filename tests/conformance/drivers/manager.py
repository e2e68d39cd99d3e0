"""A plain loop under `CheckpointManager`."""

from contextlib import nullcontext

import torch
from support.exactness import NoManager
from support.parallel import whole
lazy from torchmetrics import MeanMetric

from ckptmgr import EMA, CheckpointManager

CANNOT = {"no directory", "stop before validation"}
SLOW = False


def train(run, job):
    scenario = job.scenario
    job.net.to({"bf16-true": torch.bfloat16, "fp64": torch.float64}.get(scenario.precision, torch.float32))
    cast = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(scenario.precision)
    if scenario.unfreeze:
        job.net[0].requires_grad_(False)
    (model, loader), val_loader = job.lay_out(), scenario.val_loader()
    optimizer, scheduler, scaler = job.make_optimizer(), job.make_scheduler(), job.make_scaler()
    ema = EMA(model, **scenario.ema) if scenario.ema else None
    mean_loss = MeanMetric(sync_on_compute=False) if scenario.thorough else None
    objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "ema": ema}
    if scenario.thorough or scaler.is_enabled():
        objects |= {"scaler": scaler, "extra": {"loss": mean_loss} if scenario.thorough else None}
    ckpt = job.adapter = (
        CheckpointManager(run, **objects, **scenario.options) if scenario.checkpointing else NoManager()
    )

    def train_batch(epoch, index, batch, scale):
        steps = (index + 1) % scenario.accumulate == 0
        with model.no_sync() if not steps and hasattr(model, "no_sync") else nullcontext():
            with torch.autocast("cpu", cast, enabled=bool(cast)):
                loss = job.loss(batch, epoch=epoch, index=index, step=ckpt.step, scale=scale)
            scaler.scale(loss).backward()
        if scenario.thorough:
            mean_loss.update(loss.detach())
        if steps:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            if ema:
                ema.update()
            if scenario.schedule == "step":
                scheduler.step()
            job.stepped(ckpt.step)

    def validate(epoch):
        model.eval()
        with ema.applied() if ema else nullcontext(), torch.no_grad():
            scores = [job.score(batch, epoch=epoch, step=ckpt.step) for batch in val_loader]
            if None in scores:
                return None
            ckpt.report({scenario.metric: (score := sum(scores) / len(scores))})
        return score

    with ckpt if scenario.close else nullcontext():
        for epoch in ckpt.epochs(scenario.epochs):
            model.train()
            if scenario.thorough:
                mean_loss.reset()
                ckpt.state["scale"] = 1 + 0.1 * torch.rand(()).item()
            scale = ckpt.state.get("scale", 1.0)
            if scenario.layout:
                loader.sampler.set_epoch(epoch)
            if scenario.unfreeze and epoch == 1:
                job.net[0].requires_grad_(True)
                optimizer.add_param_group({"params": job.net[0].parameters(), "lr": 0.003})
            for index, batch in ckpt.batches(loader):
                if index == scenario.batch_limit:
                    break
                train_batch(epoch, index, batch, scale)
            score = validate(epoch)
            if scenario.thorough:
                job.happened.append(("validated", score, mean_loss.compute().item()))
            if scenario.schedule in ("epoch", "plateau"):
                scheduler.step(*[score] * (scenario.schedule == "plateau"))
        if scenario.publish:
            ckpt.publish()
    if scenario.thorough and ema:
        job.happened.append({name: whole(tensor).tolist() for name, tensor in ema.state_dict()["ema"].items()})
