"""Rewrites a checkpoint's JSON with checksums that match, so that only the reader's own checks stand in the way."""

import json
from pathlib import Path

import xxhash

CHUNK = 4 << 20


def encoded(value):
    return value if isinstance(value, bytes) else json.dumps(value).encode()


def entry(name, data):
    hashes = [xxhash.xxh3_128_hexdigest(data[start : start + CHUNK]) for start in range(0, len(data), CHUNK)]
    return {"name": name, "size": len(data), "hashes": hashes}


def read(directory, name):
    value = json.loads(Path(directory, name).read_bytes())
    return value["record"] if name == "manifest.json" else value


def seal(path, record):
    data = encoded(record)
    path.write_bytes(b'{"xxh3_128":"%s","record":%s}' % (xxhash.xxh3_128_hexdigest(data).encode(), data))


def forge(directory, name, value):
    """`value` is JSON, or its bytes."""
    if name == "manifest.json":
        seal(Path(directory, name), value)
        return
    Path(directory, name).write_bytes(data := encoded(value))
    if name == "files.json":
        forge(directory, "manifest.json", read(directory, "manifest.json") | {"files": entry(name, data)})
    else:
        table = [entry(name, data) if file["name"] == name else file for file in read(directory, "files.json")]
        forge(directory, "files.json", table)
