"""The README's chart."""

import statistics

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.report import TITLES, number
from benchmarks.saving import DISK

LINES = ("stall", "lost", "cpu", "durable", "restore")
_OURS, _PEER, _INK = "#1f6feb", "#aab2bd", "#24292f"


def draw(results_by_title, path):
    with rc_context({"font.size": 9, "text.color": _INK, "svg.hashsalt": "ckptmgr"}):
        figure = Figure(figsize=(11, 2.7 * len(results_by_title) + 0.2), layout="constrained")
        rows = figure.subfigures(len(results_by_title), squeeze=False)[:, 0]
        for row, (title, results) in zip(rows, results_by_title.items(), strict=True):
            row.suptitle(f"{title}. Median milliseconds: less is better", x=0.01, ha="left", fontweight="bold")
            for axes, line in zip(row.subplots(1, len(LINES), sharey=True), LINES, strict=True):
                _bars(axes, line, {name: times[line] for name, times in results.items() if name != DISK})
        figure.savefig(path, facecolor="white", dpi=120, metadata={"Date": None})


def _bars(axes, line, samples):
    medians = [1e3 * statistics.median(seconds) for seconds in samples.values()]
    colours = [_OURS if name.startswith("ckptmgr") else _PEER for name in samples]
    bars = axes.barh(list(samples), [max(median, 0) for median in medians], 0.7, color=colours)
    axes.bar_label(bars, list(map(number, medians)), padding=3)
    axes.set_title(TITLES[line], loc="left", fontsize=10)
    axes.set(xlim=(0, 1.4 * max(*medians, 1)), ylim=(len(samples) - 0.5, -0.5), xticks=[])
    axes.tick_params(length=0, labelcolor=_INK)
    axes.spines[:].set_visible(False)
