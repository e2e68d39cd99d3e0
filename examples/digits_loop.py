"""Train on scikit-learn's handwritten digits in a plain loop. Stop it however you like, and run it again."""

import sys

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ckptmgr import EMA, CheckpointManager

torch.manual_seed(0)
images, labels = load_digits(return_X_y=True)
images, labels = torch.tensor(images, dtype=torch.float32) / 16, torch.tensor(labels)
loader = DataLoader(TensorDataset(images[:1400], labels[:1400]), 32, shuffle=True)

model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10))
optimizer = torch.optim.AdamW(model.parameters(), 0.003)
ema = EMA(model, decay=0.99, tau=50)
run = sys.argv[1] if len(sys.argv) > 1 else "runs/digits-loop"

with CheckpointManager(run, model=model, optimizer=optimizer, ema=ema, monitor="val/acc", mode="max") as ckpt:
    for _epoch in ckpt.epochs(12):
        model.train()
        for _, (x, y) in ckpt.batches(loader):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
            ema.update()
        model.eval()
        with ema.applied(), torch.no_grad():
            ckpt.report({"val/acc": (model(images[1400:]).argmax(1) == labels[1400:]).float().mean()})
    ckpt.publish()
