"""Which run a script writes to and where it asks to start, once `ckptmgr resume` has had its say."""

import os
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from ckptmgr.engine.sanitize import secrets_in
from ckptmgr.errors import OptionError
from ckptmgr.log import log
from ckptmgr.options import Options
from ckptmgr.redact import redact_text
from ckptmgr.run import Listing
from ckptmgr.run.launch import Redirect, concealing, current_launch, next_ordinal
from ckptmgr.run.records import Launch
from ckptmgr.storage import Location, Store, open_store

_WORDS = ("auto", "best", "checkpoint")


@dataclass(frozen=True)
class ResumeRequest:
    start: str | int
    """`"auto"`, `"best"`, a step, or the location of a source."""
    key: str | None = None
    """How the run records that it has carried this out. None if there is nothing to carry out."""
    weights_only: bool = False

    @classmethod
    def of(cls, start: Any, *, weights_only: bool = False) -> ResumeRequest:
        if not weights_only and start in ("auto", "never", "last"):
            return cls("auto")
        if not isinstance(start, str | os.PathLike):
            return cls(int(start), f"step {int(start)}")
        location = os.fspath(start)
        if weights_only or start != "best":
            # As it was typed, so that a run that has moved to another machine still knows the request.
            key = f"the weights of {redact_text(location)}" if weights_only else redact_text(location)
            return cls(location if "://" in location else open_store(location).url, key, weights_only)
        return cls("best", "best")

    @classmethod
    def of_restore(cls, which: object) -> ResumeRequest | None:
        if isinstance(which, bool) or not (which in (None, "last", "best") or hasattr(which, "__index__")):
            raise OptionError(f"A restore takes 'last', 'best' or a step, not {which!r}. Give a source as resume=.")
        return None if which is None else cls.of(which)

    @property
    def is_source(self) -> bool:
        return isinstance(self.start, str) and self.start not in _WORDS


@dataclass(frozen=True)
class Target:
    store: Store
    launch: Launch
    request: ResumeRequest
    overridden: str | None = None
    """The key of the script's own request, if the command line made another. A restart must not carry it out either."""
    refuses_use: bool = False
    """Whether a directory that holds a run is an error."""
    is_redirected: bool = False

    def asking(self, request: ResumeRequest) -> Target:
        """With a later request of the script in place of its options'. The command line's still comes first."""
        if self.is_redirected:
            return replace(self, overridden=request.key or self.overridden)
        return self if self.request.weights_only and not request.key else replace(self, request=request)


class RunSpec:
    """What a script asked for. It can be pickled, and so remembers the launch in a spawned process."""

    _found_by_name: ClassVar[str | None] = None

    def __init__(self, directory: Location | None) -> None:
        if directory is not None and not (isinstance(directory, str | os.PathLike) and os.fspath(directory)):
            raise OptionError(f"The run's directory must be a path or a URL, not {directory!r}.")
        self.named = None if directory is None else os.fspath(directory)
        if self.named is not None and "://" not in self.named:
            self.named = open_store(self.named).url
        self.launch = current_launch(next_ordinal(), self.named and redact_text(self.named.rstrip("/")))
        self._redirect = Redirect.from_environment()

    def directory(self, options: Options) -> str | None:
        redirect = self._own_redirect(options)
        return (redirect and redirect.run) or self.named

    def _own_redirect(self, options: Options) -> Redirect | None:
        redirect, named = self._redirect, self.launch.named
        if redirect is None:
            return None
        if named and named in (redirect.run, redirect.named):
            RunSpec._found_by_name = redirect.run
            return redirect
        if not redirect.has_place_of(self.launch) or (redirect.run and redirect.run == RunSpec._found_by_name):
            return None
        # A name with the time in it is new at each launch. One that holds a run is that run's.
        if redirect.run and self.named and Listing.read(open_store(self.named, options.storage_options)).checkpoints:
            log.warning(
                "This script names %s, which holds a run of its own. It is not pointed at %s.", named, redirect.run
            )
            return None
        return redirect

    def target(self, options: Options, directory: str = "", start: Any = None, hyperparameters: Any = None) -> Target:
        """`start` takes the place of the options `resume` and `init_from`. Secrets in `hyperparameters` are hidden."""
        given = [options.config, options.metadata, options.storage_options, hyperparameters]
        launch = concealing(self.launch, secrets_in(given))
        store = open_store(directory or self.directory(options) or "", options.storage_options)
        if start is None and options.init_from is not None:
            request = ResumeRequest.of(options.init_from, weights_only=True)
        else:
            request = ResumeRequest.of(options.resume if start is None else start)
        if (redirect := self._own_redirect(options)) is None:
            return Target(store, launch, request, refuses_use=options.resume == "never")
        if redirect.resume == "auto":
            return Target(store, launch, request)
        asked = ResumeRequest.of(redirect.resume)
        asked = replace(asked, key=f"{asked.key} {redirect.nonce}".strip())
        return Target(store, launch, asked, request.key, is_redirected=True)
