"""How a run was launched, and how `ckptmgr resume` points a new launch at it."""

import hashlib
import itertools
import multiprocessing
import os
import sys
from contextlib import suppress
from pathlib import Path

import msgspec
import platformdirs
import psutil

from ckptmgr.redact import redact_command
from ckptmgr.run.records import Launch

REDIRECT = "CKPTMGR_RESUME"
_ordinals = itertools.count()


class Redirect(msgspec.Struct, frozen=True, kw_only=True):
    """What `ckptmgr resume` tells the command that it starts, as JSON in the variable `REDIRECT`."""

    run: str | None = None
    """The run to continue. None if the script's own run is to start from `resume`, a foreign source."""
    ordinal: int = 0
    named: str | None = None
    resume: int | str = "auto"
    nonce: str = ""
    """Makes a rollback a new request, which restarts of the same launch then do not repeat."""

    @classmethod
    def from_environment(cls) -> Redirect | None:
        text = os.environ.get(REDIRECT)
        return msgspec.json.decode(text, type=cls) if text else None


def next_ordinal() -> int:
    return next(_ordinals)


def current_launch(ordinal: int, named: str | None) -> Launch:
    command, directory = _user_command()
    return Launch(tuple(redact_command(command)), directory, ordinal, named)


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


def _user_command() -> tuple[list[str], str]:
    """The command that the user typed, which is an ancestor's if torchrun or multiprocessing started this process."""
    with suppress(psutil.Error):
        if "TORCHELASTIC_RUN_ID" in os.environ:
            for ancestor in psutil.Process().parents():
                if "TORCHELASTIC_RUN_ID" not in ancestor.environ():
                    if any("torchrun" in word or "torch.distributed." in word for word in ancestor.cmdline()):
                        return ancestor.cmdline(), ancestor.cwd()
                    break
        if "--multiprocessing-fork" in sys.orig_argv and (parent := multiprocessing.parent_process()):
            return [sys.executable, *psutil.Process(parent.pid).cmdline()[1:]], _first_directory()
    interactive = hasattr(sys, "ps1") or "ipykernel" in sys.modules or sys.argv[:1] in ([], [""], ["-"])
    return [] if interactive else [sys.executable, *sys.orig_argv[1:]], _first_directory()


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
    return _IMPORTED_IN


_IMPORTED_IN = os.getcwd()
