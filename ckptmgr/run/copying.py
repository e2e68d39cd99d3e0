"""Copying a checkpoint's files between any two stores."""

from ckptmgr.run.checkpoint import Checkpoint, Progress, Scratch
from ckptmgr.run.records import File, hash_chunks
from ckptmgr.storage import Store
from ckptmgr.threads import parallel_map


def copy_files(checkpoint: Checkpoint, target: Store, progress: Progress | None = None) -> None:
    """Copy and check everything but the manifest. Whole files that an interrupted copy left are not sent again."""
    target.create()
    present, scratch = target.list(), Scratch()

    def copy(file: File) -> None:
        with scratch.borrow(file.size) as buffer:
            whole = present.get(file.name) == file.size
            if not (whole and hash_chunks(target.read(file.name, scratch=buffer)) == file.hashes):
                data = checkpoint.read(file, scratch=buffer)
                if file.name in present:
                    target.remove(file.name)
                target.write(file.name, data)
        if progress:
            progress(file.size)

    files = [checkpoint.manifest.files, *checkpoint.files.values()]
    parallel_map(copy, files, max(checkpoint.store.threads, target.threads))
