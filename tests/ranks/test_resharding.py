"""From any layout and number of ranks to any other. torch's own collectives say what the whole tensors are."""

import itertools
import logging
import random
import shutil

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from support.data import Points
from support.exactness import assert_same
from support.parallel import Net, Training, mesh, place, shard
from support.ranks import first, logged, needs_fork, on_ranks
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils.data import DataLoader, DistributedSampler
from typer.testing import CliRunner

from ckptmgr import CheckpointManager, Run, load, load_weights, publish
from ckptmgr.cli import app
from ckptmgr.errors import MismatchError, UnstorableError
from ckptmgr.storage import LocalStore

pytestmark = needs_fork
LAYOUTS = {
    1: ["plain"],
    2: ["ddp", "zero", "fsdp", "tp", "pipeline"],
    3: ["ddp", "zero", "fsdp"],
    4: ["fsdp+tp", "hsdp", "pipeline+fsdp", "pipeline+zero"],
}


def is_buffer(name):
    return "running_" in name or "num_batches" in name


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """For each layout, its run and its tensors. Of buffers that differ, those of the first rank to hold them."""
    directory = tmp_path_factory.mktemp("layouts")

    def save_each(size):
        states = {}
        for layout in LAYOUTS[size]:
            training = Training.of(layout)
            with training.manager(directory / f"{layout}-{size}") as ckpt:
                training.step()
                training.step()
                ckpt.save()
            states[directory / f"{layout}-{size}"] = training.state()
        return states

    runs = {}
    for size in LAYOUTS:
        for states in reversed(on_ranks(size, save_each, size)):
            for run, state in states.items():
                runs.setdefault(run, {}).update(state)
    return runs


@pytest.mark.parametrize("size", [1, 2, *(pytest.param(size, marks=pytest.mark.sweep) for size in (3, 4))])
def test_every_layout_resumes_every_other(saved, size, tmp_path):
    def resume_each():
        for (source, expected), layout in itertools.product(saved.items(), LAYOUTS[size]):
            run, where = tmp_path / f"{source.name}-as-{layout}", f"{source.name} as {layout}"
            first(lambda: shutil.copytree(source, run))  # noqa: B023
            training = Training.of(layout, seed=1)
            with training.manager(run) as ckpt:
                assert ckpt.restore().step == ckpt.step == training.ema.updates == 2
            state = training.state()
            held = {name.split()[1] for name in state if name.startswith("model ")}
            wanted = {name for name in expected if name.split()[1] in held}
            if layout.endswith("zero"):
                moments = [None] * size
                dist.all_gather_object(moments, set(state))
                assert set().union(*moments) == set(expected), where
            else:
                assert set(state) == wanted, where
            own_buffers = Run(run).last.manifest.world_size == size
            compared = [name for name in state if not (own_buffers and is_buffer(name))]
            assert_same({name: state[name] for name in compared}, {name: expected[name] for name in compared}, where)
        training.step()

    on_ranks(size, resume_each)


def test_one_process_reads_every_layout(saved, tmp_path):
    for run, expected in saved.items():
        state, average = load(run), {name: expected[f"ema {name}"] for name in Net().state_dict()}
        assert_same(state["train_model"], {name: expected[f"model {name}"] for name in average}, run.name)
        assert_same(state["model"], average, run.name)
        assert_same(dict(load_weights(Net(), run).state_dict()), average, run.name)
        assert_same(load_file(publish(run, tmp_path / f"{run.name}.safetensors")), average, run.name)
        moments = [entry["exp_avg"].tolist() for entry in state["optimizer"]["state"].values()]
        assert sorted(map(str, moments)) == sorted(str(v.tolist()) for k, v in expected.items() if "exp_avg " in k)
        for command in ("ls", "show", "verify"):
            assert CliRunner().invoke(app, [command, str(run)]).exit_code == 0


def test_ranks_start_from_a_release_or_another_run(saved, tmp_path):
    source, expected = next((run, state) for run, state in saved.items() if run.name == "fsdp-3")
    release = publish(source, tmp_path / "release.safetensors")

    def start():
        for layout in LAYOUTS[2]:
            for options, weights in (({"init_from": release}, "ema"), ({"resume": source}, "model")):
                training = Training.of(layout, seed=1)
                with training.manager(tmp_path / f"{layout}-{weights}", **options) as ckpt:
                    ckpt.restore()
                for name, tensor in training.state().items():
                    if name.startswith("model "):
                        assert_same(tensor, expected[name.replace("model", weights, 1)], f"{layout}: {name}")
        sharded = load_weights(shard(Net(), mesh(dp=2)), source)
        assert_same(sharded.up.weight.full_tensor(), expected["ema up.weight"])

    on_ranks(2, start)


@pytest.mark.parametrize("layout", ["ddp", "pipeline"])
def test_a_layer_that_no_rank_holds_is_refused(tmp_path, layout):
    net = Net()
    net.spare = nn.Linear(1, 1)
    with CheckpointManager(tmp_path, model=net) as ckpt:
        ckpt.save()

    def resume():
        with (
            pytest.raises(MismatchError, match=r"unexpected: spare.weight, spare.bias\."),
            CheckpointManager(tmp_path, model=Training.of(layout).model) as ckpt,
        ):
            ckpt.restore()

    on_ranks(2, resume)


class Drawing(Points):
    def __init__(self, rank):
        super().__init__(24)
        self.rng = np.random.default_rng(rank)

    def __getitem__(self, index):
        return index, torch.rand(()), self.rng.random()


def draw(run, *, stop_after=None, **loader_options):
    """The samples that this rank saw, what each generator gave at each, and the warnings."""
    rank, size = place()
    torch.manual_seed(rank)
    data, seen = Drawing(rank), []
    generators = {"own": torch.Generator().manual_seed(rank), "shared": random.Random(0)}
    loader = DataLoader(data, 2, sampler=DistributedSampler(data, size, rank), **loader_options)
    with logged(logging.WARNING) as warnings, CheckpointManager(run, model=nn.Identity(), extra=generators) as ckpt:
        for epoch in ckpt.epochs(2):
            loader.sampler.set_epoch(epoch)
            for _, (indices, in_loader, in_dataset) in ckpt.batches(loader):
                draws = {"torch": torch.rand(()), "numpy": np.random.rand(), "python": random.random()}
                draws |= {"loader": in_loader[0], "dataset": in_dataset[0]}
                draws |= {"own": torch.rand((), generator=generators["own"]), "shared": generators["shared"].random()}
                seen.append((epoch, indices.tolist(), {name: float(value) for name, value in draws.items()}))
                if ckpt.step + 1 == stop_after:
                    ckpt.save()
                    return seen, warnings
            if stop_after == "epoch":
                break
    return seen, warnings


WORKERS = {"num_workers": 1, "persistent_workers": True}


@pytest.mark.parametrize(
    ("before", "after", "stop_after", "loader"),
    [(2, 3, 3, {}), (3, 2, 2, WORKERS), (1, 2, 4, {}), (2, 1, 3, {}), (2, 3, "epoch", WORKERS)],
)
def test_data_and_random_streams(tmp_path, before, after, stop_after, loader):
    earlier = on_ranks(before, draw, tmp_path, stop_after=stop_after, **loader)
    later = on_ranks(after, draw, tmp_path, **loader)
    for epoch in (0, 1):
        samples = [i for seen, _ in earlier + later for number, indices, _ in seen if number == epoch for i in indices]
        assert sorted(samples) == list(range(24))
    (line,) = [line for _, warnings in later for line in warnings]
    assert f"the world size went from {before} to {after}" in line
    assert ("a new pass" if stop_after == "epoch" else "repeated or left out") in line
    for batches in zip(*(seen for seen, _ in later), strict=True):
        for name in batches[0][2]:
            assert len({draws[name] for _, _, draws in batches}) == (1 if name == "shared" else after), name
    assert later[0][0][0][2]["shared"] not in [draws["shared"] for _, _, draws in earlier[0][0]]


def test_only_tensor_parallel_ranks_go_on_drawing_alike(saved, tmp_path):
    def first_draws():
        draws = {}
        for layout in ("tp", "fsdp+tp", "hsdp", "ddp"):
            training = Training.of(layout)
            if "tp" not in layout:
                torch.manual_seed(0)
            with training.manager(tmp_path / layout, resume=next(iter(saved))) as ckpt:
                ckpt.restore()
            draws[layout] = torch.rand(()).item()
        return draws

    results = on_ranks(4, first_draws)
    for layout, streams in {"tp": [0] * 4, "fsdp+tp": [0, 0, 2, 2], "hsdp": [0, 1, 2, 3], "ddp": [0, 1, 2, 3]}.items():
        draws = [result[layout] for result in results]
        assert [draws.index(value) for value in draws] == streams


def test_each_rank_reads_only_its_share(tmp_path):
    def model():
        return nn.Sequential(*(nn.Linear(4096, 1536, bias=False) for _ in range(2)))

    with CheckpointManager(tmp_path, model=model()) as ckpt:
        ckpt.save()

    def count_reads():
        sizes, read = [], LocalStore.read
        LocalStore.read = lambda *arguments: (sizes.append(len(data := read(*arguments))), data)[1]
        with CheckpointManager(tmp_path, model=shard(model(), mesh(dp=3))) as ckpt:
            ckpt.restore()
        return sum(sizes)

    # A share of each layer is two chunks long, and starts within a third.
    assert all(1 / 3 <= size / Run(tmp_path).last.manifest.size < 0.51 for size in on_ranks(3, count_reads))


def test_any_placement_of_a_dtensor(tmp_path):
    full = torch.arange(7 * 5.0).reshape(7, 5)
    placements = list(itertools.product([Replicate(), Shard(0), Shard(1)], repeat=2))

    def round_trip():
        grid, half = mesh(a=2, b=2), dist.DeviceMesh("cpu", [1, 2])
        tensors = {str(i): distribute_tensor(full, grid, placed) for i, placed in enumerate(placements)}
        tensors["half"] = distribute_tensor(full, half, [Shard(0)])
        with CheckpointManager(tmp_path / "run", model=nn.Identity(), extra=tensors) as ckpt:
            ckpt.save()
        others = {str(i): distribute_tensor(0 * full, grid, placed) for i, placed in enumerate(placements[::-1])}
        others["half"] = 0 * full
        with CheckpointManager(tmp_path / "run", model=nn.Identity(), extra=others) as ckpt:
            ckpt.restore()
        assert_same(others.pop("half"), full)
        for tensor in others.values():
            assert_same(tensor.full_tensor(), full)

        line, rank = mesh(all=4), dist.get_rank()
        refused = {
            "Partial": DTensor.from_local(full, line, [Partial()]),
            "interleaved": DTensor.from_local(torch.zeros(4), line, [_StridedShard(0, split_factor=2)]),
            "do not make up": DTensor.from_local(torch.zeros(1 + rank), line, [Shard(0)]),
            "does not have the shape": DTensor.from_local(
                torch.zeros(1 + rank), line, [Shard(0)], shape=(10,), stride=(1,)
            ),
        }
        for number, (message, tensor) in enumerate(refused.items()):
            with (
                pytest.raises(UnstorableError, match=message),
                CheckpointManager(tmp_path / str(number), model=nn.Identity(), extra={"t": tensor}) as ckpt,
            ):
                ckpt.save()

    on_ranks(4, round_trip)
    for tensor in load(tmp_path / "run")["extra"].values():
        assert_same(tensor, full)
