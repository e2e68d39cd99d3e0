"""A directory release before it has a place, and which of a place's files are ours to replace."""

from collections.abc import Container
from dataclasses import dataclass, replace

import msgspec

from ckptmgr.errors import InUseError, listed
from ckptmgr.release.formats import FORMATS, holds_weights
from ckptmgr.release.streaming import Producer, constant, open_file, pump, read_back, write_file
from ckptmgr.run.provenance import PROVENANCE, Provenance, checksum, find_provenance
from ckptmgr.run.verifying import verify_release
from ckptmgr.storage import Store


@dataclass(frozen=True)
class Bundle:
    files: dict[str, Producer]
    """The entry, which loaders look for, is the last."""
    provenance: Provenance
    """Without the files' hashes."""
    rivals: tuple[str, ...]
    """The names that a loader would take for this release."""

    @property
    def entry(self) -> str:
        return next(reversed(self.files))

    def write(self, directory: Store | None) -> Provenance:
        """Write and read back every file. The entry appears last. With no directory, only find the hashes."""
        *others, entry = self.files
        written = {name: write_file(directory, name, self.files[name]) for name in others}
        if directory:
            read_back(directory, written)
        with open_file(directory, entry) as sink:
            last = {entry: pump(self.files[entry], sink)}
            hashes = {name: file.checksum for name, file in sorted((written | last).items())}
            provenance = msgspec.structs.replace(self.provenance, files=hashes)
            text = msgspec.json.format(msgspec.json.encode(provenance)) + b"\n"
            last[PROVENANCE] = write_file(directory, PROVENANCE, constant(text))
        if directory:
            read_back(directory, last)
        return provenance

    def is_in(self, directory: Store) -> bool:
        """Whether this very release is there already, whole."""
        found = find_provenance(directory)
        if found is None or (found.step, found.parent) != (self.provenance.step, self.provenance.parent):
            return False
        return found.files.keys() == self.files.keys() and found == self.write(None) and is_whole(directory)

    def beside(self, directory: Store, foreign: set[str]) -> Bundle:
        """This release, less the files that someone has already put there. It fails if theirs are in its way."""
        present = _sizes(directory, foreign & self.files.keys())
        theirs = {name: checksum(directory, name, size) for name, size in present.items() if not holds_weights(name)}
        same = {name for name in theirs if theirs[name] == write_file(None, name, self.files[name]).checksum}
        if in_the_way := sorted(foreign & {*self.files, *self.rivals, PROVENANCE} - same):
            raise InUseError(
                f"{directory} holds {listed(in_the_way)}, which an earlier release did not put there, or which "
                "someone has changed since. Move that away, or choose another destination."
            )
        return replace(self, files={name: file for name, file in self.files.items() if name not in same})


def is_whole(directory: Store) -> bool:
    return find_provenance(directory) is not None and not verify_release(directory).problems


def own_files(directory: Store) -> set[str]:
    """What an earlier release put there. A small file that has been edited since then is its editor's."""
    if (provenance := find_provenance(directory)) is None:
        return set()
    recorded = provenance.files
    present = _sizes(directory, recorded).items()
    own = {name for name, size in present if holds_weights(name) or checksum(directory, name, size) == recorded[name]}
    return own | {PROVENANCE}


def _sizes(directory: Store, names: Container[str]) -> dict[str, int]:
    """Of those of the names that are files there."""
    return {name: size for name, size in directory.list().items() if name in names and size is not None}


def require_replaceable(directory: Store, name: str) -> bool:
    """Whether there is a file of this name. Unless it is empty or an earlier release, that is an error."""
    size = directory.list().get(name, -1)
    if size is None or (size > 0 and not any(each.is_marked(directory, name, size) for each in FORMATS)):
        raise InUseError(
            f"{directory / name} exists and is not a release that ckptmgr wrote, so it will not be replaced. "
            "Move it, or choose another destination."
        )
    return size >= 0
