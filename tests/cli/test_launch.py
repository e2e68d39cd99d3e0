"""The command that is recorded is the user's, whatever started the trainer's process."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="fork")

SCRIPT = """
import concurrent.futures, json, multiprocessing, os, sys

def report(*_):
    from ckptmgr.run.launch import current_launch
    launch = current_launch(0, None)
    print(json.dumps([launch.command, launch.directory]), flush=True)

def start(ways):
    if not ways:
        return report()
    kind, _, method = ways[0].rpartition(":")
    context = multiprocessing.get_context(method)
    if kind == "pool":
        with context.Pool(1) as pool:
            pool.map(start, [ways[1:]])
    elif kind == "executor":
        with concurrent.futures.ProcessPoolExecutor(1, context) as executor:
            executor.submit(start, ways[1:]).result()
    elif kind == "joblib":
        import joblib
        joblib.Parallel(2)([joblib.delayed(report)()])
    elif kind == "torch":
        import torch.multiprocessing
        torch.multiprocessing.spawn(report)
    else:
        (process := context.Process(target=start, args=(ways[1:],))).start()
        process.join()

if __name__ == "__main__":
    ways = sys.argv.pop().split()
    if not ways[0].startswith("joblib"):
        os.chdir("/")
    start(ways)
"""
SWEEP = """
import multiprocessing, os, torch, ckptmgr

def train(name):
    with ckptmgr.CheckpointManager(name, model=torch.nn.Linear(1, 1)) as ckpt:
        ckpt.restore()
        ckpt.save(step=ckpt.step + 1)

if __name__ == "__main__":
    for name in os.environ["TRIALS"].split():
        (process := multiprocessing.Process(target=train, args=(name,))).start()
        process.join()
"""


def recorded(*arguments, **options):
    Path("train.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0 and done.stdout, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    "ways",
    [
        *("fork", "forkserver", "spawn", "pool:forkserver", "executor:forkserver", "torch:spawn", "joblib:spawn"),
        *("spawn spawn", "forkserver forkserver", "spawn fork", "fork forkserver", "forkserver spawn pool:fork"),
    ],
)
def test_a_trainer_that_multiprocessing_started(ways):
    arguments = ["-u", "./train.py", "--lr", "0.1", ways]
    assert recorded(*arguments) == [[sys.executable, *arguments], os.getcwd()]


def test_a_module():
    assert recorded("-m", "train", "forkserver") == [[sys.executable, "-m", "train", "forkserver"], os.getcwd()]


def test_a_script_from_standard_input_has_no_command():
    assert recorded("-", "fork", input=SCRIPT)[0] == []


@pytest.mark.parametrize("options", [[], ["--start-method=forkserver", "--run-path"]], ids=["script", "in process"])
def test_under_torchrun(options):
    torchrun = ["-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    arguments = [*torchrun, "--local-addr=127.0.0.1", *options, "train.py", "fork" if options else "forkserver"]
    assert recorded(*arguments) == [[sys.executable, *arguments], os.getcwd()]


def test_of_a_sweep_only_the_trial_that_is_resumed_is_redirected(cli, monkeypatch):
    Path("train.py").write_text(SWEEP)
    monkeypatch.setenv("TRIALS", "a-monday")
    subprocess.run([sys.executable, "train.py"], check=True)
    monkeypatch.setenv("TRIALS", "a-tuesday b")
    subprocess.run([sys.executable, "-m", "ckptmgr", "resume", os.path.abspath("a-monday")], cwd="/", check=True)
    found = [[entry["step"] for entry in cli("ls", run, "--json").json] for run in ("a-monday", "b")]
    assert found == [[1, 2], [1]] and not os.path.exists("a-tuesday")
