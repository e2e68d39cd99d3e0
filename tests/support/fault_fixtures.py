"""The fixtures that tests/conformance and tests/faults share."""

import functools

import pytest
from conformance.drivers import DRIVERS, driver
from support.faults import Child, train

from ckptmgr.core import saver


@pytest.fixture(params=DRIVERS)
def api(request):
    driver(request.param)  # imported once here, rather than in each forked child
    return request.param


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture(scope="session")
def uninterrupted(tmp_path_factory):
    """The run that nothing went wrong in, for an API and the arguments of `train`."""

    @functools.cache
    def make(api, epochs=3, **arguments):
        run = tmp_path_factory.mktemp("uninterrupted") / "run"
        train(api, run, epochs, **arguments)
        return run

    return make


@pytest.fixture
def start(tmp_path):
    """Runs a function in a process of its own, of which nothing outlives the test."""
    children = []

    def start(function):
        if children and children[-1].has_ended:
            children.pop().end_group()
        children.append(Child(tmp_path, function))
        return children[-1]

    yield start
    for child in children:
        child.end_group()


@pytest.fixture
def short_pauses(monkeypatch):
    monkeypatch.setattr("ckptmgr.core.backoff.FIRST_PAUSE", 0.002)
    monkeypatch.setattr("ckptmgr.core.backoff.LONGEST_PAUSE", 0.01)
    monkeypatch.setattr(saver, "_POLL", 0.005)
