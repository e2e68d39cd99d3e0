"""`ckptmgr resume`: start a run's command again, pointed at that run."""

import os
import secrets
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Annotated, NoReturn

import msgspec
import typer

from ckptmgr.cli.arguments import AllowPickle, RunArgument, Storage, option, positional
from ckptmgr.cli.formatting import command_line, counted, format_age, format_position, short_path
from ckptmgr.cli.sources import own, parse_step, refuse_directory_of_runs, run_around, store_at, use
from ckptmgr.cli.terminal import complain, say
from ckptmgr.errors import CheckpointError, DamagedError, OptionError, listed
from ckptmgr.redact import SECRET, VARIABLE, redact_text
from ckptmgr.run import Checkpoint, Listing
from ckptmgr.run.history import read_starts
from ckptmgr.run.launch import REDIRECT, Redirect, is_remembered
from ckptmgr.run.listing import enclosing_checkpoint
from ckptmgr.run.records import Ending, Launch
from ckptmgr.run.timeline import Timeline
from ckptmgr.storage import Store, reporting
lazy from ckptmgr.interop.source import Source

_FROM = option("--from WHICH", "Roll back to a step, best, or a checkpoint. Deletes nothing.")


def resume(
    run: RunArgument,
    command: Annotated[list[str] | None, positional("[-- COMMAND]")] = None,
    start: Annotated[str | None, _FROM] = None,
    dry_run: Annotated[bool, option("--dry-run", "Only print what would be run.")] = False,
    yes: Annotated[bool, option("--yes -y", "Run a command that you did not start yourself.")] = False,
    allow_pickle: AllowPickle = False,
    storage: Storage = None,
) -> None:
    """Continue a run, with the command that started it.

    The recorded command runs in its own directory, without a shell. A COMMAND given instead runs here. With one, RUN
    may also be another tool's run or training file.

    \b
    Example:
      ckptmgr resume runs/exp
      ckptmgr resume runs/exp --from best
      ckptmgr resume old_run/ -- python train.py --epochs 300
    """
    store = store_at(run, storage)
    listing, launch = _run_at(store), None
    if listing:
        with reporting(f"read {listing.store}"):
            launch = next((record.launch for record in read_starts(listing.store) if record.launch), None)
    else:
        refuse_directory_of_runs(store)
    if command:
        directory, trusted = os.getcwd(), True
    else:
        launch = _runnable(launch, command_line(["ckptmgr", "resume", run, *(["--from", start] if start else [])]))
        command, directory, trusted = list(launch.command), launch.directory, yes or is_remembered(launch)

    if listing is None:
        redirect = _announce_foreign(store, start, allow_pickle)
    else:
        redirect = _announce(listing) if start in (None, "last") else _announce_rollback(listing, str(start), storage)
    if launch:
        process = launch.process or msgspec.UNSET
        redirect = msgspec.structs.replace(redirect, ordinal=launch.ordinal, process=process, named=launch.named)
    say(("  command    ", "dim"), command_line(command))
    say(("  directory  ", "dim"), directory)
    if dry_run:
        return
    if not trusted:
        _ask()
    command = [VARIABLE.sub(lambda match: os.environ.get(match[1], match[0]), argument) for argument in command]
    _become(command, directory, redirect)


def _run_at(store: Store) -> Listing | None:
    """The run, which its last checkpoint may stand for."""
    if not isinstance(checkpoint := own(store), Checkpoint):
        return checkpoint
    listing = run_around(checkpoint)
    if listing and checkpoint != listing.last:
        again = ["ckptmgr", "resume", short_path(listing.store), "--from", checkpoint.store.split()[1]]
        raise OptionError(f"That is not its run's last checkpoint. To roll back to it: {command_line(again)}")
    return listing


def _announce(listing: Listing) -> Redirect:
    if listing.checkpoints or listing.unreadable:
        _say_resuming(listing, _newest_whole(listing))
        if (ending := Timeline.read(listing).ending) and ending.reason == Ending.FINISHED:
            say("It has finished, and trains further only if its limit is raised.")
    else:
        say("Starting ", (short_path(listing.store), "bold"), " again: it has no checkpoint yet.")
    return Redirect(run=listing.store.url)


def _newest_whole(listing: Listing) -> Checkpoint:
    """By the sizes of its files. The trainer checks their contents as it reads them."""
    listing.select("last")  # which fails if none is readable, or all are set aside
    problems = listing.passed_over()
    for checkpoint in listing.fallbacks(resume=True):
        if damage := checkpoint.damage(read=False):
            problems.append(damage[0])
            continue
        for problem in problems:
            complain(f"{problem}. Passing over that checkpoint.")
        return checkpoint
    raise DamagedError(f"{listing.store} has no whole checkpoint to resume from: {problems[0]}.")


def _announce_rollback(listing: Listing, start: str, storage: str | None) -> Redirect:
    step = parse_step(start)
    which = start if step is None else step
    if step is not None or start == "best":
        checkpoint = listing.select(which)
    else:
        named = (item for item in listing.checkpoints if item.store.split()[1] == start.rstrip("/"))
        found = next(named, None) or enclosing_checkpoint(store_at(start, storage))
        if found is None:
            raise OptionError(f"--from takes a step, best or a checkpoint, and there is no checkpoint at {start}.")
        checkpoint, which = found, found.path
    if damage := checkpoint.damage(read=False):
        raise DamagedError(f"{damage[0]}. Choose another checkpoint.")
    _say_resuming(listing, checkpoint)
    same_run = checkpoint.manifest.run in (item.manifest.run for item in listing.checkpoints)
    if later := [item for item in listing.current if not same_run or item.order > checkpoint.order]:
        say(f"This sets aside {counted(len(later), 'later checkpoint')} and deletes none.")
    return Redirect(run=listing.store.url, resume=which, nonce=secrets.token_hex(8))


def _announce_foreign(store: Store, start: str | None, allow_pickle: bool) -> Redirect:
    def announce(source: Source) -> None:
        if not source.resumable:
            raise CheckpointError(
                f"{store} holds weights but no training state. Start a new run from it with the option init_from."
            )
        if start:
            raise OptionError(f"--from is for ckptmgr's own runs. In place of {store}, give the file to resume from.")
        name = (short_path(source.location), "bold")
        say("Resuming from ", name, f", a {source.kind}, at {format_position(source.summary)}.")
        say("It stays as it is: the script saves to a run of its own.")

    use(store, announce, allow_pickle)
    return Redirect(resume=store.url)


def _say_resuming(listing: Listing, checkpoint: Checkpoint) -> None:
    where = f"{format_position(checkpoint.manifest)}, saved {format_age(checkpoint.manifest.created)} ago"
    say("Resuming ", (short_path(listing.store), "bold"), f" from {where}.")


def _runnable(launch: Launch | None, typed: str) -> Launch:
    if launch is None or not launch.command:
        problem = "No command was recorded"
    elif SECRET in redact_text(command_line(launch.command)):  # so what is shown is always all that is run
        problem = f"A secret was left out of the recorded command ({command_line(launch.command)})"
    elif unset := sorted({name for name in VARIABLE.findall(" ".join(launch.command)) if not os.environ.get(name)}):
        raise CheckpointError(
            f"The recorded command ({command_line(launch.command)}) takes a secret from the environment. "
            f"Set {listed(unset)} again, or give the command to run: {typed} -- COMMAND"
        )
    elif not os.path.isdir(launch.directory):
        problem = f"The command ({command_line(launch.command)}) ran in {launch.directory}, which is not here"
    else:
        return launch
    raise CheckpointError(f"{problem}. Give the command to run: {typed} -- COMMAND")


def _ask() -> None:
    """A run may come from anywhere, and so may the command in it."""
    doubt = "You have not started this command on this machine before."
    if not sys.stdin.isatty():
        raise CheckpointError(f"{doubt} If you trust it, add --yes.")
    typer.confirm(f"{doubt} Run it?", default=False, abort=True, err=True)


def _become(command: Sequence[str], directory: str, redirect: Redirect) -> NoReturn:
    """Replace this process, so that signals and the exit code are the trainer's own."""
    try:
        environment = {**os.environ, "PWD": directory, REDIRECT: msgspec.json.encode(redirect).decode()}
        os.chdir(directory)
        if sys.platform == "win32":  # exec there returns to the shell at once
            signal.signal(signal.SIGINT, lambda *_: None)
            sys.exit(subprocess.call(command, env=environment))
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        os.execvpe(command[0], list(command), environment)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise CheckpointError(f"Cannot run {command[0]}: {reason}. Give the command to run after --.") from error
