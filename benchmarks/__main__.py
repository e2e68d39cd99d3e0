"""ckptmgr beside other ways to checkpoint, as Markdown tables. See docs/reference/performance.md. Linux only."""

import argparse
import logging
import os
import re
import sys
import time
import warnings
from importlib.metadata import version
from pathlib import Path

import psutil
import torch

from benchmarks import chart, linearity, overheads, report, resources, saving
from benchmarks.workloads import EVERY_WORKLOAD, SHAPES, WORKLOADS

LINES = [*report.TITLES, "frozen", "idle", "ema", "memory"]
GPU_WAYS = ["manager", "overlap", "callback", "dcp-tuned"]
CHART = Path(__file__).resolve().parents[1] / "docs" / "benchmark.svg"


def parse():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--lines", nargs="+", choices=LINES, default=LINES, help="what to measure; by default everything")
    add("--workloads", nargs="+", choices=EVERY_WORKLOAD, help="by default the transformer and the detector")
    add("--ways", nargs="+", choices=saving.WAYS, help="by default the manager, the callback and every peer")
    add("--rounds", type=int, default=5)
    add("--scale", type=float, default=1, help="multiplies the size of each workload")
    add("--shapes", action="store_true", help=f"run these workloads instead: {', '.join(SHAPES)}")
    add("--linearity", action="store_true", help="only check the growth at ten times the size and the tensor count")
    add("--gpu", action="store_true", help="train on a CUDA device, by default the 20gb workload against tuned DCP")
    add("--directory", help="on the disk to measure; by default the system's temporary one")
    add("--chart", type=Path, help="where to draw it; a run with no other option draws docs/benchmark.svg")
    options = parser.parse_args()
    if options.gpu and not torch.cuda.is_available():
        parser.error("--gpu needs a CUDA device")
    if options.rounds < 1 or options.scale <= 0:
        parser.error("--rounds and --scale must be above 0")
    if options.chart and not set(chart.LINES) <= set(options.lines):
        parser.error(f"the chart needs the lines {', '.join(chart.LINES)}")
    options.chart = CHART if options == parser.parse_args([]) else options.chart
    options.lines, options.device = set(options.lines), "cuda" if options.gpu else "cpu"
    options.workloads = options.workloads or list(SHAPES if options.shapes else ["20gb"] if options.gpu else WORKLOADS)
    options.ways = options.ways or (GPU_WAYS if options.gpu else [way for way in saving.WAYS if way != "overlap"])
    return options


def print_machine(options):
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    parts = [
        f"{os.cpu_count()} cores" + (f" ({processor[1]})" if processor else ""),
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        *([torch.cuda.get_device_name()] if options.gpu else []),
        f"Python {sys.version.split()[0]}",
        *(f"{package} {version(package)}" for package in ("torch", "lightning", "safetensors")),
    ]
    print(f"{', '.join(parts)}. Rounds: {options.rounds}. Each cell is their median and range.")


def compare(name, workload, options):
    kinds = []
    for kind in map(saving.WAYS.get, options.ways):
        if reason := saving.reason_to_skip(kind, workload):
            print(f"\n{kind.name} is left out of {name}: {reason}.")
        else:
            kinds.append(kind)
    results = saving.compare(workload, kinds, options.lines, options.rounds, options.directory)
    report.print_times(f"{name}: {workload.describe()}", results, options.lines)
    report.print_ratios(name, name, results, options.lines)
    return results


def measure(options):
    where, charted, averages, memory = (options.device, options.directory), {}, [], {}
    for name in options.workloads:
        if "memory" in options.lines:
            memory[name] = resources.peaks(name, options.scale, *where)
        if not options.lines & {*report.TITLES, "ema"}:
            continue
        workload = EVERY_WORKLOAD[name](options.scale, options.device)
        if options.lines & set(report.TITLES):
            charted[f"{name.capitalize()}: {workload.describe()}"] = compare(name, workload, options)
        if "ema" in options.lines and workload.ema:
            averages.append(overheads.ema_row(name, workload))
        del workload
    if options.chart:
        chart.draw(charted, options.chart)
    if averages:
        overheads.print_ema(averages)
    if memory:
        resources.print_memory(memory)
    if "idle" in options.lines:
        overheads.print_idle_step(2 * options.rounds, options.directory)
    if "frozen" in options.lines:
        resources.print_frozen(options.scale, *where)


def main():
    options, began = parse(), time.monotonic()
    warnings.simplefilter("ignore")
    for name in ("ckptmgr", "lightning.pytorch"):
        logging.getLogger(name).setLevel(logging.WARNING)
    print_machine(options)
    if options.linearity:
        linearity.print_linearity(options.scale, options.device, options.rounds, options.directory)
    else:
        measure(options)
    print(f"\nThat took {(time.monotonic() - began) / 60:.1f} minutes.", file=sys.stderr)


if __name__ == "__main__":
    main()
