"""How a run was launched, and how `ckptmgr resume` points a new launch at it."""

import hashlib
import itertools
import multiprocessing
import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec
import platformdirs
import psutil

from ckptmgr.redact import recorded_command
from ckptmgr.run.records import Launch

REDIRECT = "CKPTMGR_RESUME"
_ordinals = itertools.count()
_HELPER = re.compile(r"from multiprocessing\.(spawn|forkserver) import|loky\.backend\.popen_loky")


class Redirect(msgspec.Struct, frozen=True, kw_only=True):
    """What `ckptmgr resume` tells the command that it starts, as JSON in the variable `REDIRECT`."""

    run: str | None = None
    """The run to continue. None if the script's own run is to start from `resume`, a foreign source."""
    ordinal: int = 0
    process: str | msgspec.UnsetType = msgspec.UNSET
    named: str | None = None
    resume: int | str = "auto"
    nonce: str = ""
    """Makes a rollback a new request, which restarts of the same launch then do not repeat."""

    def has_place_of(self, launch: Launch) -> bool:
        """Each process that a script starts counts its runs from 0, as the trials of a sweep do."""
        same_process = not self.process or not launch.process or self.process == launch.process
        return same_process and self.ordinal == launch.ordinal

    @classmethod
    def from_environment(cls) -> Redirect | None:
        text = os.environ.get(REDIRECT)
        return msgspec.json.decode(text, type=cls) if text else None


def next_ordinal() -> int:
    return next(_ordinals)


def current_launch(ordinal: int, named: str | None) -> Launch:
    command, directory = _user_command()
    return Launch(tuple(recorded_command(command)), directory, ordinal, named, _process_name())


def concealing(launch: Launch, secrets: Iterable[str] = ()) -> Launch:
    """Only the config tells that the value of an option such as `-p` is a password."""
    return msgspec.structs.replace(launch, command=tuple(recorded_command(launch.command, secrets)))


def remember(launch: Launch) -> None:
    """Note that this user started this command, so that `ckptmgr resume` need not ask before running it."""
    with suppress(OSError):  # a read-only home only means being asked
        _marker(launch).parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        _marker(launch).touch()


def is_remembered(launch: Launch) -> bool:
    return _marker(launch).exists()


def fingerprint(launch: Launch) -> str:
    return hashlib.sha256(msgspec.json.encode([ascii(launch.command), ascii(launch.directory)])).hexdigest()


def _marker(launch: Launch) -> Path:
    return platformdirs.user_state_path("ckptmgr") / "launches" / fingerprint(launch)


def _process_name() -> str:
    """Such as `Process-2`. The ranks of a job have none, since they share one run."""
    distributed = sys.modules.get("torch.distributed")
    if "LOCAL_RANK" in os.environ or (distributed and distributed.is_available() and distributed.is_initialized()):
        return ""
    return multiprocessing.current_process().name if multiprocessing.parent_process() else ""


def _user_command() -> tuple[list[str], str]:
    """The command that the user typed, which is an ancestor's if torchrun or multiprocessing started this process."""
    with suppress(psutil.Error):
        if "TORCHELASTIC_RUN_ID" in os.environ:
            for ancestor in psutil.Process().parents():
                if "TORCHELASTIC_RUN_ID" not in ancestor.environ() and not _is_helper(ancestor.cmdline()):
                    if any("torchrun" in word or "torch.distributed." in word for word in ancestor.cmdline()):
                        return ancestor.cmdline(), ancestor.cwd()
                    break
    arguments = _starter_arguments() if _is_helper(sys.orig_argv) else sys.orig_argv[1:]
    in_notebook = "ipykernel" in sys.modules or any("ipykernel" in word for word in arguments[:3])
    interactive = hasattr(sys, "ps1") or in_notebook or sys.argv[:1] in ([], [""], ["-"])
    return [] if interactive or not arguments else [sys.executable, *arguments], _first_directory()


def _is_helper(command: list[str]) -> bool:
    """Whether multiprocessing, or joblib's kind of it, made this command up. A fork has the command of its parent."""
    return any(flag in ("-c", "-m") and _HELPER.search(code) for flag, code in itertools.pairwise(command))


def _starter_arguments() -> list[str]:
    """Of the program that the helpers come from. No arguments if it has ended, and another has adopted them."""
    with suppress(psutil.Error):
        if parent := multiprocessing.parent_process():
            process = psutil.Process(parent.pid)
            starter = next((each for each in (process, *process.parents()) if not _is_helper(each.cmdline())), None)
            if starter and starter.exe() == psutil.Process().exe():
                return starter.cmdline()[1:]
    return []


def _first_directory() -> str:
    """Where the process started, since the script, or Hydra, may have changed directory."""
    main = sys.modules["__main__"]
    hydra = getattr(sys.modules.get("hydra.core.hydra_config"), "HydraConfig", None)
    if hydra and hydra.initialized():
        return str(hydra.get().runtime.cwd)
    # Python has made the script's path absolute by joining it, as typed, to the first directory.
    script, typed = getattr(main, "__file__", None) or "", os.sep + sys.argv[0] if sys.argv else ""
    if typed and script.endswith(typed):
        return script.removesuffix(typed) or os.sep
    # Where multiprocessing was imported, which it hands down to the processes that it starts.
    return getattr(multiprocessing.process, "ORIGINAL_DIR", None) or os.getcwd()
