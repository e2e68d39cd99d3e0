"""An S3 server on loopback: minio if the variable MINIO names its binary, and otherwise moto's."""

import os
import secrets
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress

import botocore.session

KEY, SECRET = "dummy-key", "dummy-secret"
BUCKET = "checkpoints"


def environment(endpoint):
    """With these set, no client looks for credentials anywhere else."""
    return {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Server:
    def __init__(self, port, is_minio):
        self.port, self.is_minio = port, is_minio
        self.endpoint = f"http://127.0.0.1:{port}"
        self.client = botocore.session.Session().create_client(
            "s3", "us-east-1", endpoint_url=self.endpoint, aws_access_key_id=KEY, aws_secret_access_key=SECRET
        )

    def new_url(self):
        return f"s3://{BUCKET}/{secrets.token_hex(4)}"

    def keys(self, url):
        """Every key under a URL, by the word of a client that shares no code with ckptmgr."""
        prefix = url.removeprefix(f"s3://{BUCKET}/") + "/"
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=prefix)
        return sorted(item["Key"].removeprefix(prefix) for page in pages for item in page.get("Contents", ()))


@contextmanager
def serve(directory):
    """Run a server that keeps its files in `directory`, with one empty bucket."""
    port, minio = free_port(), os.environ.get("MINIO")
    if minio:
        addresses = ["--address", f"127.0.0.1:{port}", "--console-address", f"127.0.0.1:{free_port()}"]
        command = [minio, "server", f"{directory}/data", "--quiet", "--certs-dir", f"{directory}/certs", *addresses]
    else:
        command = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(port)]
    settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    with open(f"{directory}/server.log", "wb") as log:
        process = subprocess.Popen(command, env={**os.environ, **settings}, stdout=log, stderr=log)
    try:
        server = Server(port, bool(minio))
        _wait_for(server.endpoint + ("/minio/health/cluster" if minio else "/"), process, log.name)
        server.client.create_bucket(Bucket=BUCKET)
        yield server
    finally:
        process.kill()
        process.wait()


def _wait_for(url, process, log):
    deadline = time.monotonic() + 120
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30):
            return
        time.sleep(0.05)
    raise RuntimeError(f"The S3 server did not start. See {log}.")
