"""Whole runs on a local disk, memory:// and S3."""

import os
import re
from pathlib import Path

import pytest
import torch
from support.cli import invoke
from support.s3 import BUCKET, KEY
from support.store_runs import Script, damage, steps
from torch import nn

from ckptmgr import CheckpointManager, Run, load, load_weights, publish
from ckptmgr.errors import InUseError
from ckptmgr.run import Listing
from ckptmgr.storage import LocalStore, open_store

ODD = "größe r[1] *?#%20"


def test_a_run_resumes_exactly_and_keeps_its_last_and_best(url, tmp_path):
    neighbour, url = f"{url}/größe r1 ab#%20", f"{url}/{ODD}"  # which the name would match as a pattern
    Script(neighbour).train(1)
    expected = Script(tmp_path / "uninterrupted").train(5)
    Script(url).train(3)
    assert Script(url).train(5) == expected

    run = Run(url)
    assert (steps(url), run.best.step, run.last.step, run.ended) == ([4, 8, 10], 4, 10, "finished")
    assert [load(url, which=which)["global_step"] for which in ("best", "last", 8)] == [4, 10, 8]
    assert load(run.best.path)["global_step"] == 4
    assert Listing.read(open_store(url)).unfinished == []
    assert (steps(neighbour), Run(neighbour).last.damage()) == ([2], [])
    assert os.listdir() == []


def test_the_best_is_published_in_the_run_in_shards_or_as_one_file(url):
    script = Script(run := f"{url}/{ODD}")
    script.train(3)
    best = load(run, which="best")["train_model"]
    places = [
        publish(run),
        publish(run, f"{url}/shards [2]", max_shard_size=150),
        publish(run, f"{url}/one [3]/model.pt"),
    ]
    assert "model.safetensors.index.json" in open_store(places[1]).list()
    for place in places:
        nn.init.zeros_(script.model[0].weight)
        load_weights(script.model, place)
        torch.testing.assert_close(script.model.state_dict(), best, rtol=0, atol=0)
    assert os.listdir() == []


def test_the_commands(url, capsys):
    Script(run := f"{url}/{ODD}", keep_last=3).train(4)
    for arguments in (
        ["ls", run],
        ["show", run, "--which", "best"],
        ["verify", run],
        ["diff", run, run, "-a", "best"],
        ["average", run, f"{url}/average", "--last", "2"],
        ["convert", run, f"{url}/converted.ckpt"],
        ["publish", run, f"{url}/release"],
        ["verify", f"{url}/release"],
        ["copy", run, f"{url}/copy"],
        ["prune", run, "--keep-last", "1"],
    ):
        invoke(capsys, *arguments)
    assert (steps(run), steps(f"{url}/copy")) == ([4, 8], [4, 6, 8])
    assert load(f"{url}/converted.ckpt")["global_step"] == 8
    assert os.listdir() == []
    damage(Run(run).last)
    invoke(capsys, "verify", run, code=1)


def test_a_damaged_checkpoint_is_passed_over(url, tmp_path, caplog):
    expected = Script(url).train(3)
    damage(Run(url).last)
    assert Script(url).train(3) == expected
    assert "Passing over step 6" in caplog.text


def test_a_rollback_sets_later_checkpoints_aside(url):
    Script(url, keep_last=3).train(3)
    Script(url, resume=2).train(2)
    assert [(item.step, item.set_aside) for item in Run(url).checkpoints] == [
        (2, False),
        (4, True),
        (6, True),
        (4, False),
    ]


def test_of_two_writers_only_one_goes_on(url):
    older = Script(url, keep_last=1)
    older.save()
    if isinstance(open_store(url), LocalStore):
        with older.manager, pytest.raises(InUseError, match="another trainer"):
            Script(url)
        return
    newer = Script(url, keep_last=2)
    with newer.manager:
        assert newer.manager.restore().step == 1
        with pytest.raises(InUseError, match="newer writer"), older.manager:
            older.save()
        assert [item.order for item in Run(url).checkpoints] == [(1, 1)]
        newer.save()
    assert [item.order for item in Run(url).checkpoints] == [(1, 1), (2, 1)]


def test_only_the_debris_of_older_generations_is_cleared(url):
    Script(url).train(1)
    store, script = open_store(url), Script(url)
    names = ["step-00000009-1.9", "step-00000009-3.1", "notes"]
    for name in names:
        (store / name).create()
        (store / name).write("tensors.json", b"x")
    with script.manager:
        script.manager.restore()
    assert [name in store.list() for name in names] == [False, True, True]


def test_loader_workers_may_be_forked_while_a_save_is_on_its_way(proxy, s3_url, tmp_path):
    expected = Script(tmp_path / "uninterrupted").train(3)
    proxy.latency = 0.02
    assert Script(s3_url, workers=1).train(3) == expected
    assert [item.damage() for item in Run(s3_url).checkpoints] == [[], []]


def test_frozen_weights_are_sent_twice_and_then_copied_on_the_server(proxy, s3_url):
    model = nn.Sequential(nn.Linear(400, 400).requires_grad_(False), nn.Linear(400, 1))
    with CheckpointManager(s3_url, model=model) as manager:
        for step in range(4):
            manager.save(step=step)
    sent = [request.size for request in proxy.requests if request.method == "PUT" and "/frozen-" in request.target]
    assert [size > 0 for size in sent] == [True, True, False, False]
    assert [item.damage() for item in Run(s3_url).checkpoints] == [[], []]


def test_credentials_reach_no_file_or_log(s3_url, s3_server, tmp_path, caplog):
    secret = os.environ["AWS_SECRET_ACCESS_KEY"]
    options = {"key": KEY, "secret": secret}
    script = Script(tmp_path / "run", mirror=s3_url, storage_options=options, config={"storage_options": options})
    script.train(1)
    publish(s3_url, storage_options=options)
    remote = [bytes(open_store(s3_url).read(key)) for key in s3_server.keys(s3_url)]
    local = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert len(remote) > 5
    assert not any(word.encode() in data for data in (*remote, *local, caplog.text.encode()) for word in (KEY, secret))


def test_the_examples_in_the_manual_run(s3_url):
    page = (Path(__file__).parents[2] / "docs/how-to/s3-and-mirrors.md").read_text(encoding="utf-8")
    for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(block, {})
    assert steps(f"s3://{BUCKET}/exp") == steps(f"s3://{BUCKET}/mirrored") == [100]
