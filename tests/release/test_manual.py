"""The code in docs/how-to/releases.md and the example that it points to."""

import os
import re
import runpy
import sys
from pathlib import Path

import transformers as hf
from support.releases import make_run, provenance, released, same, weights

ROOT = Path(__file__).parents[2]


def test_the_python_blocks_run():
    make_run("runs/exp", *map(weights, range(3)), losses=[2.0, 1.0, 3.0])
    Path("tokenizer").mkdir()
    for name in ("tokenizer/vocab.json", "LICENSE"):
        Path(name).write_text("text")
    page = (ROOT / "docs/how-to/releases.md").read_text()
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    assert same(released("hub"), weights(1))
    assert sorted(os.listdir()) == ["LICENSE", "detector.pt", "hub", "model.pt", "runs", "soup.pt", "tail", "tokenizer"]


def test_the_example_fine_tunes_and_publishes_a_tiny_model(monkeypatch, capsys):
    config = hf.GPT2Config(vocab_size=384, n_embd=16, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=1)
    hf.GPT2LMHeadModel(config).save_pretrained("tiny")
    hf.ByT5Tokenizer().save_pretrained("tiny")
    monkeypatch.setattr(sys, "argv", ["finetune_gpt2.py", "--model", "tiny"])
    monkeypatch.setattr(os, "environ", os.environ.copy())  # seed_everything writes to it
    runpy.run_path(str(ROOT / "examples/finetune_gpt2.py"), run_name="__main__")
    assert capsys.readouterr().out.endswith("best checkpoint: 0\n")
    assert provenance("runs/gpt2/release")["step"] == 10
    assert not same(released("runs/gpt2/release"), released("tiny/model.safetensors"))
