"""Finding damage in our own format, without torch."""

from dataclasses import dataclass

from ckptmgr.errors import DamagedError
from ckptmgr.run.checkpoint import Checkpoint, Progress
from ckptmgr.run.history import STARTS, read_starts
from ckptmgr.run.index import is_sound, read_index, state_file
from ckptmgr.run.listing import Listing, order_in_name
from ckptmgr.run.provenance import PROVENANCE, checksum, read_provenance
from ckptmgr.run.records import MANIFEST, TENSORS
from ckptmgr.run.timeline import Timeline
from ckptmgr.storage import Store, reporting
from ckptmgr.threads import parallel_map


@dataclass(frozen=True)
class Finding:
    store: Store
    problems: list[str]
    """One message for each damaged file."""
    size: int | None = None


def verify_run(listing: Listing, *, read: bool = True, progress: Progress | None = None) -> list[Finding]:
    """Of each checkpoint and release, and of the run's own records if they are damaged. The run may be training."""
    run = listing.store
    findings = []
    for item in listing.checkpoints:
        problems = checkpoint_damage(item, read=read, progress=progress)
        if not (problems and is_gone(item)):
            findings.append(Finding(item.store, problems, item.manifest.size))
    findings += [Finding(run / name, [problem]) for name, problem in listing.unreadable.items()]
    findings += [Finding(run / name, [f"{run / name}/{MANIFEST} is missing"]) for name in _lost_manifests(listing)]
    findings += [verify_release(release, read) for release in releases_in(run)]
    with reporting(f"read {run / STARTS}"):
        list(read_starts(run, problems := []))
    return [*findings, Finding(run / STARTS, problems)] if problems else findings


def checkpoint_damage(checkpoint: Checkpoint, *, read: bool = True, progress: Progress | None = None) -> list[str]:
    """One message for each damaged file. Without `read`, the contents of the shards are taken on trust."""
    if problems := checkpoint.damage(read=read, progress=progress):
        return problems
    try:
        parts = read_index(checkpoint)
        for rank in sorted({0, *(rank for part in parts for rank in part.trees)}):
            checkpoint.file(state_file(rank))
    except DamagedError as error:
        return [str(error)]
    unsound = (record.name for part in parts for record in part.tensors if not is_sound(record, part.shards))
    return [f"{checkpoint.store}/{TENSORS} does not describe {name} soundly" for name in unsound]


def is_gone(checkpoint: Checkpoint) -> bool:
    """Tells a checkpoint that a live run has just pruned from one that is damaged."""
    with reporting(f"list {checkpoint.store}"):
        return MANIFEST not in checkpoint.store.list()


def releases_in(run: Store) -> list[Store]:
    """The directories in a run that were published to."""
    with reporting(f"list {run}"):
        names = [name for name, size in run.list().items() if size is None and not order_in_name(name)]
        return [run / name for name in sorted(names) if name[0] != "." and PROVENANCE in (run / name).list()]


def _lost_manifests(listing: Listing) -> list[str]:
    """Directories that have lost their manifest: they were committed, and as the newest or the best never pruned."""
    if not listing.unfinished:
        return []
    committed = {event.order for event in Timeline.read(listing).saves}
    listing = Listing.read(listing.store)  # after the history, so that a save in flight is not among them
    newest, orders = listing.newest, listing.in_lineage(listing.unfinished)
    best = newest.best.order if newest and newest.best else None
    needed = [name for name, order in orders.items() if not newest or order > newest.order or order == best]
    return [name for name in needed if orders[name] in committed and (listing.store / name).list()]


def verify_release(release: Store, read: bool = True) -> Finding:
    def inspect(name: str) -> str | None:
        if (size := sizes.get(name)) is None:
            return f"{release}/{name} is missing"
        intact = size == files[name].size and (not read or checksum(release, name, size) == files[name])
        return None if intact else f"{release}/{name} does not match its checksum"

    with reporting(f"read {release}"):
        try:
            files, sizes = read_provenance(release).files, release.list()
        except DamagedError as error:
            return Finding(release, [str(error)])
        problems = parallel_map(inspect, files, release.threads)
    return Finding(release, [problem for problem in problems if problem], sum(file.size for file in files.values()))
