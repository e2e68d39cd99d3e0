"""A Lightning fit under `LibreCheckpoint`."""

import os

import lightning as L
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import BaseFinetuning
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from support.parallel import place, shard, sharing, split
from torchmetrics import MeanAbsoluteError, MeanSquaredError, MetricCollection, SpearmanCorrCoef

from ckptmgr import LibreCheckpoint

CANNOT = {
    *("EMA without ckptmgr", "list as loader", "no close", "refusal before loading"),
    *("hsdp", "tp", "pipeline", "pipeline+fsdp", "pipeline+zero", "plain"),
}
SLOW = True


class Module(L.LightningModule):
    def __init__(self, job):
        super().__init__()
        self.job, self.scale, self.sharded = job, 1.0, False
        self.net = job.forward = torch.compile(job.net, backend="aot_eager") if job.scenario.compiled else job.net

    def configure_optimizers(self):
        optimizer, scheduler, scenario = self.job.make_optimizer(), self.job.make_scheduler(), self.job.scenario
        if not scheduler:
            return optimizer
        when = {"monitor": scenario.metric} if scenario.schedule == "plateau" else {"interval": scenario.schedule}
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, **when}}

    def training_step(self, batch, index):
        return self.job.loss(batch, epoch=self.current_epoch, index=index, step=self.global_step, scale=self.scale)

    def on_train_batch_end(self, *_):
        self.job.stepped(self.global_step)

    def validation_step(self, batch, index):
        score = self.job.score(batch, epoch=self.current_epoch, step=self.global_step, scale=self.scale)
        if score is not None:
            self.log(self.job.scenario.metric, score, batch_size=1, sync_dist=True)


class Thorough(Module):
    """Makes its loaders itself, draws numbers in its hooks, and logs in each of the ways that keep a running state."""

    def __init__(self, job):
        super().__init__(job)
        self.error = MeanAbsoluteError()
        self.others = MetricCollection({"mse": MeanSquaredError(), "rank": SpearmanCorrCoef()})

    def train_dataloader(self):
        return self.job.scenario.loader()

    def val_dataloader(self):
        return self.job.scenario.val_loader()

    def on_train_epoch_start(self):
        self.scale = 1 + 0.1 * torch.rand(()).item()
        self.job.happened.append(("epoch start", self.current_epoch))

    def training_step(self, batch, index):
        loss = super().training_step(batch, index)
        prediction, target = self.job.prediction.detach().float(), batch[2].float()
        self.error(prediction, target)
        self.others.update(prediction, target)
        self.log("train_loss", loss, on_step=True, on_epoch=True, batch_size=len(target), sync_dist=True)
        self.log("largest", loss, on_step=False, on_epoch=True, reduce_fx="max", sync_dist=True)
        self.log("error", self.error, on_step=False, on_epoch=True)
        if index == 0:
            self.log("first", loss, on_step=False, on_epoch=True, batch_size=1, sync_dist=True)
        self.job.happened.append(("step", self.global_step))
        return loss

    def on_train_batch_end(self, *_):
        torch.rand(())
        super().on_train_batch_end()

    def on_train_epoch_end(self):
        self.log_dict(self.others.compute())
        self.others.reset()
        self.job.happened.append(("epoch end", self.current_epoch))


class OnRanks(Thorough):
    def configure_model(self):
        layout = self.job.scenario.layout
        if "fsdp" in layout and not self.sharded:
            self.sharded = True
            if "tp" in layout:
                split(self.net, self.device_mesh["tensor_parallel"])
            shard(self.net, self.device_mesh["data_parallel"])

    def on_train_epoch_end(self):
        self.job.happened.append({name: value.item() for name, value in self.trainer.callback_metrics.items()})
        super().on_train_epoch_end()


class Recorder(Logger):
    name, version = "recorder", 0

    def __init__(self, happened):
        super().__init__()
        self.happened = happened

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        if not any(name.startswith("checkpoint/") for name in metrics):
            self.happened.append(("logged", step, metrics))


class Unfreeze(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net[0], optimizer)


class Launched(LightningEnvironment):
    """Forked ranks stand for those that a launcher has started."""

    creates_processes_externally = True

    def local_rank(self):
        return dist.get_rank()


def trainer_for(layout, callbacks, plugins=(), **options):
    size = place()[1]
    if not layout:
        strategy = "auto"
    elif "fsdp" in layout:
        strategy = ModelParallelStrategy(size // sharing(layout), sharing(layout))
    else:
        strategy = DDPStrategy()
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    settings = {"accelerator": "cpu", "devices": size, "strategy": strategy, **quiet, **options}
    return L.Trainer(callbacks=callbacks, plugins=[*plugins, *[Launched()] * bool(layout)], **settings)


def train(run, job, kind=None, others=(), **trainer_options):
    """The arguments after `job` are for the tests of what Lightning alone has."""
    scenario, callbacks = job.scenario, [*others, *[Unfreeze()] * job.scenario.unfreeze]
    if scenario.checkpointing:
        job.adapter = LibreCheckpoint(run, ema=scenario.ema, publish=scenario.publish, **scenario.options)
        callbacks.append(job.adapter)
    if scenario.layout:
        os.environ["PL_GLOBAL_SEED"] = str(job.seed)  # for the sampler that Lightning adds
    settings = {
        "enable_checkpointing": scenario.checkpointing,
        "max_epochs": scenario.epochs,
        "limit_train_batches": scenario.batch_limit,
        "accumulate_grad_batches": scenario.accumulate,
        "precision": {"bf16": "bf16-mixed", "bf16-true": "bf16-true", "fp64": "64-true"}.get(scenario.precision),
        "plugins": [MixedPrecision("16-mixed", "cpu", job.make_scaler())] if scenario.precision == "fp16" else [],
    }
    if scenario.thorough:
        settings |= {"logger": Recorder(job.happened), "log_every_n_steps": 2}
        arguments = [(kind or (OnRanks if scenario.layout else Thorough))(job)]
    else:
        settings["num_sanity_val_steps"] = 0
        arguments = [Module(job), scenario.loader(), scenario.val_loader()]
    trainer_for(scenario.layout, callbacks, **settings | trainer_options).fit(*arguments)
