"""`ckptmgr show`."""

import math
from collections import Counter
from typing import Annotated, Any

import msgspec

from ckptmgr.cli.arguments import AllowPickle, Json, SourceArgument, Storage, Which, option
from ckptmgr.cli.formatting import (
    base_name,
    command_line,
    counted,
    format_age,
    format_number,
    format_size,
    format_value,
    short_path,
)
from ckptmgr.cli.sources import parse_which, run_around, store_at, use
from ckptmgr.cli.terminal import Styled, print_json, say, section, table
from ckptmgr.errors import listed
from ckptmgr.run import Checkpoint
from ckptmgr.run.history import read_starts
from ckptmgr.run.launch import concealing
from ckptmgr.storage import reporting
lazy from ckptmgr.engine.lazy import Stored
lazy from ckptmgr.interop.inventory import dotted, dtype_name, settings, tensors_by_part
lazy from ckptmgr.interop.source import Source

Report = dict[str, Any]
_MOST_SETTINGS = 40
_SCORED = {"ema": " (of the averaged weights)", "scored": " (of weights that the script had swapped in)"}


def show(
    source: SourceArgument,
    which: Which = "last",
    tensors: Annotated[bool, option("--tensors", "List each tensor's name, shape and dtype.")] = False,
    as_json: Json = False,
    allow_pickle: AllowPickle = False,
    storage: Storage = None,
) -> None:
    """Tell what a source is, and whether it can resume.

    SOURCE is a run, one checkpoint, a release or another tool's file. No weights are read, where the format allows.

    \b
    Example:
      ckptmgr show runs/exp --which best
      ckptmgr show last.ckpt --tensors
    """

    def tell(opened: Source) -> None:
        report = _report(opened, tensors)
        if as_json:
            print_json(report)
        else:
            _print_report(opened, report)

    use(store_at(source, storage), tell, allow_pickle, parse_which(which))


def _report(source: Source, with_tensors: bool) -> Report:
    summary, parts = source.summary, tensors_by_part(source)
    seen: set[int] = set()

    def measure(tensors: dict[str, Stored]) -> Report:
        own = list({id(tensor): tensor for tensor in tensors.values() if id(tensor) not in seen}.values())
        seen.update(map(id, own))
        dtypes = [name for name, _ in Counter(map(dtype_name, own)).most_common()]
        elements, size = sum(math.prod(tensor.shape) for tensor in own), sum(tensor.nbytes for tensor in own)
        return {"tensors": len(tensors), "elements": elements, "size": size, "dtypes": dtypes}

    report = {
        "path": source.location,
        "kind": source.kind,
        "resumable": source.resumable and not (source.checkpoint and source.checkpoint.diverged),
        **{key: getattr(summary, key) for key in ("step", "epoch", "metrics", "monitor", "mode", "weights")},
        "best": summary.best and {key: getattr(summary.best, key) for key in ("value", "step", "epoch")},
        **(_origin(source.checkpoint) if source.checkpoint else {}),
        "parts": {part: measure(tensors) for part, tensors in parts.items()},
        **settings(source),
    }
    if with_tensors:
        report["tensors"] = [
            {"part": part, "name": name, "shape": list(tensor.shape), "dtype": dtype_name(tensor)}
            for part, tensors in parts.items()
            for name, tensor in tensors.items()
        ]
    return report


def _origin(checkpoint: Checkpoint) -> Report:
    """How it came about, as far as the run around it still tells."""
    manifest, run = checkpoint.manifest, run_around(checkpoint)
    generations, beside = {*manifest.lineage, manifest.order[0]}, run.checkpoints if run else []
    with reporting(f"read the run of {checkpoint.store}"):
        line = [start for start in read_starts(run.store) if start.generation in generations] if run else []
    parent = next((item for item in beside if item.digest == manifest.parent), None)
    return {
        **{key: getattr(manifest, key) for key in ("run", "created", "size", "world_size", "diverged", "parent")},
        "saved_for": manifest.reason,
        "digest": checkpoint.digest,
        "parent_path": parent and str(parent.store),
        "set_aside": any(item.set_aside for item in beside if item.order == manifest.order),
        "resumed_at": [start.step for start in line[::-1][1:]],
        "started_from": line[-1].parent if line and not line[-1].lineage else None,
        "launch": msgspec.to_builtins(line[0].launch and concealing(line[0].launch)) if line else None,
    }


def _print_report(source: Source, report: Report) -> None:
    say((short_path(source.location), "bold"))
    table(([(name, "dim"), fact] for name, fact in _facts(source, report).items() if fact), indent=2)
    say()
    rows: list[list[Styled]] = []
    for part, of in report["parts"].items():
        dtypes = ", ".join(of["dtypes"]) or "shared"
        rows.append([part, f"{of['tensors']:,}", f"{of['elements']:,}", format_size(of["size"]), dtypes])
    table(rows, ["PART", "TENSORS", "ELEMENTS", "SIZE", "DTYPE"], right=(1, 2, 3), indent=2)
    for group in ("metadata", "hyperparameters", "config"):
        values = report.get(group, {})
        # Class names read better as one line than as one line each.
        pairs = values.items() if group == "metadata" else dotted(values)
        rows = [[(key, "dim"), format_value(value)] for key, value in pairs]
        section(group.capitalize(), rows, _MOST_SETTINGS, ", which --json has")
    if "tensors" in report:
        say()
        lines = ([of["part"], of["name"], str(of["shape"]), of["dtype"]] for of in report["tensors"])
        table(lines, ["PART", "TENSOR", "SHAPE", "DTYPE"], indent=2)


def _facts(source: Source, report: Report) -> dict[str, Styled]:
    summary, best = source.summary, source.summary.best
    scores = ", ".join(f"{name} {format_number(float(value))}" for name, value in summary.metrics.items())
    finished = f", {counted(summary.epoch + 1, 'epoch')} done" if summary.epoch >= 0 else ""
    facts: dict[str, Styled] = {
        "kind": source.kind + (", set aside" if report.get("set_aside") else ""),
        "resumes": ("yes", "green") if source.resumable else ("no: it holds weights only. Use init_from", "yellow"),
        "progress": f"step {summary.step:,}{finished}" if source.resumable or summary.step else "",
        "metrics": scores + (_SCORED.get(summary.weights, "") if scores else ""),
        "best": f"{summary.monitor} {format_number(best.value)} at step {best.step:,}" if best else "",
    }
    if source.checkpoint:
        if report["diverged"]:
            facts["resumes"] = ("no: its weights are not finite", "red")
        ranks = f", by {report['world_size']} ranks" if report["world_size"] > 1 else ""
        steps = listed([f"step {step:,}" for step in reversed(report["resumed_at"])], 5)
        story = [
            f"started from {report['started_from']}" if report["started_from"] else "",
            f"resumed at {steps}" if steps else "",
        ]
        facts |= {
            "saved": f"{format_age(report['created'])} ago ({report['saved_for']}){ranks}, "
            f"{format_size(report['size'])}",
            "digest": report["digest"],
            "parent": base_name(report["parent_path"]) if report["parent_path"] else report["parent"] or "",
            "lineage": "; ".join(filter(None, story)),
            "command": command_line(report["launch"]["command"]) if report["launch"] else "",
        }
    return facts
