"""`ckptmgr ls`: a run's checkpoints, and why each is there."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from ckptmgr.cli.arguments import AllowPickle, Json, RunArgument, Storage, option
from ckptmgr.cli.formatting import base_name, counted, format_age, format_number, format_size, sparkline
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

Row = dict[str, Any]
Metric = Annotated[str | None, option("--metric NAME", "In place of the monitored metric.")]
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
        rows = [row for row in (_rows(around) if around else ()) if row["path"] == str(found.store)]
        rows = rows or [row_of(found, ["damaged"] if found.damage(read=False) else [])]
    elif found:
        listing, rows = found, _rows(found)
        for problem in listing.unreadable.values():
            complain(f"{problem}.")
    else:
        refuse_directory_of_runs(store)
        rows = use(store, _foreign_rows, allow_pickle)
    if as_json:
        print_json(rows)
    elif listing:
        _print_run(Timeline.read(listing), rows, metric)
    else:
        print_rows(rows, metric or rows[-1]["monitor"])


def chosen_metric(timeline: Timeline, asked: str | None) -> str | None:
    """The one asked for, or else the monitored one, or else the first that was reported."""
    known = timeline.metrics
    if asked and asked not in known:
        raise OptionError(f"{asked} was never reported in this run. It has {listed(known) or 'no metrics'}.")
    return asked or (timeline.monitor if timeline.monitor in known else next(iter(known), None))


def row_of(checkpoint: Checkpoint, kept: list[str]) -> Row:
    manifest = checkpoint.manifest
    stored = {"size": manifest.size, "created": manifest.created, "saved_for": manifest.reason}
    return _row(manifest, str(checkpoint.store), kept) | stored


def _row(summary: RunSummary, path: str, kept: list[str]) -> Row:
    progress = {"step": summary.step, "epoch": summary.epoch, "metrics": summary.metrics}
    return {**progress, "monitor": summary.monitor, "path": path, "kept": kept, "size": None, "created": None}


def _rows(listing: Listing) -> list[Row]:
    threads = 1 if isinstance(listing.store, LocalStore) else listing.store.threads
    damage = parallel_map(lambda item: item.damage(read=False), listing.checkpoints, threads)
    suspects = [item for item, problems in zip(listing.checkpoints, damage, strict=True) if problems]
    gone = {item.order for item in suspects if is_gone(item)}
    reasons = keep_reasons(listing, recorded_keep(listing), frozenset(item.order for item in suspects))
    return [row_of(item, reasons[item.order]) for item in listing.checkpoints if item.order not in gone]


def _foreign_rows(source: Source) -> list[Row]:
    best = source.open_best()
    rows = [_row(best.summary, best.location, ["best"])] if best and best is not source else []
    return [*rows, _row(source.summary, source.location, ["last", "best"] if best is source else ["last"])]


def print_rows(rows: Sequence[Row], metric: str | None, fates: Mapping[str, Styled] | None = None) -> None:
    """`fates` has words, by path, to show in place of the reasons."""

    def cells_of(row: Row) -> list[Styled]:
        style = next((style for reason, style in _STYLES.items() if reason in row["kept"]), "")
        score = format_number(float(row["metrics"][metric])) if metric in row["metrics"] else "-"
        cells = [
            base_name(row["path"]),
            f"{row['step']:,}",
            str(row["epoch"]) if row["epoch"] >= 0 else "-",
            *([score] if metric else []),
            format_size(row["size"]) if row["size"] is not None else "-",
            format_age(row["created"]) if row["created"] is not None else "-",
        ]
        fate = (fates or {}).get(row["path"], (", ".join(row["kept"]) or "-", style))
        return [*((cell, style) for cell in cells), fate]

    header = ["CHECKPOINT", "STEP", "EPOCH", *([metric] if metric else []), "SIZE", "AGE", "KEPT AS"]
    table(map(cells_of, rows), header, right=range(1, len(header) - 1))


def _print_run(timeline: Timeline, rows: list[Row], asked: str | None) -> None:
    listing, metric = timeline.listing, chosen_metric(timeline, asked)
    if rows:
        print_rows(rows, metric)
        say()
    if metric and len(line := timeline.scores(metric)[0]) > 1:
        values = list(line.values())
        ends = f"  {format_number(values[0])} to {format_number(values[-1])}"
        best = listing.newest.best if listing.newest and metric == timeline.monitor else None
        peak = f", best {format_number(best.value)} at step {best.step:,}" if best else ""
        say((metric, "bold"), "  ", (sparkline(values), "cyan"), ends, peak)
    summary = [counted(len(rows), "checkpoint"), format_size(sum(row["size"] for row in rows))]
    if listing.unfinished:
        summary.append(counted(len(listing.unfinished), "unfinished save"))
    fate = " Running, or killed." if listing.start else ""
    if ending := timeline.ending:
        fate = f" {_ENDINGS.get(ending.reason, f'Ended ({ending.reason})')} at step {ending.step:,}."
    say(f"{', '.join(summary)}.{fate}")
