"""A script that never closes its manager has its work saved, or exits with an error."""

import subprocess
import sys
from pathlib import Path

import pytest
from support.tiny import Tiny

from ckptmgr import Run, load

START = """
import gc, resource, sys, torch, tqdm, ckptmgr

def main():
    model = torch.nn.Linear(1000, 1000)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    ckpt = ckptmgr.CheckpointManager("run", model=model, optimizer=optimizer)
    step = lambda: (model(torch.ones(1000)).sum().backward(), optimizer.step())
    fill_the_disk = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
{}
log = open("log", "w")
log.write("buffered")
main()
gc.collect()
"""
LOOP = """
    for epoch in {}:
        for i, _ in ckpt.batches(range(2)):
            step()
            if (epoch, i) == (1, 0):
                {}
        if epoch == 1:
            {}
"""
EPOCHS, REPORT = "ckpt.epochs(9)", "ckpt.report({'val_loss': 1}); "
SCRIPTS = {
    "break": (LOOP.format(EPOCHS, "pass", "break"), 0, 4),
    "return under tqdm": (LOOP.format(f"tqdm.tqdm({EPOCHS})", "return", "pass"), 0, 3),
    "break from a named loop": (LOOP.format(f"(epochs := {EPOCHS})", "pass", REPORT + "break"), 0, 4),
    "exit after a score": (LOOP.format(EPOCHS, "pass", REPORT + "sys.exit()"), 0, 4),
    "exit within a batch": (LOOP.format(EPOCHS, "sys.exit()", "pass"), 1, 2),
    "an exception": (LOOP.format(EPOCHS, "pass", REPORT + "1 / 0"), 1, 2),
    "an exception after a break": (LOOP.format(EPOCHS, "pass", "break") + "    1 / 0", 1, 4),
    "break on a full disk": (LOOP.format(EPOCHS, "pass", "ckpt.wait(); fill_the_disk(); break"), 1, 2),
    "a loop that drives itself": ("    for _ in range(3): step(); ckpt.maybe_save()", 0, 3),
    "a run that was deleted": ("    step(); ckpt.maybe_save(); import shutil; shutil.rmtree('run')", 0, None),
    "a last save that fails": ("    ckpt.save(step=1); ckpt.wait(); fill_the_disk(); ckpt.save(step=2)", 1, 1),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_without_close(name):
    body, code, step = SCRIPTS[name]
    result = subprocess.run([sys.executable, "-c", START.format(body)], capture_output=True, text=True)
    assert (result.returncode, (last := Run("run").last) and last.step) == (code, step), result.stderr
    assert Path("log").read_text() == "buffered"


def test_the_next_trial_saves_what_a_break_has_left(run, tmp_path):
    def trial(run):
        tiny = Tiny()
        for _ in tiny.manager(run).epochs(9):
            tiny.step()
            break

    trial(run)
    Tiny().manager(tmp_path / "next").close()
    assert load(run)["global_step"] == 1
