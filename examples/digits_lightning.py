"""Train on scikit-learn's handwritten digits with Lightning. Stop it however you like, and run it again."""

import sys

import lightning as L
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ckptmgr import LibreCheckpoint


def digits():
    images, labels = load_digits(return_X_y=True)
    images, labels = torch.tensor(images, dtype=torch.float32) / 16, torch.tensor(labels)
    return TensorDataset(images[:1400], labels[:1400]), TensorDataset(images[1400:], labels[1400:])


class Classifier(L.LightningModule):
    def __init__(self, width=128, lr=0.003):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Dropout(0.2), nn.Linear(width, 10))

    def training_step(self, batch):
        images, labels = batch
        return nn.functional.cross_entropy(self.net(images), labels)

    def validation_step(self, batch):
        images, labels = batch
        self.log("val/acc", (self.net(images).argmax(1) == labels).float().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.hparams.lr)


if __name__ == "__main__":
    L.seed_everything(0)
    train, val = digits()
    run = sys.argv[1] if len(sys.argv) > 1 else "runs/digits"
    checkpoint = LibreCheckpoint(run, monitor="val/acc", mode="max", ema={"decay": 0.99, "tau": 50}, network="net")
    trainer = L.Trainer(
        max_epochs=12, callbacks=[checkpoint], logger=False, enable_progress_bar=False, enable_model_summary=False
    )
    trainer.fit(Classifier(), DataLoader(train, 32, shuffle=True), DataLoader(val, 512))
