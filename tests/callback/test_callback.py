import copy
import datetime
import pickle
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from omegaconf import DictConfig, OmegaConf
from support.data import Points, network, shuffled
from support.exactness import assert_same
from torch import nn
from torch.utils.data import DataLoader

from ckptmgr import LibreCheckpoint, Run, load, load_module, load_weights
from ckptmgr.errors import MismatchError, OptionError

pytestmark = pytest.mark.filterwarnings("ignore")
SCHEMA = {"model_family": "yolox", "size": "n", "task": "detect", "nc": 1, "names": ["a"], "imgsz": 64}


class Module(L.LightningModule):
    """Four steps an epoch. Its second validation is its best."""

    def __init__(self, lr=0.01, batch_size=4, **more):
        super().__init__()
        self.save_hyperparameters()
        self.net = network()
        self.validated, self.trained = [], []

    def train_dataloader(self):
        return shuffled(batch_size=self.hparams.batch_size)

    def val_dataloader(self):
        return DataLoader(Points(4), batch_size=4)

    test_dataloader = predict_dataloader = val_dataloader

    def training_step(self, batch):
        self.loss = (self.net(batch[1]) - batch[2]).square().mean()
        self.trained.append(self.global_step)
        return self.loss

    def validation_step(self, batch):
        if not self.trainer.sanity_checking:
            self.validated.append(weights(self))
        self.log("val_loss", abs(self.current_epoch - 1.0))

    test_step = validation_step

    def predict_step(self, batch):
        self.validated.append(weights(self))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.lr)


def weights(module):
    return copy.deepcopy(dict(module.state_dict()))


def trainer(*callbacks, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return L.Trainer(callbacks=list(callbacks), **{"max_epochs": 3, **quiet, **options})


def fit(*callbacks, module=None, ckpt_path=None, **options):
    L.seed_everything(0)
    module = module or Module()
    trainer(*callbacks, **options).fit(module, ckpt_path=ckpt_path)
    return module


def test_no_argument_is_needed(caplog):
    first, second = LibreCheckpoint(), LibreCheckpoint()
    module = fit(first)
    assert fit(second).trained == module.trained
    assert sorted(map(str, Path("checkpoints").resolve().iterdir())) == sorted([first.directory, second.directory])
    assert f"ckptmgr resume {first.directory}" in caplog.text
    assert not list(Path().rglob("*.ckpt"))
    assert (first.best_model_path, first.best_model_score) == (Run(first.directory).best.path, 0)
    assert_same(load(f"{first.directory}/release")["model"], module.validated[1])
    flat = load(first.last_model_path)
    assert (flat["epoch"], flat["global_step"], flat["best_epoch"], flat["loss"]) == (2, 12, 2, module.loss.item())


def test_a_restart_of_a_slurm_job_continues_its_run(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    monkeypatch.setattr("ckptmgr.core.spec.next_ordinal", lambda: 0)
    fit(LibreCheckpoint(), max_epochs=1)
    assert fit(LibreCheckpoint(), max_epochs=2).trained == [4, 5, 6, 7]
    monkeypatch.setenv("SLURM_JOB_ID", "78")
    assert fit(LibreCheckpoint(), max_epochs=1).trained == [0, 1, 2, 3]


def test_hpc_files_are_not_picked_up(tmp_path, monkeypatch):
    Path("hpc_ckpt_1.ckpt").write_text("left by another job")
    monkeypatch.setattr("lightning.fabric.plugins.environments.SLURMEnvironment.detect", lambda: True)
    environment = LightningEnvironment()
    assert len(fit(LibreCheckpoint(tmp_path), plugins=environment).trained) == 12


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
@pytest.mark.parametrize(("path", "epoch"), [("best", 1), ("last", 2), ("path", 0), ("run", 1), ("release", 1)])
def test_ckpt_path_for_inference(tmp_path, stage, path, epoch):
    trained = fit(LibreCheckpoint(tmp_path, keep_last=3, ema=0.5, network="net"))
    paths = {"path": Run(tmp_path).checkpoints[0].path, "run": tmp_path, "release": tmp_path / "release"}
    module = Module()
    getattr(trainer(LibreCheckpoint(tmp_path)), stage)(module, ckpt_path=paths.get(path, path))
    assert_same(module.validated, [trained.validated[epoch]])


def test_the_same_trainer_tests_the_best_after_fit():
    module, lightning = Module(), trainer(LibreCheckpoint())
    lightning.fit(module)
    lightning.test()
    assert_same(module.validated[-1], module.validated[1])


@pytest.mark.parametrize(("path", "step"), [("best", 8), ("last", 12), ("path", 4)])
def test_ckpt_path_for_fit_chooses_the_start_once(tmp_path, path, step):
    fit(LibreCheckpoint(tmp_path, keep_last=9))
    path = Run(tmp_path).checkpoints[0].path if path == "path" else path
    assert fit(LibreCheckpoint(tmp_path, keep_last=9), ckpt_path=path, max_epochs=4).trained == list(range(step, 16))
    assert fit(LibreCheckpoint(tmp_path, keep_last=9), ckpt_path=path, max_epochs=5).trained == [16, 17, 18, 19]


def test_last_on_a_fresh_run_trains_from_the_start_but_tests_nothing(tmp_path):
    with pytest.raises(FileNotFoundError):
        trainer(LibreCheckpoint(tmp_path)).test(Module(), ckpt_path="last")
    assert len(fit(LibreCheckpoint(tmp_path), ckpt_path="last").trained) == 12


def test_a_second_fit_without_a_name_is_another_run():
    callback = LibreCheckpoint()
    fit(callback)
    assert len(fit(callback).trained) == 12
    assert len(list(Path("checkpoints").iterdir())) == 2


def test_the_same_trainer_goes_on_when_its_limit_is_raised(tmp_path):
    L.seed_everything(0)
    module, lightning = Module(), trainer(LibreCheckpoint(tmp_path), max_epochs=1)
    lightning.fit(module)
    lightning.fit_loop.max_epochs = 3
    lightning.fit(module)
    assert_same(weights(module), weights(fit(LibreCheckpoint())))


def test_validation_runs_on_the_average_and_that_is_released(tmp_path):
    module = fit(LibreCheckpoint(tmp_path, ema={"decay": 0.9, "tau": 0}), accumulate_grad_batches=2)
    flat = load(tmp_path)
    assert (flat["ema_updates"], flat["loss"]) == (6, module.loss.item())
    assert_same(flat["model"], module.validated[2])
    assert_same(flat["train_model"], weights(module))
    assert not torch.equal(flat["model"]["net.0.weight"], flat["train_model"]["net.0.weight"])
    assert_same(load(tmp_path / "release")["model"], module.validated[1])


def test_weight_averaging_maps_onto_the_same_keys(tmp_path):
    module = fit(callbacks.EMAWeightAveraging(decay=0.9), LibreCheckpoint(tmp_path))
    flat = load(tmp_path)
    assert (flat["is_ema_weights"], flat["ema_updates"]) == (True, 12)
    assert_same(flat["model"], module.validated[2])
    assert_same(flat["train_model"], weights(fit(LibreCheckpoint())))
    assert_same(load(tmp_path / "release")["model"], module.validated[1])
    with pytest.raises(OptionError, match="only one"):
        fit(callbacks.EMAWeightAveraging(), LibreCheckpoint(ema=0.9))


def test_schema_metadata_releases_the_only_network_as_a_pt_file(tmp_path):
    module = fit(LibreCheckpoint(tmp_path, metadata=SCHEMA))
    release = torch.load(tmp_path / "release" / "model.pt", weights_only=True)
    assert_same({f"net.{name}": value for name, value in release["model"].items()}, module.validated[1])
    assert release["schema_version"] == "1.0" and not {"optimizer", "epoch", "config", "loss"} & release.keys()
    assert_same(dict(load_weights(network(), tmp_path).state_dict()), dict(release["model"]))


def test_several_networks_need_a_choice(tmp_path):
    module = Module()
    module.teacher = network()
    with pytest.raises(OptionError, match="net, teacher"):
        fit(LibreCheckpoint(tmp_path, metadata=SCHEMA), module=module)
    with pytest.raises(OptionError, match="'nett' is not"):
        fit(LibreCheckpoint(tmp_path, network="nett"), module=module)
    assert not module.trained
    fit(LibreCheckpoint(tmp_path, metadata=SCHEMA, network=module.net), module=module)
    assert load(tmp_path / "release" / "model.pt")["model"].keys() == module.net.state_dict().keys()


def test_init_from_a_bare_network(tmp_path):
    bare = network()
    torch.save(bare.state_dict(), tmp_path / "bare.pt")
    module = fit(LibreCheckpoint(init_from=tmp_path / "bare.pt"), module=Module(lr=0.0), max_epochs=1)
    assert torch.equal(module.net[0].weight, bare[0].weight)


class Counter(L.Callback):
    epochs = 0

    def on_train_epoch_end(self, *_):
        self.epochs += 1

    def state_dict(self):
        return {"epochs": self.epochs}

    def load_state_dict(self, state):
        self.epochs = state["epochs"]


class Data(L.LightningDataModule):
    loaded = None

    def train_dataloader(self):
        return shuffled()

    def state_dict(self):
        return {"split": np.arange(3)}

    def load_state_dict(self, state):
        self.loaded = state["split"].tolist()


class Hooked(Module):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["mine"] = {1: (torch.ones(2), Path("a"))}

    def on_load_checkpoint(self, checkpoint):
        self.mine = checkpoint["mine"]


def test_hooks_callbacks_and_datamodules_keep_their_state(tmp_path):
    trainer(Counter(), LibreCheckpoint(tmp_path, ema=0.9), max_epochs=2).fit(Hooked(), Data())
    counter, module, data = Counter(), Hooked(), Data()
    trainer(counter, LibreCheckpoint(tmp_path, ema=0.9)).fit(module, data)
    assert (counter.epochs, data.loaded, load(tmp_path)["ema_updates"]) == (3, [0, 1, 2], 12)
    assert_same(module.mine, {1: (torch.ones(2), Path("a"))})
    assert_same(load_module(Hooked, tmp_path).mine, module.mine)


class Renamed(Module):
    def __init__(self):
        super().__init__()
        self.save_hyperparameters({"lr": 0.01, "batch_size": 4})
        self.body = self._modules.pop("net")
        self.__dict__["net"] = self.body

    def on_load_checkpoint(self, checkpoint):
        stored = checkpoint["state_dict"]
        checkpoint["state_dict"] = {name.replace("net.", "body."): value for name, value in stored.items()}


def test_a_key_that_the_hook_renames_is_renamed_in_the_average_too(tmp_path):
    fit(LibreCheckpoint(tmp_path / "whole", ema=0.9))
    fit(LibreCheckpoint(tmp_path / "parts", ema=0.9), max_epochs=2)
    fit(LibreCheckpoint(tmp_path / "parts", ema=0.9), module=Renamed())
    for key in ("ema", "train_model"):
        assert_same(*(list(load(tmp_path / run)[key].values()) for run in ("parts", "whole")))


class WithoutBackbone(Module):
    def __init__(self):
        super().__init__()
        self.save_hyperparameters({"lr": 0.01, "batch_size": 4})
        self.strict_loading = False
        self.net[0].requires_grad_(False)

    def on_save_checkpoint(self, checkpoint):
        del checkpoint["state_dict"]["net.0.weight"]


def test_a_module_may_leave_weights_out(tmp_path):
    def train(run, epochs):
        L.seed_everything(0)
        return weights(fit(LibreCheckpoint(tmp_path / run), module=WithoutBackbone(), max_epochs=epochs))

    train("parts", 1)
    assert "net.0.weight" not in load(tmp_path / "parts")["model"]
    assert_same(train("parts", 3), train("whole", 3))


def test_load_module_rebuilds_awkward_hyperparameters(tmp_path):
    more = {"path": Path("a"), "number": np.float64(0.5), "config": OmegaConf.create({"home": "${oc.env:HOME}"})}
    trained = fit(LibreCheckpoint(tmp_path), module=Module(lr=0.02, **more))
    module = load_module(Module, tmp_path, batch_size=2)
    assert_same(dict(module.hparams), {"lr": 0.02, "batch_size": 2, **more})
    assert OmegaConf.is_interpolation(module.hparams.config, "home")
    assert_same(weights(module), trained.validated[1])
    assert_same(weights(load_module(Module, tmp_path, "last")), trained.validated[2])
    assert_same(weights(load_module(Module, tmp_path / "release")), trained.validated[1])


class Configured(Module):
    def __init__(self, config):
        super(Module, self).__init__()
        self.save_hyperparameters(config)
        self.net, self.validated, self.trained = torch.compile(network(), backend="eager"), [], []


def test_load_module_with_an_omegaconf_and_a_compiled_part(tmp_path):
    config = OmegaConf.create({"lr": 0.01, "batch_size": 4})
    trained = fit(LibreCheckpoint(tmp_path), module=Configured(config))
    module = load_module(Configured, tmp_path)
    assert isinstance(module.hparams, DictConfig) and module.hparams == config
    assert_same(weights(module), trained.validated[1])


def test_load_module_asks_for_what_was_not_stored(tmp_path):
    fit(LibreCheckpoint(tmp_path), module=Module(activation=nn.GELU, api_key="hunter2"))
    assert not any(b"hunter2" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    with pytest.raises(OptionError, match="activation, api_key"):
        load_module(Module, tmp_path)
    assert load_module(Module, tmp_path, activation=nn.GELU, api_key="x").hparams.activation is nn.GELU


def test_changed_hyperparameters_are_refused_until_allowed(tmp_path):
    fit(LibreCheckpoint(tmp_path), max_epochs=1)
    with pytest.raises(MismatchError, match=r"hparams\.lr: 0\.01 -> 0\.5, optimizer\.lr"):
        fit(LibreCheckpoint(tmp_path), module=Module(lr=0.5))
    assert len(fit(LibreCheckpoint(tmp_path, allow_changes=["lr"]), module=Module(lr=0.5)).trained) == 8
    assert load(tmp_path)["optimizer"]["param_groups"][0]["lr"] == 0.5


def test_a_module_that_does_not_fit_is_left_alone(tmp_path):
    fit(LibreCheckpoint(tmp_path), max_epochs=1)
    module = Module()
    module.net[4] = nn.Linear(8, 2)
    before = weights(module)
    with pytest.raises(MismatchError, match=r"reshaped: net\.4\.weight"):
        fit(LibreCheckpoint(tmp_path), module=module)
    assert_same(weights(module), before)


@pytest.mark.parametrize(("interval", "step"), [(1.0, 4), (2, 2)])
def test_a_monitor_that_is_not_logged_fails_at_the_first_validation(tmp_path, interval, step):
    with pytest.raises(OptionError, match=r"'val/loss' was never reported.*val_loss"):
        fit(LibreCheckpoint(tmp_path, monitor="val/loss"), val_check_interval=interval)
    assert Run(tmp_path).last.step == step


def test_a_stale_score_is_not_given_to_later_weights(tmp_path):
    fit(LibreCheckpoint(tmp_path, keep_last=9), check_val_every_n_epoch=2)
    assert [item.metrics for item in Run(tmp_path).checkpoints] == [{}, {"val_loss": 0}, {}]


def test_max_steps_within_an_epoch_goes_on_exactly_when_raised(tmp_path):
    fit(LibreCheckpoint(tmp_path), max_steps=6)
    assert (Run(tmp_path).last.step, Run(tmp_path).last.epoch, Run(tmp_path).ended) == (6, 0, "finished")
    assert fit(LibreCheckpoint(tmp_path), max_steps=6).trained == []
    assert_same(weights(fit(LibreCheckpoint(tmp_path), max_steps=11)), weights(fit(LibreCheckpoint(), max_steps=11)))


class Expiring(callbacks.Timer):
    """Runs out after a number of batches of this process."""

    def __init__(self, batches):
        super().__init__(datetime.timedelta(hours=1))
        self.left = batches

    def on_train_batch_end(self, *arguments):
        self.left -= 1
        self._offset += 3600 * (self.left == 0)
        super().on_train_batch_end(*arguments)


@pytest.mark.parametrize("batches", [1, 3, 4])
def test_max_time_interrupts_and_each_job_gets_its_time(tmp_path, batches):
    for _ in range(12 // batches - 1):
        assert len(fit(Expiring(batches), LibreCheckpoint(tmp_path), accumulate_grad_batches=2).trained) == batches
        assert Run(tmp_path).ended == "max_time" and not (tmp_path / "release").exists()
    module = fit(Expiring(batches), LibreCheckpoint(tmp_path), accumulate_grad_batches=2)
    assert_same(weights(module), weights(fit(LibreCheckpoint(), accumulate_grad_batches=2)))
    assert (tmp_path / "release").exists()


@pytest.mark.parametrize("interval", [1.0, 2])
def test_an_early_stopped_run_trains_on_only_with_more_patience(tmp_path, interval):
    def train(patience):
        stopper = callbacks.EarlyStopping("val_loss", patience=patience)
        return fit(stopper, LibreCheckpoint(tmp_path), max_epochs=20, val_check_interval=interval).trained

    assert train(2)
    assert Run(tmp_path).ended == "stopped early" and (tmp_path / "release").exists()
    assert train(2) == []
    assert len(train(3)) == (4 if interval == 1.0 else 2)


def test_loggers_hear_of_each_checkpoint_after_its_commit(tmp_path):
    heard = []

    class Listener(CSVLogger):
        def after_save_checkpoint(self, callback):
            heard.append(load(callback.best_model_path, keys=["global_step"])["global_step"])

    logger = Listener(tmp_path / "logs")
    fit(LibreCheckpoint(tmp_path / "run", keep_last=9), logger=logger)
    assert len(heard) == 3 and heard[-1] == 8
    assert "checkpoint/stall_seconds" in Path(logger.experiment.metrics_file_path).read_text()


def test_lightnings_own_files_still_work_and_hold_both_sets(tmp_path):
    stock = callbacks.ModelCheckpoint(tmp_path / "stock", filename="model", save_on_train_epoch_end=False)
    module = fit(LibreCheckpoint(tmp_path / "run", ema=0.9), stock)
    path = tmp_path / "stock" / "model.ckpt"
    assert_same(weights(Module.load_from_checkpoint(path)), module.validated[2])
    assert_same(load(path)["train_model"], weights(module))
    lightning = trainer(LibreCheckpoint())
    lightning.test(module, ckpt_path=path)
    lightning.save_checkpoint(tmp_path / "again.ckpt")
    assert_same(weights(Module.load_from_checkpoint(tmp_path / "again.ckpt")), module.validated[2])


def test_fast_dev_run_and_the_tuner_touch_no_run(tmp_path):
    run = tmp_path / "run"
    fit(LibreCheckpoint(run), fast_dev_run=True)
    module, lightning = Module(), trainer(LibreCheckpoint(run))
    Tuner(lightning).lr_find(module, num_training=20, early_stop_threshold=None, update_attr=False)
    Tuner(lightning).scale_batch_size(module, max_trials=1, steps_per_trial=1)
    assert not run.exists()
    lightning.fit(module)
    assert Run(run).last.epoch == 2


def test_a_finder_as_a_callback_is_not_taken_for_training(tmp_path):
    def train(epochs):
        finder = callbacks.LearningRateFinder(num_training_steps=15, early_stop_threshold=None)
        return fit(finder, LibreCheckpoint(tmp_path, keep_last=9, ema=0.9), max_epochs=epochs)

    train(2)
    assert [item.step for item in Run(tmp_path).checkpoints] == [4, 8]
    assert load(tmp_path)["ema_updates"] == 8


def test_the_other_package_is_told_what_to_import():
    import pytorch_lightning as pl

    class Old(pl.LightningModule):
        training_step = configure_optimizers = train_dataloader = lambda *_: None

    with pytest.raises(OptionError, match=r"import lightning\.pytorch as pl"):
        pl.Trainer(callbacks=[LibreCheckpoint()], logger=False).fit(Old())


def test_it_can_be_pickled_and_copied_during_a_fit(tmp_path):
    callback, copies = LibreCheckpoint(tmp_path), []
    fit(callbacks.LambdaCallback(on_train_end=lambda *_: copies.append(pickle.loads(pickle.dumps(callback)))), callback)
    assert copies[0].best_model_path == callback.best_model_path


@pytest.mark.parametrize("options", [{"ema": 1.5}, {"ema": {"decai": 0.9}}, {"save_top_k": 1}, {"publish": "yes"}])
def test_bad_arguments_fail_at_once(options):
    with pytest.raises(OptionError):
        LibreCheckpoint(**options)


class LogsLate(Module):
    def validation_step(self, batch):
        if not self.trainer.sanity_checking:
            self.validated.append(weights(self))

    def on_train_epoch_end(self):
        self.log("val_loss", abs(self.current_epoch - 1.0))


class SharesAName(Module):
    def training_step(self, batch):
        self.log("val_loss", -1.0 * self.global_step)
        return super().training_step(batch)


class ChangesWeights(Module):
    def on_train_epoch_end(self):
        self.net[4].reset_parameters()


class StepsByItself(Module):
    automatic_optimization = False

    def training_step(self, batch):
        optimizer = self.optimizers(use_pl_optimizer=False)
        optimizer.zero_grad()
        self.manual_backward(super().training_step(batch))
        optimizer.step()


@pytest.mark.parametrize(
    ("kind", "ema"), [(LogsLate, 0.9), (SharesAName, 0.9), (StepsByItself, 0.9), (ChangesWeights, None)]
)
def test_the_weights_that_were_scored_are_released(tmp_path, kind, ema):
    module = fit(LibreCheckpoint(tmp_path, ema=ema and {"decay": ema, "tau": 0}), module=kind())
    assert_same(load(tmp_path / "release")["model"], module.validated[1])
    assert load(tmp_path).get("ema_updates") == (12 if ema else None)


def test_a_metric_that_only_some_validations_log(tmp_path):
    class Sometimes(Module):
        def on_validation_epoch_end(self):
            if self.current_epoch % 3 == 0:
                self.log("val_map", 0.5 - 0.01 * self.current_epoch)

    fit(LibreCheckpoint(tmp_path, monitor="val_map", keep_best=2), module=Sometimes(), max_epochs=6)
    assert [item.step for item in Run(tmp_path).checkpoints if "val_map" in item.metrics] == [4, 16]


def test_the_best_of_one_run_starts_another(tmp_path):
    first = LibreCheckpoint(tmp_path / "first")
    fit(first)
    assert type(first.best_model_path) is str
    assert fit(LibreCheckpoint(tmp_path / "second"), ckpt_path=first.best_model_path).trained == [8, 9, 10, 11]


def test_without_a_metric_the_best_is_the_last(tmp_path):
    fit(LibreCheckpoint(tmp_path), limit_val_batches=0, max_epochs=2)
    assert fit(LibreCheckpoint(tmp_path), limit_val_batches=0, ckpt_path="best").trained == [8, 9, 10, 11]


@pytest.mark.parametrize("hook", ["on_train_end", "on_fit_end"])
def test_a_test_started_from_a_hook(tmp_path, hook):
    tester = callbacks.LambdaCallback(**{hook: lambda trainer, module: trainer.test(module, ckpt_path="best")})
    module = fit(tester, LibreCheckpoint(tmp_path))
    assert Run(tmp_path).ended == "finished"
    assert_same(load(tmp_path / "release")["model"], module.validated[-1])
    assert DataLoader.__iter__.__module__.startswith("torch")


def test_a_finished_run_leaves_the_module_as_it_did_the_first_time(tmp_path):
    first, again = (fit(callbacks.EMAWeightAveraging(decay=0.8), LibreCheckpoint(tmp_path)) for _ in range(2))
    assert not again.trained
    assert_same(weights(again), weights(first))


def test_load_module_takes_no_default_for_an_object(tmp_path):
    class Activated(Module):
        def __init__(self, activation=nn.LeakyReLU(), norm=nn.LayerNorm, sos_token="<sos>"):  # noqa: B008
            super().__init__()
            self.save_hyperparameters()

    fit(LibreCheckpoint(tmp_path), module=Activated(nn.LeakyReLU(0.5), sos_token="<s>"))
    with pytest.raises(OptionError, match="does not hold activation, since"):
        load_module(Activated, tmp_path)
    assert load_module(Activated, tmp_path, activation=nn.LeakyReLU(0.5)).hparams.sos_token == "<s>"
