"""What is kept from one save to the next must never outlive the state that it describes."""

import gc
import time
import weakref

import pytest
import torch
from support.exactness import assert_same
from support.training import Training, assert_holds
from torch import nn
from torch.nn.utils import parametrizations
from torchmetrics import MeanMetric

from ckptmgr import EMA, CheckpointManager, load
from ckptmgr.engine import staging, tree
from ckptmgr.engine.tensors import TORCH_DTYPES, raw_bytes
from ckptmgr.engine.weights import Weights


def holder():
    model = nn.Module()
    model.a, model.b = nn.Parameter(torch.randn(4, 4)), nn.Parameter(torch.randn(4, 4))
    model.tied = model.a
    model.register_buffer("image", torch.randn(2, 3, 4, 4))
    return model


def set_data(name, make):
    return lambda model: setattr(getattr(model, name), "data", make(model))


CHANGES = {
    "other memory": set_data("b", lambda model: torch.randn(4, 4)),
    "reshaped in place": set_data("b", lambda model: model.b.data.view(2, 8)),
    "shrunk in place": set_data("b", lambda model: model.b.data[:2]),
    "transposed in place": set_data("b", lambda model: model.b.data.t()),
    "another dtype in place": set_data("image", lambda model: model.image.view(torch.int32)),
    "channels last": lambda model: model.to(memory_format=torch.channels_last),
    "tied": set_data("b", lambda model: model.a.data),
    "untied": lambda model: setattr(model, "tied", nn.Parameter(torch.randn(4, 4))),
    "tied to another": lambda model: setattr(model, "tied", model.b),
    "tied to a transpose": lambda model: setattr(model, "tied", nn.Parameter(model.a.data.t())),
    "tied to a part": lambda model: setattr(model, "tied", nn.Parameter(model.a.data[:2])),
    "renamed": lambda model: (model.register_buffer("picture", model.image), delattr(model, "image")),
    "added": lambda model: setattr(model, "layer", nn.Linear(2, 2)),
    "removed": lambda model: delattr(model, "a"),
    "frozen": lambda model: model.b.requires_grad_(False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_form_between_saves(tmp_path, change):
    model = holder()
    with CheckpointManager(tmp_path / "run", model=model) as manager:
        manager.save(step=1)
        CHANGES[change](model)
        manager.save(step=2)
    with CheckpointManager(tmp_path / "fresh", model=model) as manager:
        manager.save(step=2)
    saved, fresh = (load(tmp_path / name)["model"] for name in ("run", "fresh"))
    assert_same(dict(saved), dict(model.state_dict()))
    assert [tensor.stride() for tensor in saved.values()] == [tensor.stride() for tensor in fresh.values()]
    assert len(set(map(id, saved.values()))) == len(set(map(id, fresh.values())))


def test_an_average_that_is_made_anew_between_saves(tmp_path):
    training = Training()
    with training.manager(tmp_path) as manager:
        for change in (lambda: None, training.model.double):
            change()
            training.ema.reset()
            manager.save(step=manager.step + 1)
    assert_holds(tmp_path, 2, training.state())


def test_a_tensor_of_the_model_in_extra_is_stored_once(tmp_path):
    model = holder()
    with CheckpointManager(tmp_path, model=model, extra={"same": model.b.data}) as manager:
        for step in (1, 2):
            manager.save(step=step)
    state = load(tmp_path)
    assert state["extra"]["same"] is state["model"]["b"]


def test_the_first_save_finds_the_plans_and_buffers_ready(tmp_path, monkeypatch):
    training, named, planned = Training(), [], []
    name, plan = tree.Encoder._tensor, staging.plan_part
    with training.manager(tmp_path) as manager:
        training.step()
        manager.maybe_save()
        monkeypatch.setattr(tree.Encoder, "_tensor", lambda *given: named.append(given[2]) or name(*given))
        monkeypatch.setattr(staging, "plan_part", lambda *given: planned.append(given[0]) or plan(*given))
        for _ in range(2):
            training.step()
            manager.save()
    assert planned == ["other"]
    assert {path.partition("/")[0] for path in named} == {"rng_state"}


def test_a_save_in_inference_mode_does_not_spoil_the_buffers(tmp_path):
    training = Training()
    with training.manager(tmp_path) as manager:
        for inference in (True, False, True):
            training.step()
            with torch.inference_mode(inference):
                manager.save()
            manager.wait()
            assert_holds(tmp_path, manager.step, training.state())


@pytest.mark.parametrize("enabled", [True, False])
def test_the_collector_is_left_as_it_was(tmp_path, enabled):
    try:
        gc.enable() if enabled else gc.disable()
        with Training().manager(tmp_path) as manager:
            manager.save()
        assert gc.isenabled() == enabled
    finally:
        gc.enable()


def test_half_precision_weights_are_averaged_in_pieces():
    model = nn.Sequential(nn.Embedding(9001, 1024), nn.Linear(1024, 2000), nn.BatchNorm1d(3)).bfloat16()
    ema, before = EMA(model, 0.5, 0), {name: value.float() for name, value in model.named_parameters()}
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    ema.update()
    averages = ema.state_dict()["ema"]
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(averages[name], (before[name] + parameter.detach().float()) / 2)


class Noted(nn.Linear):
    def get_extra_state(self):
        return "a note"


@pytest.mark.filterwarnings("ignore")
def test_the_quick_walk_gives_torchs_state_dict():
    hooked, metric, shared = nn.Linear(2, 2), MeanMetric(), nn.Linear(2, 2, bias=False)
    hooked.register_state_dict_post_hook(lambda module, state, prefix, metadata: state.__delitem__(f"{prefix}bias"))
    hooked.register_state_dict_post_hook(lambda module, state, prefix, metadata: state.move_to_end(f"{prefix}weight"))
    metric.persistent(True)
    shared.register_buffer("passing", torch.ones(1), persistent=False)
    shared.register_module("absent", None)
    parts = [hooked, metric, shared, shared, Noted(2, 2), nn.BatchNorm1d(2), nn.LSTM(2, 2)]
    parts += [parametrizations.weight_norm(nn.Linear(2, 2)), nn.utils.spectral_norm(nn.Linear(2, 2))]
    model = nn.Sequential(nn.ModuleList(parts), torch.jit._script.script(nn.BatchNorm1d(2)))  # no longer public
    live, expected = Weights(model).live(), model.state_dict(keep_vars=True)
    assert list(live) == list(expected)
    assert_same(live, dict(expected))
    assert Weights(model).survey().modules == list(model.named_modules(remove_duplicate=False))


@pytest.mark.parametrize("threads", [1, 2])
def test_large_tensors_of_every_kind_are_copied_bit_for_bit(tmp_path, monkeypatch, threads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    noise = torch.randint(256, (512, 1024), dtype=torch.uint8)
    tensors = {name: (noise % 2 if name == "bool" else noise).clone().view(kind) for name, kind in TORCH_DTYPES.items()}
    plain = torch.randn(512, 256, dtype=torch.complex64)
    tensors |= {"transposed": plain.t(), "conjugate": plain.conj()}
    with CheckpointManager(tmp_path, model=nn.Module(), extra=tensors) as manager:
        manager.save()
    for name, stored in load(tmp_path)["extra"].items():
        assert raw_bytes(stored) == raw_bytes(tensors.pop(name)), name
    assert not tensors


def test_a_parametrized_model_is_not_kept_alive(tmp_path):
    model = nn.Sequential(parametrizations.weight_norm(nn.Linear(2, 2)))
    for _ in range(2):
        with CheckpointManager(tmp_path, model=model) as manager:
            manager.restore()
            manager.save()
    layer = weakref.ref(model[0])
    del model, manager
    deadline = time.monotonic() + 30  # the writer's thread may not have ended yet
    while layer() is not None and time.monotonic() < deadline:
        gc.collect()
    assert layer() is None


class Growing:
    """Its loading replaces a parameter."""

    def __init__(self, model):
        self.model = model

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        self.model.b = nn.Parameter(self.model.b.detach().clone())


@pytest.mark.parametrize("given_as", ["scheduler", "extra"])
def test_a_restore_sees_a_parameter_that_loading_has_replaced(tmp_path, given_as):
    for first in (True, False):
        model = holder()
        given = {"scheduler": Growing(model)} if given_as == "scheduler" else {"extra": {"growing": Growing(model)}}
        with CheckpointManager(tmp_path, model=model, **given) as manager:
            manager.restore()
            if first:
                model.b.requires_grad_(False)
                manager.save()
    assert not model.b.requires_grad


def test_another_kind_of_optimizer_takes_nothing_of_the_stored_one(tmp_path):
    training = Training()
    with training.manager(tmp_path) as manager:
        training.step()
        manager.save()
    other = Training(torch.optim.Adagrad)
    with other.manager(tmp_path, allow_changes=True):
        assert {float(entry["step"]) for entry in other.optimizer.state.values()} == {0}
