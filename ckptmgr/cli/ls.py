"""`ckptmgr ls`: a run's checkpoints, and why each is there."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import typer

from ckptmgr.cli import formatting
from ckptmgr.cli.arguments import AllowPickle, Json, RunArgument, Storage
from ckptmgr.cli.sources import own, refuse_directory_of_runs, run_around, store_at, use
from ckptmgr.cli.terminal import Styled, complain, print_json, say, table
from ckptmgr.errors import OptionError, listed
from ckptmgr.run import Checkpoint, Listing
from ckptmgr.run.pruning import keep_reasons, recorded_keep
from ckptmgr.run.records import RunSummary
from ckptmgr.run.timeline import Timeline
from ckptmgr.run.verifying import is_gone
from ckptmgr.storage import LocalStore
from ckptmgr.threads import parallel_map
lazy from ckptmgr.interop.source import Source

Entry = dict[str, Any]
Metric = Annotated[str | None, typer.Option("--metric", metavar="NAME", help="In place of the monitored metric.")]
_ENDINGS = {
    "finished": "Finished",
    "closed": "Closed",
    "signal": "Stopped by a signal",
    "diverged": "Diverged",
    "error": "Ended by an error",
}
_STYLES = {"damaged": "red", "diverged": "yellow", "set aside": "dim", "best": "green"}


def ls(
    run: RunArgument,
    metric: Metric = None,
    as_json: Json = False,
    allow_pickle: AllowPickle = False,
    storage: Storage = None,
) -> None:
    """List a run's checkpoints, and why each is kept.

    EPOCH is the last finished one, counted from 0. A checkpoint shows as damaged if a file is missing or of another
    size. To check contents, use verify.

    \b
    Example:
      ckptmgr ls runs/exp
      ckptmgr ls s3://bucket/exp --json
    """
    store = store_at(run, storage)
    listing, found = None, own(store)
    if isinstance(found, Checkpoint):
        around = run_around(found)
        entries = [entry for entry in (_entries(around) if around else ()) if entry["path"] == str(found.store)]
        entries = entries or [entry_of(found, ["damaged"] if found.damage(read=False) else [])]
    elif found:
        listing, entries = found, _entries(found)
        for problem in listing.unreadable.values():
            complain(f"{problem}.")
    else:
        refuse_directory_of_runs(store)
        entries = use(store, _foreign_entries, allow_pickle)
    if as_json:
        print_json(entries)
    elif listing:
        _print_run(Timeline.read(listing), entries, metric)
    else:
        print_entries(entries, metric or entries[-1]["monitor"])


def chosen_metric(timeline: Timeline, asked: str | None) -> str | None:
    """The one asked for, or else the monitored one, or else the first that was reported."""
    known = timeline.metrics
    if asked and asked not in known:
        raise OptionError(f"{asked} was never reported in this run. It has {listed(known) or 'no metrics'}.")
    return asked or (timeline.monitor if timeline.monitor in known else next(iter(known), None))


def entry_of(checkpoint: Checkpoint, kept: list[str]) -> Entry:
    manifest = checkpoint.manifest
    stored = {"size": manifest.size, "created": manifest.created, "saved_for": manifest.reason}
    return _entry(manifest, str(checkpoint.store), kept) | stored


def _entry(summary: RunSummary, path: str, kept: list[str]) -> Entry:
    progress = {"step": summary.step, "epoch": summary.epoch, "metrics": summary.metrics}
    return {**progress, "monitor": summary.monitor, "path": path, "kept": kept, "size": None, "created": None}


def _entries(listing: Listing) -> list[Entry]:
    threads = 1 if isinstance(listing.store, LocalStore) else listing.store.threads
    damage = parallel_map(lambda item: item.damage(read=False), listing.checkpoints, threads)
    suspects = [item for item, problems in zip(listing.checkpoints, damage, strict=True) if problems]
    gone = {item.order for item in suspects if is_gone(item)}
    reasons = keep_reasons(listing, recorded_keep(listing), frozenset(item.order for item in suspects))
    return [entry_of(item, reasons[item.order]) for item in listing.checkpoints if item.order not in gone]


def _foreign_entries(source: Source) -> list[Entry]:
    best = source.open_best()
    entries = [_entry(best.summary, best.location, ["best"])] if best and best is not source else []
    return [*entries, _entry(source.summary, source.location, ["last", "best"] if best is source else ["last"])]


def print_entries(entries: Sequence[Entry], metric: str | None, fates: Mapping[str, Styled] | None = None) -> None:
    """`fates` has words, by path, to show in place of the reasons."""

    def row(entry: Entry) -> list[Styled]:
        style = next((style for reason, style in _STYLES.items() if reason in entry["kept"]), "")
        score = formatting.number(float(entry["metrics"][metric])) if metric in entry["metrics"] else "-"
        cells = [
            formatting.base_name(entry["path"]),
            f"{entry['step']:,}",
            str(entry["epoch"]) if entry["epoch"] >= 0 else "-",
            *([score] if metric else []),
            formatting.size(entry["size"]) if entry["size"] is not None else "-",
            formatting.age(entry["created"]) if entry["created"] is not None else "-",
        ]
        fate = (fates or {}).get(entry["path"], (", ".join(entry["kept"]) or "-", style))
        return [*((cell, style) for cell in cells), fate]

    header = ["CHECKPOINT", "STEP", "EPOCH", *([metric] if metric else []), "SIZE", "AGE", "KEPT AS"]
    table(map(row, entries), header, right=range(1, len(header) - 1))


def _print_run(timeline: Timeline, entries: list[Entry], asked: str | None) -> None:
    listing, metric = timeline.listing, chosen_metric(timeline, asked)
    if entries:
        print_entries(entries, metric)
        say()
    if metric and len(line := timeline.scores(metric)[0]) > 1:
        values = list(line.values())
        ends = f"  {formatting.number(values[0])} to {formatting.number(values[-1])}"
        best = listing.current[-1].manifest.best if listing.current and metric == timeline.monitor else None
        peak = f", best {formatting.number(best.value)} at step {best.step:,}" if best else ""
        say((metric, "bold"), "  ", (formatting.sparkline(values), "cyan"), ends, peak)
    summary = [formatting.counted(len(entries), "checkpoint"), formatting.size(sum(entry["size"] for entry in entries))]
    if listing.unfinished:
        summary.append(formatting.counted(len(listing.unfinished), "unfinished save"))
    fate = " Running, or killed." if listing.start else ""
    if ending := timeline.ending:
        fate = f" {_ENDINGS.get(ending.reason, f'Ended ({ending.reason})')} at step {ending.step:,}."
    say(f"{', '.join(summary)}.{fate}")
