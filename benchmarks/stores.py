"""Saving to S3 and restoring from it, beside Lightning and torch.distributed.checkpoint (DCP).

    MINIO=path/to/minio python benchmarks/stores.py [--cases ...] [--rounds 3] [--scale 0.5] [--directory DIR]

The server runs on loopback. In a capped case, a proxy adds 30 ms to each request and holds each connection to
50 MB/s. The ways take turns, in an order that rotates. A save is timed until it is durable. A restore is timed from
the URL until the live tensors hold the state, and is then checked. Each ratio is a peer's time over ours in the same
round: the median, and the range.
"""

import argparse
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import ExitStack, contextmanager
from pathlib import Path

import fsspec
import torch
import torch.distributed.checkpoint as dcp
import xxhash
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch.distributed.checkpoint._fsspec_filesystem import FsspecWriter
from workloads import detector, transformer

from ckptmgr import CheckpointManager

TESTS = Path(__file__).resolve().parents[1] / "tests"
sys.path.insert(0, str(TESTS))
from support import s3  # noqa: E402

LATENCY, BYTES_PER_SECOND = 0.030, 50e6
CASES = {
    "large": (transformer, False),
    "large-capped": (transformer, True),
    "many": (detector, False),
    "many-capped": (detector, True),
}


@contextmanager
def timer(times):
    began = time.perf_counter()
    yield
    times.append(time.perf_counter() - began)


def train(workload):
    """The time between two saves, in which every tensor changes and the server finishes its deletions."""
    workload.step()
    time.sleep(0.3)


class Ours:
    def save(self, workload, url, times):
        with CheckpointManager(url, **workload.parts) as manager:
            manager.restore()
            manager.maybe_save()  # none is due, but a loop's first step boundary gets the buffers ready
            train(workload)
            with timer(times):
                manager.save()
                manager.wait()

    def restore(self, workload, url, times):
        with ExitStack() as cleanup, timer(times):
            cleanup.enter_context(CheckpointManager(url, **workload.parts)).restore()


class Lightning:
    def save(self, workload, url, times):
        train(workload)
        with timer(times):
            TorchCheckpointIO().save_checkpoint(workload.state_dict(), f"{url}/last.ckpt")

    def restore(self, workload, url, times):
        with timer(times):
            workload.load_state_dict(TorchCheckpointIO().load_checkpoint(f"{url}/last.ckpt"))


class DCP:
    def __init__(self, threads):
        self.threads = threads

    def save(self, workload, url, times):
        train(workload)
        with timer(times):
            dcp.save(workload.state_dict(), storage_writer=FsspecWriter(url, thread_count=self.threads))

    def restore(self, workload, url, times):
        with timer(times):
            dcp.load(workload.state_dict(), checkpoint_id=url)  # in place, so it is spared a load_state_dict


THREADED_DCP = DCP(16)
WAYS = {"ckptmgr": Ours(), "Lightning": Lightning(), "DCP": DCP(1), "DCP, 16 threads": THREADED_DCP}


def fingerprint(workload):
    return sorted(xxhash.xxh3_64_hexdigest(tensor.contiguous().numpy()) for tensor in workload.tensors())


def round_trip(way, workload, server, times):
    url = server.new_url()
    way.save(workload, url, times["save"])
    if way is not THREADED_DCP:  # its reader is the same one, which has no threads
        saved = fingerprint(workload)
        torch._foreach_zero_(workload.tensors())
        way.restore(workload, url, times["restore"])
        if fingerprint(workload) != saved:
            raise SystemExit(f"{type(way).__name__} did not restore what it saved.")
    for key in server.keys(url):
        server.client.delete_object(Bucket=s3.BUCKET, Key=f"{url.rpartition('/')[2]}/{key}")


def compare(workload, server, rounds):
    times = {name: {"save": [], "restore": []} for name in WAYS}
    warm_up, names = detector(0.01), list(WAYS)
    for way in WAYS.values():  # imports and connections
        round_trip(way, warm_up, server, {"save": [], "restore": []})
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            round_trip(WAYS[name], workload, server, times[name])
    print(f"{'':16}{'save, s':>9}{'':22}{'restore, s':>11}")
    for name in WAYS:
        cells = []
        for action, seconds in filter(lambda item: item[1], times[name].items()):
            ratios = [theirs / ours for theirs, ours in zip(seconds, times["ckptmgr"][action], strict=True)]
            ratio = f"{statistics.median(ratios):.1f}x ({min(ratios):.1f} to {max(ratios):.1f})"
            cells.append(f"{statistics.median(seconds):9.2f}  {'' if name == 'ckptmgr' else ratio:22}")
        print(f"{name:16}{''.join(cells)}".rstrip(), flush=True)


@contextmanager
def capped(server):
    """In a process of its own, so that it takes nobody's GIL."""
    command = [sys.executable, "-m", "support.proxy", str(server.port), str(LATENCY), str(BYTES_PER_SECOND)]
    with subprocess.Popen(command, cwd=TESTS, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as proxy:
        yield proxy.stdout.readline().strip()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=["large", "large-capped", "many"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=0.5, help="of the large state, which is 1 GB at 1")
    parser.add_argument("--directory", help="for the server's files; by default the system's temporary one")
    options = parser.parse_args()
    if "MINIO" not in os.environ:
        parser.error("set MINIO to the path of a minio binary")
    logging.getLogger("ckptmgr").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    with tempfile.TemporaryDirectory(dir=options.directory) as root, s3.serve(root) as server, capped(server) as slow:
        for case in options.cases:
            make, is_capped = CASES[case]
            os.environ.update(s3.environment(slow if is_capped else server.endpoint))
            fsspec.get_filesystem_class("s3").clear_instance_cache()  # the peers' clients hold the last endpoint
            workload = make(options.scale if make is transformer else 1)
            print(f"\n{case}: {workload.describe()}")
            compare(workload, server, options.rounds)


if __name__ == "__main__":
    main()
