"""A changed setting takes effect or is refused, and one that leaves the mathematics alone is neither."""

import math
import shutil
from functools import partial

import lightning as L
import pytest
import timm.scheduler
import torch
import transformers
from support.exactness import assert_same
from support.faults import contents
from support.habits import Script, weights
from support.tiny import Tiny
from torch.optim import lr_scheduler as S

from ckptmgr import Run
from ckptmgr.errors import MismatchError

LENGTH = {}


def warm_then_cosine(optimizer, steps):
    return S.SequentialLR(optimizer, [S.LinearLR(optimizer, 0.1, 1, 3), S.CosineAnnealingLR(optimizer, steps - 3)], [3])


def from_a_global(optimizer, steps):
    LENGTH["steps"] = steps
    return S.LambdaLR(optimizer, lambda step: 1 - step / LENGTH["steps"])


def rate(optimizer):
    return optimizer.param_groups[0]["lr"]


SCHEDULES = {
    "cosine": lambda optimizer, steps: S.CosineAnnealingLR(optimizer, steps, eta_min=rate(optimizer) / 100),
    "one cycle": lambda optimizer, steps: S.OneCycleLR(optimizer, rate(optimizer), steps),
    "milestones": lambda optimizer, steps: S.MultiStepLR(optimizer, [steps // 2, int(steps * 0.8)]),
    "steps": lambda optimizer, steps: S.StepLR(optimizer, steps // 3),
    "polynomial": lambda optimizer, steps: S.PolynomialLR(optimizer, steps),
    "cyclic": lambda optimizer, steps: S.CyclicLR(optimizer, rate(optimizer), 3 * rate(optimizer), steps // 4),
    "restarts": lambda optimizer, steps: S.CosineAnnealingWarmRestarts(optimizer, steps // 4),
    "sequential": warm_then_cosine,
    "chained": lambda optimizer, steps: S.ChainedScheduler(
        [S.ExponentialLR(optimizer, 0.9), S.LinearLR(optimizer, 1, 0.1, steps)]
    ),
    "closure": lambda optimizer, steps: S.LambdaLR(optimizer, lambda step: 1 - step / steps),
    "global": from_a_global,
    "decay": lambda optimizer, steps: S.ExponentialLR(optimizer, 0.01 ** (1 / steps)),
    "stable": lambda optimizer, steps: transformers.get_wsd_schedule(optimizer, 1, 2, num_stable_steps=steps - 3),
    "transformers": lambda optimizer, steps: transformers.get_cosine_schedule_with_warmup(optimizer, steps // 4, steps),
}


def scheduled(name, epochs, **options):
    return Script(schedule=partial(SCHEDULES[name], steps=4 * epochs), interval="step", **options)


@pytest.mark.parametrize("name", SCHEDULES)
def test_more_epochs_give_the_scripts_schedule_from_the_present_step(api, run, tmp_path, name):
    scheduled(name, 2).run(api, run, 2)
    rates = scheduled(name, 5).run(api, run, 5).rates
    assert rates == scheduled(name, 5).run(api, tmp_path / "whole", 5).rates[8:]


@pytest.mark.parametrize("name", SCHEDULES)
def test_an_allowed_rate_holds_under_every_scheduler_and_from_within_an_epoch(api, run, tmp_path, name):
    scheduled(name, 3).run(api, run, 3, every_steps=6, keep_last=9)
    for later in [item for item in Run(run).checkpoints if item.step > 6]:
        shutil.rmtree(later.path)
    with pytest.raises(MismatchError, match=r"optimizer\.lr"):
        scheduled(name, 3, lr=0.01).run(api, run, 3)
    rates = scheduled(name, 3, lr=0.01).run(api, run, 3, allow_changes=["lr"]).rates
    assert rates == scheduled(name, 3, lr=0.01).run(api, tmp_path / "whole", 3).rates[6:]


@pytest.mark.parametrize(
    ("before", "after", "key"),
    [
        (partial(S.ExponentialLR, gamma=0.9), partial(S.ExponentialLR, gamma=0.5), "scheduler.gamma"),
        (partial(S.ExponentialLR, gamma=0.9), partial(S.StepLR, step_size=1), "scheduler.class"),
        (partial(S.ExponentialLR, gamma=0.9), None, "scheduler.class"),
        (partial(S.LambdaLR, lr_lambda=lambda n: 0.9**n), partial(S.LambdaLR, lr_lambda=lambda n: 0.1**n), "constants"),
        (partial(S.StepLR, step_size=2), partial(S.StepLR, step_size=1), "scheduler.step_size"),
        (partial(warm_then_cosine, steps=9), partial(S.CosineAnnealingLR, T_max=9), "scheduler.class"),
    ],
)
def test_any_other_change_of_a_scheduler_needs_leave_and_then_holds(api, run, tmp_path, before, after, key):
    Script(schedule=before).run(api, run, 2)
    with pytest.raises(MismatchError, match=key):
        Script(schedule=after).run(api, run, 4)
    rates = Script(schedule=after).run(api, run, 4, allow_changes="scheduler").rates
    assert rates == Script(schedule=after).run(api, tmp_path / "whole", 4).rates[8:]


def test_a_horizon_that_changes_alone_is_refused(api, run):
    scheduled("cosine", 3).run(api, run, 3)
    with pytest.raises(MismatchError, match=r"scheduler\.T_max: 12 -> 20"):
        scheduled("cosine", 5).run(api, run, 3)


def test_a_plateau_keeps_its_count_under_new_settings(api, run):
    def plateau(factor):
        return Script(schedule=partial(S.ReduceLROnPlateau, factor=factor, patience=1, threshold=1))

    plateau(0.5).run(api, run, 1)
    assert plateau(0.1).run(api, run, 3, allow_changes="factor").rates[::4] == [0.05, pytest.approx(0.005)]


@pytest.mark.parametrize("restore_first", [False, True])
@pytest.mark.parametrize("name", ["timm", "milestones", "global"])
def test_a_loop_that_restores_first_and_timms_schedulers(run, tmp_path, name, restore_first):
    def train(run, epochs):
        tiny, rates = Tiny(), []
        timms = partial(timm.scheduler.CosineLRScheduler, warmup_t=1)
        scheduler = SCHEDULES.get(name, timms)(tiny.optimizer, epochs)
        with tiny.manager(run, scheduler=scheduler) as ckpt:
            if restore_first:
                ckpt.restore()
            for epoch in ckpt.epochs(epochs):
                rates.append(rate(tiny.optimizer))
                tiny.step()
                scheduler.step(*[epoch + 1] * (name == "timm"))
        return rates

    train(run, 5)
    assert train(run, 10) == train(tmp_path / "whole", 10)[5:]


def test_a_loop_that_drives_itself_may_be_lengthened(run):
    for steps in (4, 8):
        tiny, rates = Tiny(), []
        scheduler = S.CosineAnnealingLR(tiny.optimizer, steps)
        with tiny.manager(run, scheduler=scheduler, config={"steps": steps}) as ckpt:
            ckpt.restore()
            while ckpt.step < steps:
                rates.append(rate(tiny.optimizer))
                tiny.step(), scheduler.step(), ckpt.maybe_save()
    assert rates == pytest.approx([0.05 * (1 + math.cos(math.pi * step / 8)) for step in range(4, 8)])


def test_another_optimizer_goes_on_with_the_schedule(api, run):
    schedule = partial(S.ExponentialLR, gamma=0.5)
    Script(schedule=schedule).run(api, run, 2)
    resumed = Script(schedule=schedule, kind=torch.optim.SGD).run(api, run, 3, allow_changes="optimizer")
    assert resumed.rates == [0.0125] * 4


def nested(key, value):
    name, _, rest = key.partition(".")
    return {name: nested(rest, value) if rest else value}


@pytest.mark.parametrize(
    "key",
    ["n_steps", "overlap", "mirror", "num_steps", "env.max_steps", "ppo.n_epochs", "warmup.epochs", "train.n_steps"],
)
def test_a_key_that_only_resembles_a_length_or_an_option_may_not_change(api, run, key):
    Script().run(api, run, 1, config=nested(key, 7))
    with pytest.raises(MismatchError, match=key):
        Script().run(api, run, 2, config=nested(key, 9))


def test_what_leaves_the_mathematics_alone_may_change(api, run, tmp_path):
    def config(n):
        loader = {"num_workers": n, "pin_memory": bool(n), "prefetch_factor": n}
        logs = {"log_interval": n, "output_dir": f"out/{n}", "wandb": {"name": f"run {n}"}, "device": f"cuda:{n}"}
        return {"data": loader, "epochs": n + 1, "mirror": str(tmp_path / f"mirror-{n}"), "keep_last": n} | logs

    for n in (0, 1):
        assert len(Script().run(api, run, n + 1, config=config(n), mirror=config(n)["mirror"]).rates) == 4


class WithText(Script):
    def __init__(self, phrase):
        super().__init__()
        self.save_hyperparameters()

    def on_save_checkpoint(self, checkpoint):
        del checkpoint["hyper_parameters"]


def test_text_that_is_only_compared_is_stored_as_a_hash(run):
    WithText("open sesame").fit(run, 1)
    assert not any(b"sesame" in data for data in contents(run).values())
    with pytest.raises(MismatchError, match=r"hparams\.phrase: another value -> other"):
        WithText("other").fit(run, 2)
    assert len(WithText("open sesame").run("callback", run, 2).rates) == 4


def test_an_optimizer_that_a_loop_has_replaced_is_refused(run, caplog):
    def train(epochs, **options):
        tiny = Tiny()
        with tiny.manager(run, **options) as ckpt:
            for epoch in ckpt.epochs(epochs):
                if epoch == 1:
                    tiny.optimizer = torch.optim.SGD(tiny.model.parameters(), 0.1)
                tiny.step()

    train(2)
    assert "was not given the SGD" in caplog.text
    with pytest.raises(MismatchError, match=r"not given \(SGD\)"):
        train(3)
    train(3, allow_changes="optimizer")
    assert Run(run).last.epoch == 2


def test_optimizers_of_other_models_and_in_extra_are_no_replacement(run):
    for epochs in (1, 2):
        tiny, other = Tiny(), Tiny()
        second = torch.optim.Adam(tiny.model.parameters())
        with tiny.manager(run, extra={"second": second}) as ckpt:
            for _ in ckpt.epochs(epochs):
                tiny.step(), other.step(), second.step()
    assert Run(run).last.step == 2


class Replace(L.Callback):
    def __init__(self, kind):
        self.kind = kind

    def on_train_epoch_end(self, trainer, module):
        if trainer.current_epoch == 1:
            module.optimizer = self.kind(module.parameters(), 0.003)
            trainer.optimizers = [module.optimizer]


@pytest.mark.parametrize("epochs", [2, 3])
def test_an_optimizer_that_a_fit_has_replaced_resumes_exactly_or_is_refused(run, tmp_path, epochs):
    def fit(run, epochs, kind):
        return Script().run("callback", run, epochs, callbacks=[Replace(kind)])

    fit(run, epochs, torch.optim.Adam)
    assert_same(weights(fit(run, 4, torch.optim.Adam)), weights(fit(tmp_path / "whole", 4, torch.optim.Adam)))
    fit(tmp_path / "other", epochs, torch.optim.SGD)
    with pytest.raises(MismatchError, match="SGD -> Adam"):
        fit(tmp_path / "other", 4, torch.optim.SGD)


def test_an_optimizer_that_only_warms_the_model_up_is_no_replacement(run):
    for epochs in (1, 2):
        tiny = Tiny()
        with tiny.manager(run) as ckpt:
            if ckpt.restore() is None:
                tiny.model(torch.randn(4, 2)).sum().backward()
                (warming := torch.optim.Adam(tiny.model.parameters())).step()
            for _ in ckpt.epochs(epochs):
                tiny.step()
    assert warming.state and Run(run).last.step == 2


def test_an_optimizer_over_other_parameters_is_refused_with_the_way_out(run):
    def fit(epochs, **options):
        replace = Replace(lambda parameters, rate: torch.optim.Adam(list(parameters)[:2], rate))
        return Script().run("callback", run, epochs, callbacks=[replace], **options)

    fit(3)
    with pytest.raises(MismatchError, match="had replaced the optimizer"):
        fit(4)
    assert fit(4, allow_changes="optimizer").rates == [0.05] * 4


def test_inner_epochs_are_not_the_length(api, run):
    Script().run(api, run, 1, config={"n_epochs": 10})
    with pytest.raises(MismatchError, match="n_epochs: 10 -> 4"):
        Script().run(api, run, 1, config={"n_epochs": 4})


@pytest.mark.parametrize("schedule", [None, partial(S.ExponentialLR, gamma=0.5)])
def test_a_new_rate_reaches_the_groups_that_training_has_added(run, schedule):
    for epochs, lr in [(2, 0.1), (2, 0.4)]:
        tiny = Tiny()
        tiny.optimizer = torch.optim.Adam(tiny.model[0].parameters(), lr)
        scheduler = schedule and schedule(tiny.optimizer)
        with tiny.manager(run, scheduler=scheduler, allow_changes="lr") as ckpt:
            for epoch in ckpt.epochs(epochs):
                if epoch == 1:
                    tiny.optimizer.add_param_group({"params": tiny.model[1].parameters(), "lr": lr / 10})
                tiny.step()
    assert [group["lr"] for group in tiny.optimizer.param_groups] == pytest.approx([0.4, 0.04])
