import secrets

import pytest
from support import s3
from support.proxy import Proxy

from ckptmgr.storage import s3_client


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with s3.serve(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def s3_url(s3_server, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_server.endpoint)
    return s3_server.new_url()


@pytest.fixture(params=["local", "memory", "s3"])
def url(request, tmp_path):
    """A directory that does not exist yet, on each kind of store."""
    if request.param == "s3":
        return request.getfixturevalue("s3_url")
    return str(tmp_path / "place") if request.param == "local" else f"memory://{secrets.token_hex(4)}"


@pytest.fixture(scope="session")
def shared_proxy(s3_server):
    with Proxy(s3_server.port) as proxy:
        yield proxy


@pytest.fixture
def one_try(proxy, monkeypatch):
    """For faults that last. s3fs sleeps after each failed request."""
    monkeypatch.setattr(s3_client, "PAUSES", [])


@pytest.fixture
def proxy(shared_proxy, s3_url, monkeypatch):
    """Every s3:// request goes through this, and is retried without the usual waits."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", shared_proxy.endpoint)
    monkeypatch.setattr(s3_client, "PAUSES", [0.001] * len(s3_client.PAUSES))
    shared_proxy.requests.clear()
    yield shared_proxy
    shared_proxy.heal()
    shared_proxy.latency, shared_proxy.bytes_per_second = 0, None
