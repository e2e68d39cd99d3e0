"""What each step pays: the check for a save that is not due, and the update of the average."""

import copy
import statistics
import tempfile
import time
from itertools import pairwise

import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_avg_fn, get_ema_multi_avg_fn
from torch.utils.data import DataLoader

from benchmarks import fits
from benchmarks.report import marked, print_table, ratio, spread
from benchmarks.workloads import Workload
from ckptmgr import CheckpointManager, LibreCheckpoint

_STEPS = 400
_IDLE_TARGET = 50e-6


def _typical_gap(moments):
    return statistics.median(later - earlier for earlier, later in pairwise(moments))


def _loop(workload, batches):
    moments = []
    for _ in batches:
        workload.step()
        moments.append(time.perf_counter())
    return _typical_gap(moments)


def _plain_loop(workload, directory):
    return _loop(workload, enumerate(DataLoader(range(_STEPS))))


def _managed_loop(workload, directory):
    with CheckpointManager(directory, **workload.parts) as manager:
        manager.restore()
        manager.save()
        manager.wait()
        return _loop(workload, manager.batches(DataLoader(range(_STEPS))))


def _fit(make_callbacks):
    def run(workload, directory):
        moments = []

        def before_batch():
            moments.append(time.perf_counter())
            if len(moments) == _STEPS:
                raise fits.Done

        fits.fit(workload, make_callbacks(directory), before_batch)
        return _typical_gap(moments)

    return run


_bare_fit = _fit(lambda directory: [])
_IDLE = {
    "ckptmgr manager": (_managed_loop, _plain_loop),
    "ckptmgr callback": (_fit(lambda directory: [LibreCheckpoint(directory)]), _bare_fit),
    "Lightning ModelCheckpoint": (_fit(lambda directory: [ModelCheckpoint(directory)]), _bare_fit),
}


def print_idle_step(rounds, root):
    """The model is one number, so that the step itself adds little noise."""
    workload, added = Workload.of(nn.Linear(1, 1, bias=False), torch.ones(1), sgd=True), {name: [] for name in _IDLE}
    for _ in range(rounds):
        for name, (measured, bare) in _IDLE.items():
            with tempfile.TemporaryDirectory(dir=root) as directory:
                added[name].append(measured(workload, directory) - bare(workload, directory))
    rows = [
        [name, marked(spread(seconds, 1e6), "ckptmgr" not in name or statistics.median(seconds) < _IDLE_TARGET)]
        for name, seconds in added.items()
    ]
    print_table("A step with no save due", ["", "µs added to a loop without checkpoints (target: under 50)"], rows)


def _updates(workload):
    model, decay = workload.model, workload.ema.decay
    twin = copy.deepcopy(model)
    averaged = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(decay), use_buffers=True)

    def per_tensor():
        live = model.state_dict()
        for name, average in twin.state_dict().items():
            if average.is_floating_point():
                average.lerp_(live[name], 1 - decay)

    updates = [workload.ema.update, per_tensor, lambda: averaged.update_parameters(model)]
    if next(model.parameters()).dtype.itemsize < 4:  # its foreach function refuses mixed dtypes
        wide = AveragedModel(model, avg_fn=get_ema_avg_fn(decay), use_buffers=True).float()
        updates.append(lambda: wide.update_parameters(model))
    return updates


def ema_row(name, workload):
    times = {update: [] for update in _updates(workload)}
    for _ in range(16):
        for update, seconds in times.items():
            began = time.perf_counter()
            update()
            workload.synchronize()
            seconds.append(time.perf_counter() - began)
    ours, loop, *averaged = (seconds[1:] for seconds in times.values())  # AveragedModel's first update is a copy
    small = (2.0).__le__ if name == "detector" else None
    return [name, spread(ours), ratio(loop, ours, small), *(ratio(averaged[i], ours, (1.0).__le__) for i in (0, -1))]


def print_ema(rows):
    header = ["", "ms", "Against a per-tensor loop (target: 2x on small tensors)", "Against AveragedModel (target: 1x)"]
    print_table("An update of the EMA", [*header, "The same, with its average in fp32 as ours is"], rows)
