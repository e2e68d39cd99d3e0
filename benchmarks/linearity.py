"""Whether ten times the size, or the number of tensors, costs at most about ten times as much."""

import statistics

from benchmarks import resources, saving
from benchmarks.report import TITLES, number, print_table
from benchmarks.ways import Manager
from benchmarks.workloads import WORKLOADS

_LINES = ("stall", "cpu", "durable", "restore")
_SMALLER = {"transformer": 2 / 9, "detector": 1}


def _costs(name, scale, device, rounds, root):
    memory = resources.peaks(name, scale, device, root)
    workload = WORKLOADS[name](scale, device)
    times = saving.compare(workload, [Manager], set(_LINES), rounds, root)[Manager.name]
    return workload.describe(), [*(1e3 * statistics.median(times[line]) for line in _LINES), memory["saving"] / 1e6]


def print_linearity(scale, device, rounds, root):
    rows = []
    for name, smaller in _SMALLER.items():
        sizes = [_costs(name, scale * smaller * factor, device, rounds, root) for factor in (1, 10)]
        rows += [[f"{name}: {description}", *map(number, costs)] for description, costs in sizes]
        rows.append(
            ["Growth", *(f"{large / small:.1f}x" for small, large in zip(sizes[0][1], sizes[1][1], strict=True))]
        )
    print_table("At ten times the size", ["", *(f"{TITLES[line]}, ms" for line in _LINES), "Memory to save, MB"], rows)
