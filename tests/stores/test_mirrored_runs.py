"""The option `mirror`, as a training script meets it."""

import shutil

import pytest
from support.store_runs import Script, damage, steps, until

from ckptmgr import Run, load, publish
from ckptmgr.errors import DamagedError, InUseError, OptionError, StorageError


@pytest.fixture
def local(tmp_path):
    return tmp_path / "local"


@pytest.fixture
def expected(tmp_path):
    return Script(tmp_path / "uninterrupted").train(5)


def test_a_machine_with_an_empty_disk_resumes_exactly_and_has_the_best(local, url, expected):
    Script(local, mirror=url).train(4)
    shutil.rmtree(local)
    assert Script(local, mirror=url).train(5) == expected
    assert steps(local) == steps(url) == [4, 8, 10]
    assert Run(url).ended == "finished"
    assert [event.step for event in Run(local).history if event.kind == "save"] == [2, 4, 6, 8, 10]
    assert load(publish(local))["model"]["0.bias"].equal(load(url, which="best")["train_model"]["0.bias"])


def test_whichever_is_newer_is_resumed_from(local, s3_url, tmp_path, expected):
    Script(local, mirror=s3_url).train(1)
    Script(tmp_path / "other", mirror=s3_url).train(3)
    script = Script(local, mirror=s3_url)
    with script.manager:
        assert script.manager.restore().step == 6
    Script(local).train(4)
    script = Script(local, mirror=s3_url)
    assert script.manager.restore().step == 8
    assert script.train(5) == expected
    assert Run(s3_url).last.digest == Run(local).last.digest


@pytest.mark.parametrize("harm", ["file", "manifest", "directory"])
def test_a_harmed_local_checkpoint_is_taken_from_the_mirror(local, s3_url, harm):
    Script(local, mirror=s3_url).train(3)
    last = Run(local).last
    if harm == "file":
        damage(last)
    elif harm == "manifest":
        last.store.put("manifest.json", b"{}")
    else:
        shutil.rmtree(last.path)
    script = Script(local, mirror=s3_url)
    with script.manager:
        assert script.manager.restore().step == 6
    assert Run(local).last.damage() == []


def test_an_older_checkpoint_of_the_mirror_stands_in_for_a_damaged_one_that_it_never_got(local, s3_url, expected):
    Script(local, mirror=s3_url).train(3)
    Script(local, keep_last=1).train(4)
    damage(Run(local).last)
    script = Script(local, mirror=s3_url)
    assert script.manager.restore().step == 6
    assert script.train(5) == expected


def test_damage_on_the_mirror_is_passed_over_but_never_for_a_fresh_start(local, s3_url, tmp_path):
    Script(local, mirror=s3_url).train(3)
    damage(Run(s3_url).last)
    script = Script(tmp_path / "second", mirror=s3_url)
    with script.manager:
        assert script.manager.restore().step == 4
    assert Run(s3_url).last.step == 4
    damage(Run(s3_url).last)
    with pytest.raises(DamagedError):
        Script(tmp_path / "third", mirror=s3_url).train(3)


def test_a_rollback_holds_on_another_machine_and_is_not_made_twice(local, s3_url, tmp_path):
    Script(local, mirror=s3_url, keep_last=3, keep_every_steps=2).train(4)
    options = {"mirror": s3_url, "resume": 2}
    script = Script(tmp_path / "second", **options)
    with script.manager:
        assert script.manager.restore().step == 2
    script = Script(local, mirror=s3_url)  # whose own later checkpoints no longer count
    assert script.manager.restore().step == 2
    script.train(2)
    script = Script(tmp_path / "third", **options)
    with script.manager:
        assert script.manager.restore().order == Run(local).last.order
    assert steps(s3_url) == [2, 4]


def test_a_rollback_to_a_checkpoint_that_this_machine_has_pruned_holds_here(local, s3_url, tmp_path):
    Script(local, mirror=s3_url).train(1)
    Script(local).train(4)
    for _ in range(2):  # until its generation is the newest
        with Script(tmp_path / "second", mirror=s3_url, resume=2).manager as manager:
            manager.restore()
    with Script(local, mirror=s3_url).manager as manager:
        assert manager.restore().step == 2


def test_a_machine_that_resumed_and_saved_nothing_does_not_cost_what_the_mirror_never_got(local, s3_url, tmp_path):
    Script(local, mirror=s3_url).train(1)
    Script(local).train(4)
    for _ in range(2):  # until its generation is the newest
        with Script(tmp_path / "second", mirror=s3_url).manager as manager:
            assert manager.restore().step == 2
    with Script(local, mirror=s3_url).manager as manager:
        assert manager.restore().step == 8
    assert steps(s3_url) == [4, 8]


def test_a_hanging_mirror_holds_up_neither_training_nor_pruning(local, proxy, s3_url):
    script = Script(local, mirror=s3_url, keep_last=1)
    with script.manager:
        rule = proxy.fail("deaf", "PUT", "step-")
        script.save()
        until(lambda: rule.hits)
        for _ in range(5):
            script.save()
        assert (steps(local), steps(s3_url)) == ([1, 6], [])
        proxy.heal()
    assert steps(local) == steps(s3_url) == [6]


@pytest.mark.usefixtures("one_try")
def test_a_mirror_that_stays_down_fails_the_end_and_the_next_start_catches_up(local, proxy, s3_url, monkeypatch):
    monkeypatch.setattr("ckptmgr.core.backoff.FIRST_PAUSE", 0.01)
    script = Script(local, mirror=s3_url, retry_minutes=0.001)
    script.manager.restore()
    proxy.outage()
    with pytest.raises(StorageError, match="has not caught up"):
        script.train(3)
    with pytest.raises(StorageError, match="Cannot list"):
        Script(local, mirror=s3_url)
    proxy.heal()
    Script(local, mirror=s3_url).train(3)
    assert steps(local) == steps(s3_url) == [4, 6]


@pytest.mark.usefixtures("one_try")
def test_an_unreachable_mirror_is_not_an_empty_one(local, proxy, s3_url, tmp_path):
    Script(local, mirror=s3_url).train(1)
    proxy.fail("503", "GET", "model-")
    with pytest.raises(StorageError):
        Script(tmp_path / "empty", mirror=s3_url).train(2)
    assert steps(tmp_path / "empty") == []
    proxy.heal()
    script = Script(tmp_path / "empty", mirror=s3_url)
    with script.manager:
        assert script.manager.restore().step == 2


def test_what_cannot_be_a_mirror_is_refused(local, tmp_path):
    Script(local).train(1)
    Script(tmp_path / "stranger").train(1)
    with pytest.raises(OptionError, match="another location"):
        Script(local, mirror=local)
    with pytest.raises(InUseError, match="another run"):
        Script(local, mirror=tmp_path / "stranger").train(2)
    with pytest.raises(InUseError, match="already holds a run"):
        Script(tmp_path / "empty", mirror=local, resume="never")
    assert steps(local) == steps(tmp_path / "stranger") == [2]
