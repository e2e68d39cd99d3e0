"""Drawing a run's timeline. Needs matplotlib."""

import io
import math
from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from ckptmgr.cli.formatting import base_name, counted, format_number, format_size
from ckptmgr.log import printable
from ckptmgr.run.records import Event
from ckptmgr.run.timeline import Timeline

_BLUE, _GREEN, _ORANGE, _RED, _GREY, _INK = "#2563eb", "#059669", "#d97706", "#dc2626", "#9ca3af", "#374151"
_STYLE: Any = {
    "text.parse_math": False,  # names come from a file
    "text.usetex": False,
    "font.size": 10,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"), _INK),
    **dict.fromkeys(("axes.edgecolor", "xtick.color", "ytick.color"), _GREY),
    **dict.fromkeys(("axes.spines.top", "axes.spines.right", "legend.frameon"), False),
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "grid.color": "#eceef1",
}


def render(timeline: Timeline, metric: str | None, image_format: str) -> bytes:
    with matplotlib.rc_context(_STYLE):
        draw(timeline, metric).savefig(image := io.BytesIO(), format=image_format, dpi=150)
    return image.getvalue()


def draw(timeline: Timeline, metric: str | None) -> Figure:
    """The metric above, what saving cost below. A panel with nothing to show is left out."""
    saves = timeline.saves
    heights = [3.0] * bool(metric) + [1.3] * bool(saves)
    figure = Figure(figsize=(9, 1.2 + sum(heights)), layout="constrained")
    panels = figure.subplots(len(heights), sharex=True, height_ratios=heights, squeeze=False)[:, 0]
    figure.suptitle(printable(base_name(timeline.listing.store)), x=0.01, ha="left", size=13, weight="bold")
    if metric:
        _draw_metric(panels[0], timeline, metric)
    if saves:
        _draw_cost(panels[-1], saves)
    for rollback, style in ((False, {"color": _GREY, "ls": ":"}), (True, {"color": _RED, "ls": "--"})):
        steps = sorted({start.step for start, went_back in timeline.restarts() if went_back == rollback})
        for panel in panels if steps else ():
            label = ("rolled back to" if rollback else "resumed") if panel is panels[0] else None
            panel.vlines(steps, 0, 1, transform=panel.get_xaxis_transform(), lw=1.1, zorder=1, label=label, **style)
    for panel in panels:
        panel.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=7, fontsize=9, borderaxespad=0.1, columnspacing=1)
    panels[-1].set_xlabel("step")
    panels[-1].xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    panels[-1].xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    return figure


def _draw_metric(panel: Axes, timeline: Timeline, metric: str) -> None:
    listing = timeline.listing
    line, branches = timeline.scores(metric)
    panel.set_ylabel(printable(metric))
    panel.plot(list(line), list(line.values()), color=_BLUE, lw=1.8, marker="." if len(line) < 60 else None, zorder=3)
    for position, branch in enumerate(branches):
        fork = [step for step in line if step < min(branch)][-1:]
        shown = {**{step: line[step] for step in fork}, **branch}
        panel.plot(list(shown), list(shown.values()), color=_GREY, lw=1.3, label=None if position else "left behind")
    if broken := [step for series in (line, *branches) for step, value in series.items() if not math.isfinite(value)]:
        along_top = panel.get_xaxis_transform()
        panel.plot(broken, [0.97] * len(broken), "x", color=_RED, transform=along_top, label="not finite")

    scored = [item for item in listing.checkpoints if math.isfinite(item.metrics.get(metric, math.nan))]
    for aside, color, label in ((True, _GREY, "set aside"), (False, _BLUE, "kept")):
        if points := [(item.step, item.metrics[metric]) for item in scored if item.set_aside == aside]:
            panel.plot(*zip(*points, strict=True), "o", ms=7, mfc="white", mec=color, mew=1.6, zorder=4, label=label)
    if unscored := sorted({item.step for item in listing.current} - {item.step for item in scored}):
        on_axis: Any = {"transform": panel.get_xaxis_transform(), "clip_on": False, "zorder": 4}
        panel.plot(unscored, [0] * len(unscored), "^", color=_BLUE, label="kept, no score", **on_axis)
    best = listing.newest and listing.newest.best
    if best and best.step in line:
        label = f"best {format_number(best.value)}" if metric == timeline.monitor else "best"
        panel.plot(best.step, line[best.step], "*", ms=17, color=_GREEN, mec="white", zorder=5, label=label)
    panel.margins(y=0.1)


def _draw_cost(panel: Axes, saves: Sequence[Event]) -> None:
    steps, slowest = [save.step for save in saves], max(max(save.seconds, save.stall) for save in saves)
    scale, unit = (1, "s") if slowest >= 2 else (1000, "ms")
    panel.plot(steps, [save.seconds * scale for save in saves], ".", color=_INK, label="until durable")
    panel.plot(steps, [save.stall * scale for save in saves], ".", color=_ORANGE, label="training waited")
    panel.set_ylabel(f"save cost ({unit})")
    panel.set_ylim(0, 1.15 * scale * slowest or 1)
    stalled, written = sum(save.stall for save in saves), sum(save.written for save in saves)
    summary = f"{counted(len(saves), 'save')}, {format_size(written)} written, {stalled:,.2f} s waited in all"
    panel.set_title(summary, loc="left", size=9)
