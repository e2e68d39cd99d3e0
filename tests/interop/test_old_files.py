"""Files from before torch 1.6."""

import argparse
import functools
import os
import pickle
import struct
import tarfile
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from support.foreign import adam, batches, network, same, save, train_step, trained
from support.old_files import Call, Name, save_row, save_tar

from ckptmgr import CheckpointManager, load, load_weights, publish
from ckptmgr.errors import DamagedError, FormatError
from ckptmgr.interop.verifying import verify_source

save_old = functools.partial(save, _use_new_zipfile_serialization=False)
LAYOUTS = {"row": save_row, "tensor classes": functools.partial(save_row, rebuilt=False), "tar": save_tar}
any_layout = pytest.mark.parametrize("write", LAYOUTS.values(), ids=LAYOUTS)


def early_weights():
    """Batch norms had no counter yet."""
    return OrderedDict((name, value) for name, value in trained()[0].state_dict().items() if value.ndim)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("write", [save_row, save_tar])
def test_torch_itself_reads_what_these_tests_write(write):
    found = torch.load(write(early_weights(), "w.pth"), "cpu", weights_only=False)
    assert same({name: value.detach() for name, value in found.items()}, dict(early_weights()))


@any_layout
def test_weights_from_python_2_and_a_gpu(write):
    weights = early_weights()
    path = write(weights, "w.pth")
    assert same(load(path)["model"], dict(weights)) and verify_source(path) == []
    assert same(torch.load(publish(path, "out.pt"))["model"], dict(weights))
    expected = {**weights, "1.num_batches_tracked": torch.tensor(0)}
    assert same(dict(load_weights(trained(2)[0], path).state_dict()), expected)
    with CheckpointManager("run", model=(model := network(1)), init_from=path) as ckpt:
        ckpt.restore()
    assert same(dict(model.state_dict()), expected)


@any_layout
def test_the_strings_and_numbers_of_python_2(write):
    notes = {"long": "x y " * 100, "utf8": "café", "latin": b"caf\xe9", "address": 140_000_000_000_000}
    found = load(write({"state_dict": early_weights(), **notes}, "w.pth"))
    assert {key: found[key] for key in notes} == notes | {"latin": "café"}


def test_an_optimizer_that_is_keyed_by_addresses_resumes_exactly():
    model, optimizer = trained()
    state = {
        10**14 - 64 * number: {**moments, "step": 3} for number, moments in optimizer.state_dict()["state"].items()
    }
    group = {"lr": 0.01, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0, "params": list(state)}
    values = {"epoch": 0, "state_dict": model.state_dict(), "optimizer": {"state": state, "param_groups": [group]}}
    resumed = network(1)
    with CheckpointManager(
        "run", model=resumed, optimizer=(other := adam(resumed)), resume=save_row(values, "checkpoint.pth.tar")
    ) as ckpt:
        ckpt.restore()
        assert ckpt.step == 3
        train_step(resumed, other, batches()[0])
    train_step(model, optimizer, batches()[0])
    assert same(resumed.state_dict(), model.state_dict())


@pytest.mark.parametrize("score", ["best_acc1", "best_prec1"])
def test_the_imagenet_example_goes_on_with_the_epoch_that_it_names(score):
    model, optimizer = trained(3)
    values = {"epoch": 3, "arch": "tiny", "state_dict": model.state_dict(), "optimizer": optimizer.state_dict()}
    path = save_old(values | {score: 61.5}, "checkpoint.pth.tar")
    with CheckpointManager("run", model=model, optimizer=adam(model), resume=path) as ckpt:
        assert list(ckpt.epochs(5)) == [3, 4]


def test_sparse_tensors_and_ties():
    tied, sparse = torch.randn(3), torch.eye(3).to_sparse()
    path = save_old({"model": {"a": tied, "b": tied, "sparse": sparse}}, "w.pt")
    found = load(path)["model"]
    assert found["a"].data_ptr() == found["b"].data_ptr() and torch.equal(found["sparse"].to_dense(), torch.eye(3))


@any_layout
def test_code_is_named_and_runs_once_when_allowed(write):
    objects = {"trap": Call(Name("posix", "mkdir"), ("sprung",)), "args": Call(Name("argparse", "Namespace"))}
    path = write({"state_dict": early_weights(), **objects}, "w.pth")
    with pytest.raises(FormatError, match=r"pickled argparse.Namespace, posix.mkdir,.*allow_pickle"):
        load(path)
    assert not os.path.exists("sprung")
    assert same(load(path, allow_pickle=True)["model"], dict(early_weights())) and os.path.isdir("sprung")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_numpy_number_whose_bytes_happen_to_be_text():
    data = "éééé".encode()
    dtype = Call(Name("numpy", "dtype"), ("f8", False, True), (3, "<", None, None, None, -1, -1, 0))
    score = Call(Name("numpy.core.multiarray", "scalar"), (dtype, data))
    path = save_row({"state_dict": early_weights(), "score": score}, "w.pth")
    assert load(path, allow_pickle=True)["score"] == np.frombuffer(data)[0]


def test_a_whole_module_and_torchs_own_allow_list():
    with pytest.raises(FormatError, match=r"pickled .*BatchNorm1d.*allow_pickle"):
        load(save_old(network(), "module.pt"))
    assert same(load("module.pt", allow_pickle=True)["model"], network().state_dict())
    save_old({"model": network().state_dict(), "args": argparse.Namespace(scale=torch.ones(2))}, "w.pt")
    with torch.serialization.safe_globals([argparse.Namespace]):
        assert torch.equal(load("w.pt")["args"].scale, torch.ones(2))


@any_layout
def test_a_cut_file_is_damaged_even_if_it_would_need_pickle(write):
    data = write({"state_dict": early_weights(), "args": Call(Name("argparse", "Namespace"))}, "w.pth").read_bytes()
    for size in (*range(1, len(data.rstrip(b"\0")), 61), len(data.rstrip(b"\0")) - 1):
        Path("cut.pth").write_bytes(data[:size])
        with pytest.raises(DamagedError, match="truncated"):
            load("cut.pth")


@pytest.mark.parametrize(
    ("right", "wrong"),
    [(struct.pack("<q", 77), struct.pack("<q", 1 << 60)), (b"K\x07K\x0b\x86", b"K\x08K\x0b\x86")],
    ids=["length of the storage", "shape"],
)
def test_sizes_that_disagree_are_damage(right, wrong):
    path = save_old({"weight": torch.ones(7, 11)}, "w.pt")
    path.write_bytes(path.read_bytes().replace(right, wrong))
    with pytest.raises(DamagedError):
        load(path)


class Changed:
    def __reduce__(self):
        return argparse.Namespace, ("an argument that it no longer takes",)


def test_what_is_whole_is_never_called_damaged():
    Path("plain.pkl").write_bytes(pickle.dumps({"model": {"weight": np.ones(2)}}))
    with tarfile.open("other.pth.tar", "w") as archive:
        archive.add("plain.pkl")
    cases = {
        "plain.pkl": "a pickle, but not",
        "other.pth.tar": "Unpack it",
        save_row({"net": Call(Name("models.gone", "Net"))}, "gone.pt"): "needs code.*models",
        save_old({"args": Changed()}, "old.pt"): "is whole",
        save({"args": Changed()}, "zipped.pt"): "is whole",
    }
    for path, words in cases.items():
        with pytest.raises(FormatError, match=words):
            load(path, allow_pickle=True)
