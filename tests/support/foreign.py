"""Checkpoints as other programs write them."""

import hashlib
from pathlib import Path

import torch
from torch import nn

from ckptmgr.interop.resolve import use_source

FIXTURES = Path(__file__).parent.parent / "fixtures" / "libreyolo"
LAST, LEAN, EARLY = (
    FIXTURES / f"{name}.sparse.pt" for name in ("v1.6.0-train-last", "v1.6.0-lean", "v1.1.1-train-best")
)
METADATA = {"model_family": "yolox", "size": "n", "task": "detect", "nc": 2, "names": {0: "a", 1: "b"}, "imgsz": 64}
SCHEMA = {"schema_version": "1.0", "libreyolo_version": "1.6.0", **METADATA}
MAP = "metrics/mAP50-95"


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1))


def batches():
    generator = torch.Generator().manual_seed(7)
    return [torch.randn(6, 4, generator=generator) for _ in range(3)]


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.01)


def train_step(model, optimizer, batch):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()


def trained(epochs=1):
    model = network()
    optimizer = adam(model)
    for batch in batches() * epochs:
        train_step(model, optimizer, batch)
    return model, optimizer


def training_dict(epoch=1, *, without=(), **changes):
    """What LibreYOLO 1.6 saves after `epoch`, with that epoch as the best."""
    model, optimizer = trained(epoch + 1)
    average = {name: value * 2 for name, value in model.state_dict().items()}
    values = {"model": average, **SCHEMA, "epoch": epoch, "optimizer": optimizer.state_dict(), "config": {"lr0": 0.01}}
    values |= {"loss": 0.5, "best_metric_key": MAP, "best_metric_value": 0.4, "best_epoch": epoch + 1}
    values |= {
        "is_ema_weights": True,
        "train_model": model.state_dict(),
        "ema": average,
        "ema_updates": 3 * (epoch + 1),
    }
    return {key: value for key, value in (values | changes).items() if key not in without}


def early_dict(epoch, best, best_epoch):
    """What releases 0.1.5 to 1.1.1 save."""
    kept = ("model", "epoch", "optimizer", "loss", "ema_updates", "nc", "size", "model_family", "names")
    values = {key: value for key, value in training_dict(epoch).items() if key in kept}
    return values | {"config": {"imgsz": 64}, "best_mAP50_95": best, "best_mAP50": 2 * best, "best_epoch": best_epoch}


def save(value, path, **options):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(value, path, **options)
    return path


def opened(source, which="last", **options):
    return use_source(source, lambda found: found, which, **options)


def same(first, second):
    """Exactly, through any nesting."""
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(same(value, second[key]) for key, value in first.items())
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(same, first, second, strict=False))
    if isinstance(first, torch.Tensor):
        return first.dtype == second.dtype and torch.equal(first, second)
    return first == second


def fingerprint(directory):
    files = (path for path in Path(directory).rglob("*") if path.is_file())
    return {path: (hashlib.sha256(path.read_bytes()).digest(), path.stat().st_mtime_ns) for path in files}


def flip(path, tensor):
    """Change one bit of a tensor where it lies in a file."""
    data = bytearray(Path(path).read_bytes())
    data[data.index(tensor.detach().numpy().tobytes()) + 1] ^= 1
    Path(path).write_bytes(data)


def warnings_in(caplog):
    return [
        record.getMessage() for record in caplog.records if record.name == "ckptmgr" and record.levelname == "WARNING"
    ]
