"""Whole runs on an S3 server that fails."""

import itertools

import pytest
from support.store_runs import Script, steps, until

from ckptmgr import Run, load, publish
from ckptmgr.errors import CheckpointError, StorageError
from ckptmgr.run import Listing
from ckptmgr.storage import open_store

IMPATIENT = {"config_kwargs": {"read_timeout": 0.4}}


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr("ckptmgr.core.backoff.FIRST_PAUSE", 0.01)
    monkeypatch.setattr("ckptmgr.core.backoff.LONGEST_PAUSE", 0.05)


def test_a_run_on_a_flaky_network_is_exact(proxy, s3_url, tmp_path):
    expected = Script(tmp_path / "uninterrupted").train(4)
    faults = itertools.cycle(["503", "reset", "lose reply"])
    rules = [proxy.fail(next(faults), after=passed, times=1) for passed in range(3, 180, 3)]
    Script(s3_url).train(2)
    assert Script(s3_url).train(4) == expected
    assert sum(rule.hits for rule in rules) > 20
    assert (steps(s3_url), [item.damage() for item in Run(s3_url).checkpoints]) == ([4, 6, 8], [[], [], []])


@pytest.mark.parametrize(
    ("fault", "file"),
    [("503", "model-"), ("reset", "optimizer-"), ("403", "files.json"), ("reset", "manifest.json"), ("stall", "ema-")],
)
@pytest.mark.usefixtures("one_try")
def test_a_save_that_keeps_failing_raises_and_costs_nothing_older(proxy, s3_url, fault, file):
    script = Script(s3_url, keep_last=1, storage_options=IMPATIENT if fault == "stall" else None)
    script.save()
    proxy.fail(fault, "PUT", file)
    with pytest.raises(StorageError, match="newest safe checkpoint is at step 1"), script.manager:
        script.save()
    assert (steps(s3_url), Run(s3_url).last.damage()) == ([1], [])


@pytest.mark.usefixtures("one_try")
def test_training_goes_on_through_an_outage_and_is_saved_after_it(proxy, s3_url, caplog):
    script = Script(s3_url, every_steps=1)
    with script.manager:
        script.save()
        proxy.outage()
        for _ in range(3):
            script.step()
            script.manager.maybe_save()
            until(lambda: "failed" in caplog.text)
        proxy.heal()
        script.save()
    assert Run(s3_url).last.step == 5
    assert all(item.damage() == [] for item in Run(s3_url).checkpoints)
    assert Listing.read(open_store(s3_url)).unfinished == []


@pytest.mark.parametrize("part", ["list-type", "manifest.json", "starts/0", "files.json", "model-", "state-"])
@pytest.mark.usefixtures("one_try")
def test_a_resume_that_cannot_read_fails_and_neither_restarts_nor_goes_back(proxy, s3_url, part):
    Script(s3_url).train(2)
    before = Run(s3_url).checkpoints
    proxy.fail("reset", "GET", part if part.startswith(("list", "starts")) else f"{before[-1].manifest.name}/{part}")
    with pytest.raises(StorageError):
        Script(s3_url).train(3)
    for read in (load, publish):
        with pytest.raises(StorageError):
            read(s3_url)
    proxy.heal()
    assert Listing.read(open_store(s3_url)).current == before


@pytest.mark.sweep
def test_a_run_that_is_cut_off_at_any_request_resumes_exactly(proxy, s3_server, tmp_path):
    expected = Script(tmp_path / "uninterrupted").train(3)
    for requests in itertools.count():
        url, rule = s3_server.new_url(), proxy.fail("403", after=requests)
        try:
            Script(url, keep_last=1).train(3)
        except CheckpointError:
            assert rule.hits
        proxy.heal()
        assert all(item.damage() == [] for item in Run(url).checkpoints)
        assert Script(url, keep_last=1).train(3) == expected
        assert (steps(url), Listing.read(open_store(url)).unfinished) == ([4, 6], [])
        if not rule.hits:
            break
