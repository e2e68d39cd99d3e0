"""What a reader answers, and the `Opener`, which asks each reader in turn."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ckptmgr.engine.lazy import Stored
from ckptmgr.errors import DamagedError, FormatError, NotFoundError, listed
from ckptmgr.interop.files.foreign import ForeignDirectory, ForeignFile
from ckptmgr.interop.foreign_run import ForeignRun
from ckptmgr.interop.source import Source
from ckptmgr.storage import Store

_SUBDIRECTORIES = ("weights", "checkpoints")
_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".bin")


@dataclass(frozen=True)
class Saved:
    """What a `torch.save` file or a DCP directory holds. The first three fields are those of `Loaded`."""

    value: Any
    unpickled: bool
    is_release: bool
    directory: Store
    name: str

    @property
    def location(self) -> str:
        return str(self.directory / self.name)


class SourceReader:
    """One layout. It overrides what applies to it, and answers None for whatever is in another layout."""

    suffixes: tuple[str, ...] = ()
    """A directory with one such file, and no other checkpoint, stands for that file."""

    def file(self, file: ForeignFile, opener: Opener) -> Source | None:
        """Read a file in a format of its own."""
        return None

    def directory(self, directory: ForeignDirectory, opener: Opener) -> Source | None:
        """Read a directory that is one checkpoint."""
        return None

    def contents(self, saved: Saved, opener: Opener) -> Source | None:
        """Make sense of what `torch.save` or DCP has saved."""
        return None

    def members(self, directory: ForeignDirectory) -> list[str]:
        """The names of the checkpoints in a directory that is a trainer's run."""
        return []


@dataclass(frozen=True)
class Opener:
    readers: Sequence[SourceReader]
    allow_pickle: bool = False
    monitor: str | None = None

    def find(self, entry: ForeignFile | ForeignDirectory) -> Source | ForeignRun:
        """The checkpoint or the run that another tool has left there."""
        if found := self.file(entry) if isinstance(entry, ForeignFile) else self.directory(entry) or self.run(entry):
            return found
        raise NotFoundError(f"There is no run or checkpoint at {entry}.")

    def checkpoint(self, place: Store) -> Source | None:
        """None for a directory of several checkpoints, or of none."""
        return self.file(file) if (file := ForeignFile.at(place)) else self.directory(ForeignDirectory(place))

    def beside(self, saved: Saved, name: str) -> Source | None:
        """Another checkpoint in the same directory, if there is one of this name."""
        return self.checkpoint(saved.directory / name) if name != saved.name else None

    def file(self, file: ForeignFile) -> Source:
        if source := self._ask(lambda reader: reader.file(file, self)):
            return source
        head = file.head()
        if file.name.endswith(_SUFFIXES) and (len(head) <= 8 or not head.strip(b"\0")):
            raise file.truncated() if len(head) <= 8 else DamagedError(f"{file} starts with zeros: it was never filled")
        if re.match(rb"\x80[\x02-\x05]", head):
            raise FormatError(f"{file} is a pickle, but not one that torch.save wrote. Save its weights with that.")
        is_text = re.fullmatch(rb"[\t\n\r -~]+", head[:200])
        start = f" It is text, which starts: {head[:80].decode()!r}." if is_text else ""
        raise FormatError(f"{file} is neither a torch.save nor a safetensors file.{start}")

    def directory(self, directory: ForeignDirectory) -> Source | None:
        return self._ask(lambda reader: reader.directory(directory, self))

    def contents(self, saved: Saved) -> Source:
        if source := self._ask(lambda reader: reader.contents(saved, self)):
            return source
        value, where = saved.value, saved.location
        kind = "lone tensor" if isinstance(value, Stored) else type(value).__name__
        held = f"the keys {listed(value)}" if isinstance(value, dict) and value else f"a {kind}"
        raise FormatError(f"{where} holds {held}. Weights are expected under 'model' or 'state_dict', or alone.")

    def run(self, directory: ForeignDirectory) -> ForeignRun | None:
        store, sizes = directory.store, directory.sizes
        if names := sorted({name for reader in self.readers for name in reader.members(directory)}):
            return ForeignRun(store, names, self.checkpoint)
        for name in _SUBDIRECTORIES:
            if sizes.get(name, 0) is None and (found := self.run(ForeignDirectory(store / name))):
                return found
        suffixes = {suffix for reader in self.readers for suffix in reader.suffixes}
        if len(names := sorted(name for name in sizes if os.path.splitext(name)[1] in suffixes)) > 1:
            raise NotFoundError(f"{store} holds {listed(names)}. Name the one to read.")
        return ForeignRun(store, names, self.checkpoint) if names else None

    def _ask(self, question: Callable[[SourceReader], Source | None]) -> Source | None:
        return next(filter(None, map(question, self.readers)), None)
