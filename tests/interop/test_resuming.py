"""Every kind of foreign source, into the manager and into the callback."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
from safetensors.torch import save_file
from support.foreign import (
    EARLY,
    LAST,
    MAP,
    SCHEMA,
    adam,
    batches,
    early_dict,
    fingerprint,
    network,
    same,
    save,
    train_step,
    trained,
    training_dict,
    warnings_in,
)
from support.foreign_lightning import Module, fit
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

from ckptmgr import EMA, CheckpointManager, LibreCheckpoint, Run, load, load_module, publish
from ckptmgr.errors import MismatchError, NotFoundError
from ckptmgr.release.convert import convert

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(many workers|LeafSpec|distributed is disabled|following callbacks|is not empty)"
)


def libreyolo_run():
    save(training_dict(0), "old/weights/best.pt")
    save(training_dict(1, best_epoch=1), "old/weights/last.pt")
    return "old"


def early_libreyolo_file():
    return save(early_dict(1, 0.1, 1) | {"model": trained(2)[0].state_dict()}, "old/last.pt")


def script_file():
    model, optimizer = trained(2)
    wrapped = nn.DataParallel(model).state_dict()
    return save({"epoch": 1, "model_state_dict": wrapped, "optimizer_state_dict": optimizer.state_dict()}, "old/a.pth")


def dcp_directory():
    dcp.save(
        {**dict(zip(("model", "optim"), get_state_dict(*trained(2)), strict=True)), "epoch": 1}, checkpoint_id="old"
    )
    return "old"


def lightning_run():
    fit(Module(schedule=False), 2, ModelCheckpoint("old/checkpoints"))
    return "old"


def converted_file():
    return convert(save(training_dict(1), "first.pt"), "old/a.pt")


def converted_run():
    return convert(save(training_dict(1), "first.pt"), "old")


TRAINING_STATES = [
    libreyolo_run,
    early_libreyolo_file,
    script_file,
    dcp_directory,
    lightning_run,
    converted_file,
    converted_run,
]


def managed(model, epochs, scores=(), **options):
    optimizer, seen = adam(model), []
    with CheckpointManager("run", model=model, optimizer=optimizer, **options) as manager:
        for epoch in manager.epochs(epochs):
            seen.append(epoch)
            for _, batch in manager.batches(batches()):
                train_step(model, optimizer, batch)
            if scores:
                manager.report(scores[epoch])
    return seen


@pytest.mark.parametrize("write", TRAINING_STATES)
def test_the_manager_goes_on_as_if_it_had_trained_from_the_start(write):
    def fresh():
        return Module(1) if write is lightning_run else network(1)

    source, model = write(), fresh()
    before = fingerprint("old")
    assert managed(model, 3, resume=source, keep_last=1) == [2]
    assert fingerprint("old") == before
    shutil.rmtree("old")
    assert managed(model := fresh(), 4, resume=source) == [3]
    assert same(getattr(model, "net", model).state_dict(), trained(4)[0].state_dict())
    assert Run("run").last.step == 12


@pytest.mark.parametrize("write", TRAINING_STATES)
def test_the_callback_goes_on_as_if_it_had_trained_from_the_start(write):
    source = write()
    before = fingerprint("old")
    options = {"resume": source, "network": "net", "publish": False, "monitor": "score", "mode": "min"}
    fit(Module(1, schedule=False), 3, LibreCheckpoint("run", keep_last=1, **options))
    assert fingerprint("old") == before
    shutil.rmtree("old")
    trainer = fit(module := Module(2, schedule=False), 4, LibreCheckpoint("run", **options))
    assert same(module.net.state_dict(), trained(4)[0].state_dict())
    assert (trainer.global_step, trainer.current_epoch) == (12, 4)


def stem():
    """A model with just the tensors that a cut-down file has kept, and an optimizer in LibreYOLO's three groups."""
    model = owner = nn.Module()
    for level in ("backbone", "backbone", "stem", "conv"):
        owner.add_module(level, owner := nn.Module())
    owner.conv, owner.bn = nn.Conv2d(12, 16, 3, bias=False), nn.BatchNorm2d(16)
    groups = [{"params": [parameter]} for parameter in (owner.bn.weight, owner.conv.weight, owner.bn.bias)]
    return model, torch.optim.SGD(groups, lr=1, momentum=0.1)


@pytest.mark.parametrize("path", [LAST, EARLY])
def test_a_real_file_restores_everything_that_it_has(path):
    real = torch.load(path)
    for group in real["optimizer"]["param_groups"]:
        group["params"] = group["params"][:1]
    real["scaler"] = torch.amp.GradScaler("cpu", init_scale=8.0).state_dict()
    (model, optimizer), scaler = stem(), torch.amp.GradScaler("cpu")
    ema = EMA(model)
    with CheckpointManager(
        "run", model=model, optimizer=optimizer, scaler=scaler, ema=ema, resume=save(real, "a.pt")
    ) as manager:
        assert manager.restore().epoch == real["epoch"]
        assert path == EARLY or torch.equal(torch.get_rng_state(), real["rng_state"]["torch"])
    assert same(model.state_dict(), real.get("train_model", real["model"]))
    assert same(list(optimizer.state.values()), list(real["optimizer"]["state"].values()))
    assert (optimizer.param_groups[1]["weight_decay"], scaler.get_scale()) == (0.0005, 8.0)
    assert manager.step == ema.updates == real["ema_updates"]
    with ema.applied():
        assert all(torch.equal(value, real["model"][name]) for name, value in model.named_parameters())


@pytest.mark.parametrize(("score", "step"), [(0.39, 3), (0.41, 9)])
def test_the_inherited_best_is_released_until_it_is_beaten(score, step):
    managed(network(1), 4, [None, None, {MAP: score}, {MAP: 0.1}], resume=libreyolo_run(), keep_last=1)
    assert Run("run").best.step == step
    expected = training_dict(0)["model"] if step == 3 else trained(3)[0].state_dict()
    assert same(load(publish("run"))["model"], expected)


def test_a_best_that_is_gone_is_not_replaced_by_a_worse_one():
    Path(libreyolo_run(), "weights/best.pt").unlink()
    managed(network(1), 3, [None, None, {MAP: 0.39}], resume="old")
    with pytest.raises(NotFoundError, match=r"0\.4"):
        publish("run")


def test_another_metric_starts_its_own_best(caplog):
    managed(network(1), 3, [None, None, {"acc": 0.1}], resume=libreyolo_run(), monitor="acc")
    assert Run("run").best.metrics == {"acc": 0.1}
    assert any("not inherited" in warning for warning in warnings_in(caplog))


def test_a_negated_loss_is_beaten_by_a_lower_loss():
    source = save(training_dict(1, best_metric_key="loss/val", best_metric_value=-2.5), "last.pt")
    managed(network(1), 4, [None, None, {"loss/val": 2.0}, {"loss/val": 3.0}], resume=source, monitor="loss/val")
    assert Run("run").best.metrics == {"loss/val": 2.0}


def test_an_optimizer_in_another_order_is_refused():
    model = network(1)
    optimizer = torch.optim.Adam(list(model.parameters())[::-1])
    manager = CheckpointManager("run", model=model, optimizer=optimizer, resume=libreyolo_run())
    with manager, pytest.raises(MismatchError, match="optimizer"):
        manager.restore()
    assert Run("run").checkpoints == []


def lean_file():
    return save({"model": network().state_dict(), **SCHEMA}, "a.pt")


def bare_file():
    return save(network().state_dict(), "a.pt")


def safetensors_file():
    save_file(network().state_dict(), "a.safetensors")
    return "a.safetensors"


def sharded_release():
    return publish(bare_file(), "hub", max_shard_size=100)


@pytest.mark.parametrize("write", [lean_file, bare_file, safetensors_file, sharded_release])
def test_weights_alone_start_a_run_and_do_not_resume_one(write):
    source = write()
    with pytest.raises(MismatchError, match="init_from"):
        managed(network(1), 1, resume=source)
    assert managed(model := network(1), 1, init_from=source) == [0]
    assert same(model.state_dict(), trained(1)[0].state_dict())


@pytest.mark.parametrize("write", [lean_file, bare_file, safetensors_file, sharded_release])
def test_weights_alone_start_a_fit_and_do_not_resume_one(write):
    source = write()
    with pytest.raises(MismatchError, match="init_from"):
        fit(Module(1), 1, LibreCheckpoint("run", resume=source, network="net"))
    fit(module := Module(1), 1, LibreCheckpoint("run", init_from=source, network="net"))
    assert same(module.net.state_dict(), trained(1)[0].state_dict())


def test_a_run_starts_from_tied_weights_that_are_stored_once():
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    model[1].weight = model[0].weight
    save_file({"0.weight": torch.eye(4)}, "a.safetensors")
    managed(model, 0, init_from="a.safetensors")
    assert torch.equal(model[1].weight, torch.eye(4))


@pytest.mark.parametrize("route", ["resume", "ckpt_path"])
def test_a_ckpt_goes_on_with_its_scheduler_its_average_and_its_best(route):
    fit(whole := Module(), 5, EMAWeightAveraging(decay=0.5))
    stock = ModelCheckpoint("old", monitor="score", mode="min", save_top_k=-1)
    fit(Module(), 3, EMAWeightAveraging(decay=0.5), stock)
    last = "old/epoch=2-step=9.ckpt"
    ours = LibreCheckpoint("run", monitor="score", mode="min", **({"resume": last} if route == "resume" else {}))
    fit(resumed := Module(1), 5, EMAWeightAveraging(decay=0.5), ours, ckpt_path=last if route == "ckpt_path" else None)
    assert same(resumed.state_dict(), whole.state_dict())
    assert same(load("run/release")["model"], torch.load(stock.best_model_path)["state_dict"])


def test_an_average_passes_from_weight_averaging_to_our_own_and_from_libreyolo_to_it():
    fit(Module(), 2, EMAWeightAveraging(decay=0.5), ModelCheckpoint(".", filename="a"))
    fit(Module(1), 3, LibreCheckpoint("run", resume="a.ckpt", ema={"decay": 0.5, "tau": 0}))
    fit(Module(1), 3, EMAWeightAveraging(decay=0.5), ModelCheckpoint(".", filename="b"), ckpt_path="a.ckpt")
    ours, theirs = load("run"), load("b.ckpt")
    assert same(ours["train_model"], theirs["train_model"]) and ours["ema_updates"] == theirs["ema_updates"] == 9
    torch.testing.assert_close(ours["ema"]["net.0.weight"], theirs["ema"]["net.0.weight"])

    values = training_dict(1)
    callback = LibreCheckpoint("other", resume=save(values, "last.pt"), network="net", publish=False)
    fit(module := Module(1, schedule=False), 3, EMAWeightAveraging(decay=1.0), callback)
    assert torch.equal(module.net[0].weight, values["ema"]["0.weight"])


def test_foreign_files_are_evaluated_with_their_scored_weights():
    values = training_dict(1)
    assert same(load_module(Module, save(values, "last.pt")).net.state_dict(), values["model"])
    trainer = fit(module := Module(1), 1, LibreCheckpoint("run"))
    trainer.validate(module, ckpt_path="last.pt", verbose=False)
    assert same(module.net.state_dict(), values["model"])


@pytest.mark.parametrize("ema", [None, 0.5])
def test_stock_lightning_goes_on_from_our_checkpoint(ema, recwarn):
    fit(whole := Module(), 4)
    fit(first := Module(note="kept"), 2, LibreCheckpoint("run", ema=ema, publish=False))
    convert("run", "a.ckpt")
    assert Module.load_from_checkpoint("a.ckpt").hparams == first.hparams
    trainer = fit(resumed := Module(1), 4, ckpt_path="a.ckpt")
    assert trainer.global_step == 12 and same(resumed.state_dict(), whole.state_dict())
    assert not [warning for warning in recwarn if "callbacks" in str(warning.message)]
    assert same(load("a.ckpt")["model"], load("run")["model"])


def test_the_managers_checkpoint_goes_on_from_a_libreyolo_file():
    managed(network(), 2, [{"val_loss": 1.0}, {"val_loss": 2.0}], metadata=SCHEMA, config={"data": Path("x")})
    converted = torch.load(convert("run", "a.pt"))
    assert (converted["config"], converted["best_metric_value"], converted["best_epoch"]) == ({"data": "x"}, -1.0, 1)
    shutil.rmtree("run")
    managed(model := network(1), 3, [None, None, {"val_loss": 0.5}], resume="a.pt")
    assert same(model.state_dict(), trained(3)[0].state_dict())
    assert Run("run").best.step == 9


SCRIPT = """
from ckptmgr import CheckpointManager
from support.foreign import adam, batches, network, train_step

model = network(1)
with CheckpointManager("run", model=model, optimizer=(optimizer := adam(model))) as manager:
    for _ in manager.epochs(3):
        for _, batch in manager.batches(batches()):
            train_step(model, optimizer, batch)
"""


def test_the_resume_command_takes_a_libreyolo_run():
    Path("train.py").write_text(SCRIPT)
    before = fingerprint(libreyolo_run())
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1])}
    command = [sys.executable, "-m", "ckptmgr", "resume", "old/", "--", sys.executable, "train.py"]
    subprocess.run(command, env=environment, check=True)
    assert same(load("run")["model"], trained(3)[0].state_dict())
    assert (Run("run").best.step, fingerprint("old")) == (3, before)
