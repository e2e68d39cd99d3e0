"""Train, be killed, resume, publish and score, each in a process of its own."""

import shlex
import subprocess
import sys
import time
from pathlib import Path

from ckptmgr import Run

HERE = Path(__file__).parent


def start(*words):
    print(f"\n$ {shlex.join(map(str, words))}", flush=True)
    return subprocess.Popen([sys.executable, *(["-m", *words] if words[0] == "ckptmgr" else words[1:])])


def run(*words):
    if start(*words).wait():
        sys.exit(f"{words[1]} failed.")


directory = sys.argv[1] if len(sys.argv) > 1 else time.strftime("runs/demo-%Y%m%d-%H%M%S")
training = start("python", HERE / "digits_lightning.py", directory)
while not ((last := Run(directory).last) and last.epoch >= 3):
    if training.poll() is not None:
        sys.exit("The training ended before it could be killed.")
    time.sleep(0.01)
training.kill()
training.wait()
print(f"\nKilled with SIGKILL. The newest checkpoint is at step {Run(directory).last.step}.")

run("ckptmgr", "resume", directory)
run("ckptmgr", "ls", directory)
run("ckptmgr", "publish", directory, f"{directory}/fp16", "--dtype", "float16")
run("python", HERE / "digits_score.py", f"{directory}/fp16")
