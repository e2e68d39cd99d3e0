"""Any tree of storable values comes back with its types and its bits."""

import struct
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path, PurePosixPath
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conformance.drivers.callback import Module
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from omegaconf import OmegaConf
from support.faults import train

from ckptmgr import CheckpointManager, Run, load
from ckptmgr.engine.tensors import TORCH_DTYPES
from ckptmgr.errors import UnstorableError


@st.composite
def tensors(draw):
    dtype = draw(st.sampled_from(list(TORCH_DTYPES.values())))
    shape = draw(st.lists(st.sampled_from([0, 1, 2, 3, 3, 17]), max_size=4))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 9)))
    size = torch.Size(shape).numel()
    data = torch.randint(2 if dtype is torch.bool else 256, [(size + 1) * dtype.itemsize], generator=generator)
    tensor = data.to(torch.uint8).view(dtype)[1:].view(shape)
    views = [lambda it: it, lambda it: it.transpose(0, -1), lambda it: it.expand(2, *it.shape)]
    views += [lambda it: it[::2]] * bool(shape) + [lambda it: it.permute(0, 3, 1, 2)] * (len(shape) == 4)
    return draw(st.sampled_from(views))(tensor)


TEXT = st.text(st.characters(), max_size=4) | st.sampled_from(["$tensor", "$dict", "a/b", "a", "b", "keys", "\ud800"])
HASHABLE = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.sampled_from([2**63, -(2**63), -(2**63) - 1, 2**64, 7**900]),
    st.floats(allow_nan=False),
    TEXT,
    st.binary(max_size=5),
    st.dates(),
    st.tuples(st.integers(), TEXT),
)
NUMPY_DTYPES = (
    arrays.scalar_dtypes() | arrays.byte_string_dtypes() | arrays.unicode_string_dtypes() | arrays.array_dtypes()
)
LEAVES = st.one_of(
    HASHABLE,
    tensors(),
    st.just(float("nan")),
    st.complex_numbers(allow_nan=False),
    st.datetimes(),
    st.timedeltas(),
    st.binary(max_size=5).map(bytearray),
    st.sets(HASHABLE, max_size=3),
    st.frozensets(HASHABLE, max_size=3),
    st.lists(HASHABLE, max_size=3).map(Counter),
    st.sampled_from([Path("a/b"), PurePosixPath("/"), torch.Size([2, 0]), torch.bfloat16, torch.device("cuda", 1)]),
    arrays.arrays(NUMPY_DTYPES, st.sampled_from([(), (0,), (2, 3), (40, 30)])).flatmap(
        lambda it: st.sampled_from([it, it.T])
    ),
    arrays.scalar_dtypes().flatmap(arrays.from_dtype),
)


def containers(inner):
    lists, mappings = st.lists(inner, max_size=3), st.dictionaries(HASHABLE, inner, max_size=3)
    named = st.dictionaries(TEXT, inner, max_size=3)
    return st.one_of(
        lists,
        named,
        mappings,
        lists.map(tuple),
        lists.map(lambda items: deque(items, 5)),
        lists.map(lambda items: items * 2),
        mappings.map(OrderedDict),
        mappings.map(lambda items: defaultdict(list, items)),
        named.map(lambda items: Namespace(**items)),
        named.map(lambda items: SimpleNamespace(**items)),
    )


def bits(value):
    """Equal for two values only if their types, orders and bits are."""
    if isinstance(value, torch.Tensor):
        dense = torch.empty(value.numel(), dtype=value.dtype)
        dense.view(value.shape).copy_(value)
        inside = value.dtype, value.shape, dense.view(torch.uint8).tolist()
    elif isinstance(value, np.ndarray | np.generic):
        inside = value.dtype, value.shape, value.tobytes()
    elif isinstance(value, dict):
        inside = [bits(item) for item in value.items()], getattr(value, "default_factory", None)
    elif isinstance(value, list | tuple | deque):
        inside = [bits(item) for item in value], getattr(value, "maxlen", None)
    elif isinstance(value, Namespace | SimpleNamespace):
        inside = bits(vars(value))
    elif isinstance(value, set | frozenset):
        inside = {repr(item) for item in value}
    else:
        inside = struct.pack("d", value) if type(value) is float else value
    return type(value), inside


@pytest.mark.parametrize("examples", [40, pytest.param(500, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("budget", [None, 65536], ids=["staged", "streamed"])
def test_state_trees(run, examples, budget):
    """One manager saves them all, so each also meets the plan and the buffers of the one before."""
    model = torch.nn.Linear(200, 200 if budget else 1)

    @settings(max_examples=examples, derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
    @given(st.recursive(LEAVES, containers, max_leaves=12))
    def check(tree):
        ckpt.state["tree"] = tree
        ckpt.save(ckpt.step + 1)
        ckpt.wait()
        assert bits(load(Run(run).last, keys="state")["state"]["tree"]) == bits(tree)

    with CheckpointManager(run, model=model, max_staging_bytes=budget) as ckpt:
        check()


def test_a_config_of_omegaconf_paths_and_numpy_values(api, run):
    config = {"model": OmegaConf.create({"width": 8}), "data": Path("data/train"), "rate": np.float32(0.1)}
    train(api, run, 1, config=config)
    stored = load(run)["config"]
    assert (stored["model"], str(stored["data"]), stored["rate"]) == ({"width": 8}, "data/train", np.float32(0.1))
    assert train(api, run, 2, config=config) == [4, 5, 6]


@pytest.mark.parametrize(
    "value", [object(), print, np.array([None]), {torch.ones(1): 0}, {torch.ones(1)}, torch.ones(1).to_sparse()]
)
def test_what_would_not_come_back_is_refused_by_key(run, value):
    with CheckpointManager(run, model=torch.nn.Linear(1, 1)) as ckpt:
        ckpt.state["odd"] = [value]
        with pytest.raises(UnstorableError, match="state/odd/0"):
            ckpt.save()
        ckpt.state.clear()
        ckpt.save()
    assert len(Run(run).checkpoints) == 1


class Homemade:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@pytest.mark.parametrize("state", [{1: 2, "\ud800": 3}, [1], 7])
def test_state_need_not_be_keyed_by_names(run, state):
    def manager(*objects):
        given = dict(zip(["scheduler", "scaler"], objects, strict=False))
        return CheckpointManager(run, model=torch.nn.Linear(1, 1), extra={"third": objects[2]}, **given)

    with manager(*[Homemade(state) for _ in range(3)]) as ckpt:
        ckpt.state[3] = ckpt.state["\ud800"] = state
        ckpt.save()
    with manager(*(objects := [Homemade(None) for _ in range(3)])) as ckpt:
        ckpt.restore()
        assert [ckpt.state[3], *(item.state for item in objects)] == [state] * 4


def test_a_module_may_add_any_key_to_lightnings_checkpoint(run, monkeypatch):
    loaded = []
    monkeypatch.setattr(Module, "on_save_checkpoint", lambda _, checkpoint: checkpoint.update({3: "three"}))
    monkeypatch.setattr(Module, "on_load_checkpoint", lambda _, checkpoint: loaded.append(checkpoint[3]))
    train("callback", run, 1)
    assert (train("callback", run, 2), loaded) == ([4, 5, 6], ["three"])
