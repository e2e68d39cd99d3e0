"""docs/reference/format.md is enough to write a reader, and what format 1 has written stays readable."""

import json
import math
import pickle
import re
import subprocess
import sys
from pathlib import Path

import torch
from support.faults import at, train

from ckptmgr import CheckpointManager, Run, load
from ckptmgr.engine import tree
from ckptmgr.engine.tensors import TORCH_DTYPES, raw_bytes
from ckptmgr.interop.source import Tree
from ckptmgr.run import records

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/reference/format.md").read_text(encoding="utf-8")
(READER,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
MAIN = """
import pickle, sys
result = read_weights(last_checkpoint(sys.argv[1]), sys.argv[2])
assert not {"ckptmgr", "torch", "numpy"} & sys.modules.keys()
pickle.dump(result, sys.stdout.buffer)
"""


def read_by_the_page(run, key="model"):
    return pickle.loads(subprocess.check_output([sys.executable, "-c", READER + MAIN, run, key]))


def described(weights):
    return {
        name: (str(tensor.dtype).removeprefix("torch."), list(tensor.shape), bytes(raw_bytes(tensor)))
        for name, tensor in weights.items()
    }


def test_the_pages_reader_follows_rollbacks_and_passes_over_divergence(api, run):
    train(api, run, 4, keep_last=4)
    assert read_by_the_page(run, "ema") == described(load(run, 12)["ema"])
    train(api, run, 2, resume=6)  # only its start tells of this one
    assert read_by_the_page(run) == described(load(run, 6)["train_model"])
    diverge = at(8, lambda job: job.net[0].bias.data.fill_(math.nan))
    train(api, run, every_steps=1, on_divergence="warn", on={"stepped": diverge})
    assert read_by_the_page(run) == described(load(run, 7)["train_model"])


def test_the_pages_reader_joins_boxes_of_every_dtype(run):
    model = torch.nn.Module()
    model.embed, model.head = torch.nn.Embedding(100, 300), torch.nn.Linear(300, 100)
    model.head.weight = model.embed.weight
    model.conv = torch.nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    shapes = {"wide": [2, 3, 9000], "empty": [0, 2], "scalar": [], "größe": [2]}
    for name, shape in shapes.items():
        model.register_buffer(name, torch.randn(shape))
    for name, dtype in TORCH_DTYPES.items():
        model.register_buffer(f"of_{name}", torch.randint(2, [3, 32], dtype=torch.uint8).view(dtype))
    with CheckpointManager(run, model=model, max_staging_bytes=65536) as ckpt:
        ckpt.save()
    index = json.loads(Path(Run(run).last.path, "tensors.json").read_text())
    assert max(len(tensor[4]) for part in index for tensor in part["tensors"]) > 6
    assert read_by_the_page(run) == described(model.state_dict())


def test_the_page_names_every_field_key_and_tag():
    kinds = (records.Manifest, records.Best, records.Start, records.Event)
    names = {*(name for kind in kinds for name in kind.__struct_fields__), *Tree.__annotations__, *tree._REBUILD}
    assert {name for name in names if f"`{name}`" not in PAGE} == set()
