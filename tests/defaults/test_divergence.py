"""Whatever becomes NaN or infinite in training stops the run, and costs no sound checkpoint."""

import math

import pytest
import torch
from support.habits import Script
from support.tiny import Tiny
from torch import nn
from torch.ao.quantization import MinMaxObserver, PerChannelMinMaxObserver

from ckptmgr import Run, load
from ckptmgr.errors import DivergedError, OptionError

PLACES = {
    "weight": lambda script: script.net[0].weight.data,
    "running_var": lambda script: script.net[1].running_var,
    "exp_avg_sq": lambda script: script.optimizer.state[script.net[0].weight]["exp_avg_sq"],
    "frozen": lambda script: script.frozen.data,
}


class Poisoned(Script):
    """From its ninth step on."""

    def __init__(self, place, value=math.nan):
        super().__init__()
        self.place, self.value, self.frozen = place, value, nn.Parameter(torch.ones(2), requires_grad=False)

    def on_train_batch_end(self, *_):
        if len(self.rates) > 8:
            PLACES[self.place](self).view(-1)[0] = self.value


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("place", PLACES)
def test_a_run_that_diverges_stops_soon_and_is_not_finished(api, run, place, value):
    script = Poisoned(place, value)
    with pytest.raises(DivergedError, match="newest sound checkpoint is at step 8"):
        script.run(api, run, 50, keep_last=1)
    assert len(script.rates) <= 20 and (Run(run).ended, Run(run).last.step) == ("diverged", 8)
    assert not (run / "release").exists()
    assert len(Poisoned(place).run(api, run, 3).rates) == 4


def test_a_run_that_diverges_in_its_last_epoch_is_not_finished(api, run):
    with pytest.raises(DivergedError, match=r"step 12 has nan in model/net\.1\.running_var"):
        Poisoned("running_var").run(api, run, 3)
    assert Run(run).ended == "diverged"


@pytest.mark.parametrize("place", PLACES)
def test_with_a_warning_it_goes_on_and_the_sound_checkpoint_stays(api, run, place):
    Poisoned(place).run(api, run, 8, keep_last=1, keep_best=0, on_divergence="warn")
    assert (Run(run).ended, Run(run).last.step) == ("finished", 8)


@pytest.mark.parametrize("kind", ["module", "parameter", "average"])
def test_extra_and_the_average_are_watched(run, kind):
    tiny, extra = Tiny(ema=True), {"critic": nn.Linear(2, 2), "alpha": nn.Parameter(torch.ones(1))}
    with pytest.raises(DivergedError), tiny.manager(run, extra=extra, keep_last=1) as ckpt:
        for epoch in ckpt.epochs(9):
            tiny.step()
            if epoch == 1:
                places = {
                    "module": extra["critic"].bias,
                    "parameter": extra["alpha"],
                    "average": tiny.ema.averages()["0.bias"],
                }
                places[kind].data.fill_(math.nan)
    assert Run(run).last.step == 1


class WithInfinities(Script):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.full((3, 3), -math.inf).triu(1))
        self.transitions = nn.Parameter(torch.tensor([0, -math.inf]))
        self.observer, self.per_channel = MinMaxObserver(), PerChannelMinMaxObserver()

    def on_train_batch_end(self, *_):
        self.observer(torch.ones(2))
        if len(self.rates) % 8 == 0:
            self.observer.reset_min_max_vals()
        self.per_channel.min_val = torch.full((2,), math.inf)


def test_what_always_held_an_infinity_is_sound(api, run):
    WithInfinities().run(api, run, 1)
    WithInfinities().run(api, run, 4, keep_last=9)
    assert not any(item.diverged for item in Run(run).checkpoints) and Run(run).last.step == 16


def test_a_buffer_that_always_held_nan_is_sound(run):
    tiny = Tiny()
    tiny.model.register_buffer("threshold", torch.tensor(math.nan))
    tiny.train(run, [None, None])
    assert Run(run).last.step == 2 and not Run(run).last.diverged


def test_nan_in_a_mask_is_not_excused(run):
    tiny = Tiny()
    tiny.model.register_buffer("mask", torch.tensor([0, -math.inf]))
    with pytest.raises(DivergedError, match="nan in model/mask"), tiny.manager(run) as ckpt:
        for _ in ckpt.epochs(2):
            tiny.model.mask *= 0


def test_values_that_are_not_trained_may_hold_anything(run):
    tiny = Tiny()
    with tiny.manager(run, extra={"returns": (returns := torch.zeros(2))}) as ckpt:
        for _ in ckpt.epochs(3):
            tiny.step()
            ckpt.state["lowest"] = returns.fill_(math.nan).clone()
    assert Run(run).last.step == 3


def test_a_script_that_heals_itself_goes_on(run):
    tiny = Tiny()
    with tiny.manager(run) as ckpt:
        for epoch in ckpt.epochs(5):
            tiny.model[1].running_mean.fill_(math.nan if epoch == 1 else 0)
            tiny.step()
            ckpt.wait()
    assert (Run(run).ended, Run(run).last.step) == ("finished", 5)


def test_a_loop_that_only_saves_is_stopped_too(run):
    tiny = Tiny()
    with pytest.raises(DivergedError), tiny.manager(run) as ckpt:
        for step in range(1, 50):
            tiny.model[0].bias.data += math.nan if step == 2 else 1
            ckpt.save(step=step)
    assert step <= 4 and load(run)["global_step"] == 1


def test_the_option_is_checked(run):
    with pytest.raises(OptionError, match="'stop' or 'warn'"):
        Tiny().manager(run, on_divergence="ignore")


@pytest.mark.parametrize("from_the_start", [True, False])
def test_a_loop_that_saves_without_a_restore(run, from_the_start):
    tiny = Tiny()
    tiny.model[0].bias.data[0] = -math.inf if from_the_start else 0
    with tiny.manager(run) as ckpt:
        tiny.model[0].bias.data[0] = -math.inf
        ckpt.save(step=1)
    assert Run(run).last.diverged != from_the_start
