"""The results as Markdown tables."""

import statistics
from typing import NamedTuple

from benchmarks import fits
from benchmarks.saving import DISK, OURS, PEERS

TITLES = {
    "stall": "Stall",
    "first": "First save's stall",
    "lost": "Loop time lost",
    "cpu": "CPU time",
    "durable": "Time to durable",
    "restore": "Cold restore",
}


def print_table(title, header, rows):
    print(f"\n### {title}\n")
    print("| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|")
    for row in rows:
        print("| " + " | ".join(row) + " |", flush=True)


def number(value):
    return f"{value:,.0f}" if abs(value) >= 10 else f"{value:.1f}"


def spread(samples, scale=1e3):
    """The median and the range."""
    if not samples:
        return ""
    low, middle, high = (number(scale * value) for value in (min(samples), statistics.median(samples), max(samples)))
    return middle if len(samples) == 1 else f"{middle} ({low} to {high})"


def ratio(theirs, ours, meets=None, show="{:.1f}x".format):
    """Round by round: the median and the range. A loss of time can come out at nothing, or less, in a noisy round."""
    ratios = [max(a, 0) / b if b > 0 else float("inf") for a, b in zip(theirs, ours, strict=True)]
    middle = statistics.median(ratios)
    if middle == float("inf"):
        return "within the noise"
    high = "noise" if max(ratios) == float("inf") else show(max(ratios))
    text = show(middle) if len(ratios) == 1 else f"{show(middle)} ({show(min(ratios))} to {high})"
    return marked(text, meets is None or meets(middle))


def marked(text, met):
    return text if met else f"{text}, **missed**"


def print_times(title, results, lines):
    shown = [line for line in TITLES if line in lines]
    rows = [[name, *(spread(times.get(line)) for line in shown)] for name, times in results.items() if times]
    print_table(f"{title}, in ms", ["", *(TITLES[line] for line in shown)], [row for row in rows if any(row[1:])])


class Comparison(NamedTuple):
    line: str
    against: list[str]
    targets: dict[str, float]
    """By workload. On any other there is none."""


def _peers(condition=lambda kind: True):
    return [kind.name for kind in PEERS.values() if condition(kind)]


def _both(target):
    return {"transformer": target, "detector": target}


COMPARISONS = {
    "Stall": Comparison("stall", _peers(), {"transformer": 3, "detector": 2}),
    "Stall, against peers that need no lock in the script": Comparison(
        "stall", _peers(lambda kind: kind is not PEERS["torch_checkpointing"]), {"transformer": 3, "detector": 2}
    ),
    "Stall, against tuned DCP": Comparison("stall", [PEERS["dcp-tuned"].name], {"20gb": 5}),
    "Loop time lost, against Lightning and DCP": Comparison(
        "lost", _peers(lambda kind: kind.name.startswith(("Lightning", "DCP"))), _both(2)
    ),
    "Loop time lost": Comparison("lost", _peers(), _both(1)),
    "CPU time, against asynchronous peers": Comparison("cpu", _peers(lambda kind: kind.asynchronous), _both(3)),
    "Time to durable": Comparison("durable", _peers(), {"detector": 2}),
    "Write rate, of the disk's": Comparison("durable", [DISK], {"transformer": 0.9}),
    "Cold restore": Comparison("restore", _peers(), _both(2)),
    "Cold restore, against a resumed Lightning fit": Comparison(
        "restore", _peers(lambda kind: issubclass(kind, fits.InFit)), {}
    ),
    "Read rate, of the disk's": Comparison("restore", [DISK], {}),
}


def print_ratios(workload, title, results, lines):
    ours, rows = [kind.name for kind in OURS.values() if kind.name in results], []
    for label, (line, against, targets) in COMPARISONS.items():
        measured = [name for name in against if results.get(name, {}).get(line)]
        if line not in lines or not measured or ("20gb" in targets and workload != "20gb"):
            continue
        best, target = min(measured, key=lambda name: statistics.median(results[name][line])), targets.get(workload)
        if (
            label.startswith("Stall,") and rows and rows[0][1] == best and workload != "20gb"
        ):  # it would repeat the first row
            continue
        show = "{:.0%}".format if best == DISK else "{:.1f}x".format
        cells = [
            ratio(results[best][line], results[name][line], target and float(target).__le__, show) for name in ours
        ]
        rows.append([label, best, show(target) if target else "", *cells])
    if {"first", "stall"} <= lines:
        cells = [ratio(results[name]["first"], results[name]["stall"], lambda value: value <= 2) for name in ours]
        rows.append(["First save's stall", "its own later ones", "at most 2.0x", *cells])
    if ours and rows:
        print_table(f"{title}, against the best peer", ["", "Best peer", "Target", *ours], rows)
