"""What a save costs the loop, how soon it is durable, and how soon it is restored, for each way in turn."""

import gc
import importlib.util
import itertools
import statistics
import tempfile
import threading
import time
from collections import defaultdict
from pathlib import Path

import psutil
import torch

from benchmarks import disk, fits, ways

OURS = {"manager": ways.Manager, "callback": fits.Callback, "overlap": ways.OverlappingManager}
PEERS = {
    "torch.save": ways.TorchSave,
    "safetensors": ways.Safetensors,
    "lightning": fits.Lightning,
    "lightning-async": fits.AsyncLightning,
    "dcp": ways.DCP,
    "dcp-tuned": ways.TunedDCP,
    "torch_checkpointing": ways.TorchCheckpointing,
    "torchsnapshot": ways.TorchSnapshot,
}
WAYS = OURS | PEERS
DISK = "The disk alone"
IN_LOOP, AT_REST = {"stall", "first", "lost"}, {"cpu", "durable", "restore"}


def repeats(seconds):
    """Up to five, so that a quick way gives more samples in the same time."""
    deadline = time.perf_counter() + seconds
    return itertools.takewhile(lambda count: not count or time.perf_counter() < deadline, range(5))


def settle_collector():
    """Otherwise a full collection of all that has been imported would land on whichever way allocates most."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()


class Turn:
    """One way's share of a round. Its `plan` yields once for each step: true if a save is to follow that step."""

    def __init__(self, way, lines):
        self.way, self.lines, self.size = way, lines, way.workload.nbytes
        self.quiet_steps = 3 if self.size < 100e6 else 2
        self.samples = defaultdict(list)
        self.fingerprint = None

    def plan(self):
        yield False
        if self.way.keeps_buffers:
            yield from self.first_save()
            self.make_room()
        if self.lines & IN_LOOP:
            yield from self.saves_in_the_loop()
            self.make_room()
        if self.lines & AT_REST:
            yield from self.save_at_rest()
            self.fingerprint = self.way.workload.fingerprint()

    def make_room(self):
        if self.size > 2e9:
            self.way.delete_saves()

    def first_save(self):
        """Only ours is reported, since some peers could be warmed further than they are here."""
        ours = type(self.way) in OURS.values()
        yield from [False] * (4 if ours else 0)
        yield from (True, False)
        self.way.finish()
        if ours:
            self.samples["first"].append(self.way.stall + self.way.waited())

    def steps(self, times):
        for _ in range(self.quiet_steps):
            began = time.perf_counter()
            yield False
            times.append(time.perf_counter() - began)

    def saves_in_the_loop(self):
        """Training goes on until the save is durable. What that takes beyond as many quiet steps is lost."""
        quiet, windows = [], []
        yield from self.steps(quiet)
        for _ in repeats(1.5):
            began, count = time.perf_counter(), 1
            yield True
            finishing = threading.Thread(target=self.way.finish)
            finishing.start()
            while count == 1 or finishing.is_alive():
                count += 1
                yield False
            windows.append((time.perf_counter() - began, count))
            self.samples["stall"].append(self.way.stall + self.way.waited())
            yield from self.steps(quiet)
        self.samples["lost"] = [seconds - count * statistics.median(quiet) for seconds, count in windows]
        self.samples["step"] = quiet

    def save_at_rest(self):
        """With no training beside it, all of the CPU time is the save's."""
        children, cpu = psutil.Process().children(recursive=True), []

        def note_cpu():
            cpu.append(time.process_time() + sum(sum(child.cpu_times()[:2]) for child in children))

        self.way.before_save = note_cpu
        for _ in repeats(0.6):
            yield True
            self.way.finish()
            self.samples["durable"].append(time.perf_counter() - self.way.began)
            note_cpu()
            self.samples["cpu"].append(cpu[-1] - cpu[-2])

    def restore(self, workload):
        way = self.way
        way.workload = workload
        torch._foreach_zero_(workload.tensors())
        disk.forget_files(way.directory)
        settle_collector()
        began = time.perf_counter()

        def done():
            workload.synchronize()
            self.samples["restore"].append(time.perf_counter() - began)
            if way.workload.fingerprint() != self.fingerprint:
                raise SystemExit(f"{way.name} did not restore what it saved.")

        way.restore(done)
        if workload.ema and way.workload is not workload:
            workload.ema.reset()


def take_turn(kind, workload, lines, root):
    with tempfile.TemporaryDirectory(dir=root) as directory:
        turn = Turn(kind(workload, Path(directory)), lines)
        settle_collector()
        turn.way.train(turn.plan())
        for _ in repeats(0.5) if "restore" in lines else ():
            turn.restore(workload)
    return {line: statistics.median(samples) for line, samples in turn.samples.items()}


def reason_to_skip(kind, workload):
    if kind.needs and not importlib.util.find_spec(kind.needs):
        return "it is not installed"
    if (kind.copies + 0.25) * workload.nbytes > psutil.virtual_memory().available:
        return "its copies of the state would not fit in memory"
    return None


def compare(workload, kinds, lines, rounds, root):
    """For each way and line, the seconds of each round. The order of the ways rotates."""
    results = {name: defaultdict(list) for name in [*(kind.name for kind in kinds), DISK]}
    for number in range(rounds):
        first = number * len(kinds) // rounds
        for kind in kinds[first:] + kinds[:first]:
            for line, seconds in take_turn(kind, workload, lines, root).items():
                results[kind.name][line].append(seconds)
            if kind is kinds[0] and lines & AT_REST:
                with tempfile.TemporaryDirectory(dir=root) as directory:
                    for line, seconds in disk.raw_seconds(Path(directory), workload.nbytes).items():
                        results[DISK][line].append(seconds)
    return results
