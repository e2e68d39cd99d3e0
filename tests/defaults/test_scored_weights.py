"""A release holds the weights that earned its score, and a resume gets those that were being trained."""

import copy
import json
from contextlib import contextmanager

import pytest
import schedulefree
import timm.utils
import torch
from lightning.pytorch.callbacks import ModelPruning, StochasticWeightAveraging
from support.cli import invoke
from support.exactness import assert_same
from support.habits import Script, points, weights
from support.tiny import Tiny
from torch import nn
from torch.optim import swa_utils
from torch.optim.lr_scheduler import ExponentialLR

from ckptmgr import CheckpointManager, Run, load, load_module, publish
from ckptmgr.errors import MismatchError, OptionError
from ckptmgr.release import average


def released(run):
    return dict(load(run / "release")["model"])


class ScheduleFree(Script):
    def __init__(self):
        super().__init__(kind=schedulefree.AdamWScheduleFree)

    def on_train_epoch_start(self):
        self.optimizer.train()

    def on_validation_start(self):
        self.optimizer.eval()

    on_validation_end = on_train_epoch_start


class OwnAverage(Script):
    def __init__(self):
        super().__init__()
        self.shadow = copy.deepcopy(self.net).requires_grad_(False)

    def on_train_batch_end(self, *_):
        for average_, parameter in zip(self.shadow.parameters(), self.net.parameters(), strict=True):
            average_.lerp_(parameter.data, 0.5)

    def swap(self):
        for average_, parameter in zip(self.shadow.parameters(), self.net.parameters(), strict=True):
            average_.data, parameter.data = parameter.data, average_.data

    on_validation_start = on_validation_end = swap


class ClampsAfterwards(Script):
    def on_train_epoch_end(self):
        self.net[0].weight.data.clamp_(-0.1, 0.1)


class TrainsBatchNormAfterwards(Script):
    def on_train_epoch_end(self):
        self.net[0].bias.data += 0.01
        self.train()(points(3))


@pytest.mark.parametrize("options", [{}, {"max_staging_bytes": 1 << 16}], ids=str)
@pytest.mark.parametrize("kind", [ScheduleFree, OwnAverage, ClampsAfterwards, TrainsBatchNormAfterwards])
def test_weights_that_change_after_their_score(api, run, tmp_path, kind, options):
    whole = kind().run(api, tmp_path / "whole", 4, **options)
    assert_same(released(tmp_path / "whole"), whole.best)
    assert_same(dict(load(tmp_path / "whole")["train_model"]), weights(whole))
    kind().run(api, run, 2, **options)
    assert_same(weights(kind().run(api, run, 4, **options)), weights(whole))
    assert_same(released(run), whole.best)


def test_every_reader_gives_the_scored_weights(api, run, tmp_path, capsys):
    script = OwnAverage().run(api, run, 3, keep_last=3)
    for epoch, scored in enumerate(script.scored, 1):
        assert_same(dict(load(publish(run, tmp_path / f"{epoch}.pt", which=4 * epoch))["model"]), scored)
    mean = load(average(run, tmp_path / "mean", last=2))["model"]["net.0.weight"]
    torch.testing.assert_close(mean, (script.scored[1]["net.0.weight"] + script.scored[2]["net.0.weight"]) / 2)
    invoke(capsys, "verify", run)
    assert "swapped in" in invoke(capsys, "show", run).out
    if api == "callback":
        assert_same(weights(load_module(OwnAverage, run)), script.best)


@pytest.mark.parametrize("suffix", ["pt", "ckpt"])
def test_a_converted_checkpoint_resumes_with_the_training_weights(run, tmp_path, capsys, suffix):
    script = OwnAverage().run("manager", run, 2)
    invoke(capsys, "convert", run, tmp_path / f"last.{suffix}", "--which", "last")
    assert_same(dict(load(publish(tmp_path / f"last.{suffix}", tmp_path / "out"))["model"]), script.scored[-1])
    resumed = OwnAverage()
    with CheckpointManager(tmp_path / "again", model=resumed, resume=tmp_path / f"last.{suffix}") as ckpt:
        ckpt.restore()
    assert_same(weights(resumed), weights(script))


def test_weights_that_do_not_change_are_stored_once(api, run):
    Script().run(api, run, 2)
    assert [item.manifest.weights for item in Run(run).checkpoints] == ["live", "live"]
    assert not list(run.rglob("scored-*"))


def test_weights_beyond_the_staging_budget_are_held_in_a_file(run):
    tiny = Tiny(width=20_000)
    with tiny.manager(run, max_staging_bytes=1 << 16) as ckpt:
        for _ in ckpt.epochs(1):
            tiny.step()
            scored = tiny.weights()
            ckpt.report({"val_loss": 1.0})
            tiny.model[0].weight.data.zero_()
        ckpt.publish()
    assert_same(released(run), scored)


def test_a_later_report_of_other_weights_does_not_replace_them(run):
    tiny = Tiny()
    with tiny.manager(run) as ckpt:
        for _ in ckpt.epochs(1):
            tiny.step()
            scored = tiny.weights()
            ckpt.report({"val_loss": 1.0})
            tiny.model[0].weight.data.zero_()
            ckpt.report({"test_loss": 2.0})
        ckpt.publish()
    assert_same(released(run), scored)


class SwapsWithinTheStep(OwnAverage):
    on_validation_start = on_validation_end = lambda _: None

    @contextmanager
    def averaged(self):
        self.swap()
        yield
        self.swap()

    def validation_step(self, batch):
        with self.averaged():
            score = self.score()
        self.log("val_loss", score)


class TriesBoth(SwapsWithinTheStep):
    def validation_step(self, batch):
        with self.averaged():
            self.log("averaged_loss", self(points(9)))
        self.log("val_loss", self.score())


@pytest.mark.parametrize("kind", [SwapsWithinTheStep, TriesBoth])
def test_a_swap_within_validation_step(run, kind):
    assert_same(kind().run("callback", run, 3).best, released(run))


def test_a_buffer_that_validation_calibrates_is_released(run):
    class Calibrates(Script):
        def on_validation_epoch_end(self):
            self.threshold.fill_(self.current_epoch + 1)

    script = Calibrates()
    script.register_buffer("threshold", torch.zeros(()))
    script.run("callback", run, 1)
    assert released(run)["threshold"] == 1


def with_swa(batch_norm, **options):
    script = Script(schedule=lambda optimizer: ExponentialLR(optimizer, 0.9), **options)
    script.net[1] = script.net[1] if batch_norm else nn.Identity()
    return script, [StochasticWeightAveraging(0.01, swa_epoch_start=2, annealing_epochs=3, device="cpu")]


@pytest.mark.parametrize("batch_norm", [False, True])
def test_stochastic_weight_averaging_releases_its_average_without_a_score(run, tmp_path, batch_norm):
    script, callbacks = with_swa(batch_norm)
    script.fit(run, 5, callbacks=callbacks)
    assert_same(released(run), weights(script))
    assert json.loads((run / "release" / "provenance.json").read_text())["metric"] == {}
    assert_same(dict(load(publish(run, tmp_path / "best", which="best"))["model"]), script.best)
    again, callbacks = with_swa(batch_norm)
    again.fit(run, 5, callbacks=callbacks)
    assert_same([weights(again), released(run)], [weights(script)] * 2)


@pytest.mark.parametrize("batch_norm", [False, True])
@pytest.mark.parametrize("step", [4, 6, 8, 14, 20])
def test_stochastic_weight_averaging_resumes_exactly(run, tmp_path, batch_norm, step):
    whole, callbacks = with_swa(batch_norm)
    whole.fit(run, 5, callbacks=callbacks, every_steps=2, keep_last=99)
    first = next(item for item in Run(run).checkpoints if item.step == step)
    resumed, callbacks = with_swa(batch_norm)
    resumed.fit(tmp_path / "resumed", 5, callbacks=callbacks, ckpt_path=first.path)
    assert resumed.rates == whole.rates[step:]
    assert_same([weights(resumed), released(tmp_path / "resumed")], [weights(whole)] * 2)


AVERAGES = {
    "ModelEma": lambda model: timm.utils.ModelEma(model, 0.5),
    "ModelEmaV2": lambda model: timm.utils.ModelEmaV2(model, 0.5),
    "ModelEmaV3": lambda model: timm.utils.ModelEmaV3(model, 0.5),
    "AveragedModel": swa_utils.AveragedModel,
}


def train_with_average(run, make, epochs, evaluated=("average",), **options):
    """Returns what each model held at each epoch's end. The scores fall, so the last is the best."""
    tiny, history = Tiny(), []
    ema = make(tiny.model)
    models = {"live": tiny.model, "average": getattr(ema, "module", None) or ema.ema}
    with tiny.manager(run, ema=ema, **options) as ckpt:
        for epoch in ckpt.epochs(epochs):
            tiny.model.train()
            tiny.step()
            (getattr(ema, "update", None) or ema.update_parameters)(tiny.model)
            with torch.no_grad():
                for name in evaluated:
                    models[name].eval()(torch.ones(2, 2))
            ckpt.report({"val_loss": -epoch} | ({"val_loss_ema": -epoch} if len(evaluated) > 1 else {}))
            history.append({name: weights(model) for name, model in models.items()})
        ckpt.publish()
    return history


@pytest.mark.parametrize("name", AVERAGES)
def test_another_librarys_average_is_released_and_resumed(run, tmp_path, name):
    whole = train_with_average(tmp_path / "whole", AVERAGES[name], 4)
    train_with_average(run, AVERAGES[name], 2)
    assert_same(train_with_average(run, AVERAGES[name], 4), whole[2:])
    assert_same(released(run), whole[-1]["average"])
    assert load(run)["is_ema_weights"]


@pytest.mark.parametrize(
    ("evaluated", "monitor", "expected"),
    [
        (["live"], None, "live"),
        (["live", "average"], "val_loss", "live"),
        (["average", "live"], "val_loss_ema", "average"),
    ],
)
def test_the_model_that_was_evaluated_is_the_one_that_was_scored(run, evaluated, monitor, expected):
    history = train_with_average(run, AVERAGES["ModelEmaV3"], 2, evaluated, monitor=monitor)
    assert_same(released(run), history[-1][expected])


def test_an_average_that_has_not_begun_is_not_released_and_its_batch_norm_is(run, tmp_path):
    tiny = Tiny()
    ema = swa_utils.AveragedModel(tiny.model)
    with tiny.manager(run, ema=ema) as ckpt:
        for _ in ckpt.epochs(1):
            tiny.step()
        assert_same(dict(load(ckpt.publish(tmp_path / "early"))["model"]), tiny.weights())
        for _ in ckpt.epochs(2):
            tiny.step()
            ema.update_parameters(tiny.model)
        swa_utils.update_bn([torch.randn(8, 2)], ema)
        ckpt.publish()
    assert_same(released(run), weights(ema.module))


def test_an_average_of_another_model_or_with_another_decay_is_refused(run):
    with pytest.raises(OptionError, match="of this model"):
        Tiny().manager(run, ema=swa_utils.AveragedModel(nn.Linear(1, 1)))
    train_with_average(run, AVERAGES["ModelEmaV2"], 1)
    with pytest.raises(MismatchError, match=r"ema\.decay"):
        train_with_average(run, lambda model: timm.utils.ModelEmaV2(model, 0.9), 2)


@pytest.mark.parametrize("reports", [{"val_acc": 0.5}, {}, {"metrics/mAP50-95": 0.001}])
def test_an_imported_best_competes_only_under_a_metric_that_is_reported(run, tmp_path, reports):
    tiny = Tiny()
    tiny.step()
    imported = tiny.weights()
    state = {"model": imported, "optimizer": tiny.optimizer.state_dict(), "epoch": 0}
    torch.save(state | {"best_mAP50_95": 0.01, "best_epoch": 1}, tmp_path / "last.pt")
    for epochs in (2, 3):
        with tiny.manager(run, resume=tmp_path / "last.pt") as ckpt:
            for _ in ckpt.epochs(epochs):
                tiny.step()
                ckpt.report(reports)
        publish(run)
        assert_same(released(run), imported if "metrics/mAP50-95" in reports else tiny.weights())


def test_a_best_of_another_run_of_ours_is_imported_alike(run, tmp_path):
    Tiny().train(tmp_path / "first", [0.5], key="val_acc", monitor="val_acc")
    history = Tiny().train(run, [None, None], resume=tmp_path / "first")
    assert_same(dict(load(publish(run))["model"]), history[2])


def test_lightning_is_left_without_our_hooks(run):
    Script().run("callback", run, 1)
    assert not nn.modules.module._global_forward_pre_hooks


@pytest.mark.parametrize("lottery", [True, False])
@pytest.mark.parametrize("permanent", [True, False])
@pytest.mark.parametrize("step", [4, 6, 8])
def test_model_pruning_resumes_with_its_masks(run, tmp_path, lottery, permanent, step):
    def fit(run, **options):
        pruning = ModelPruning(
            "l1_unstructured",
            amount=0.2,
            use_lottery_ticket_hypothesis=lottery,
            make_pruning_permanent=permanent,
            parameter_names=["weight"],
        )
        return Script().run("callback", run, 4, callbacks=[pruning], **options)

    whole = fit(run, every_steps=2, keep_last=99)
    for number, first in enumerate(item for item in Run(run).checkpoints if item.step == step):
        assert_same(weights(fit(tmp_path / str(number), ckpt_path=first.path)), weights(whole))
        assert_same(released(tmp_path / str(number)), released(run))
    if permanent:
        assert_same(released(run)["net.0.weight"], whole.best["net.0.weight_orig"] * whole.best["net.0.weight_mask"])


@pytest.mark.parametrize("habit", ["a training report first", "two reports", "forward", "an averaged training loss"])
def test_which_model_a_report_is_of(run, habit):
    tiny = Tiny()
    ema = swa_utils.AveragedModel(tiny.model)
    with tiny.manager(run, ema=ema) as ckpt:
        for _ in ckpt.epochs(1):
            ema.update_parameters(tiny.model)
            tiny.step()
            with torch.no_grad():
                (tiny.model.eval().forward if habit == "forward" else tiny.model.eval())(torch.ones(2, 2))
                if habit in ("two reports", "an averaged training loss"):
                    ema.eval()(torch.ones(2, 2))
            if habit == "a training report first":
                ckpt.report({"train_loss": 2.0})
            ckpt.report({"val_loss": 1.0} | ({"avg_train_loss": 2.0} if habit == "an averaged training loss" else {}))
            if habit == "two reports":
                ckpt.report({"val_loss_ema": 3.0})
        ckpt.publish()
    assert_same(released(run), weights(ema.module if habit == "an averaged training loss" else tiny.model))


def test_a_swap_after_a_transform(run):
    class Transforms(SwapsWithinTheStep):
        def validation_step(self, batch):
            self.norm(points())
            super().validation_step(batch)

    script = Transforms()
    script.norm = nn.LayerNorm(4)
    assert_same(script.run("callback", run, 3).best, released(run))


def with_break(ckpt, tiny):
    for _ in ckpt.epochs(9):
        tiny.step()
        break


def with_a_named_loop(ckpt, tiny):
    tiny.loop = ckpt.epochs(9)
    next(tiny.loop)
    tiny.step()


def driving_itself(ckpt, tiny):
    tiny.step()
    ckpt.maybe_save()


def to_its_end(ckpt, tiny):
    for _ in ckpt.epochs(1):
        tiny.step()


@pytest.mark.parametrize("then", ["close", "finish", "report"])
@pytest.mark.parametrize("loop", [with_break, with_a_named_loop, driving_itself, to_its_end])
def test_weights_that_are_loaded_after_the_loop_are_not_resumed_from(run, loop, then):
    tiny, other, critic = Tiny(), Tiny(1), nn.Linear(2, 2)
    with tiny.manager(run, extra={"critic": critic}) as ckpt:
        loop(ckpt, tiny)
        trained = [tiny.weights(), weights(critic)]
        critic.load_state_dict(nn.Linear(2, 2).state_dict())
        tiny.model.load_state_dict(other.weights())
        if then == "finish":
            ckpt.finish()
        elif then == "report" and loop is not with_a_named_loop:
            ckpt.report({"val_loss": 1.0})
            assert_same(dict(load(ckpt.publish())["model"]), other.weights())
    state = load(run)
    assert_same([dict(state.get("train_model", state["model"])), dict(state["extra"]["critic"])], trained)
    assert not any(module._load_state_dict_pre_hooks for module in (tiny.model, critic))


def test_weights_that_a_loop_loads_as_its_update_are_saved(run):
    tiny, other = Tiny(), Tiny(1)
    with tiny.manager(run) as ckpt:
        for _ in range(2):
            tiny.step()
            tiny.model.load_state_dict(other.weights())
            ckpt.maybe_save()
    assert_same(dict(load(run)["model"]), other.weights())
