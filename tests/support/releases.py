"""Runs to publish from, and ways to look at a release that share no code with ckptmgr."""

import hashlib
import json
from pathlib import Path

import torch
from safetensors.torch import load_file

from ckptmgr.engine.writing import write_tree
from ckptmgr.run import Listing
from ckptmgr.run.keep import improves
from ckptmgr.run.listing import checkpoint_name
from ckptmgr.run.records import Best, RunSummary
from ckptmgr.run.writer import RunWriter, write_file_table
from ckptmgr.storage import open_store

METADATA = {"model_family": "yolox", "size": "n", "task": "det", "nc": 2, "names": ["red", "blue"], "imgsz": 64}


def weights(seed, count=4, width=16):
    generator = torch.Generator().manual_seed(seed)
    return {f"layer{i}.weight": torch.randn(width, width, generator=generator) for i in range(count)}


def make_run(location, *trees, losses=None, diverged=()):
    """A run with a checkpoint of each tree, at steps 1, 2 and so on. A tree may be just the weights."""
    writer = RunWriter(open_store(location))
    writer.begin(writer.next_start(Listing.read(writer.store), None))
    best = None
    for step, tree in enumerate(trees, 1):
        tree, order = tree if "model" in tree else {"model": tree}, (writer.generation, step)
        loss = losses[step - 1] if losses else None
        if loss is not None and improves(loss, best and best.value, "min"):
            best = Best(loss, step, step, order)
        summary = RunSummary(
            step=step,
            metrics={} if loss is None else {"val_loss": loss},
            weights="ema" if "ema" in tree else "live",
            **({"monitor": "val_loss", "mode": "min", "scored": True, "best": best} if losses else {}),
        )
        name = checkpoint_name(step, order)
        files = write_tree(tree, writer.store / name).files
        stored = {"files": write_file_table(writer.store / name, files), "size": sum(file.size for file in files)}
        writer.commit(
            writer.manifest(summary, name=name, order=order, reason="test", diverged=step in diverged, **stored)
        )
    writer.unlock()
    return str(location)


def contents(directory):
    """The bytes of every file below a directory."""
    root = Path(directory)
    return {str(path.relative_to(root)): path.read_bytes() for path in sorted(root.rglob("*")) if path.is_file()}


def provenance(directory):
    return json.loads((Path(directory) / "provenance.json").read_text())


def released(location):
    """The weights of a local release, by torch and safetensors. A directory must agree with its provenance."""
    path = Path(location)
    if path.suffix in (".pt", ".pth"):
        return torch.load(path, weights_only=True)["model"]
    if path.is_file():
        return load_file(path)
    for name, file in provenance(path)["files"].items():
        data = (path / name).read_bytes()
        assert file == {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    if (path / "model.pt").exists():
        return released(path / "model.pt")
    if (path / "model.safetensors").exists():
        return load_file(path / "model.safetensors")
    index = json.loads((path / "model.safetensors.index.json").read_text())
    return {name: load_file(path / file)[name] for name, file in index["weight_map"].items()}


def same(found, expected):
    """Names, dtypes, shapes and every bit."""

    def described(tensors):
        return {
            name: (tensor.dtype, tensor.shape, tensor.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes())
            for name, tensor in tensors.items()
        }

    return described(found) == described(expected)
