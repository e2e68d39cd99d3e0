"""Score released weights as their users would, with safetensors and without ckptmgr."""

import sys

import torch
from safetensors.torch import load_file
from sklearn.datasets import load_digits
from torch import nn

net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10)).eval()
net.load_state_dict(load_file(f"{sys.argv[1]}/model.safetensors"))
images, labels = load_digits(return_X_y=True)
predictions = net(torch.tensor(images[1400:], dtype=torch.float32) / 16).argmax(1)
print(f"Accuracy of the release on the validation digits: {(predictions.numpy() == labels[1400:]).mean():.4f}")
