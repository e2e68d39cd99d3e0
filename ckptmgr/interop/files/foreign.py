"""A foreign file or directory on any store, and saying what it is when it is not what it should be."""

import codecs
import io
import os
import re
from typing import Any

import msgspec

from ckptmgr.errors import DamagedError
from ckptmgr.run.listing import file_size
from ckptmgr.run.records import parse
from ckptmgr.storage import Bytes, Store, reporting

MAX_TEXT_BYTES = 256 << 20
_HEAD = 1024
_AGAIN = "Download it again"
_IMPOSTORS = {
    rb"version https://(git-lfs|hawser)": "is a Git LFS pointer, not the file that it stands for. Run `git lfs pull`",
    rb"(\.\./|\.git)*/annex/objects/": "is a git-annex pointer, not the file that it stands for. Run `git annex get`",
    rb"(?i)<(!doctype html|!--|html|head|body|title|h1|script|meta)": (
        f"is an HTML page, probably an error or sign-in page saved in place of the file. {_AGAIN}, by a direct link"
    ),
    rb"<(\?xml|Error>)": f"is an XML page, probably a server's error saved in place of the file. {_AGAIN}",
}


class ForeignFile:
    def __init__(self, directory: Store, name: str, size: int) -> None:
        self.directory, self.name, self.size = directory, name, size
        self._whole: Bytes | None = None
        self._head = b""

    @classmethod
    def at(cls, place: Store) -> ForeignFile | None:
        """None if there is a directory, or nothing. The parent is not listed, which a web server would not allow."""
        return None if (size := file_size(place)) is None else cls(*place.split(), size)

    def __str__(self) -> str:
        return str(self.directory / self.name)

    def read(self, start: int, stop: int, scratch: memoryview | None = None) -> Bytes:
        """Exactly this range, as far as it lies in the file."""
        stop = min(stop, self.size)
        if self._whole is None:
            with reporting(f"read {self}"):
                try:
                    data = self.directory.read(self.name, start, stop, scratch)
                except FileNotFoundError:
                    data = b""
                except ValueError as error:
                    if "range requests" not in str(error):
                        raise
                    data = self.directory.read(self.name)
            if len(data) == max(0, stop - start):
                return data
            if len(data) != self.size:
                raise DamagedError(f"{self} was changed or removed while it was being read")
            self._whole = data  # a web server that ignores ranges
        return memoryview(self._whole)[start:stop]

    def open(self) -> io.BufferedReader:
        return io.BufferedReader(_Stream(self), 64 << 10)

    def head(self) -> bytes:
        """The first bytes, unless they show something other than the file that was meant."""
        head = self._head = self._head or bytes(self.read(0, _HEAD))
        if not head:
            raise DamagedError(f"{self} is empty, as after a download or a save that was cut short")
        text = head.removeprefix(codecs.BOM_UTF8).lstrip()
        for pattern, problem in _IMPOSTORS.items():
            if re.match(pattern, text):
                raise DamagedError(f"{self} {problem}")
        return head

    def truncated(self, expected: int | None = None) -> DamagedError:
        sizes = f"has {self.size} bytes of {expected}" if expected else f"breaks off after {self.size} bytes"
        return DamagedError(f"{self} is truncated: it {sizes}, as after a download or a save that was cut short")

    def contents(self) -> bytes:
        """Of a file that is not meant to be large."""
        if self.size > MAX_TEXT_BYTES:
            raise DamagedError(f"{self} is larger than the {MAX_TEXT_BYTES >> 20} MiB that such a file may be")
        self.head()
        return bytes(self.read(0, self.size))

    def text(self) -> str:
        data = self.contents()
        try:
            return data.decode("utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
        except UnicodeDecodeError as error:
            raise DamagedError(f"{self} is not UTF-8 text: {error}") from None

    def json[Record](self, kind: type[Record]) -> Record:
        return parse(msgspec.Raw(self.text()), kind, str(self))


class ForeignDirectory:
    """Listed once. `sizes` has None for each subdirectory, and `files` has the rest."""

    def __init__(self, store: Store) -> None:
        with reporting(f"list {store}"):
            self.store, self.sizes = store, store.list()
        self.files = {name: ForeignFile(store, name, size) for name, size in self.sizes.items() if size is not None}

    def __str__(self) -> str:
        return str(self.store)


def foreign_at(place: Store) -> ForeignFile | ForeignDirectory:
    """Where there is nothing, an empty directory."""
    return ForeignFile.at(place) or ForeignDirectory(place)


class _Stream(io.RawIOBase):
    def __init__(self, file: ForeignFile) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError("seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(self._position, self._position + min(len(buffer), 64 << 20))
        memoryview(buffer).cast("B")[: len(data)] = data
        self._position += len(data)
        return len(data)
