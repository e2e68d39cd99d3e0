"""Drives a full LibreYOLO install, which needs an environment of its own: `start RUN`, or `resume RUN`."""

import sys
from pathlib import Path

from libreyolo import LibreYOLO, LibreYOLOX
from PIL import Image


def draw_squares(root):
    for split, count in {"train": 32, "val": 8}.items():
        images, labels = root / "images" / split, root / "labels" / split
        images.mkdir(parents=True)
        labels.mkdir(parents=True)
        for number in range(count):
            picture = Image.new("RGB", (64, 64))
            picture.paste(("red", "blue")[number % 2], (number, 16, number + 32, 48))
            picture.save(images / f"{number}.png")
            (labels / f"{number}.txt").write_text(f"{number % 2} {(number + 16) / 64} 0.5 0.5 0.5\n")
    (root / "data.yaml").write_text(
        f"path: {root.resolve()}\ntrain: images/train\nval: images/val\nnames: [red, blue]\nnc: 2\n"
    )


if __name__ == "__main__":
    action, run = sys.argv[1:]
    common = {"data": "squares/data.yaml", "device": "cpu"}
    if action == "start":
        draw_squares(Path("squares"))
        settings = {"batch": 8, "imgsz": 64, "workers": 0, "amp": False, "eval_interval": 1, "warmup_epochs": 0}
        settings |= {"no_aug_epochs": 0, "mosaic_prob": 0.0, "mixup_prob": 0.0, "hsv_prob": 0.0}
        LibreYOLOX(None, size="n", nb_classes=2, device="cpu").train(
            epochs=2, project=".", name=run, **settings, **common
        )
    else:
        LibreYOLO(f"{run}/weights/last.pt", device="cpu").train(resume=True, epochs=3, **common)
