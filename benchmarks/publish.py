"""Publishing against torch.load, strip and torch.save on the same training state, and the memory that each takes.

    python benchmarks/publish.py [--states large small] [--scale 1] [--rounds 5] [--warm] [--directory DIR]

The ways take turns, each time in a new process. Imports are not timed. The source is dropped from the page cache
beforehand, unless --warm is given. Linux only.
"""

import argparse
import logging
import multiprocessing
import os
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from ckptmgr import publish
from ckptmgr.interop.importing import import_source
from ckptmgr.interop.source import Source
from ckptmgr.run import Listing
from ckptmgr.run.records import Standing
from ckptmgr.run.writer import RunWriter
from ckptmgr.storage import open_store

STATES = {"large": (145, 611), "small": (1000, 48)}
"""The tensors in each of four groups (weights, their average, two Adam moments), and the side of each."""


def make_state(root, count, side):
    model, ema, first, second = (
        {f"layers.{i}.weight": torch.randn(side, side) for i in range(count)} for _ in range(4)
    )
    moments = {i: {"exp_avg": first[name], "exp_avg_sq": second[name]} for i, name in enumerate(model)}
    optimizer = {"state": moments, "param_groups": [{"lr": 1e-3, "params": list(moments)}]}
    torch.save({"model": ema, "train_model": model, "optimizer": optimizer}, root / "state.pt")
    writer = RunWriter(open_store(root / "run"))
    writer.begin(writer.next_start(Listing.read(writer.store), None))
    tree = {"model": model, "ema": ema, "optimizer": [optimizer]}
    import_source(Source("the state", "state", tree, Standing(step=1, weights="ema")), writer)
    os.sync()


def by_hand(root, *, sync=False, half=False):
    weights = torch.load(root / "state.pt", weights_only=True)["model"]
    with open(root / "out/model.pt", "wb") as file:
        torch.save({"model": {name: value.half() if half else value for name, value in weights.items()}}, file)
        if sync:
            file.flush()
            os.fsync(file.fileno())


WAYS = {
    "torch.load, strip, torch.save": by_hand,
    "  and fsync": lambda root: by_hand(root, sync=True),
    "  in float16, and fsync": lambda root: by_hand(root, sync=True, half=True),
    "publish to a directory": lambda root: publish(root / "run", root / "out/release"),
    "  in float16": lambda root: publish(root / "run", root / "out/release", dtype="float16"),
    "publish to a .pt": lambda root: publish(root / "run", root / "out/model.pt"),
}


def measure(way, root, warm):
    """Seconds, CPU seconds, and the peak memory of the whole process in MB."""
    logging.getLogger("ckptmgr").setLevel(logging.WARNING)
    shutil.rmtree(root / "out", ignore_errors=True)
    (root / "out").mkdir()
    os.sync()
    for path in () if warm else filter(Path.is_file, root.rglob("*")):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    began, cpu = time.perf_counter(), time.process_time()
    WAYS[way](root)
    seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
    peak = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    return seconds, cpu, int(peak) * 1024 / 1e6


def in_new_process(function, *arguments):
    """As a user runs it. A second call in one process would reuse the memory that the first had faulted in."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "ckptmgr.release"])
    with ProcessPoolExecutor(1, context) as worker:
        return worker.submit(function, *arguments).result()


def compare(root, rounds, warm):
    table = [[in_new_process(measure, way, root, warm) for way in WAYS] for _ in range(rounds)]
    medians = [[statistics.median(column) for column in zip(*row, strict=True)] for row in zip(*table, strict=True)]
    print(f"{'':32}{'ms':>8}{'CPU ms':>8}{'peak MB':>9}{'speed':>8}")
    for way, (seconds, cpu, peak) in zip(WAYS, medians, strict=True):
        print(f"{way:32}{seconds * 1e3:8.0f}{cpu * 1e3:8.0f}{peak:9.0f}{medians[0][0] / seconds:7.1f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--states", nargs="+", choices=STATES, default=list(STATES))
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of tensors")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--warm", action="store_true")
    parser.add_argument("--directory", help="on the disk to measure; by default the system's temporary one")
    options = parser.parse_args()
    for state in options.states:
        count, side = STATES[state]
        count = round(count * options.scale)
        with tempfile.TemporaryDirectory(dir=options.directory) as root:
            in_new_process(make_state, Path(root), count, side)
            print(f"\n{state}: {16 * count * side**2 / 1e6:.0f} MB in {4 * count} tensors, a quarter of it released")
            compare(Path(root), options.rounds, options.warm)


if __name__ == "__main__":
    main()
