"""`ckptmgr copy`."""

import os
from typing import Annotated

import typer

from ckptmgr.cli.arguments import Json, OnlyWhich, SourceArgument, Storage, option, positional
from ckptmgr.cli.formatting import counted, format_size, short_path
from ckptmgr.cli.sources import own, store_at
from ckptmgr.cli.terminal import complain, print_json, progress_bar, say
from ckptmgr.run import Checkpoint
from ckptmgr.run.copying import CopiedRun, copy_checkpoint, copy_run
from ckptmgr.run.listing import file_size
from ckptmgr.run.verifying import releases_in
from ckptmgr.storage import Store, reporting
lazy from ckptmgr.release.copying import copy_planned, plan_copy

_DEST_STORAGE = option("--dest-storage-options JSON", "If DEST needs others.", envvar="CKPTMGR_DEST_STORAGE_OPTIONS")


def copy(
    source: SourceArgument,
    destination: Annotated[str, positional("DEST")],
    which: OnlyWhich = None,
    as_json: Json = False,
    storage: Storage = None,
    dest_storage: Annotated[str | None, _DEST_STORAGE] = None,
) -> None:
    """Copy a source to another place, and check the copy.

    DEST becomes the copy. A run goes with its history and its release, and may be training meanwhile. Give the same
    command again to continue after an interruption, or to bring the copy of a run up to date.

    \b
    Example:
      ckptmgr copy runs/exp s3://bucket/exp
      ckptmgr copy s3://bucket/exp exp-best --which best
    """
    origin, target = store_at(source, storage), store_at(destination, dest_storage or storage)
    found, copied, others = own(origin, which), CopiedRun(), []
    # Each byte counts twice: once written, once read back.
    if isinstance(found, Checkpoint):
        with progress_bar("Copying and checking", 2 * found.manifest.size) as progress:
            copied.checkpoints.append(copy_checkpoint(found, target, progress))
    elif found:
        total = sum(item.manifest.size for item in found.checkpoints)
        with progress_bar("Copying and checking", 2 * total) as progress:
            copied = copy_run(origin, target, progress)
        others = [(release, target / release.split()[1]) for release in releases_in(origin)]
    else:
        with reporting(f"list {target}"):
            is_file = file_size(origin) is not None
            if is_file and (destination.endswith(("/", os.sep)) or target.list() or os.path.isdir(target.url)):
                target /= origin.split()[1]
        others = [(origin, target)]
    for problem in copied.damage:
        complain(f"{problem}. That checkpoint was left out.")
    sizes = [size for pair in others for size in _copy_files(*pair)]

    size = sum(sizes) + sum(item.manifest.size for item in copied.checkpoints)
    if as_json:
        counts = {"checkpoints": len(copied.checkpoints), "files": len(sizes), "size": size}
        print_json({"path": str(target), **counts, "problems": copied.damage})
    else:
        what = [counted(len(copied.checkpoints), "checkpoint")] if found else []
        if others:
            what.append(counted(len(others), "release") if what else counted(len(sizes), "file"))
        where = (short_path(target), "bold")
        say(f"Copied {' and '.join(what)} ({format_size(size)}) to ", where, ", and read it back.")
    raise typer.Exit(1 if copied.damage else 0)


def _copy_files(source: Store, target: Store) -> list[int]:
    files = plan_copy(source, target)
    sizes = [file.size for file in files]
    with progress_bar("Copying and checking", 2 * sum(sizes)) as progress:
        copy_planned(files, progress)
    return sizes
