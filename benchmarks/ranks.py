"""Saves by 2 and 4 gloo ranks on this machine, beside DCP's defaults and the disk's raw rate.

    python -m benchmarks.ranks [--ranks 2 4] [--layouts ddp fsdp] [--scale 0.5] [--rounds 3]

A time is the slowest rank's. The stall includes what the next step waits for the copy. Durable time and memory are
measured with no training beside the save. Linux only.
"""

import argparse
import ctypes
import gc
import logging
import os
import shutil
import statistics
import tempfile
import threading
import time
from collections import defaultdict
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard

from benchmarks import disk, ways
from benchmarks.workloads import Workload, transformer

DISK = "The disk alone"


class DCP(ways.DCP):
    group = None
    """Its own, since its background collectives would mix with the training's."""

    def save(self):
        self.written = dcp.async_save(self.workload.state_dict(), checkpoint_id=self.path, process_group=self.group)


def laid_out(layout, scale):
    plain = transformer(scale)
    if layout == "ddp":
        return Workload.of(torch.nn.parallel.DistributedDataParallel(plain.model), plain.batch)
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (*plain.model, plain.model):
        fully_shard(part, mesh=mesh)
    return Workload.of(plain.model, plain.batch)


def resident():
    return psutil.Process().memory_info().rss


def settle():
    """Hand freed memory back, so that it is not counted as held."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    dist.barrier()


def plan(way, sample, baseline):
    """As `Way.train` takes it."""
    yield False
    way.before_save = settle
    yield True
    peak, finishing = resident(), threading.Thread(target=way.finish)
    finishing.start()
    while finishing.is_alive():
        peak = max(peak, resident())
        finishing.join(0.01)
    sample["memory"] = peak - baseline

    way.before_save = dist.barrier
    yield True
    way.finish()
    sample["durable"] = time.perf_counter() - way.began
    yield from (True, False)
    way.finish()
    sample["stall"] = way.stall + way.waited()


def take_turn(kind, workload, directory):
    sample, samples = {}, [None] * dist.get_world_size()
    settle()
    way = kind(workload, directory)
    way.train(plan(way, sample, resident()))
    dist.all_gather_object(samples, sample)
    if not dist.get_rank():
        shutil.rmtree(directory)
    return {line: max(sample[line] for sample in samples) for line in sample}


def spread(values, unit=1, digits=0):
    low, middle, high = (f"{f(values) * unit:,.{digits}f}" for f in (min, statistics.median, max))
    return f"{middle} ({low} to {high})"


def ratios(theirs, ours):
    return spread([a / b for a, b in zip(theirs, ours, strict=True)], digits=2)


def report(results, layout, nbytes):
    share, ours, peer = nbytes / dist.get_world_size(), results[ways.Manager.name], results[DCP.name]
    print(f"\n| {dist.get_world_size()} ranks, {layout}, {nbytes / 1e6:,.0f} MB | Stall, ms | Durable, ms |", end="")
    print(" Memory of a rank, in shares |\n|---|---|---|---|")
    for name, lines in ((ways.Manager.name, ours), (DCP.name, peer)):
        cells = spread(lines["stall"], 1e3), spread(lines["durable"], 1e3), spread(lines["memory"], 1 / share, 2)
        print(f"| {name} | {' | '.join(cells)} |")
    print(f"| {DISK} | | {spread(results[DISK]['durable'], 1e3)} | |")
    print(
        f"| DCP / ckptmgr | {' | '.join(ratios(peer[line], ours[line]) for line in ('stall', 'durable', 'memory'))} |"
    )
    print(f"| ckptmgr / disk | | {ratios(ours['durable'], results[DISK]['durable'])} | |", flush=True)


def on_each_rank(rank, size, root, arguments):
    torch.set_num_threads(max(1, os.cpu_count() // size))
    dist.init_process_group("gloo", store=dist.FileStore(str(root / "store"), size), rank=rank, world_size=size)
    DCP.group = dist.new_group(backend="gloo")
    logging.getLogger("ckptmgr").setLevel(logging.WARNING)
    for layout in arguments.layouts:
        workload, results = laid_out(layout, arguments.scale), defaultdict(lambda: defaultdict(list))
        nbytes = sum(tensor.numel() * tensor.element_size() for tensor in workload.tensors())
        for number in range(arguments.rounds):
            for kind in (ways.Manager, DCP)[:: -1 if number % 2 else 1]:
                for line, value in take_turn(kind, workload, root / f"{layout}-{number}-{kind.__name__}").items():
                    results[kind.name][line].append(value)
            if not rank:
                with tempfile.TemporaryDirectory(dir=root) as directory:
                    results[DISK]["durable"].append(disk.raw_seconds(Path(directory), nbytes)["durable"])
        if not rank:
            report(results, layout, nbytes)
    dist.barrier()
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--layouts", nargs="+", choices=["ddp", "fsdp"], default=["ddp", "fsdp"])
    parser.add_argument("--scale", type=float, default=0.5, help="of the 1 GB transformer")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--directory", default=".")
    arguments = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    print("Medians of the rounds, with their range. A share is the state's size over the number of ranks.")
    for size in arguments.ranks:
        with tempfile.TemporaryDirectory(dir=arguments.directory) as root:
            torch.multiprocessing.spawn(on_each_rank, (size, Path(root).resolve(), arguments), size)


if __name__ == "__main__":
    main()
