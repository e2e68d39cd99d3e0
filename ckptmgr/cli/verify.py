"""`ckptmgr verify`."""

from typing import Annotated

import typer

from ckptmgr.cli.arguments import AllowPickle, Json, OnlyWhich, SourceArgument, Storage, option
from ckptmgr.cli.formatting import format_size, short_path
from ckptmgr.cli.sources import own, refuse_directory_of_runs, store_at
from ckptmgr.cli.terminal import complain, print_json, progress_bar, say, table
from ckptmgr.errors import DamagedError
from ckptmgr.run import Checkpoint
from ckptmgr.run.listing import file_size
from ckptmgr.run.records import FILES, MANIFEST, TENSORS
from ckptmgr.run.verifying import Finding, checkpoint_damage, verify_run
from ckptmgr.storage import Store
lazy from ckptmgr.interop.verifying import verify_source


def verify(
    source: SourceArgument,
    which: OnlyWhich = None,
    quick: Annotated[bool, option("--quick", "Of our checkpoints, check sizes and indexes only.")] = False,
    as_json: Json = False,
    allow_pickle: AllowPickle = False,
    storage: Storage = None,
) -> None:
    """Read every byte, and name each damaged file.

    Of a run, this checks all checkpoints and releases. Another tool's file is checked as far as its format allows:
    shards, index, schema and export sidecars. The exit code is 1 if anything is damaged.

    \b
    Example:
      ckptmgr verify runs/exp
      ckptmgr verify release/model.pt
    """
    store = store_at(source, storage)
    try:
        findings = _examine(store, which, not quick, allow_pickle)
    except DamagedError as error:
        findings = [Finding(store, [str(error)])]
    problems = [problem for finding in findings for problem in finding.problems]
    if as_json:
        checked = [{"path": str(item.store), "size": item.size, "problems": item.problems} for item in findings]
        print_json({"ok": not problems, "problems": problems, "checked": checked})
    else:
        _print_findings(findings, problems, quick)
    raise typer.Exit(1 if problems else 0)


def _examine(store: Store, which: str | None, read: bool, allow_pickle: bool) -> list[Finding]:
    found = own(store, which)
    if isinstance(found, Checkpoint):
        with progress_bar("Verifying", found.manifest.size) as progress:
            problems = checkpoint_damage(found, read=read, progress=progress)
        return [Finding(found.store, problems, found.manifest.size)]
    if found:
        with progress_bar("Verifying", sum(item.manifest.size for item in found.checkpoints)) as progress:
            findings = verify_run(found, read=read, progress=progress)
        for name in sorted({*found.unfinished} - {item.store.split()[1] for item in findings}):
            complain(f"{name} has no manifest: it is being written, or is debris that prune clears.")
        return findings
    refuse_directory_of_runs(store)
    if file_size(store) is None and {FILES, TENSORS} <= store.list().keys():
        return [Finding(store, [f"{store}/{MANIFEST} is missing"])]
    with progress_bar("Verifying") as progress:
        return [Finding(store, verify_source(store, allow_pickle=allow_pickle, progress=progress))]


def _print_findings(findings: list[Finding], problems: list[str], quick: bool) -> None:
    verdicts = {True: ("DAMAGED", "bold red"), False: ("ok", "green")}
    rows = [(verdicts[bool(item.problems)], short_path(item.store), item.size) for item in findings]
    table(([verdict, path, format_size(size) if size else ""] for verdict, path, size in rows), right=(2,))
    if problems:
        say()
        for problem in problems:
            say(short_path(problem))
    else:
        say("No damage found" + (" in sizes and indexes. Contents were not read." if quick else "."))
