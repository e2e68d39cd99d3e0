"""Rank 0 of a job that does not fit on this machine: a 70B model with AdamW, sharded over 1,024 ranks.

    python -m benchmarks.scale [--ranks 1024] [--layers 80]

Rank 0 is real: a CheckpointManager with its share of every tensor, writing to the local disk. The other ranks are
simulated. Their messages are made up, pickled and unpickled, and their files are sparse. Making them is not timed,
and there is no network.
"""

import argparse
import functools
import logging
import pickle
import resource
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Shard, init_device_mesh, zeros
from torch.testing._internal.distributed.fake_pg import FakeStore

from ckptmgr import CheckpointManager, Run
from ckptmgr.engine import ranks
from ckptmgr.engine.boxes import Box
from ckptmgr.engine.plan import Holding, RankPlan
from ckptmgr.engine.writing import Written
from ckptmgr.run.index import state_file
from ckptmgr.run.records import CHUNK, FILES, MANIFEST, TENSORS, File, digest
from ckptmgr.storage import LocalStore

_HEADER = 4096


def llama_70b(layers):
    """The shapes of Llama 3 70B."""
    width, hidden, heads, vocabulary = 8192, 28672, 1024, 128256
    layer = {
        **{f"self_attn.{name}_proj": (width, width) for name in "qo"},
        **{f"self_attn.{name}_proj": (heads, width) for name in "kv"},
        **{f"mlp.{name}_proj": (hidden, width) for name in ("gate", "up")},
        "mlp.down_proj": (width, hidden),
        **{f"{name}_layernorm": (width,) for name in ("input", "post_attention")},
    }
    shapes = {f"model.layers.{number}.{name}": shape for number in range(layers) for name, shape in layer.items()}
    return {"model.embed_tokens": (vocabulary, width), **shapes, "model.norm": (width,), "lm_head": (vocabulary, width)}


def training(layers, size):
    mesh, model = init_device_mesh("cpu", (size,)), nn.Module()
    for name, shape in llama_70b(layers).items():
        owner = model
        for level in name.split("."):
            owner = owner._modules.setdefault(level, nn.Module())
        owner.weight = nn.Parameter(zeros(shape, device_mesh=mesh, placements=[Shard(0)]))
        owner.weight.grad = torch.ones_like(owner.weight)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}


@functools.cache
def hash_of_zeros(length):
    return digest(bytes(length))


class Others:
    """What the other ranks would answer, given what rank 0 says."""

    def __init__(self, directory, size):
        self.directory, self.size = directory, size
        self.payloads = [{} for _ in range(size)]
        self.seconds = Counter()

    @contextmanager
    def timed(self, kind):
        began = time.perf_counter()
        yield
        self.seconds[kind] += time.perf_counter() - began

    def answers(self, value):
        if isinstance(value, Written):
            (checkpoint,) = (path for path in self.directory.glob("step-*") if not (path / MANIFEST).exists())
            return (self.written(checkpoint, rank) for rank in range(1, self.size))
        if isinstance(value, list) and value and isinstance(value[0], Holding):
            return ([self.holding(held, rank) for held in value] for rank in range(1, self.size))
        return [value] * (self.size - 1)

    def holding(self, held, rank):
        if held.box.size == held.shape:
            return held._replace(content=rank) if held.name.startswith("rng_state") else held
        rows, (total, *rest) = held.box.size[0], held.shape
        start = min(rank * rows, total)
        return held._replace(box=Box((start, *[0] * len(rest)), (min(rows, total - start), *rest)))

    def written(self, checkpoint, rank):
        sizes = {name: _HEADER + payload for name, payload in self.payloads[rank].items()}
        sizes[state_file(rank)] = (checkpoint / state_file(0)).stat().st_size
        files = []
        for name, size in sizes.items():
            with open(checkpoint / name, "wb") as file:
                file.truncate(size)
            files.append(File(name, size, tuple(hash_of_zeros(min(CHUNK, size - at)) for at in range(0, size, CHUNK))))
        return Written(files, True, sum(sizes.values()))

    def hear(self, rank, reply):
        if isinstance(reply, tuple) and isinstance(reply[-1], RankPlan):
            for name, pieces in reply[-1].shards.items():
                self.payloads[rank][name] = sum(piece.nbytes for piece in pieces)

    def channel(others):
        class Simulated(ranks.Channel):
            def __init__(self, *_):
                super().__init__(None)
                self.size, self.group = others.size, dist.group.WORLD

            def exchange(self, value, decide, **options):
                with others.timed("simulation"):
                    self.messages = [pickle.dumps(("exchange", answer)) for answer in others.answers(value)]
                with others.timed("exchanges"):
                    reply = super().exchange(value, decide, **options)
                with others.timed("simulation"):
                    for rank, sent in self.sent.items():
                        others.hear(rank, sent)
                    self.sent = self.messages = None
                others.seconds["count"] += 1
                return reply

            def _receive(self, *_):
                return list(map(pickle.loads, self.messages))

            def _send(self, values):
                self.sent = values
                super()._send(values)

            def _transfer(self, *_):
                pass

            def close(self):
                pass

        return Simulated


@contextmanager
def counting_reads():
    sizes, read = [], LocalStore.read

    def counted(*arguments):
        sizes.append(len(data := read(*arguments)))
        return data

    with mock.patch.object(LocalStore, "read", counted):
        yield sizes


def measure(directory, size, layers):
    others, parts, lines = Others(directory, size), training(layers, size), {}

    def run(action):
        others.seconds.clear()
        began = time.perf_counter()
        action()
        return time.perf_counter() - began - others.seconds["simulation"]

    def save():
        parts["optimizer"].step()
        return run(lambda: (manager.save(), manager.wait()))

    with mock.patch.multiple(ranks, Channel=others.channel(), connect=lambda *timeouts: timeouts):
        with CheckpointManager(directory, **parts) as manager:
            parts["optimizer"].step()
            lines["Planning, once"] = f"{run(manager.maybe_save):.1f} s"
            save()
            seconds = save()
            agreeing, count = others.seconds["exchanges"], others.seconds["count"]
            lines["Rank 0's time for the other ranks, each save"] = f"{agreeing:.2f} s in {count} exchanges"
            lines["Rank 0's whole save, with its own share and the index"] = f"{seconds:.2f} s"
            lines["  and with the deletion of an old checkpoint"] = f"{save():.2f} s"
        with counting_reads() as reads, CheckpointManager(directory, **parts) as manager:
            seconds = run(manager.restore)
    lines["One rank's resume"] = f"{seconds:.1f} s, {len(reads):,} reads, {sum(reads) / 1e6:,.0f} MB"
    lines["Rank 0's peak memory"] = f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB"
    return lines


def describe(checkpoint):
    sizes = {path.name: path.stat().st_size for path in Path(checkpoint.path).iterdir()}
    trees = sum(size for name, size in sizes.items() if name.startswith("state-"))
    shards = [size for name, size in sizes.items() if name.endswith(".safetensors")]
    metadata = sum(sizes.values()) - sum(shards)
    return {
        "Tensor data": f"{sum(shards) / 1e9:,.0f} GB in {len(shards):,} files",
        "Metadata, each save": f"{metadata / 1e6:,.0f} MB ({metadata / sum(shards):.3%} of the data)",
        "  the ranks' state trees": f"{trees / 1e6:,.1f} MB",
        **{f"  {name}": f"{sizes[name] / 1e6:,.3f} MB" for name in (TENSORS, FILES, MANIFEST)},
        "Files, each a request to write and later one to delete": f"{len(sizes):,}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=80)
    parser.add_argument("--directory", default=".", help="on a file system with sparse files")
    arguments = parser.parse_args()
    logging.getLogger("ckptmgr").setLevel(logging.WARNING)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=arguments.ranks)
    with tempfile.TemporaryDirectory(dir=arguments.directory) as directory:
        lines = measure(Path(directory), arguments.ranks, arguments.layers)
        lines = describe(Run(directory).last) | lines
    print(f"| Simulated: {arguments.ranks:,} ranks, {arguments.layers} layers | |\n|---|---|")
    for name, value in lines.items():
        print(f"| {name} | {value} |")


if __name__ == "__main__":
    main()
