"""Whole jobs, started as users start them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.exactness import assert_same, outcome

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
