import argparse
import functools
import http.server
import os
import threading
import zipfile
from pathlib import Path

import fsspec
import pytest
import torch
from support.foreign import flip, network, opened, same, save, trained, training_dict

from ckptmgr import load, load_weights
from ckptmgr.engine.boxes import Box
from ckptmgr.engine.lazy import LazyTensor, read_boxes
from ckptmgr.errors import DamagedError, FormatError, NotFoundError
from ckptmgr.interop.files import extents
from ckptmgr.interop.verifying import verify_source
from ckptmgr.storage import LocalStore


def awkward():
    base = torch.arange(240.0).reshape(6, 40)
    return {
        "base": base,
        "tied": base,
        "transposed": base.t(),
        "slice": base[2:5, 3:30:4],
        "expanded": torch.arange(3).expand(4, 3),
        "channels_last": torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        "scalar": torch.tensor(7),
        "empty": torch.zeros(0, 3),
        "parameter": torch.nn.Parameter(torch.randn(5)),
        **{str(dtype): torch.randn(3).to(dtype) for dtype in (torch.bfloat16, torch.bool, torch.complex128)},
    }


@pytest.mark.parametrize("read_bytes", [32, extents.READ_BYTES])
def test_views_and_dtypes_are_read_in_place(read_bytes, monkeypatch):
    monkeypatch.setattr(extents, "READ_BYTES", read_bytes)
    weights = awkward()
    lazy = opened(save(weights, "w.pt")).tree["model"]
    assert all(isinstance(value, LazyTensor) for name, value in lazy.items() if name != "empty")
    loaded = load("w.pt")["model"]
    assert same(loaded, weights)
    assert loaded["tied"] is loaded["base"]
    box = Box((1, 2), (4, 3))
    for name in ("base", "transposed"):
        read_boxes([(opened("w.pt").tree["model"][name], box, target := torch.empty(4, 3))])
        assert torch.equal(target, weights[name][1:5, 2:5])


def rezip(path, compression):
    with zipfile.ZipFile(path) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in records.items():
            archive.writestr(name, data)


@pytest.mark.parametrize("form", ["before zip", "stored again", "deflated", "no checksums", "conjugate"])
def test_files_that_cannot_be_read_in_place_are_read_whole(form):
    weights = awkward() | ({"conjugate": torch.randn(2, dtype=torch.complex64).conj()} if form == "conjugate" else {})
    torch.serialization.set_crc32_options(form != "no checksums")
    try:
        save(weights, "w.pt", _use_new_zipfile_serialization=form != "before zip")
    finally:
        torch.serialization.set_crc32_options(True)
    if form in ("stored again", "deflated"):
        rezip("w.pt", zipfile.ZIP_DEFLATED if form == "deflated" else zipfile.ZIP_STORED)
    assert same(load("w.pt")["model"], weights)


def test_only_what_is_asked_for_is_read(monkeypatch):
    values = training_dict()
    values["optimizer"]["state"][0]["exp_avg"] = torch.zeros(4 << 20)
    save(values, "last.pt")
    sizes, read = [], LocalStore.read
    monkeypatch.setattr(LocalStore, "read", lambda *args: sizes.append(len(data := read(*args))) or data)
    assert same(load("last.pt", keys=["model"])["model"], values["model"])
    assert sum(sizes) < 1 << 20


@pytest.mark.parametrize("name", ["base", "slice"])
def test_a_flipped_bit_is_noticed_even_outside_the_part_that_is_read(name):
    weights = awkward()
    flip(save({name: weights[name]}, "w.pt"), weights["base"])
    torch.load("w.pt")
    with pytest.raises(DamagedError, match="checksums"):
        load("w.pt")
    assert "checksums" in verify_source("w.pt")[0]


def test_a_changed_number_in_the_pickle_is_noticed():
    path = save(training_dict(), "last.pt")
    path.write_bytes(path.read_bytes().replace(b"yolox", b"yolo9"))
    with pytest.raises(DamagedError, match="checksums"):
        load(path)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_cut_at_any_point_is_called_truncated(zipped):
    data = save(network().state_dict(), "w.pt", _use_new_zipfile_serialization=zipped).read_bytes()
    for size in (*range(1, 12), *range(12, len(data), 97), len(data) - 1):
        Path("cut.pt").write_bytes(data[:size])
        with pytest.raises(DamagedError, match="truncated"):
            load("cut.pt")


IMPOSTORS = {
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n",
    "HTML page": b"\xef\xbb\xbf\r\n<!DOCTYPE html>\n<html><title>Sign in</title></html>",
    "XML page": b'<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>',
    "git-annex pointer": b"/annex/objects/SHA256E-s12--4d7a.pt\n",
    "is empty": b"",
    "never filled": bytes(5000),
}


@pytest.mark.parametrize("name", ["w.pt", "w.ckpt", "w.safetensors"])
@pytest.mark.parametrize("problem", IMPOSTORS)
def test_what_came_in_place_of_a_file_is_named(problem, name):
    Path(name).write_bytes(IMPOSTORS[problem])
    with pytest.raises(DamagedError, match=problem):
        load(name)
    assert problem in verify_source(name)[0]


def save_torchscript():
    """The records that `torch.jit.save` wrote, while torch had it."""
    with zipfile.ZipFile("w.pt", "w") as archive:
        for name in ("data.pkl", "code/__torch__.py", "constants.pkl", "version"):
            archive.writestr(f"w/{name}", b"\x80\x02).")


@pytest.mark.parametrize(
    ("write", "named"),
    [
        (lambda: Path("w.pt").write_text("Entry not found"), "Entry not found"),
        (lambda: save(torch.ones(2), "w.pt"), "lone tensor"),
        (lambda: save({"epoch": 3, "x": torch.ones(1)}, "w.pt"), "the keys epoch, x"),
        (lambda: save({"w": torch.ones(2, device="meta")}, "w.pt"), "meta device"),
        (save_torchscript, "TorchScript"),
        (lambda: save({"w": torch.zeros(1).expand(1 << 40)}, "w.pt"), "64 times"),
        (lambda: save(functools.reduce(lambda inner, _: [inner, inner], range(40), [1]), "w.pt"), "64 times"),
        (lambda: save(functools.reduce(lambda inner, _: {"a": inner}, range(100), {}), "w.pt"), "nested"),
    ],
)
def test_other_contents_are_refused_by_name(write, named):
    write()
    with pytest.raises(FormatError, match=named):
        load("w.pt")


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize("options", [{}, {"_use_new_zipfile_serialization": False}, {"pickle_protocol": 4}], ids=str)
def test_pickled_code_runs_only_when_allowed(options):
    save({"model": network().state_dict(), "trap": Trap()}, "w.pt", **options)
    with pytest.raises(FormatError, match=r"(mkdir|cannot read).*allow_pickle=True.*--allow-pickle"):
        load("w.pt")
    assert not Path("sprung").exists()
    assert same(load("w.pt", allow_pickle=True)["model"], network().state_dict())
    assert Path("sprung").exists()


def test_every_class_that_is_needed_is_named():
    save(training_dict(config=argparse.Namespace(data=Path("x"), token="abc")), "w.pt")
    with pytest.raises(FormatError, match=r"argparse\.Namespace, pathlib.*PosixPath"):
        load("w.pt")
    assert vars(load("w.pt", allow_pickle=True)["config"]) == {"data": Path("x"), "token": "<omitted: secret>"}


def test_torchs_own_allow_list_is_honoured():
    save(training_dict(args=argparse.Namespace(scale=torch.ones(2))), "w.pt")
    with torch.serialization.safe_globals([argparse.Namespace]):
        assert torch.equal(load("w.pt")["args"].scale, torch.ones(2))


def test_a_pickled_module_gives_its_weights():
    for value in (network(), {"model": network()}):
        assert same(load(save(value, "w.pt"), allow_pickle=True)["model"], network().state_dict())


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._orig_mod.", "_orig_mod.module."])
@pytest.mark.parametrize("key", [None, "state_dict", "model"])
def test_wrapper_names_are_dropped(prefix, key):
    weights = {prefix + name: value for name, value in network().state_dict().items()}
    save({key: weights, "epoch": 3} if key else weights, "w.pt")
    assert same(load_weights(network(1), "w.pt").state_dict(), network().state_dict())
    assert not opened("w.pt").resumable


def test_the_layout_of_torchs_tutorial_is_a_training_state():
    model, optimizer = trained()
    save({"epoch": 0, "model_state_dict": model.state_dict(), "optimizer_state_dict": optimizer.state_dict()}, "w.pt")
    state = load("w.pt")
    assert (state["epoch"], state["global_step"]) == (0, 3)
    assert same(state["optimizer"], optimizer.state_dict())


def test_a_url_is_read_like_a_path(tmp_path):
    values = training_dict()
    with fsspec.open(url := f"memory://{tmp_path.name}/run/weights/last.pt", "wb") as file:
        torch.save(values, file)
    for source in (url, f"memory://{tmp_path.name}/run"):
        assert same(load(source)["train_model"], values["train_model"])
    with pytest.raises(NotFoundError):
        load(f"{url}x")


def test_a_web_server_that_ignores_ranges(tmp_path):
    save(values := training_dict(), tmp_path / "last.pt")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            assert same(load(f"http://127.0.0.1:{server.server_port}/last.pt")["model"], values["model"])
        finally:
            server.shutdown()
