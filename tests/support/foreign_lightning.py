"""A LightningModule that trains as `support.foreign.trained` does, and a quiet trainer."""

import lightning as L
import torch
from support.foreign import adam, batches, network
from torch.utils.data import DataLoader

SCORES = [3.0, 1.0, 2.0, 2.5, 2.5, 2.5]


class Module(L.LightningModule):
    def __init__(self, seed=0, note=None, schedule=True):
        super().__init__()
        self.save_hyperparameters(ignore=["seed"])
        self.net = network(seed)

    def forward(self, batch):
        return self.net(batch)

    def training_step(self, batch):
        return self(batch).square().mean()

    def validation_step(self, batch):
        self.log("score", SCORES[self.current_epoch])

    def train_dataloader(self):
        return DataLoader(batches(), batch_size=None)

    def val_dataloader(self):
        return DataLoader(batches()[:1], batch_size=None)

    def configure_optimizers(self):
        optimizer = adam(self)
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])] * self.hparams.schedule


def fit(module, epochs, *callbacks, ckpt_path=None, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    saving = any(isinstance(callback, L.pytorch.callbacks.Checkpoint) for callback in callbacks)
    trainer = L.Trainer(
        accelerator="cpu", max_epochs=epochs, callbacks=list(callbacks), enable_checkpointing=saving, **quiet, **options
    )
    trainer.fit(module, ckpt_path=ckpt_path)
    return trainer
