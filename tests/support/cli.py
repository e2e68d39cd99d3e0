"""Running commands in this process, and small real runs for them to work on."""

import json
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import ckptmgr
from ckptmgr.cli import main


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)


def invoke(capsys, *arguments, code=0):
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    outcome = Outcome(stop.value.code, *capsys.readouterr())
    assert outcome.code == code, outcome
    return outcome


def manager(directory="run", width=8, **options):
    model = torch.nn.Linear(4, width)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    options = {"monitor": "val/acc", "keep_last": 10, **options}
    return ckptmgr.CheckpointManager(directory, model=model, optimizer=optimizer, **options), model


def save(ckpt, model, step, score):
    """Every weight equals the step, so that a test can tell which checkpoint it is looking at."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.fill_(step)
    ckpt.save(step=step, metrics={} if score is None else {"val/acc": score})
    ckpt.wait()


def train(scores, directory="run", **options):
    """One checkpoint for each score, ten steps apart, from wherever the run stands."""
    ckpt, model = manager(directory, **options)
    with ckpt:
        ckpt.restore()
        first = ckpt.step
        for position, score in enumerate(scores, 1):
            save(ckpt, model, first + 10 * position, score)
    return ckptmgr.Run(directory)


def steps(location):
    return [checkpoint.step for checkpoint in ckptmgr.Run(location).checkpoints]


def at(location, step):
    return Path(next(item.path for item in ckptmgr.Run(location).checkpoints if item.step == step))


def shard(checkpoint):
    return min(Path(checkpoint).glob("model*.safetensors"))


def flip(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.unlink()  # it may be linked into another checkpoint
    path.write_bytes(data)


def contents(directory):
    files = (path for path in Path(directory).rglob("*") if path.is_file() and path.name != ".lock")
    return {str(path.relative_to(directory)): path.read_bytes() for path in files}
