"""Host memory, and the bytes that a fine-tune writes. The operating system does the counting. Linux only."""

import logging
import multiprocessing
import os
import re
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import psutil
import torch

from benchmarks.report import marked, number, print_table
from benchmarks.workloads import EVERY_WORKLOAD, finetune
from ckptmgr import CheckpointManager

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from support import s3

_BUDGET = 128 << 20


def _kilobytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak_growth(action):
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before = _kilobytes("VmRSS")
    action()
    return (_kilobytes("VmHWM") - before) * 1024


def _peaks(name, scale, device, root):
    logging.getLogger("ckptmgr").setLevel(logging.WARNING)
    workload = EVERY_WORKLOAD[name](scale, device)

    def use(directory, saves, **options):
        with CheckpointManager(directory, **workload.parts, **options) as manager:
            manager.restore()
            for _ in range(saves):
                manager.save()

    with tempfile.TemporaryDirectory(dir=root) as directory:
        with CheckpointManager(f"{directory}/imports", model=torch.nn.Linear(1, 1), optimizer=workload.optimizer):
            pass
        saving = peak_growth(lambda: use(f"{directory}/whole", 2))
        restoring = peak_growth(lambda: use(f"{directory}/whole", 0))
        shutil.rmtree(f"{directory}/whole")
        streaming = peak_growth(lambda: use(f"{directory}/streamed", 1, max_staging_bytes=_BUDGET))
    return {"state": workload.nbytes, "saving": saving, "streaming": streaming, "restoring": restoring}


def peaks(*arguments):
    """In a new process, where no memory that was freed earlier can hide them."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_peaks, *arguments).result()


def print_memory(peaks_by_workload):
    rows = []
    for name, found in peaks_by_workload.items():
        share, megabytes = found["saving"] / found["state"], {key: number(size / 1e6) for key, size in found.items()}
        saving = marked(f"{megabytes['saving']}, or {share:.2f}x", share <= 1.1)
        streaming = marked(megabytes["streaming"], found["streaming"] <= _BUDGET)
        restoring = marked(megabytes["restoring"], found["restoring"] <= 256e6)
        rows.append([name, megabytes["state"], saving, streaming, restoring])
    header = ["Saving (target: 1.1x)", f"With max_staging_bytes of {number(_BUDGET / 1e6)}", "Restoring (target: 256)"]
    print_table("Peak host memory above the live objects, in MB", ["", "State", *header], rows)


def _steady_bytes(workload, location, count):
    """Of the third save, which is the first that can share files."""
    with CheckpointManager(location, **workload.parts) as manager:
        manager.restore()
        for _ in range(3):
            workload.step()
            before = count()
            manager.save()
            manager.wait()
        return count() - before


def print_frozen(scale, device, root):
    workload = finetune(scale, device)
    with tempfile.TemporaryDirectory(dir=root) as directory:
        torch.save(workload.state_dict(), whole := Path(directory, "whole.pt"))
        peer = whole.stat().st_size
        sent = {"Disk": _steady_bytes(workload, f"{directory}/run", lambda: psutil.Process().io_counters().write_bytes)}
        with s3.serve(directory) as server, mock.patch.dict(os.environ, s3.environment(server.endpoint)):
            sent["S3, counted on the loopback interface"] = _steady_bytes(
                workload, server.new_url(), lambda: psutil.net_io_counters(pernic=True)["lo"].bytes_sent
            )
    rows = [
        [store, number(peer / 1e6), number(size / 1e6), marked(f"{peer / size:.1f}x", peer / size >= 5)]
        for store, size in sent.items()
    ]
    title = f"MB written per save of a fine-tune, 95% frozen: {workload.describe()}"
    print_table(title, ["", "torch.save", "ckptmgr", "Fewer (target: 5x)"], rows)
