"""`ckptmgr prune`."""

from dataclasses import replace
from typing import Annotated

import typer

from ckptmgr.cli.arguments import Json, RunArgument, Storage, option
from ckptmgr.cli.formatting import counted, format_size
from ckptmgr.cli.ls import print_rows, row_of
from ckptmgr.cli.sources import read_run, store_at
from ckptmgr.cli.terminal import Styled, complain, print_json, progress_bar, say
from ckptmgr.run.keep import Keep
from ckptmgr.run.pruning import Pruning, recorded_keep


def prune(
    run: RunArgument,
    keep_last: Annotated[int | None, option("--keep-last N", "Keep the newest N.", min=0)] = None,
    keep_best: Annotated[int | None, option("--keep-best N", "Keep the best N.", min=0)] = None,
    keep_every_steps: Annotated[
        int | None, option("--keep-every-steps N", "Keep those at multiples of N steps. 0 is off.", min=0)
    ] = None,
    set_aside: Annotated[bool, option("--set-aside", "Also delete what rollbacks have set aside.")] = False,
    dry_run: Annotated[bool, option("--dry-run", "Only print what would be deleted.")] = False,
    as_json: Json = False,
    storage: Storage = None,
) -> None:
    """Delete what the keep rules do not keep, and debris.

    A rule that is not given is the run's own. The last and the best checkpoint always stay, and are checked before
    anything goes. This is safe while the run is training.

    \b
    Example:
      ckptmgr prune runs/exp --keep-last 1 --dry-run
      ckptmgr prune runs/exp --set-aside
    """
    listing = read_run(store_at(run, storage))
    rules = {"last": keep_last, "best": keep_best, "every_steps": keep_every_steps}
    given = {name: value for name, value in rules.items() if value is not None}
    keep = replace(recorded_keep(listing) or Keep(), **given) if given else None
    with progress_bar("Checking what stays") as progress:
        plan = Pruning.plan(listing.store, keep, set_aside=set_aside, progress=progress)
    if not dry_run:
        plan.apply()
    (_print_json if as_json else _print_report)(plan, dry_run)
    for problem in plan.damage:
        complain(f"{problem}. That checkpoint stays, but does not count as kept.")
    raise typer.Exit(1 if plan.damage else 0)


def _print_json(plan: Pruning, dry_run: bool) -> None:
    rows = {item.order: row_of(item, plan.reasons[item.order]) for item in plan.listing.checkpoints}
    deleted = [rows.pop(item.order) for item in plan.to_delete]
    report = {"deleted": deleted, "kept": list(rows.values()), "debris": plan.debris, "in_flight": plan.in_flight}
    print_json({"dry_run": dry_run, **report, "problems": plan.damage})


def _print_report(plan: Pruning, dry_run: bool) -> None:
    checkpoints = plan.listing.checkpoints
    if checkpoints:
        fate: Styled = ("would go" if dry_run else "deleted", "red")
        rows = [row_of(item, plan.reasons[item.order]) for item in checkpoints]
        print_rows(rows, checkpoints[-1].manifest.monitor, {str(item.store): fate for item in plan.to_delete})
        say()
    going = []
    if plan.to_delete:
        total = sum(item.manifest.size for item in plan.to_delete)
        going.append(f"{counted(len(plan.to_delete), 'checkpoint')} ({format_size(total)})")
    if plan.debris:
        going.append(counted(len(plan.debris), "unfinished save"))
    say(f"{'Would delete' if dry_run else 'Deleted'} {' and '.join(going)}." if going else "Nothing to delete.")
    if plan.keep is None:
        say("This run has no keep rules on record. To thin it out, give --keep-last.")
    if plan.in_flight:
        say(f"Left {', '.join(plan.in_flight)}, which a trainer may still be writing. The next to start clears debris.")
    if aside := sum(item.set_aside for item in checkpoints) - sum(item.set_aside for item in plan.to_delete):
        say(f"Left {counted(aside, 'set-aside checkpoint')}, which --set-aside deletes.")
