import copy
import math
import pickle

import pytest
import torch
from support.exactness import assert_same
from support.tiny import Tiny
from torch import nn

from ckptmgr import EMA, CheckpointError


def test_the_ramp_and_the_buffers():
    tiny = Tiny()
    ema, expected = EMA(tiny.model, 0.9, tau=4), {name: value.double() for name, value in tiny.weights().items()}
    for update in range(1, 9):
        tiny.step()
        ema.update()
        decay = 0.9 * (1 - math.exp(-update / 4))
        expected = {name: decay * expected[name] + (1 - decay) * value for name, value in tiny.weights().items()}
    average = ema.state_dict()["ema"]
    assert average.pop("1.num_batches_tracked") == ema.updates == 8
    for name, value in average.items():
        torch.testing.assert_close(value, expected[name].float())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("converted_later", [False, True])
def test_narrow_weights_are_averaged_in_fp32(dtype, converted_later):
    model = nn.Linear(1, 1, bias=False).to(torch.float32 if converted_later else dtype)
    nn.init.ones_(model.weight)
    ema = EMA(model, 0.9999, tau=0)
    nn.init.constant_(model.to(dtype).weight, 2)
    for _ in range(10):
        ema.update()
    assert ema.state_dict()["ema"]["weight"].item() == pytest.approx(2 - 0.9999**10, abs=1e-6)


def test_frozen_weights_and_infinite_masks_stay_exactly_as_they_are():
    model = nn.Linear(30, 30)
    model.register_buffer("mask", torch.tensor([0, -math.inf]))
    ema = EMA(model, 0.9, tau=3)
    for _ in range(20):
        ema.update()
    assert_same(ema.state_dict()["ema"], dict(model.state_dict()))


def test_applied_puts_the_weights_back_after_an_exception():
    tiny = Tiny(ema=True)
    tiny.step()
    before, parameters = tiny.weights(), list(tiny.model.parameters())
    with pytest.raises(CheckpointError, match=r"inside ema\.applied"), tiny.ema.applied():
        with tiny.ema.applied():
            pass
        assert_same(tiny.weights(), tiny.ema.state_dict()["ema"])
        tiny.model(torch.randn(4, 2))
        tiny.ema.update()
    assert_same(tiny.weights(), before)
    assert all(old is new for old, new in zip(parameters, tiny.model.parameters(), strict=True))


def test_a_replaced_layer_or_buffer_is_followed():
    model = nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1))
    ema = EMA(model, 0.0, tau=0)
    ema.update()
    model[0], model[1].running_mean = nn.Linear(1, 1), torch.ones(1)
    ema.update()
    torch.testing.assert_close(ema.state_dict()["ema"], dict(model.state_dict()))
    model[0] = nn.Linear(2, 1)
    with pytest.raises(CheckpointError, match=r"ema\.reset"):
        ema.update()


def test_its_state_dict_loads_into_another():
    first, second = Tiny(0, ema=True), Tiny(1, ema=True)
    first.step()
    second.ema.load_state_dict(copy.deepcopy(first.ema.state_dict()))
    assert_same(second.ema.state_dict(), first.ema.state_dict())


@pytest.mark.parametrize("settings", [{"decay": 1}, {"decay": "0.9"}, {"decay": math.nan}, {"tau": -1}])
def test_bad_settings(settings):
    with pytest.raises(CheckpointError, match=next(iter(settings))):
        EMA(nn.Linear(1, 1), **settings)


def test_an_average_can_be_pickled_for_a_spawned_process():
    ema = pickle.loads(pickle.dumps(EMA(nn.Linear(2, 2), 0.5, 0)))
    before = ema.model.weight.detach().clone()
    ema.model.weight.data.zero_()
    ema.update()
    torch.testing.assert_close(ema.state_dict()["ema"]["weight"], before / 2)
