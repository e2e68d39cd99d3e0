import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.foreign import flip, network, opened, same, trained
from torch.distributed.checkpoint.state_dict import get_state_dict

from ckptmgr import load, publish
from ckptmgr.errors import DamagedError, FormatError
from ckptmgr.interop.verifying import verify_source

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize("layout", ["by name", "by number", "in one object"])
def test_a_training_state(layout):
    model, optimizer = trained()
    weights, by_name = get_state_dict(model, optimizer)
    state = {"model": weights, "optim": optimizer.state_dict() if layout == "by number" else by_name, "epoch": 0}
    dcp.save({"app": state} if layout == "in one object" else state, checkpoint_id="d")
    loaded = load("d")
    assert same(loaded["model"], model.state_dict())
    assert same(loaded["optimizer"], optimizer.state_dict())
    assert (loaded["epoch"], loaded["global_step"]) == (0, 3)
    names = None if layout == "by number" else [[name for name, _ in model.named_parameters()]]
    assert opened("d/.metadata").tree.get("parameter_names") == names
    assert verify_source("d") == []


def test_bare_weights():
    dcp.save(network().state_dict(), checkpoint_id="d")
    assert same(load(publish("d", "release"))["model"], network().state_dict())
    assert not opened("d").resumable


RANK = """
import os, sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
dist.init_process_group("gloo", init_method=f"file://{sys.argv[2]}", rank=int(sys.argv[1]), world_size=2)
mesh, whole = init_device_mesh("cpu", (2,)), torch.arange(15.0).reshape(5, 3)
cuts = {"rows": (whole, 0), "columns": (whole, 1), "one_row": (whole[:1], 0)}
dcp.save({"model": {name: distribute_tensor(t, mesh, [Shard(d)]) for name, (t, d) in cuts.items()}}, checkpoint_id="d")
dist.barrier()
os._exit(0)  # gloo's threads can abort an orderly exit
"""


def test_shards_of_two_ranks_are_joined(tmp_path):
    ranks = [subprocess.Popen([sys.executable, "-c", RANK, str(rank), tmp_path / "meet"]) for rank in range(2)]
    assert [rank.wait() for rank in ranks] == [0, 0]
    whole = torch.arange(15.0).reshape(5, 3)
    assert same(load("d")["model"], {"rows": whole, "columns": whole, "one_row": whole[:1]})
    metadata = pickle.loads(Path("d/.metadata").read_bytes())
    metadata.state_dict_metadata["model.rows"].chunks.pop()
    Path("d/.metadata").write_bytes(pickle.dumps(metadata))
    assert "all of model.rows" in verify_source("d")[0]


def test_pickled_values_need_permission():
    dcp.save({"model": network().state_dict(), "trap": Trap()}, checkpoint_id="d")
    with pytest.raises(FormatError, match=r"mkdir.*allow_pickle"):
        load("d")
    assert not Path("sprung").exists()
    assert same(load("d", allow_pickle=True)["model"], network().state_dict())


def test_the_metadata_never_runs_code():
    dcp.save(network().state_dict(), checkpoint_id="d")
    metadata = pickle.loads(Path("d/.metadata").read_bytes())
    metadata.storage_meta = Trap()
    Path("d/.metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(FormatError, match=r"\.metadata holds pickled .*mkdir.*allow_pickle"):
        load("d")
    assert same(load("d", allow_pickle=True)["model"], network().state_dict())
    assert not Path("sprung").exists()


def cut(path):
    path.write_bytes(path.read_bytes()[:-40])


@pytest.mark.parametrize(
    ("name", "spoil", "named"),
    [
        ("__0_0.distcp", Path.unlink, "missing the shard __0_0.distcp"),
        ("__0_0.distcp", cut, "distcp is truncated"),
        ("__0_0.distcp", lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS"),
        ("__0_0.distcp", lambda path: flip(path, network()[0].weight), "checksums"),
        (".metadata", Path.unlink, "missing .metadata"),
        (".metadata", cut, ".metadata is truncated"),
    ],
)
def test_damage_is_named(name, spoil, named):
    dcp.save(network().state_dict(), checkpoint_id="d")
    spoil(Path("d", name))
    with pytest.raises(DamagedError, match=named):
        load("d")
    assert named in verify_source("d")[0]
