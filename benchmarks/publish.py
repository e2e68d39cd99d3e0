"""Publishing against torch.load, strip and torch.save on the same training state, and the memory that each takes.

    python benchmarks/publish.py [--workloads NAME...] [--scale 1] [--rounds 5] [--warm] [--directory DIR]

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
from workloads import WORKLOADS

from ckptmgr import CheckpointManager, publish


def make_state(root, name, scale):
    workload = WORKLOADS[name](scale)
    workload.optimizer.zero_grad()
    torch.save(workload.state_dict(), root / "state.pt")
    with CheckpointManager(root / "run", **workload.parts) as manager:
        manager.save(step=1)
    return workload.describe()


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
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of layers")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--warm", action="store_true")
    parser.add_argument("--directory", help="on the disk to measure; by default the system's temporary one")
    options = parser.parse_args()
    for name in options.workloads:
        with tempfile.TemporaryDirectory(dir=options.directory) as root:
            print(f"\n{name}: {in_new_process(make_state, Path(root), name, options.scale)}")
            compare(Path(root), options.rounds, options.warm)


if __name__ == "__main__":
    main()
