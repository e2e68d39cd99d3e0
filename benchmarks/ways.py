"""The ways to save from a plain loop: ckptmgr's manager, and each peer in its best set-up."""

import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed._state_dict_utils import _copy_state_dict, _create_cpu_state_dict
from torch.utils._pytree import tree_leaves

from benchmarks.disk import sync_files
from ckptmgr import CheckpointManager


def newest_save(adapter):
    """Of a manager, or of a callback during its fit. Nothing else here reaches past ckptmgr's public surface."""
    core = adapter._core if isinstance(adapter, CheckpointManager) else adapter._fit.core
    return core._saves.saver.save


class Way:
    name: str
    needs: str | None = None
    """A package that may be absent."""
    asynchronous = True
    keeps_buffers = False
    """If so, its first save is measured apart from the others."""
    copies = 1
    """How many times the state it holds in host memory, at most."""

    def __init__(self, workload, directory):
        self.workload, self.directory = workload, directory
        self.saves, self.stall, self.began = 0, 0.0, 0.0
        self.before_save = lambda: None

    @property
    def path(self):
        """Of the newest save."""
        return self.directory / str(self.saves)

    def train(self, plan):
        """Take a step for each item of the plan, and save after it if the item is true."""
        try:
            for due in plan:
                self.step()
                self.workload.synchronize()
                if due:
                    self.begin_save()
                    self.save()
                    self.end_save()
        finally:
            self.close()
            self.kept = None

    def state_dict(self):
        """Kept until the next save, since freeing each tensor would hand the GIL to a writer that has just started."""
        self.kept = self.workload.state_dict()
        return self.kept

    def begin_save(self):
        self.saves += 1
        self.before_save()
        self.began = time.perf_counter()

    def end_save(self):
        self.workload.synchronize()
        self.stall = time.perf_counter() - self.began

    def step(self):
        self.workload.step()

    def waited(self):
        """Seconds that the steps since the newest save have waited for it."""
        return 0.0

    def finish(self):
        """Return once the newest save is durable. Any thread may call it."""
        sync_files(self.path)

    def delete_saves(self):
        for path in self.directory.iterdir():
            if any(map(str.isdigit, path.name)):  # each way's checkpoints have a number in their names
                shutil.rmtree(path) if path.is_dir() else path.unlink()

    def restore(self, done):
        """Put the newest save into the live objects, and call `done`."""
        self.load()
        done()

    def close(self):
        pass


class Manager(Way):
    name, keeps_buffers = "ckptmgr manager", True
    copies = 0  # it streams what does not fit
    options: dict = {"keep_last": 100}  # noqa: RUF012 (no way is charged for deleting old checkpoints)

    def train(self, plan):
        self.manager = CheckpointManager(self.directory, **self.workload.parts, **self.options)
        self.manager.restore()
        super().train(plan)

    def step(self):
        self.workload.step()
        self.manager.maybe_save()

    def save(self):
        self.manager.save()

    def waited(self):
        return newest_save(self.manager).snapshot.waited

    def finish(self):
        newest_save(self.manager).done.wait()

    def restore(self, done):
        with CheckpointManager(self.directory, **self.workload.parts, **self.options) as manager:
            manager.restore()
            done()

    def close(self):
        self.manager.close()


class OverlappingManager(Manager):
    """Under CUDA the overlap is on by request only."""

    name, options = "ckptmgr manager, overlap=True", {**Manager.options, "overlap": True}


class TorchSave(Way):
    name, asynchronous, copies = "torch.save", False, 0

    def save(self):
        torch.save(self.workload.state_dict(), self.path)

    def load(self):
        # load_state_dict would leave the moments lying in the file, unread.
        stored = [leaf for leaf in tree_leaves(torch.load(self.path, mmap=True)) if torch.is_tensor(leaf)]
        torch._foreach_copy_(self.workload.tensors(), stored)


class Safetensors(Way):
    name, asynchronous = "safetensors", False

    def flat(self):
        state = self.workload.state_dict()
        groups = {"model": state["model"], "ema": state.get("ema", {}).get("ema", {}), **state["optimizer"]["state"]}
        tensors = {f"{group}/{key}": value for group, entry in groups.items() for key, value in entry.items()}
        return tensors, {"groups": json.dumps(state["optimizer"]["param_groups"])}

    def save(self):
        tensors, metadata = self.flat()
        safetensors.torch.save_file(tensors, self.path, metadata)

    def load(self):
        tensors, stored = self.flat()[0], safetensors.torch.load_file(self.path)
        torch._foreach_copy_(list(tensors.values()), [stored[name] for name in tensors])


class DCP(Way):
    name = "DCP async_save"

    def save(self):
        self.written = dcp.async_save(self.state_dict(), checkpoint_id=self.path, no_dist=True)

    def finish(self):
        self.written.result()  # it syncs its files

    def load(self):
        dcp.load(self.workload.state_dict(), checkpoint_id=self.path, no_dist=True)


class TunedDCP(DCP):
    """The two halves of `async_save`, called apart. As one call it may wait for its own thread to yield the GIL."""

    name, keeps_buffers = "DCP, tuned", True

    def train(self, plan):
        self.staged, self.writer = None, ThreadPoolExecutor(1)
        super().train(plan)

    def save(self):
        state, on_gpu = self.state_dict(), self.workload.batch.is_cuda
        self.staged = self.staged or _create_cpu_state_dict(state, pin_memory=on_gpu)
        staged = _copy_state_dict(state, self.staged, non_blocking=on_gpu, type_check=False)
        self.workload.synchronize()
        self.written = self.writer.submit(
            dcp.save,
            staged,
            storage_writer=dcp.FileSystemWriter(self.path, thread_count=min(os.cpu_count(), 8)),
            planner=dcp.DefaultSavePlanner(enable_plan_caching=True),
            no_dist=True,
        )

    def close(self):
        self.writer.shutdown()
        self.staged = None


class TorchCheckpointing(Way):
    """It copies everything in the background, and the script must hold its lock around whatever changes the state."""

    name, needs = "torch_checkpointing, with its lock", "torch_checkpointing"
    keeps_buffers = True

    def open(self, *, to_save):
        from torch_checkpointing import CheckpointManager
        from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

        config = CheckpointManager.Config() if to_save else CheckpointManager.Config.with_sync_save()
        config.storage_config = LocalFileSystemStorageConfig(use_direct_io=False)  # its direct I/O fails on ext4
        return config.build()

    def train(self, plan):
        self.manager, self._waited = self.open(to_save=True), 0.0
        self.forward_changes_state = next(self.workload.model.buffers(), None) is not None
        super().train(plan)

    @contextmanager
    def locked(self):
        self.workload.synchronize()
        began = time.perf_counter()
        with self.manager.lock():
            self._waited += time.perf_counter() - began
            yield

    def step(self):
        with self.locked() if self.forward_changes_state else nullcontext():
            self.workload.step(nullcontext if self.forward_changes_state else self.locked)

    def save(self):
        self._waited = 0.0
        self.written = self.manager.save(str(self.path), self.state_dict())

    def waited(self):
        return self._waited

    def finish(self):
        self.written.result()
        super().finish()

    def load(self):
        manager = self.open(to_save=False)
        manager.load(self.path, into=self.workload.state_dict())
        manager.close()

    def close(self):
        self.manager.close()
        self.manager = None


class TorchSnapshot(Way):
    name = needs = "torchsnapshot"

    def save(self):
        from torchsnapshot import Snapshot

        self.written = Snapshot.async_take(str(self.path), self.workload.parts)

    def finish(self):
        self.written.wait()
        super().finish()

    def load(self):
        from torchsnapshot import Snapshot

        Snapshot(str(self.path)).restore(self.workload.parts)
