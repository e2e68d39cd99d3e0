"""No secret reaches a run, a release, the log or the terminal, and the run still resumes."""

import json
import os
import sys
from pathlib import Path

import lightning
import pytest
import torch
from safetensors.torch import save_file
from support.cli import contents, train
from support.releases import METADATA, make_run, weights

from ckptmgr import LibreCheckpoint, load, load_module, publish
from ckptmgr.errors import OptionError
from ckptmgr.redact import SECRET
from ckptmgr.release.convert import convert

ORDINARY = {"pad_token": "[PAD]", "max_tokens": 5, "key": "image", "monitor_key": "val/acc", "data": "/data/coco"}


@pytest.fixture(autouse=True)
def launched_with_secrets(monkeypatch):
    monkeypatch.setenv("ACME_TOKEN", "hunter2-a")
    monkeypatch.delenv("TORCHELASTIC_RUN_ID", raising=False)
    monkeypatch.setattr(sys, "orig_argv", ["python", "train.py", "--login", "hunter2-a", "-p", "hunter2-b", "-n", "5"])


def leaks(*directories):
    files = {name: data for directory in directories for name, data in contents(directory).items()}
    assert files
    return [name for name, data in files.items() if b"hunter2" in data]


def test_through_the_manager(cli, caplog):
    config = {**ORDINARY, "login": "hunter2-a", "password": "hunter2-b"}
    metadata = {"licence": "MIT", "hub": {"token": "hunter2-c"}, "source": "https://hunter2-a@example.invalid/r"}
    train([0.1], config=config, metadata=metadata)
    run = train([0.2], config=config, metadata=metadata)
    release = publish(run, metadata={"api_key": "hunter2-d"})
    assert not leaks("run", os.environ["XDG_STATE_HOME"]) and "hunter2" not in caplog.text
    assert run.last.step == 20 and load(run)["config"] == {**ORDINARY, "login": SECRET, "password": SECRET}
    assert json.loads(Path(release, "metadata.json").read_text()) == {
        "licence": "MIT",
        "hub": {"token": SECRET},
        "source": f"https://{SECRET}@example.invalid/r",
        "api_key": SECRET,
    }
    recorded = ["train.py", "--login", "<omitted: secret $ACME_TOKEN>", "-p", SECRET, "-n", "5"]
    assert cli("show", "run", "--json").json["launch"]["command"][1:] == recorded


class Module(lightning.LightningModule):
    def __init__(self, login=None, password=None, **more):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch):
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.filterwarnings("ignore")
def test_through_the_callback(caplog):
    for epochs in (1, 2):
        callback = LibreCheckpoint("run", metadata={"hf_token": "hunter2-c"})
        trainer = lightning.Trainer(max_epochs=epochs, callbacks=[callback], logger=False, enable_progress_bar=False)
        trainer.fit(Module("hunter2-a", "hunter2-b", **ORDINARY), torch.utils.data.DataLoader(torch.ones(1, 2)))
    convert("run", "run/last.ckpt")
    assert not leaks("run") and "hunter2" not in caplog.text and load("run")["global_step"] == 2
    with pytest.raises(OptionError, match="login, password"):
        load_module(Module, "run")
    assert load_module(Module, "run", login="a", password="b").hparams == {"login": "a", "password": "b", **ORDINARY}


def test_secrets_that_a_source_already_holds_are_not_released():
    labels = {**METADATA, "names": ["password", "token: gold"]}
    release = publish(make_run("run", {"model": weights(0), "metadata": {**labels, "hf_token": "hunter2-c"}}))
    assert load(release)["names"] == {0: "password", 1: "token: gold"}
    os.mkdir("hub")
    save_file(weights(0), "hub/model.safetensors")
    Path("hub/config.json").write_text(json.dumps({"hidden_size": 16, "use_auth_token": "hunter2-c"}))
    assert not leaks(publish("hub", "again"), "run/release")
    assert json.loads(Path("again/config.json").read_text()) == {"hidden_size": 16}


def test_a_source_that_was_recorded_before_its_secret_was_known(monkeypatch):
    torch.save(torch.nn.Linear(4, 8).state_dict(), "open-sesame.pt")
    train([0.1], init_from="open-sesame.pt")
    monkeypatch.setenv("ACME_TOKEN", "open-sesame")
    assert train([0.2], init_from="open-sesame.pt").last.step == 20
