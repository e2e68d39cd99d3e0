"""The ways to save from a Lightning fit: ckptmgr's callback, and ModelCheckpoint with and without its async plugin."""

from contextlib import suppress
from dataclasses import replace

import lightning as L
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO
from lightning.pytorch.strategies import SingleDeviceStrategy

from benchmarks.ways import Manager, Way, newest_save
from ckptmgr import LibreCheckpoint

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Done(Exception):
    """Ends a fit without its last save."""


class Module(L.LightningModule):
    def __init__(self, workload, before_batch):
        super().__init__()
        self.workload, self.model, self.before_batch = workload, workload.model, before_batch

    def configure_optimizers(self):
        return self.workload.optimizer

    def train_dataloader(self):
        return range(10**6)

    def on_train_batch_start(self, batch, index):
        self.before_batch()

    def training_step(self, batch):
        return self.workload.loss()


class Staying(SingleDeviceStrategy):
    def teardown(self):
        """The next way needs the live objects where they are, and not on the CPU."""


def fit(workload, callbacks, before_batch, io=None, ckpt_path=None):
    """Until `before_batch` raises `Done`."""
    device = workload.batch.device
    trainer = L.Trainer(
        callbacks=callbacks,
        enable_checkpointing=bool(callbacks),
        strategy=Staying(device, checkpoint_io=io),
        accelerator=device.type,
        devices=1,
        max_epochs=1,
        **QUIET,
    )
    with suppress(Done):
        trainer.fit(Module(workload, before_batch), ckpt_path=ckpt_path)


class InFit(Way):
    """A stall runs from the end of the EMA's update to the start of the next batch."""

    due = False

    def train(self, plan):
        def before_batch():
            if self.due:
                self.end_save()
            self.due = next(plan, None)
            if self.due is None:
                raise Done

        self.fit(before_batch)

    def batch_done(self):
        self.workload.synchronize()
        if self.due:
            self.begin_save()

    def restore(self, done):
        def before_batch():
            done()
            raise Done

        self.fit(before_batch, resume=True)


class Callback(InFit):
    name, keeps_buffers, copies = "ckptmgr callback", True, Manager.copies

    def fit(self, before_batch, resume=False):
        way, shared = self, self.workload

        class Timed(LibreCheckpoint):
            def on_train_batch_start(self, *_):
                way.workload = replace(shared, ema=self.ema)  # it keeps an average of its own

            def on_train_batch_end(self, *arguments):
                super().on_train_batch_end(*arguments)
                self.options.every_steps = 1 if way.due else None
                way.batch_done()

        self.callback = Timed(self.directory, ema=bool(shared.ema), **Manager.options)
        fit(shared, [self.callback], before_batch)

    def waited(self):
        return newest_save(self.callback).snapshot.waited

    def finish(self):
        newest_save(self.callback).done.wait()


class Lightning(InFit):
    name, asynchronous, copies = "Lightning ModelCheckpoint", False, 2
    io = None

    @property
    def path(self):
        return self.directory / f"step={self.step_saved}.ckpt"

    def fit(self, before_batch, resume=False):
        way, ema = self, self.workload.ema

        class Timed(ModelCheckpoint):
            def on_train_batch_end(self, trainer, *arguments):
                if ema:
                    ema.update()
                way.batch_done()
                if way.due:
                    way.step_saved = trainer.global_step
                    super().on_train_batch_end(trainer, *arguments)

            def state_dict(self):
                return ema.state_dict() if ema else {}

            def load_state_dict(self, state):
                ema.load_state_dict(state)

        callback = Timed(self.directory, "{step}", every_n_train_steps=1, save_top_k=-1)
        self.io = AsyncCheckpointIO(TorchCheckpointIO()) if self.asynchronous else None
        fit(self.workload, [callback], before_batch, self.io, self.path if resume else None)


class AsyncLightning(Lightning):
    name, asynchronous, copies = "Lightning AsyncCheckpointIO", True, 3

    def finish(self):
        self.io.teardown()
        super().finish()
