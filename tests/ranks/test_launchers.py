"""Whole jobs, started as users start them."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
from support.exactness import assert_same, outcome
from support.faults import until

from ckptmgr import Run, load

pytestmark = [pytest.mark.sweep, pytest.mark.skipif(sys.platform != "linux", reason="POSIX signals")]
EXAMPLE = Path(__file__).parents[2] / "examples" / "fsdp2.py"

# The example, in which rank 1 is killed in the third epoch if it is the first to find the file `kill`.
KILLING = f"""
import os, random, runpy, sys, time, ckptmgr, numpy

def update(ema, update=ckptmgr.EMA.update):
    update(ema)
    if ema.updates == 30 and os.environ["RANK"] == "1" and os.path.exists("kill"):
        os.remove("kill")
        while not any(checkpoint.step == 24 for checkpoint in ckptmgr.Run(sys.argv[1]).checkpoints):
            time.sleep(0.01)
        os.kill(os.getpid(), 9)

ckptmgr.EMA.update = update
random.seed(0), numpy.random.seed(0)
runpy.run_path({str(EXAMPLE)!r})
"""
LIGHTNING = """
import os, sys, lightning, torch, ckptmgr

class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch, index):
        if (self.global_step, self.global_rank) == (5, 1) and os.path.exists("kill"):
            os.remove("kill")
            os.kill(os.getpid(), int(os.environ["SIGNAL"]))
        return torch.nn.functional.dropout(self.layer(batch)).sum()

    def validation_step(self, batch, index):
        self.log("val_loss", abs(self.current_epoch - 1.0))

    def test_step(self, batch, index):
        self.log("bias", self.layer.bias.sum())

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.arange(8.0).view(4, 2), shuffle=True)

    val_dataloader = test_dataloader = train_dataloader

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)

if __name__ == "__main__":
    lightning.seed_everything(0)
    callback, module = ckptmgr.LibreCheckpoint(ema=0.9), Module()
    quiet = dict(accelerator="cpu", logger=False, enable_progress_bar=False, enable_model_summary=False)
    trainer = lightning.Trainer(devices=2, strategy=sys.argv[1], max_epochs=4, callbacks=callback, **quiet)
    trainer.fit(module)
    best = ckptmgr.Run(callback.directory).best
    assert (best.step, best.path, 0) == (4, callback.best_model_path, callback.best_model_score)
    assert module.layer.bias == ckptmgr.load(callback.directory)["train_model"]["layer.bias"]
    for which in ("best", "last"):
        (result,) = trainer.test(Module(), ckpt_path=which, verbose=False)
        assert result["bias"] == ckptmgr.load(callback.directory, which)["ema"]["layer.bias"]
"""


def python(*arguments, succeeds=True, **variables):
    environment = os.environ | {"MASTER_ADDR": "127.0.0.1", "CUDA_VISIBLE_DEVICES": ""} | variables
    environment["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # or torch's own group would find dead addresses
    result = subprocess.run([sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True)
    assert (result.returncode == 0) == succeeds, result.stderr
    return result.stderr


def torchrun(size, *arguments, **options):
    loopback = ["--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    return python("-m", "torch.distributed.run", f"--nproc-per-node={size}", *loopback, *arguments, **options)


def only_run():
    (run,) = Path("checkpoints").iterdir()
    return run


def test_the_example_recovers_by_itself_by_command_and_on_other_ranks():
    Path("train.py").write_text(KILLING)
    torchrun(2, "train.py", "whole")
    assert Run("whole").best.metrics["val/loss"] < 1 and load("whole/release")["model"]["head.weight"].shape == (32, 64)

    Path("kill").touch()
    assert "from step 24" in torchrun(2, "--max-restarts=1", "train.py", "restarted")
    assert_same(outcome("restarted"), outcome("whole"))

    Path("kill").touch()
    torchrun(2, "train.py", "resumed", succeeds=False)
    assert "from step 24" in python("-m", "ckptmgr", "resume", "resumed")
    assert_same(outcome("resumed"), outcome("whole"))

    assert "the world size went from 2 to 3" in torchrun(3, EXAMPLE, "restarted")


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_lightning_starts_the_ranks_of_an_unnamed_run(strategy):
    Path("train.py").write_text(LIGHTNING)
    Path("kill").touch()
    python("train.py", strategy, SIGNAL="15", succeeds=False)
    run = only_run()
    assert (Run(run).last.manifest.reason, Run(run).last.manifest.world_size) == ("signal", 2)
    assert "Resuming" in python("-m", "ckptmgr", "resume", run)
    assert only_run() == run and Run(run).last.step == 8 and (run / "release").is_dir()


def test_torchrun_restarts_an_unnamed_lightning_run():
    Path("train.py").write_text(LIGHTNING)
    Path("kill").touch()
    assert "Resuming" in torchrun(2, "--max-restarts=1", "train.py", "ddp", SIGNAL="9")
    assert Run(only_run()).last.step == 8


# A stop signal comes in the last batch of the second epoch, whose validation would outlast any notice.
SLOW_VALIDATION = """
import os, sys, time, lightning, torch, ckptmgr

class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.steps = torch.nn.Linear(2, 1), 0

    def forward(self, batch):
        self.steps += 1
        while self.steps == 4 and os.path.exists("slow") and not os.path.exists("signalled"):
            open(f"waiting-{os.environ['RANK']}", "w").close()
            time.sleep(0.05)
        return torch.nn.functional.dropout(self.layer(batch)).sum()

    def score(self):
        time.sleep(1000 if self.steps == 4 and os.path.exists("slow") else 0)
        return self.layer.bias.item()

    def training_step(self, batch):
        return self(batch)

    def validation_step(self, batch):
        self.log("val_loss", self.score())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)

lightning.seed_everything(0)
module, batches = Module(), list(torch.arange(4.0).view(2, 2))
if sys.argv[1] == "callback":
    quiet = dict(accelerator="cpu", logger=False, enable_progress_bar=False, num_sanity_val_steps=0)
    trainer = lightning.Trainer(devices=2, max_epochs=3, callbacks=ckptmgr.LibreCheckpoint(sys.argv[2]), **quiet)
    loader = torch.utils.data.DataLoader(batches * 2)
    trainer.fit(module, loader, loader)
else:
    torch.distributed.init_process_group("gloo")
    model, optimizer = torch.nn.parallel.DistributedDataParallel(module), module.configure_optimizers()
    with ckptmgr.CheckpointManager(sys.argv[2], model=model, optimizer=optimizer) as ckpt:
        for epoch in ckpt.epochs(3):
            for _, batch in ckpt.batches(batches):
                optimizer.zero_grad()
                model(batch).backward()
                optimizer.step()
            ckpt.report({"val_loss": module.score()})
"""


@pytest.mark.parametrize("api", ["manager", "callback"])
def test_the_manuals_recipe_for_torchrun_under_slurm(api, monkeypatch):
    manual = (EXAMPLE.parents[1] / "docs/how-to/slurm.md").read_text(encoding="utf-8")
    flags = [*re.findall(r"--signals-to-handle=\S+", manual), "--shutdown-timeout=10"]
    assert len(flags) == 2 and "--shutdown-timeout=" in manual
    Path("train.py").write_text(SLOW_VALIDATION)
    Path("scontrol").write_text('#!/bin/sh\necho "$@" run/step-*/manifest.json >> calls\n')
    Path("scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}")
    for name, value in {"JOB_ID": "77", "STEP_ID": "0", "JOB_NAME": "train"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)

    def warn():
        """As SLURM does, the step's first process alone."""
        until(lambda: len(list(Path().glob("waiting-*"))) == 2)
        (agent,) = [child for child in psutil.Process().children() if "torch.distributed.run" in child.cmdline()]
        agent.send_signal(signal.SIGUSR1)
        time.sleep(1)
        Path("signalled").touch()

    Path("slow").touch()
    threading.Thread(target=warn, daemon=True).start()
    log = torchrun(2, *flags, "train.py", api, "run", succeeds=False)
    assert "Give torchrun" not in log and "Give it a --shutdown-timeout" not in log
    assert (Run("run").last.step, Run("run").last.manifest.reason) == (4, "signal")
    (call,) = Path("calls").read_text().splitlines()
    assert call.startswith("requeue 77 ") and "step-00000004" in call

    Path("slow").unlink()
    assert "from step 4" in torchrun(2, *flags, "train.py", api, "run")
    torchrun(2, "train.py", api, "whole")
    assert_same(outcome("run"), outcome("whole"))
