"""One committed checkpoint, and checked reads of its files."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from queue import Empty, SimpleQueue

from ckptmgr.errors import DamagedError
from ckptmgr.run.records import CHUNK, FILES, MANIFEST, File, Manifest, Order, digest, parse, read_sealed, seal
from ckptmgr.storage import Bytes, Store, aligned_buffer, reporting
from ckptmgr.threads import parallel_map

Progress = Callable[[int], None]
"""Called, from any thread, with the number of bytes just finished."""
PRUNED = "was pruned or removed while it was being read"


class Scratch:
    """Read buffers that threads take turns with, because fresh pages cost more than the read."""

    def __init__(self) -> None:
        self._free: SimpleQueue[memoryview] = SimpleQueue()

    def take(self, size: int) -> memoryview:
        try:
            buffer = self._free.get_nowait()
        except Empty:
            buffer = memoryview(b"")
        return buffer if len(buffer) >= size else aligned_buffer(max(size, 9 * CHUNK))

    def give_back(self, buffer: memoryview) -> None:
        self._free.put(buffer)

    @contextmanager
    def borrow(self, size: int) -> Iterator[memoryview]:
        buffer = self.take(size)
        try:
            yield buffer
        finally:
            self.give_back(buffer)


@dataclass(frozen=True, repr=False)
class Checkpoint:
    """One saved training state, as `Run` lists it. `load`, `load_weights` and `publish` take it as a source."""

    store: Store = field(compare=False)
    manifest: Manifest = field(hash=False)
    set_aside: bool = field(default=False, compare=False)
    """Whether the run was resumed from an earlier checkpoint, leaving this one behind."""

    @classmethod
    def open(cls, store: Store) -> Checkpoint:
        """Raises `FileNotFoundError` if the directory has no manifest."""
        return cls(store, read_sealed(store, MANIFEST, Manifest))

    def __repr__(self) -> str:
        return f"Checkpoint({str(self.store)!r}, step={self.step}, epoch={self.epoch}, metrics={self.metrics})"

    @property
    def path(self) -> str:
        """Its directory, as a path or URL."""
        return self.store.url

    @property
    def step(self) -> int:
        """The step at which it was saved."""
        return self.manifest.step

    @property
    def epoch(self) -> int:
        """The last finished epoch, counted from 0. During the first epoch it is -1."""
        return self.manifest.epoch

    @property
    def metrics(self) -> dict[str, float]:
        """The scores that were reported for these very weights."""
        return {key: float(value) for key, value in self.manifest.metrics.items()}

    @property
    def diverged(self) -> bool:
        """Whether training had left NaN or an infinity in it. An automatic resume passes over it."""
        return self.manifest.diverged

    @property
    def order(self) -> Order:
        """Its writer's generation and attempt, by which checkpoints are sorted."""
        return self.manifest.order

    @cached_property
    def digest(self) -> str:
        """A hash that covers every byte of the checkpoint."""
        return digest(seal(self.manifest))

    @cached_property
    def files(self) -> dict[str, File]:
        """Every file but the manifest and the table of files itself."""
        table = parse(self.read(self.manifest.files), list[File], f"{self.store}/{FILES}")
        return {file.name: file for file in table}

    def file(self, name: str) -> File:
        """The record of one of `files`."""
        if name not in self.files:
            raise DamagedError(f"{self.store}/{FILES} does not list {name}")
        return self.files[name]

    def read(self, file: File, start: int = 0, stop: int | None = None, scratch: memoryview | None = None) -> Bytes:
        """Read and check whole chunks: `start` is a multiple of the chunk size, and so is `stop` or else the size."""
        stop = file.size if stop is None else stop
        data = self.read_unchecked(file, start, stop, scratch)
        self.check(file, start, stop, data)
        return data

    def read_unchecked(self, file: File, start: int, stop: int, scratch: memoryview | None) -> Bytes:
        """For a reader that leaves `check` to another thread."""
        with reporting(f"read {self.store}/{file.name}"):
            try:
                return self.store.read(file.name, start, stop, scratch)
            except FileNotFoundError, IsADirectoryError:
                raise self._missing(file) from None

    def check(self, file: File, start: int, stop: int, data: Bytes) -> None:
        """Raise `DamagedError` unless `data` is that part of the file."""
        if not file.matches(data, start, stop):
            raise DamagedError(f"{self.store}/{file.name} does not match its checksum")

    def damage(self, *, read: bool = True, progress: Progress | None = None) -> list[str]:
        """One message for each file that is missing, of another size or, with `read`, of other contents."""
        with reporting(f"list {self.store}"):
            sizes = self.store.list()
        scratch = Scratch()

        def inspect(file: File) -> str | None:
            try:
                if sizes.get(file.name) is None:
                    raise self._missing(file)
                if sizes[file.name] != file.size:
                    raise DamagedError(f"{self.store}/{file.name} has {sizes[file.name]} bytes, not {file.size}")
                if read:
                    with scratch.borrow(file.size) as buffer:
                        self.read(file, scratch=buffer)
            except DamagedError as error:
                return str(error)
            if progress:
                progress(file.size)
            return None

        if problem := inspect(self.manifest.files):
            return [problem]
        try:
            files = self.files.values()
        except DamagedError as error:
            return [str(error)]
        return [problem for problem in parallel_map(inspect, files, self.store.threads if read else 1) if problem]

    def _missing(self, file: File) -> DamagedError:
        if MANIFEST not in self.store.list():
            return DamagedError(f"{self.store} {PRUNED}")
        return DamagedError(f"{self.store}/{file.name} is missing")
