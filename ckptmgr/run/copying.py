"""Copying a checkpoint's files between any two stores."""

from collections.abc import Callable

from ckptmgr.run.checkpoint import Checkpoint, Progress, Scratch
from ckptmgr.run.records import File, hash_chunks
from ckptmgr.storage import Store
from ckptmgr.threads import parallel_map


def copy_files(
    checkpoint: Checkpoint,
    target: Store,
    progress: Progress | None = None,
    reuse: Callable[[File], bool] = lambda file: False,
) -> None:
    """Copy and check everything but the manifest. Whole files that an interrupted copy left are not sent again.

    `reuse` may put a file in place by cheaper means, and says whether it did.
    """
    target.create()
    present, scratch = target.list(), Scratch()

    def copy(file: File) -> None:
        with scratch.borrow(file.size) as buffer:
            whole = present.get(file.name) == file.size
            whole = whole and hash_chunks(target.read(file.name, scratch=buffer)) == file.hashes
            if not whole and (file.name in present or not reuse(file)):
                data = checkpoint.read(file, scratch=buffer)
                if file.name in present:
                    target.remove(file.name)
                target.write(file.name, data)
        if progress:
            progress(file.size)

    files = [checkpoint.manifest.files, *checkpoint.files.values()]
    parallel_map(copy, files, max(checkpoint.store.threads, target.threads))
