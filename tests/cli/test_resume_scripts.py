"""Real scripts, killed with SIGKILL and continued by `ckptmgr resume` from another directory."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.cli import contents

import ckptmgr

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")

PLAIN = """
import os, sys, torch
from ckptmgr import CheckpointManager

for name in os.environ["RUNS"].split():
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with CheckpointManager(name, model=model, optimizer=optimizer, keep_last=9) as ckpt:
        for epoch in ckpt.epochs(4):
            print("trains", name, epoch, flush=True)
            if os.environ.get("KILL") == f"{name} {epoch}":
                ckpt.wait()
                os.kill(os.getpid(), 9)
            for _, batch in ckpt.batches([torch.ones(2)]):
                model(batch).backward()
                optimizer.step()
"""
MODULE = """
import os, time, lightning, torch, ckptmgr

class Module(lightning.LightningModule):
    def __init__(self, lr: float = 0.1):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch, index):
        print("trains", self.current_epoch, flush=True)
        if os.environ.get("KILL") == str(self.current_epoch):
            while not (last := self.trainer.checkpoint_callback.last_model_path) or "step-00000002" not in last:
                time.sleep(0.01)
            os.kill(os.getpid(), 9)
        return self.layer(batch).sum()

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(1, 2))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.hparams.lr)
"""
UNNAMED = """
lightning.Trainer(max_epochs=4, callbacks=[ckptmgr.LibreCheckpoint()], enable_progress_bar=False).fit(Module())
"""
HYDRA = """
import hydra

@hydra.main(version_base=None, config_path=".", config_name="config")
def main(config):
    callback = hydra.utils.instantiate(config.checkpoint)
    lightning.Trainer(max_epochs=config.epochs, callbacks=[callback], enable_progress_bar=False).fit(Module())

main()
"""
HYDRA_CONFIG = """
epochs: 1
checkpoint:
  _target_: ckptmgr.LibreCheckpoint
  directory: exp
  metadata: {licence: MIT}
  ema: {decay: 0.9, tau: 5}
  config: {lr: 0.1}
hydra:
  job: {chdir: true}
  run:
    dir: outputs/${now:%H%M%S%f}
"""
CLI = """
from lightning.pytorch.cli import LightningCLI

LightningCLI(Module)
"""
CLI_CONFIG = """
trainer:
  max_epochs: 4
  enable_progress_bar: false
  callbacks:
    - class_path: ckptmgr.LibreCheckpoint
      init_args: {keep_last: 3, every_minutes: null, ema: 0.9, metadata: {licence: MIT}}
"""


def python(*arguments, code=0, cwd=None, **variables):
    """What the command trained, and all that it printed."""
    command, environment = [sys.executable, *map(str, arguments)], {**os.environ, **variables}
    done = subprocess.run(command, cwd=cwd, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == code, done.stdout + done.stderr
    trained = [line.removeprefix("trains ") for line in done.stdout.splitlines() if line.startswith("trains ")]
    return trained, done.stdout + done.stderr


def resume(run, *arguments, **options):
    return python("-m", "ckptmgr", "resume", Path(run).absolute(), *arguments, cwd="/", **options)


def only_run():
    (starts,) = Path().rglob("starts")
    return starts.parent


def test_of_several_runs_only_the_one_named_is_redirected():
    Path("train.py").write_text(PLAIN)
    python("train.py", RUNS="a b c", KILL="b 2", code=-signal.SIGKILL)
    Path("b").rename("moved")
    trained, _ = resume("moved", RUNS="a b c")
    assert trained == ["b 2", "b 3", "c 0", "c 1", "c 2", "c 3"] and not Path("b").exists()
    assert [ckptmgr.Run(name).last.step for name in ("a", "moved", "c")] == [4, 4, 4]


def test_a_rollback_sets_aside_and_a_restart_keeps_the_new_work():
    Path("train.py").write_text(PLAIN)
    python("train.py", RUNS="a")
    assert resume("a", "--from", "1", RUNS="a", KILL="a 2", code=-signal.SIGKILL)[0] == ["a 1", "a 2"]
    assert resume("a", RUNS="a")[0] == ["a 2", "a 3"]
    assert [item.step for item in ckptmgr.Run("a").checkpoints if item.set_aside] == [2, 3, 4]


def test_a_secret_argument_is_never_recorded_and_must_be_given_again():
    Path("train.py").write_text(PLAIN)
    arguments = ["train.py", "--hf-token", "hunter2", "--max-tokens", "5"]
    python(*arguments, RUNS="a", KILL="a 3", PASSWORD="swordfish", code=-signal.SIGKILL)
    stored = b"".join([*contents("a").values(), *contents(os.environ["XDG_STATE_HOME"]).values()])
    assert b"--max-tokens" in stored and b"hunter2" not in stored and b"swordfish" not in stored
    assert "-- COMMAND" in resume("a", "--yes", code=1)[1]
    assert python("-m", "ckptmgr", "resume", "a", "--", sys.executable, *arguments, RUNS="a")[0] == ["a 3"]


def test_a_secret_argument_from_the_environment_is_put_back():
    Path("train.py").write_text("import sys\nprint(sys.argv[1:])" + PLAIN)
    arguments = ["train.py", "--login", "hunter2", "hub=https://me:hunter2@example.invalid"]
    python(*arguments, RUNS="a", KILL="a 3", ACME_TOKEN="hunter2", code=-signal.SIGKILL)
    assert not any(b"hunter2" in data for data in contents("a").values())
    assert "Set ACME_TOKEN again" in resume("a", code=1)[1]
    trained, said = resume("a", RUNS="a", ACME_TOKEN="renewed3")
    assert trained == ["a 3"] and said.count("renewed3") == 2
    assert "['--login', 'renewed3', 'hub=https://me:renewed3@example.invalid']" in said


def test_another_tools_file_is_continued_in_the_scripts_own_run():
    Path("train.py").write_text(PLAIN)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    Path("old/weights").mkdir(parents=True)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 2}, "old/weights/last.pt")
    before = contents("old")
    assert python("-m", "ckptmgr", "resume", "old", "--", sys.executable, "train.py", RUNS="a")[0] == ["a 3"]
    assert ckptmgr.Run("a").last.epoch == 3 and contents("old") == before


@pytest.mark.parametrize(
    ("script", "config", "arguments"),
    [(UNNAMED, "", []), (HYDRA, HYDRA_CONFIG, ["epochs=4"]), (CLI, CLI_CONFIG, ["fit", "--config", "config.yaml"])],
    ids=["unnamed directory", "Hydra", "LightningCLI"],
)
def test_a_lightning_script_that_would_choose_a_new_directory(script, config, arguments):
    Path("train.py").write_text(MODULE + script)
    Path("config.yaml").write_text(config)
    python("train.py", *arguments, KILL="2", code=-signal.SIGKILL)
    run = only_run()
    assert resume(run)[0] == ["2", "3"]
    assert only_run() == run and ckptmgr.Run(run).last.step == 4
    assert ckptmgr.load(run / "release").get("licence") == ("MIT" if config else None)


@pytest.mark.sweep
def test_a_torchrun_job_comes_back_as_one():
    setup = "import torch.distributed\ntorch.distributed.init_process_group('gloo')\n"
    Path("train.py").write_text(setup + PLAIN)
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    python(*torchrun, *rendezvous, "train.py", RUNS="a", KILL="a 2", code=1)
    assert resume("a", RUNS="a")[1].count("trains") == 4
    last = ckptmgr.Run("a").last
    assert (last.step, last.manifest.world_size) == (4, 2)
