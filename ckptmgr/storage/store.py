"""What every store provides."""

import mmap
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from ckptmgr.errors import CheckpointError, StorageError
from ckptmgr.redact import redact_text

Bytes = bytes | memoryview
Write = Callable[[Bytes], object]
ALIGNMENT = 4096
"""Direct I/O needs addresses, offsets and lengths that are multiples of this."""
_MADV_WIPEONFORK = 18  # Linux has it; the mmap module does not name it


def padded(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def aligned_buffer(size: int) -> memoryview:
    """Untouched memory for direct I/O, on huge pages where the system has them."""
    size = padded(max(size, 1))
    if sys.platform != "linux":
        return memoryview(mmap.mmap(-1, size))
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    # Without the second, each fork of a loader worker would make the next save copy every page on write.
    for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):
        with suppress(OSError):
            memory.madvise(advice)
    return memoryview(memory)


class Store(ABC):
    """A directory. Names are literal, relative and separated by `/`.

    Something absent is a `FileNotFoundError`. Any other error means that the store could not tell.
    """

    url: str
    threads: int
    """How many transfers at once keep this store busy."""

    def __str__(self) -> str:
        return redact_text(self.url)

    @abstractmethod
    def __truediv__(self, name: str) -> Store: ...

    @abstractmethod
    def split(self) -> tuple[Store, str]:
        """The parent directory, and this one's name in it."""

    @abstractmethod
    def list(self) -> dict[str, int | None]:
        """Each file with its size, each subdirectory with None. Empty if there is no such directory."""

    @abstractmethod
    def size(self, name: str) -> int | None:
        """Of one file, without a listing, which a web server would refuse. None if there is no such file."""

    @abstractmethod
    def read(self, name: str, start: int = 0, stop: int | None = None, scratch: memoryview | None = None) -> Bytes:
        """Read a range, which is cut short by the end of the file.

        Given an `aligned_buffer` as `scratch`, the result may be a view of it.
        """

    @abstractmethod
    def write(self, name: str, data: Bytes) -> None:
        """Write a new file durably. Its name is durable after `sync`."""

    @abstractmethod
    def stream(self, name: str) -> AbstractContextManager[Write]:
        """Write a new file of any size, piece by piece. After an error, an object store has none of it."""

    @abstractmethod
    def put(self, name: str, data: bytes, *, exclusive: bool = False, durable: bool = True) -> None:
        """Make a small file appear whole or not at all.

        With `exclusive`, all but one of those who try get a `FileExistsError`, and the file may at first be empty.
        """

    @abstractmethod
    def duplicate(self, name: str, source: Store) -> None:
        """Take `name` from another directory of this store without sending its bytes. Returns once it is whole."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """Remove a file, if it exists."""

    @abstractmethod
    def create(self) -> None:
        """Make this directory and its parents."""

    @abstractmethod
    def discard(self) -> None:
        """Remove this directory, if it is empty."""

    @abstractmethod
    def sync(self) -> None:
        """Make the names in this directory durable."""

    @abstractmethod
    def lock(self) -> Callable[[], None]:
        """Exclude other writers where the store can, or raise `InUseError`. Returns the function that unlocks."""


@contextmanager
def reporting(action: str, advice: str = "") -> Iterator[None]:
    """Turn whatever a driver raises into a `StorageError` that says what was being done."""
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        message = redact_text(f"Cannot {action}: {type(error).__name__}: {error}".removesuffix(".") + f". {advice}")
        raise StorageError(message.strip()) from (None if _shows_secret(error) else error)


def _shows_secret(error: BaseException | None) -> bool:
    """Whether a traceback of the error would."""
    if error is None:
        return False
    return redact_text(str(error)) != str(error) or _shows_secret(error.__cause__ or error.__context__)
