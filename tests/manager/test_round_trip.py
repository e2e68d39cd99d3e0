import collections
import datetime
import json
import random
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from safetensors import safe_open
from support.exactness import assert_same
from support.tiny import Tiny
from torch import nn
from torchmetrics import SumMetric

from ckptmgr import EMA, CheckpointError, CheckpointManager, Run, load, load_weights
from ckptmgr.engine.tensors import TORCH_DTYPES, raw_bytes
from ckptmgr.errors import MismatchError, UnstorableError


def stored_and_restored(run, state, **options):
    with Tiny().manager(run, **options) as ckpt:
        ckpt.state.update(state)
        ckpt.save()
    with Tiny().manager(run) as ckpt:
        ckpt.restore()
        return ckpt.state


@pytest.mark.parametrize("budget", [None, 65536])
def test_every_dtype_and_layout_comes_back_in_shards_that_safetensors_opens(tmp_path, budget):
    def noise(dtype, *shape):
        limit = 2 if dtype == torch.bool else 256
        return torch.randint(limit, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8).view(dtype)

    state = {name: noise(dtype, 3, 5) for name, dtype in TORCH_DTYPES.items()}
    state |= {
        "scalar": torch.tensor(2.5),
        "empty": torch.empty(0, 3),
        "strided": torch.randn(6, 8)[::2, 1::3].T,
        "expanded": torch.randn(1, 3).expand(4, 3),
        "conjugate": torch.randn(3, dtype=torch.complex64).conj(),
        "channels_last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "larger than a shard": torch.randn(3, 3_000_000 if budget is None else 30_000),
    }
    state["tied"] = state["scalar"]
    restored = stored_and_restored(tmp_path, state, max_staging_bytes=budget)
    for name, tensor in state.items():
        assert (restored[name].dtype, restored[name].shape) == (tensor.dtype, tensor.shape), name
        assert raw_bytes(restored[name]) == raw_bytes(tensor), name
    assert restored["channels_last"].stride() == state["channels_last"].stride()
    assert restored["tied"] is restored["scalar"]
    shards = list(Path(Run(tmp_path).last.path).glob("*.safetensors"))
    assert len(shards) > 3
    for shard in shards:
        with safe_open(shard, "pt") as opened:
            assert [opened.get_tensor(key) for key in opened.keys()]  # noqa: SIM118


def test_other_values_keep_their_types(tmp_path):
    state = {
        "keys": {1: "a", (2, "b"): None, None: 1.5, "$tag": True},
        "containers": [(1, [2]), {3}, frozenset("ab"), collections.deque([1], 5), collections.Counter("aab")],
        "text": ["é", "\udcff", b"\x00\xff", Path("a/b"), datetime.date(2020, 1, 2)],
        "numbers": [2**80, -0.0, float("inf"), 1j, np.float32(0.1), np.int8(3), np.bool_(True)],
        "namespace": Namespace(a=1, b=Namespace(c=(1,))),
        "omegaconf": OmegaConf.create({"a": {"b": [1, 2]}, "c": "${a.b}"}),
    }
    array = np.arange(3000.0).reshape(30, 100)[:, ::2]
    restored = stored_and_restored(tmp_path, {**state, "nan": float("nan"), "array": array})
    assert np.isnan(restored.pop("nan"))
    np.testing.assert_array_equal(restored.pop("array"), array, strict=True)
    assert_same(restored, state)


def test_a_value_that_needs_pickle_is_refused_by_key(tmp_path):
    with Tiny().manager(tmp_path) as ckpt:
        ckpt.save()
        ckpt.state["nested"] = {"thing": object()}
        with pytest.raises(UnstorableError, match="state/nested/thing"):
            ckpt.save()
        ckpt.state.clear()
        ckpt.save()
    assert len(Run(tmp_path).checkpoints) == 2


def test_config_records_objects_by_type_and_no_secret(tmp_path):
    config = {"activation": nn.ReLU(), "hf_token": "abc123", "max_tokens": 5, "url": "https://me:abc123@host/x"}
    with Tiny().manager(tmp_path, config=config) as ckpt:
        ckpt.save()
    stored = load(tmp_path)["config"]
    assert "ReLU" in stored["activation"] and stored["max_tokens"] == 5
    assert not any(b"abc123" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_the_flat_dict(tmp_path):
    tiny = Tiny(ema=True)
    scheduler = torch.optim.lr_scheduler.StepLR(tiny.optimizer, 1)
    metadata = {"model_family": "yolox", "size": "n", "task": "det", "nc": 2, "names": ["a", "b"], "imgsz": 64}
    with tiny.manager(tmp_path, scheduler=scheduler, config={"a": 1}, metadata=metadata) as ckpt:
        for epoch in ckpt.epochs(3):
            tiny.step()
            with tiny.ema.applied():
                ckpt.report({"metrics/mAP50-95": [0.1, 0.5, 0.2][epoch], "loss": torch.tensor(epoch + 0.5)})
    flat = load(tmp_path)
    expected = {"epoch": 2, "global_step": 3, "loss": 2.5, "config": {"a": 1}, "ema_updates": 3, "is_ema_weights": True}
    expected |= {"best_metric_key": "metrics/mAP50-95", "best_metric_value": 0.5, "best_metric_mode": "max"}
    expected |= {"best_epoch": 2, "schema_version": "1.0", "task": "detect", "names": {0: "a", 1: "b"}}
    assert {key: flat[key] for key in expected} == expected
    assert_same(flat["train_model"], tiny.weights())
    assert_same(flat["model"], tiny.ema.state_dict()["ema"])
    assert_same(flat["optimizer"], tiny.optimizer.state_dict())
    assert flat["ema"]["0.weight"] is flat["model"]["0.weight"]
    assert list(load(tmp_path, "best", keys=["global_step"]).items()) == [("global_step", 2)]


def test_nothing_is_claimed_without_metadata_or_ema(tmp_path):
    Tiny().train(tmp_path, [None])
    flat = load(tmp_path)
    assert not {"schema_version", "train_model", "ema"} & flat.keys()
    assert (flat["is_ema_weights"], flat["best_metric_value"]) == (False, None)


def test_extra_objects_and_parameters_outside_the_model(tmp_path):
    def make(seed):
        tiny = Tiny(seed)
        temperature = nn.Parameter(torch.randn(()))
        tiny.optimizer.add_param_group({"params": [temperature]})
        extra = {
            "queue": torch.randn(3),
            "array": np.random.default_rng(seed).random(500),
            "teacher": nn.Linear(2, 2),
            "total": SumMetric(),
            "generators": torch.Generator().manual_seed(seed),
            "numpy": np.random.default_rng(seed),
            "python": random.Random(seed),
        }
        return tiny, temperature, extra

    def observed(temperature, extra):
        draws = torch.rand(1, generator=extra["generators"]), extra["numpy"].random(), extra["python"].random()
        tensors = extra["queue"], extra["array"].tolist(), extra["teacher"].weight, extra["total"].compute()
        return temperature, draws, tensors

    tiny, *first = make(0)
    first[1]["total"].update(4.0)
    with tiny.manager(tmp_path, extra=first[1]) as ckpt:
        ckpt.save()
    tiny, *second = make(1)
    with tiny.manager(tmp_path, extra=second[1]) as ckpt:
        ckpt.restore()
    assert_same(observed(*second), observed(*first))


def tied():
    model = nn.Sequential(nn.Embedding(500, 40), nn.Linear(40, 500, bias=False))
    model[1].weight = model[0].weight
    return model


def test_tied_weights_are_stored_once_and_stay_tied(tmp_path):
    model = tied()
    with CheckpointManager(tmp_path, model=model, ema=EMA(model)) as ckpt:
        ckpt.save()
    assert Run(tmp_path).last.manifest.size < 2.5 * model[0].weight.nbytes
    other = load_weights(tied(), tmp_path)
    assert other[1].weight is other[0].weight and torch.equal(other[0].weight, model[0].weight)


WRAPPERS = {
    "plain": lambda model: model,
    "compiled": lambda model: torch.compile(model, backend="eager"),
    "nested": lambda model: nn.Sequential(torch.compile(model[0], backend="eager"), model[1]),
    "parallel": nn.DataParallel,
}


@pytest.mark.parametrize("saved", WRAPPERS)
@pytest.mark.parametrize("loaded", WRAPPERS)
def test_wrappers_leave_no_trace_in_names(tmp_path, saved, loaded):
    first, second = Tiny(0), Tiny(1)
    first.step()
    with first.manager(tmp_path, model=WRAPPERS[saved](first.model)) as ckpt:
        ckpt.save()
    with second.manager(tmp_path, model=WRAPPERS[loaded](second.model)) as ckpt:
        ckpt.restore()
    assert_same(load(tmp_path)["model"], first.weights())
    assert_same(second.weights(), first.weights())
    assert_same(second.optimizer.state_dict(), first.optimizer.state_dict())


def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path):
    Tiny().train(tmp_path, [1.0])
    other = Tiny(1, width=5)
    other.model[1] = nn.LayerNorm(5)
    other.model.append(nn.Linear(5, 1))
    before, files = other.weights(), sorted(Path(Run(tmp_path).last.path).iterdir())
    expected = r"missing: 2\.weight.*unexpected: 1\.running_mean.*reshaped: 0\.weight \[3, 2\] -> \[5, 2\]"
    with pytest.raises(MismatchError, match=expected), other.manager(tmp_path) as ckpt:
        ckpt.restore()
    assert_same(other.weights(), before)
    assert sorted(Path(Run(tmp_path).last.path).iterdir()) == files


def test_moments_return_to_an_optimizer_with_gradients_and_another_order(tmp_path):
    first, second = Tiny(0), Tiny(1)
    first.train(tmp_path, [None])
    second.optimizer = torch.optim.Adam(list(second.model.parameters())[::-1], 0.1)
    second.model(torch.randn(4, 2)).sum().backward()
    with second.manager(tmp_path) as ckpt:
        ckpt.restore()
    for old, new in zip(first.model.parameters(), second.model.parameters(), strict=True):
        assert_same(second.optimizer.state[new], first.optimizer.state[old])


def test_an_optimizer_of_other_parameters_is_refused(tmp_path):
    Tiny().train(tmp_path, [None])
    other = Tiny()
    other.optimizer = torch.optim.Adam(other.model[0].parameters(), 0.1)
    with pytest.raises(CheckpointError, match=r"optimizer.*unexpected: 1\.bias"), other.manager(tmp_path) as ckpt:
        ckpt.restore()


def test_every_record_is_plain_json(tmp_path):
    Tiny().train(tmp_path, [float("nan")])

    def refuse(constant):
        raise AssertionError(constant)

    assert all(json.loads(path.read_text(), parse_constant=refuse) for path in tmp_path.rglob("*.json"))
