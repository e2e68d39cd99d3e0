"""A checkpoint's JSON as untrusted input, with checksums that match."""

import copy
import functools
import operator
import os
import shutil
import sys
from collections import OrderedDict, defaultdict, deque
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import forgery
from support.faults import contents, train
from support.forgery import forge, read

from ckptmgr import CheckpointError, CheckpointManager, Run, load, publish
from ckptmgr.engine.tree import MAX_DEPTH
from ckptmgr.errors import DamagedError, FormatError, UnstorableError
from ckptmgr.run import Listing
from ckptmgr.run.records import MAX_FILE_BYTES, MAX_RECORD_BYTES
from ckptmgr.run.verifying import verify_run
from ckptmgr.storage import open_store

STATE = "state-00000.json"
OUTSIDE = ["../../outside", "/etc/hostname", "..", ".", "", "a/b", "a\\b", "a\0b", "a\n"]


@pytest.fixture
def last(run, uninterrupted):
    """The directory of step 9. Step 6 lies beside it."""
    shutil.copytree(uninterrupted("manager"), run)
    (run.parent / "outside").write_text("not ours")
    return Path(Run(run).last.path)


def changed(value, path, new):
    result = copy.deepcopy(value)
    functools.reduce(operator.getitem, path[:-1], result)[path[-1]] = new
    return result


def assert_passed_over(run, last):
    with pytest.raises(DamagedError, match=last.name):
        load(last)
    assert train("manager", run, keep_last=1) == [7, 8, 9]
    assert (run.parent / "outside").read_text() == "not ours"


@pytest.mark.parametrize("name", OUTSIDE)
@pytest.mark.parametrize(
    ("file", "path"),
    [
        ("manifest.json", ["name"]),
        ("manifest.json", ["files", "name"]),
        ("files.json", [0, "name"]),
        ("tensors.json", [0, "shards", 0, 0]),
    ],
)
def test_no_name_leads_out_of_the_checkpoint(last, file, path, name):
    forge(last, file, changed(read(last, file), path, name))
    with pytest.raises(DamagedError, match=f"{file} is not valid"):
        load(last)


def test_a_manifest_cannot_have_another_directory_pruned(run, last):
    (run / "mine").mkdir()
    (run / "mine" / "notes").write_text("mine")
    forge(last, "manifest.json", read(last, "manifest.json") | {"name": "mine"})
    train("manager", run, 6, keep_last=1)
    assert (run / "mine" / "notes").read_text() == "mine"


@pytest.mark.parametrize("name", [name for name in OUTSIDE if name != "a\n"])
def test_files_for_a_release_stay_inside_it(run, last, name):
    forge(last, STATE, read(last, STATE) | {"files": {name.replace("/etc/hostname", str(run / "absolute")): "text"}})
    before = contents(run.parent)
    with pytest.raises(CheckpointError):
        publish(last, run / "release")
    assert contents(run.parent) == before


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ([0, "tensors", 0, 2], [2**40, 4]),
        ([0, "tensors", 0, 2], [1] * 65),
        ([0, "tensors", 0, 2], [-8, -4]),
        ([0, "tensors", 0, 1], "object"),
        ([0, "tensors", 0, 4], []),
        ([0, "tensors", 0, 4, 0, 0], 9),
        ([0, "tensors", 0, 4, 0, 1], 2**40),
        ([0, "tensors", 0, 4, 0, 1], 1),
        ([0, "tensors", 0, 4, 0, 2], [1, 0]),
        ([0, "shards", 0, 1], 2**40),
    ],
)
def test_an_index_describes_only_what_the_files_hold(run, last, path, value):
    forge(last, "tensors.json", changed(read(last, "tensors.json"), path, value))
    assert_passed_over(run, last)


def test_sizes_that_agree_with_each_other_must_agree_with_the_files(run, last):
    index, more = read(last, "tensors.json"), 4 << 20
    name = index[0]["shards"][0][0]
    index[0]["shards"][0][1] += more
    index[0]["tensors"].append(["more", "uint8", [more], None, [[0, 0, [0], [more]]]])
    forge(last, "tensors.json", index)
    larger = forgery.entry(name, (last / name).read_bytes() + bytes(more))
    forge(last, "files.json", [larger if file["name"] == name else file for file in read(last, "files.json")])
    assert_passed_over(run, last)


@pytest.mark.parametrize("shape", [[0, 2**62, 2**62], [2**62, 2**62, 0]])
def test_an_empty_tensor_has_a_shape_that_torch_can_hold(run, last, shape):
    index = read(last, "tensors.json")
    index[0]["tensors"].append(["empty", "float32", shape, None, []])
    forge(last, "tensors.json", index)
    forge(last, STATE, read(last, STATE) | {"state": {"empty": {"$tensor": "empty"}}})
    assert_passed_over(run, last)


@pytest.mark.parametrize(
    "value",
    [
        {"$pickle": "Y29zCnN5c3RlbQou"},
        {"$defaultdict": ["this.s", {}]},
        {"$dtype": "load"},
        {"$omegaconf": "!!python/object/apply:this.s []"},
        {"$array": ["|O", [1], "AAAAAAAAAAA="]},
        {"$array": ["<f8", [2**40], ""]},
        {"$array": ["|V1000000000", [1000], {"$tensor": "model/0.bias"}]},
        {"$bytearray": 2**40},
        {"$tensor": "absent"},
    ],
)
def test_state_runs_no_code_and_asks_for_no_memory(run, last, value):
    forge(last, STATE, read(last, STATE) | {"state": {"value": value}})
    assert_passed_over(run, last)
    assert "this" not in sys.modules


def test_a_tensor_that_is_named_many_times_is_read_once(last):
    forge(last, STATE, read(last, STATE) | {"state": {"many": [{"$tensor": "model/0.weight"}] * 10_000}})
    assert len({tensor.data_ptr() for tensor in load(last)["state"]["many"]}) == 1


@pytest.mark.parametrize("file", ["manifest.json", "files.json", "tensors.json", STATE])
@pytest.mark.parametrize("depth", [500, 1_000_000])
def test_deep_nesting_is_refused(run, last, file, depth):
    forge(last, file, b'{"state":' + b"[" * depth + b"]" * depth + b"}")
    assert_passed_over(run, last)


def test_a_record_over_its_limit_is_refused(run, last):
    with (last / "manifest.json").open("r+b") as file:
        file.truncate(64 * MAX_RECORD_BYTES)
    with pytest.raises(DamagedError, match="larger than the 16 MiB"):
        load(last)


def test_a_file_over_its_limit_is_refused(run, last):
    table = read(last, "files.json")
    table[0] |= {"size": MAX_FILE_BYTES + 1, "hashes": [""] * 257}
    forge(last, "files.json", table)
    with (last / table[0]["name"]).open("r+b") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    assert_passed_over(run, last)


@pytest.mark.parametrize("file", ["manifest.json", "files.json", STATE])
def test_a_pipe_in_a_files_place_is_not_waited_for(last, file):
    (last / file).unlink()
    os.mkfifo(last / file)
    with pytest.raises(CheckpointError):
        load(last)


def test_a_newer_format_is_refused_by_name_and_not_passed_over(api, run, last):
    forge(last, "manifest.json", {"format": 3})
    for attempt in (lambda: load(run), lambda: train(api, run)):
        with pytest.raises(FormatError, match="format 3"):
            attempt()


def test_a_generation_that_would_overflow_is_refused(run, last):
    forge(last, "manifest.json", read(last, "manifest.json") | {"order": [2**63 - 1, 1]})
    with pytest.raises(DamagedError, match="generation"):
        train("manager", run)


@pytest.mark.parametrize("name", ["step-1-" + "9" * 30 + ".1", "step-1-\u0663.1"])
def test_a_name_that_no_writer_makes_is_not_ours(run, last, name):
    (run / name).mkdir()
    assert train("manager", run, 4) == [10, 11, 12]
    assert (run / name).exists() and Run(run).last.order == (2, 1)


@pytest.mark.parametrize("kind", ["dict", "list", "tuple", "numbered", "ordered", "deque", "defaultdict"])
def test_whatever_nesting_can_be_saved_can_be_loaded(run, kind):
    wrap = {
        "dict": lambda value: {"key": value},
        "list": lambda value: [value],
        "tuple": lambda value: (value,),
        "numbered": lambda value: {0: value},
        "ordered": lambda value: OrderedDict({0: value}),
        "deque": lambda value: deque([value]),
        "defaultdict": lambda value: defaultdict(list, {0: value}),
    }[kind]
    value = saved = None
    with CheckpointManager(run, model=torch.nn.Linear(1, 1)) as ckpt:
        with pytest.raises(UnstorableError, match=f"nested over {MAX_DEPTH} deep"):
            for step in range(MAX_DEPTH + 1):
                ckpt.state["deep"] = value = wrap(value)
                if step >= MAX_DEPTH // 2 - 3:
                    ckpt.save(step)
                    saved = value
        ckpt.state["deep"] = saved
        ckpt.save(100)
    assert load(Run(run).last)["state"]["deep"] == saved is not None


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(min(len(value), 6)):
            yield from places(value[key], (*path, key))


ODD = st.sampled_from([None, True, 0, 1, -1, 2, 2**31, 2**62, 2**63, 10**30, 0.5, 1e308, "nan", "float64", *OUTSIDE])
VALUES = st.recursive(
    ODD,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["1", "$tensor"]), inner),
    max_leaves=4,
)


def mutated(data, value):
    every = list(places(value))[1:]
    path, other = (data.draw(st.sampled_from(every)) for _ in range(2))
    how = data.draw(st.sampled_from(["replace", "move", "delete"]))
    if how != "delete":
        return changed(
            value, path, data.draw(VALUES) if how == "replace" else functools.reduce(operator.getitem, other, value)
        )
    result = copy.deepcopy(value)
    del functools.reduce(operator.getitem, path[:-1], result)[path[-1]]
    return result


@pytest.mark.parametrize("examples", [20, pytest.param(200, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("file", ["manifest.json", "files.json", "tensors.json", STATE])
def test_a_mutated_file_is_read_or_refused_with_our_own_error(run, last, uninterrupted, file, examples):
    @settings(max_examples=examples, derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
    @given(st.data())
    def check(data):
        shutil.rmtree(run)
        shutil.copytree(uninterrupted("manager"), run)
        forge(last, file, mutated(data, read(last, file)))
        attempts = [
            lambda: verify_run(Listing.read(open_store(run))),
            lambda: load(run),
            lambda: load(last),
            lambda: publish(last, run / "release"),
        ]
        # What the state means to torch's own loaders is for them to judge.
        for attempt in attempts + [lambda: train("manager", run, 4)] * (file != STATE):
            with suppress(CheckpointError):
                attempt()
        assert sorted(path.name for path in run.parent.iterdir()) == ["outside", "run"]
        assert (run.parent / "outside").read_text() == "not ours"

    check()
