"""Time every command as a user runs it, start-up included: on a tiny run, a large one, and 1,000 checkpoints.

    python benchmarks/commands.py [--gigabytes 4] [--rounds 3] [--directory DIR]

The runs hold two checkpoints of weights, EMA and AdamW's moments. The large one needs about seven times its
checkpoint's size on disk.
"""

import argparse
import logging
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from ckptmgr import EMA, CheckpointManager

COMMANDS = [
    "resume {run} --dry-run",
    "ls {run}",
    "show {run} --tensors",
    "verify {run} --which last",
    "diff {run}",
    "publish {run} {out}",
    "publish {run} {out}/model.pt --dtype bfloat16",
    "average {run} {out} --last 2",
    "convert {run} {out}/last.ckpt",
    "copy {run} {out} --which last",
    "prune {run} --keep-last 1 --dry-run",
    "plot {run} -o {out}/plot.png",
]
FOR_MANY = ["ls {run}", "ls {run} --json", "prune {run} --keep-last 1 --dry-run", "plot {run} -o {out}/plot.png"]


def make_run(directory: Path, layers: int, width: int, checkpoints: int) -> None:
    """The first checkpoint is the best."""
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(layers)))
    optimizer, ema = torch.optim.AdamW(model.parameters()), EMA(model)
    options = {"monitor": "val/loss", "keep_last": checkpoints}
    with CheckpointManager(directory, model=model, optimizer=optimizer, ema=ema, **options) as ckpt:
        ckpt.restore()
        for step in range(1, checkpoints + 1):
            model(torch.randn(1, width)).sum().backward()
            optimizer.step()
            ema.update()
            ckpt.save(step=step, metrics={"val/loss": 1 + step / checkpoints})


def seconds(command: str, run: Path, rounds: int) -> float:
    """The median."""
    out, times = run.with_name("out"), []
    arguments = [word.format(run=run, out=out) for word in command.split()]
    for _ in range(rounds):
        out.mkdir()
        started = time.perf_counter()
        done = subprocess.run([sys.executable, "-m", "ckptmgr", *arguments], capture_output=True, text=True)
        times.append(time.perf_counter() - started)
        if done.returncode:
            sys.exit(f"{command} failed: {done.stderr}")
        shutil.rmtree(out)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gigabytes", type=float, default=4, help="the size of a large checkpoint")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--directory", default=".", help="on the disk to measure")
    options = parser.parse_args()
    logging.getLogger("ckptmgr").setLevel(logging.WARNING)

    with tempfile.TemporaryDirectory(dir=options.directory, prefix="bench-") as scratch:
        os.environ["XDG_STATE_HOME"] = scratch
        tiny, large, many = (Path(scratch, name).absolute() for name in ("tiny", "large", "many"))
        make_run(tiny, layers=2, width=16, checkpoints=2)
        make_run(large, layers=max(1, round(options.gigabytes * 1e9 / (16 * 1024**2))), width=1024, checkpoints=2)
        make_run(many, layers=2, width=16, checkpoints=1000)

        print(f"| Command | Tiny | {options.gigabytes:g} GB | 1,000 checkpoints |\n|---|---|---|---|")
        for command in dict.fromkeys(COMMANDS + FOR_MANY):
            runs = [tiny, large, many if command in FOR_MANY else None]
            cells = [f"{seconds(command, run, options.rounds):.2f} s" if run else "" for run in runs]
            print(f"| `{command.format(run='RUN', out='OUT')}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
