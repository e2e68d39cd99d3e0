import gc
import logging
import multiprocessing
import os

import pytest

# Set before anything can look for cloud credentials, and inherited by every process that a test starts.
os.environ.update(
    AWS_ACCESS_KEY_ID="dummy-key",
    AWS_SECRET_ACCESS_KEY="dummy-secret",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    GLOO_SOCKET_IFNAME="lo",
    OMP_NUM_THREADS="1",
)
# The fork server preloads a script's imports. Here the script is pytest, so each worker would import torch anew.
multiprocessing.set_forkserver_preload(["ckptmgr.adapters.loop.manager", "lightning", "torchdata.stateful_dataloader"])


def pytest_collection_finish():
    """The imports have made a great many objects, which each full collection would visit and each forked child copy."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    """Or extension modules report their objects as leaked."""
    gc.unfreeze()


@pytest.fixture(autouse=True)
def own_directories(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
