"""Numbers, times and places as people read them."""

import math
import os
import re
import shlex
import time
from collections.abc import Sequence

from ckptmgr.redact import redact_command
from ckptmgr.run.records import RunSummary
lazy from ckptmgr.interop.source import Source

_BARS = "▁▂▃▄▅▆▇█"


def format_size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 999.5 or unit == "TB":
            break
        count /= 1000
    return f"{count:.0f} {unit}" if unit == "B" or count >= 99.95 else f"{count:.1f} {unit}"


def format_number(value: float) -> str:
    return f"{value:.4f}" if 0.01 <= abs(value) < 100 or value == 0 else f"{value:.5g}"


def format_percent(fraction: float) -> str:
    return f"{fraction:,.0%}" if 1 <= fraction < 1e6 else f"{100 * fraction:.3g}%"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_age(created: float) -> str:
    seconds = max(0.0, time.time() - created)
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit}"
    return f"{seconds:.0f} s"


def format_position(summary: RunSummary) -> str:
    """Such as `step 1,200 (3 epochs done, val/acc 0.9100)`."""
    details = [f"{counted(summary.epoch + 1, 'epoch')} done"] if summary.epoch >= 0 else []
    if summary.monitor in summary.metrics:
        details.append(f"{summary.monitor} {format_number(float(summary.metrics[summary.monitor]))}")
    return f"step {summary.step:,}" + (f" ({', '.join(details)})" if details else "")


def short_path(location: object) -> str:
    """A path below the current directory is shortened."""
    return str(location).removeprefix(os.path.join(os.getcwd(), "")) if os.getcwd() != os.sep else str(location)


def base_name(location: object) -> str:
    return str(location).replace(os.sep, "/").rpartition("/")[2]


def command_line(arguments: Sequence[str]) -> str:
    return shlex.join(redact_command(arguments))


def sparkline(values: Sequence[float], width: int = 40) -> str:
    """A value that is not finite shows as `!`."""
    count = min(width, len(values))
    shown = [values[(i + 1) * len(values) // count - 1] / 2 for i in range(count)]  # halved, so no span overflows
    finite = [value for value in shown if math.isfinite(value)]
    low, high = min(finite, default=0), max(finite, default=0)
    return "".join(
        "!" if not math.isfinite(value) else _BARS[round(7 * ((value - low) / (high - low))) if high > low else 3]
        for value in shown
    )


def format_value(setting: object, width: int = 80) -> str:
    """On one line, with quotes only where text could be taken for something else."""
    if isinstance(setting, dict):
        text = "{" + ", ".join(f"{key}: {format_value(item)}" for key, item in setting.items()) + "}"
    elif isinstance(setting, list):
        text = "[" + ", ".join(map(format_value, setting)) + "]"
    elif isinstance(setting, str) and not re.search(r"^(None|True|False|nan|inf|[-+.\de]*)$|^\s|\s$|,", setting):
        text = setting
    else:
        text = repr(setting)
    return text if len(text) <= width else f"{text[: width - 3]}..."


def describe_source(source: Source, live: bool = False) -> str:
    """Where in training a source stands, or else what it is."""
    averaged = "ema" in source.tree and source.summary.weights == "ema" and not live
    text = format_position(source.summary) if source.resumable else source.kind
    return f"{text}, averaged weights" if averaged else text
