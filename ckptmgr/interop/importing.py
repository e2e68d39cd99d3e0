"""Taking a source into a run, which from then on stands without it."""

from msgspec.structs import replace

from ckptmgr.engine.lazy import materialize
from ckptmgr.engine.writing import write_tree
from ckptmgr.errors import DamagedError
from ckptmgr.interop.source import Source
from ckptmgr.log import log
from ckptmgr.run import Checkpoint
from ckptmgr.run.copying import copy_files
from ckptmgr.run.listing import checkpoint_name
from ckptmgr.run.records import Best, Order, Reason
from ckptmgr.run.writer import RunWriter, write_file_table
from ckptmgr.storage import reporting


def stage_source(source: Source, writer: RunWriter) -> list[Checkpoint]:
    """Write all but the manifests, in the order to commit them in. These can be read, and are not yet the run's."""
    best_order, order = (writer.generation, 1), (writer.generation, 2)
    best = source.summary.best
    try:
        holder = source.open_best() if best else None
    except DamagedError as error:
        log.warning("%s.", error)
        holder = None
    if best and holder:
        best = replace(best, step=holder.summary.step, order=order if holder is source else best_order)
    elif best:
        best = replace(best, order=None)
        log.warning(
            "The best weights of %s (%s %g) are not available. Publishing needs a better score, or a chosen step.",
            *(source.location, source.summary.monitor, best.value),
        )
    # The newest goes first: a kill in between then costs the best, and is not taken for a run that got no further.
    staged = [_stage(source, writer, order, best)]
    if holder is not None and holder is not source:
        try:
            staged.append(_stage(holder, writer, best_order, best))
        except DamagedError as error:
            log.warning("%s. The best weights are not available.", error)
    return staged


def _stage(source: Source, writer: RunWriter, order: Order, best: Best | None) -> Checkpoint:
    name = checkpoint_name(source.summary.step, order)
    directory, original = writer.store / name, source.checkpoint
    try:
        with reporting(f"copy {source.location} to {writer.store}"):
            if original:
                copy_files(original, directory)
                stored = {key: getattr(original.manifest, key) for key in ("files", "size", "world_size", "diverged")}
                stored["parent"] = original.digest
            else:
                files = write_tree(materialize(source.tree), directory).files
                stored = {"files": write_file_table(directory, files), "size": sum(file.size for file in files)}
                stored["parent"] = None
    except Exception:
        writer.abandon(name)
        raise
    manifest = writer.manifest(source.summary, name=name, order=order, reason=Reason.IMPORT, best=best, **stored)
    return Checkpoint(directory, manifest)
