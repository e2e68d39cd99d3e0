"""The mirror alone, fed by a writer of small checkpoints."""

import os

import pytest
from support.store_runs import steps, until

from ckptmgr import Run
from ckptmgr.core import mirror as mirror_module
from ckptmgr.core.mirror import Mirror
from ckptmgr.errors import DamagedError, InUseError, StorageError
from ckptmgr.run import Listing
from ckptmgr.run.keep import Keep
from ckptmgr.run.listing import checkpoint_name
from ckptmgr.run.records import Best, Event, File, RunSummary
from ckptmgr.run.writer import RunWriter, write_file_table
from ckptmgr.storage import open_store

FROZEN = os.urandom(300_000)


class Job:
    """Does what the manager does with a run and its mirror."""

    def __init__(self, directory, mirror_url, keep=Keep(), from_step=None):  # noqa: B008
        self.keep, self.mirror, self.attempts = keep, Mirror(open_store(mirror_url)), 0
        self.writer = RunWriter(open_store(directory), after=self.mirror.newest_generation())
        try:
            listing = Listing.read(self.writer.store)
            parent = listing.last if from_step is None else listing.select(from_step)
            self.best = parent.manifest.best if parent else None
            self.writer.begin(start := self.writer.next_start(listing, parent))
            self.mirror.begin(start, keep, self.writer.kept)
        except BaseException:
            self.writer.unlock()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.mirror.close()
        self.writer.unlock()

    def save(self, step, best=False, diverged=False, drain=False):
        self.attempts += 1
        order = (self.writer.generation, self.attempts)
        directory = self.writer.store / (name := checkpoint_name(step, order))
        directory.create()
        contents = {"weights": os.urandom(100), "frozen": FROZEN}
        for file, data in contents.items():
            directory.write(file, data)
        table = write_file_table(directory, [File.of(*item) for item in contents.items()])
        self.best = Best(step, step, 1, order) if best else self.best
        summary = RunSummary(step=step, best=self.best)
        fields = {"name": name, "order": order, "reason": "test", "size": 0, "files": table, "diverged": diverged}
        checkpoint = self.writer.commit(self.writer.manifest(summary, **fields))
        self.writer.history.add(Event(kind="save", order=order, created=0, step=step))
        self.mirror.offer(self.writer.kept)
        self.writer.prune(self.keep, self.mirror.pinned())
        if drain:
            self.mirror.drain(30)
        return checkpoint


@pytest.fixture
def local(tmp_path):
    return tmp_path / "local"


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr("ckptmgr.core.backoff.FIRST_PAUSE", 0.01)
    monkeypatch.setattr("ckptmgr.core.backoff.LONGEST_PAUSE", 0.05)


def test_the_mirror_holds_the_same_checkpoints_and_history(local, url):
    with Job(local, url) as job:
        for step in range(1, 6):
            job.save(step, best=step == 2, drain=True)
    assert steps(url) == [2, 4, 5]
    assert [item.digest for item in Run(url).checkpoints] == [item.digest for item in Run(local).checkpoints]
    assert [item.damage() for item in Run(url).checkpoints] == [[], [], []]
    assert Run(url).history == Run(local).history
    assert Listing.read(open_store(url)).start == Listing.read(open_store(local)).start


def test_a_pulled_checkpoint_is_checked_and_mends_a_damaged_copy(local, url, tmp_path):
    with Job(local, url) as job:
        job.save(1, drain=True)
    mirror, writer = Mirror(open_store(url)), RunWriter(open_store(tmp_path / "empty"))
    there = mirror.listing().last
    pulled = mirror.pull(there, writer)
    assert (pulled.digest, pulled.damage()) == (there.digest, [])
    assert Run(tmp_path / "empty").history == Run(local).history
    pulled.store.put("frozen", bytes(len(FROZEN)))
    assert mirror.pull(there, writer).damage() == []

    there.store.put("frozen", bytes(len(FROZEN)))
    with pytest.raises(DamagedError, match="checksum"):
        mirror.pull(there, RunWriter(open_store(tmp_path / "other")))
    assert steps(tmp_path / "other") == []


def test_a_rollback_sets_the_same_checkpoints_aside(local, url):
    with Job(local, url) as job:
        job.save(1, drain=True)
        job.save(2, drain=True)
    with Job(local, url, from_step=1) as job:
        assert Run(url).last.step == 1
        job.save(3, drain=True)
    assert [(item.step, item.set_aside) for item in Run(url).checkpoints] == [(1, False), (2, True), (3, False)]


def test_a_mirror_added_later_catches_up(local, url, tmp_path):
    keep = Keep(last=1, every_steps=2)
    with Job(local, tmp_path / "former", keep) as job:
        for step in range(1, 6):
            job.save(step, best=step == 1)
    with Job(local, url, keep) as job:
        job.mirror.drain(30)
    assert steps(url) == [1, 2, 4, 5]


def test_a_mirror_of_another_run_is_refused_and_its_writer_goes_on(local, url, tmp_path):
    with Job(local, url) as job:
        job.save(1, drain=True)
        with pytest.raises(InUseError, match="holds another run"):
            Job(tmp_path / "stranger", url)
        job.save(2, drain=True)
    assert steps(url) == [1, 2]


def test_histories_that_went_separate_ways_are_refused(local, tmp_path):
    with Job(local, tmp_path / "mirror") as job:
        job.save(1, drain=True)
    for place in (local, tmp_path / "mirror"):
        with Job(place, f"{place}-elsewhere") as job:
            job.save(2)
    with pytest.raises(InUseError, match="trained on separately"):
        Job(local, tmp_path / "mirror")


def test_a_newer_writer_stops_the_older_one(local, s3_url):
    with Job(local, s3_url, Keep(last=1)) as job:
        job.save(1, drain=True)
        newer, listing = RunWriter(open_store(s3_url)), Listing.read(open_store(s3_url))
        newer.begin(newer.next_start(listing, listing.last))
        job.save(2)
        with pytest.raises(InUseError, match="newer writer"):
            job.mirror.drain(30)
        job.save(3)
    assert (steps(s3_url), steps(local)) == ([1], [3])


def test_a_slow_mirror_skips_ahead_but_keeps_the_best_and_the_last_sound_one(local, proxy, s3_url):
    with Job(local, s3_url, Keep(last=1)) as job:
        rule = proxy.fail("deaf", "PUT", "step-")
        job.save(1)
        until(lambda: rule.hits)
        for step in range(2, 10):
            job.save(step, best=step == 3, diverged=step == 9)
        assert steps(local) == [1, 3, 8, 9]  # the first is being read
        proxy.heal()
        job.mirror.drain(30)
        assert job.mirror.pinned() == set()
    assert steps(s3_url) == [3, 8, 9]
    committed = [r.target for r in proxy.requests if r.method == "PUT" and r.target.endswith("manifest.json")]
    assert [int(target.split("-")[1]) for target in committed] == [1, 3, 8, 9]


@pytest.mark.usefixtures("one_try")
def test_an_outage_is_logged_and_outlived_and_leaves_no_debris(local, proxy, s3_url, caplog):
    with Job(local, s3_url) as job:
        proxy.fail("503", "PUT", "manifest.json")
        job.save(1)
        until(lambda: "tried again" in caplog.text)
        job.save(2)
        with pytest.raises(StorageError, match=r"has not caught up.*SlowDown"):
            job.mirror.drain(0.2)
        assert steps(s3_url) == []
        proxy.heal()
        job.mirror.drain(30)
    assert (steps(s3_url), Listing.read(open_store(s3_url)).unfinished) == ([2], [])


def test_a_drain_without_patience_still_waits_for_a_healthy_mirror(local, proxy, s3_url):
    with Job(local, s3_url) as job:
        proxy.latency = 0.02
        job.save(1)
        job.mirror.drain(0)
    assert steps(s3_url) == [1]


def test_a_drain_ends_when_the_store_hangs_and_nothing_is_committed_after_closing(local, proxy, s3_url, monkeypatch):
    monkeypatch.setattr(mirror_module, "_LEAST_SILENCE", 0.1)
    with Job(local, s3_url) as job:
        thread = job.mirror._uploader._thread
        proxy.fail("deaf", "PUT", "weights")
        job.save(1)
        with pytest.raises(StorageError, match="Nothing has arrived"):
            job.mirror.drain(0)
    proxy.heal()
    thread.join()
    assert steps(s3_url) == []


def test_local_damage_is_not_mirrored(local, proxy, s3_url):
    with Job(local, s3_url) as job:
        rule = proxy.fail("deaf", "PUT", "step-")
        job.save(1)
        until(lambda: rule.hits)
        job.save(2).store.put("weights", bytes(100))
        proxy.heal()
        with pytest.raises(StorageError, match="weights does not match its checksum"):
            job.mirror.drain(30)
        assert steps(s3_url) == [1]
        job.save(3, drain=True)
    assert (steps(s3_url), Listing.read(open_store(s3_url)).unfinished) == ([1, 3], [])


def test_unchanged_files_are_copied_on_the_server_but_never_from_the_previous_checkpoint(local, proxy, s3_url):
    with Job(local, s3_url) as job:
        names = [job.save(step, drain=True).manifest.name for step in range(1, 5)]
    sent = [request for request in proxy.requests if request.method == "PUT" and request.target.endswith("frozen")]
    sources = [request.headers.get("x-amz-copy-source", "/").split("/")[-2] for request in sent]
    assert sources == ["", "", names[0], names[1]]
    assert Run(s3_url).last.damage() == []
