"""What a run directory holds: its checkpoints in order, and which of them count."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace

from ckptmgr.errors import DamagedError, NotFoundError, listed
from ckptmgr.run.checkpoint import Checkpoint
from ckptmgr.run.deleting import holds_only_others
from ckptmgr.run.history import HISTORY, STARTS, ending, read_history, read_starts
from ckptmgr.run.provenance import find_provenance
from ckptmgr.run.records import FILES, MANIFEST, TENSORS, Event, Lineage, Manifest, Order, Reason, Start
from ckptmgr.storage import LocalStore, Location, StorageOptions, Store, open_store, reporting
from ckptmgr.threads import parallel_map

_NAME = re.compile(r"step-[0-9]+-([0-9]{1,18})\.([0-9]{1,18})")
_RELEASE = re.compile(r"release(-[0-9]+)?")
_RESCANS = 3


def checkpoint_name(step: int, order: Order) -> str:
    return f"step-{step:08d}-{order[0]}.{order[1]}"


def order_in_name(name: str) -> Order | None:
    """For directories with no readable manifest. All others are ordered by their manifests."""
    match = _NAME.fullmatch(name)
    return (int(match[1]), int(match[2])) if match else None


def counts(order: Order, generation: int, lineage: Lineage) -> bool:
    """Whether an attempt is part of the history of the writer with this generation and lineage."""
    return order[0] >= generation or order[1] <= lineage.get(order[0], -1)


@dataclass(frozen=True)
class Listing:
    """A run at one moment."""

    store: Store
    checkpoints: list[Checkpoint]
    """Oldest first, those set aside included."""
    unreadable: dict[str, str]
    """Directories whose manifest is damaged, each with what is wrong."""
    unfinished: list[str]
    """Directories with files of ours and no manifest: a save or a deletion that was cut short, or is going on."""
    start: Start | None
    """Where the newest writer took the run up."""

    @classmethod
    def read(cls, store: Store) -> Listing:
        with reporting(f"list {store}"):
            scans = 0
            while (listing := cls._scan(store, settle_for_any=scans >= _RESCANS)) is None:
                scans += 1
            return listing

    @classmethod
    def _scan(cls, store: Store, *, settle_for_any: bool) -> Listing | None:
        def open_one(name: str) -> Checkpoint | DamagedError | None:
            try:
                return Checkpoint.open(store / name)
            except FileNotFoundError, IsADirectoryError:
                return None
            except PermissionError:
                if order_in_name(name):
                    raise
                return None  # somebody else's, such as lost+found
            except DamagedError as error:
                return error

        def directories() -> list[str]:
            return sorted(name for name, size in store.list().items() if size is None and name not in (STARTS, HISTORY))

        names = directories()
        threads = 1 if isinstance(store, LocalStore) else store.threads
        found = dict(zip(names, parallel_map(open_one, names, threads), strict=True))
        attempts = {name: item for name, item in found.items() if order_in_name(name)}
        bare = [name for name, item in attempts.items() if item is None]
        inside = dict(zip(bare, parallel_map(lambda name: (store / name).list(), bare, threads), strict=True))
        opened = [item for item in found.values() if isinstance(item, Checkpoint)]
        # A live writer may have replaced the newest checkpoints while we looked.
        if not settle_for_any and any(entries.get(MANIFEST) for entries in inside.values()):
            return None
        if bare and not (opened and settle_for_any) and directories() != names:
            return None
        unfinished = [name for name in bare if not holds_only_others(inside[name])]
        unreadable = {name: str(item) for name, item in attempts.items() if isinstance(item, DamagedError)}
        start = next(read_starts(store), None)
        runs = [item.manifest.run for item in sorted(opened, key=lambda item: item.manifest.created)]
        if start and runs and start.run not in runs:
            start = None  # checkpoints were copied into a directory where nothing had been saved
        run = start.run if start else runs[-1] if runs else None
        # A copy under another name stands in for the original only once that is gone.
        own = {item.order: item for item in sorted(opened, key=is_original) if item.manifest.run == run}
        checkpoints = [own[order] for order in sorted(own)]
        if checkpoints:
            newest = checkpoints[-1].manifest
            started_later = start and start.generation > newest.order[0]
            line = (start.generation, start.lineage) if start and started_later else (newest.order[0], newest.lineage)
            checkpoints = [replace(item, set_aside=not counts(item.order, *line)) for item in checkpoints]
        return cls(store, checkpoints, unreadable, unfinished, start)

    @property
    def current(self) -> list[Checkpoint]:
        return [item for item in self.checkpoints if not item.set_aside]

    @property
    def newest(self) -> Manifest | None:
        """Of the newest checkpoint that is not set aside, which knows the run's monitor and its best."""
        return self.current[-1].manifest if self.current else None

    @property
    def is_run(self) -> bool:
        return bool(self.checkpoints or self.unreadable or self.start)

    @property
    def is_used(self) -> bool:
        """Whether anything has been committed here, even if no checkpoint is left of it."""
        return bool(self.checkpoints or self.unreadable or self.traces())

    def traces(self) -> list[str]:
        """What shows, apart from checkpoints, that something has been committed here."""
        with reporting(f"read {self.store}"):
            # An event has the order of the newest commit, whose attempts count from 1.
            steps = [event.step for event in read_history(self.store) if event.order[1]]
            names = sorted(filter(_RELEASE.fullmatch, self.store.list()))
            releases = [f"its release in {name}/" for name in names if find_provenance(self.store / name)]
        return [f"its history up to step {max(steps)}", *releases] if steps else releases

    def is_outdated(self) -> bool:
        """Whether a writer has started, or has committed a newer checkpoint, since this was read."""
        now = Listing.read(self.store)
        return now.start != self.start or now.checkpoints[-1:] != self.checkpoints[-1:]

    @property
    def last(self) -> Checkpoint | None:
        """The newest checkpoint that has not diverged, or else the newest."""
        return max(self.current, key=lambda item: (not item.diverged, item.order), default=None)

    @property
    def best(self) -> Checkpoint | None:
        best = self.newest and self.newest.best
        return next((item for item in self.current if best and item.order == best.order), None)

    def select(self, which: str | int) -> Checkpoint:
        """`"last"`, `"best"` or a step, or `"release"`: the best, or the last if no metric was ever recorded."""
        if not self.checkpoints:
            damage = "".join(f" {problem}." for problem in self.unreadable.values())
            raise (DamagedError if damage else NotFoundError)(f"{self.store} has no readable checkpoint.{damage}")
        steps = listed(sorted({item.step for item in self.checkpoints}, reverse=True))
        if isinstance(which, int):
            at_step = [item for item in self.checkpoints if item.step == which]
            if not at_step:
                raise NotFoundError(f"{self.store} has no checkpoint at step {which}. It has steps {steps}.")
            return max(at_step, key=lambda item: (not item.set_aside, item.order))
        if self.last is None:
            raise NotFoundError(f"{self.store} has only checkpoints that were set aside. Choose a step: {steps}.")
        newest = self.current[-1].manifest
        if which == "last" or (which == "release" and (not newest.scored or newest.weights == "final")):
            return self.last
        if which == "release" and (later := self.unreadable_after(newest.order)):
            raise DamagedError(f"The best of {self.store} is not known: {later[0]}. Choose a step: {steps}.")
        if self.best:
            return self.best
        if newest.best:
            problem = f"({newest.monitor} {newest.best.value:g}, step {newest.best.step}) is gone or damaged"
        else:
            problem = f"was never chosen: no finite value of {newest.monitor or 'a monitored metric'} was reported"
        raise NotFoundError(f"The best checkpoint of {self.store} {problem}. Choose 'last' or a step: {steps}.")

    def fallbacks(self, *, resume: bool = False) -> list[Checkpoint]:
        """The checkpoints to try, newest first. A resume takes one from within a step last, since it is not exact."""
        usable = [item for item in reversed(self.current) if not item.diverged]
        return sorted(usable, key=lambda item: resume and item.manifest.reason == Reason.WITHIN_A_STEP)

    def passed_over(self) -> list[str]:
        """What is wrong with each checkpoint that is newer than all of `fallbacks`."""
        newest = max((item.order for item in self.fallbacks()), default=(0, 0))
        diverged = [f"{item.store} has diverged" for item in self.current if item.order > newest]
        return self.unreadable_after(newest) + diverged

    def unreadable_after(self, order: Order) -> list[str]:
        """What is wrong with each manifest that is later than `order`, and that no writer has passed over yet."""
        pending = self.in_lineage(self.unreadable)
        return [self.unreadable[name] for name, named in pending.items() if named > order]

    def in_lineage(self, names: Iterable[str]) -> dict[str, Order]:
        """Those of these directories that the newest writer has not set aside, each with the order in its name."""
        orders, start = {name: order for name in names if (order := order_in_name(name))}, self.start
        return {name: at for name, at in orders.items() if not start or counts(at, start.generation, start.lineage)}


def is_original(checkpoint: Checkpoint) -> bool:
    """False for a checkpoint that somebody copied or renamed, which is then theirs and never pruned."""
    return checkpoint.store.split()[1] == checkpoint.manifest.name


def enclosing_checkpoint(store: Store) -> Checkpoint | None:
    """The checkpoint that this is the directory or the manifest of."""
    parent, name = store.split()
    with reporting(f"read {store}"), suppress(FileNotFoundError, NotADirectoryError):
        return Checkpoint.open(parent if name == MANIFEST else store)
    return None


def file_size(place: Store) -> int | None:
    """None for a directory, or for nothing."""
    directory, name = place.split()
    with reporting(f"read {place}"):
        return directory.size(name) if name else None


def find_own(place: Store) -> Checkpoint | Listing | None:
    """The checkpoint or the run that is at a path. None for anything else, and for nothing."""
    is_file = file_size(place) is not None
    if is_file and place.split()[1] != MANIFEST:
        return None
    try:
        if checkpoint := enclosing_checkpoint(place):
            return checkpoint
    except DamagedError:
        with reporting(f"list {place}"):
            if is_file or place.list().keys() & {FILES, TENSORS}:  # other tools write a `manifest.json` too
                raise
    return listing if (listing := Listing.read(place)).is_run else None


class Run:
    """A read-only view of the run at a path or URL. It needs no torch, and each property looks at the store again."""

    def __init__(self, location: Location, storage_options: StorageOptions = None) -> None:
        self.store = open_store(location, storage_options)

    def __repr__(self) -> str:
        return f"Run({str(self.store)!r})"

    @property
    def path(self) -> str:
        """The run's directory, as a path or URL."""
        return self.store.url

    @property
    def checkpoints(self) -> list[Checkpoint]:
        """Every checkpoint, oldest first, with those that a rollback has set aside."""
        return Listing.read(self.store).checkpoints

    @property
    def last(self) -> Checkpoint | None:
        """The newest checkpoint that has not diverged, or else the newest. None if there is none."""
        return Listing.read(self.store).last

    @property
    def best(self) -> Checkpoint | None:
        """The checkpoint with the best score. None if nothing was scored, or that checkpoint is gone."""
        return Listing.read(self.store).best

    @property
    def history(self) -> list[Event]:
        """Every save, score and ending, those of pruned checkpoints included."""
        with reporting(f"read the history of {self.store}"):
            return read_history(self.store)

    @property
    def ended(self) -> str | None:
        """Why training last stopped, such as `"finished"` or `"signal"`. None while it runs, or if it was killed."""
        end = ending(Listing.read(self.store).start, self.history)
        return end.reason if end else None
