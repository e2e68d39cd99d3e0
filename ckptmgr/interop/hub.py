"""A directory in the Hugging Face layout, which our own directory releases have too."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from ckptmgr.errors import DamagedError, listed
from ckptmgr.interop.files import ForeignFile
from ckptmgr.interop.safetensors_file import read_safetensors
from ckptmgr.interop.source import Source, Tree
from ckptmgr.interop.states import is_state_dict
from ckptmgr.interop.torch_file import read_torch_file
from ckptmgr.run.checkpoint import Scratch
from ckptmgr.run.provenance import METADATA, PROVENANCE, Fingerprint, Provenance, fingerprint
from ckptmgr.run.records import RunSummary
from ckptmgr.schema.reading import read_metadata
from ckptmgr.storage import Store, reporting
from ckptmgr.threads import parallel_map

INDEX = ".index.json"
ENTRIES = ("model.safetensors", f"model.safetensors{INDEX}", "pytorch_model.bin", f"pytorch_model.bin{INDEX}")
"""In the order in which transformers looks for them."""
SHARD = re.compile(r".+-\d{5}-of-\d{5}\.(safetensors|bin)")
_DESCRIPTIONS = ("config.json", "generation_config.json")
Sizes = Mapping[str, int | None]


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def hub_source(directory: Store, sizes: Sizes, entry: str, allow_pickle: bool) -> Source:
    def file(name: str) -> ForeignFile:
        return ForeignFile(directory, name, sizes[name] or 0)

    provenance, scratch = provenance_in(directory, sizes), Scratch()
    recorded = provenance.files if provenance else {}

    def open_shard(name: str) -> dict[str, Any]:
        if not name.endswith(".safetensors"):
            if not is_state_dict(weights := read_torch_file(file(name), allow_pickle).value):
                raise DamagedError(f"{file(name)} does not hold a state dict")
            return dict(weights)
        shard = read_safetensors(file(name), scratch, checker(file(name), recorded.get(name)))
        return shard.tensors | shard.tied()

    weight_map = file(entry).json(_Index).weight_map if entry.endswith(INDEX) else {}
    names = sorted(set(weight_map.values())) if entry.endswith(INDEX) else [entry]
    if missing := [name for name in names if sizes.get(name) is None]:
        raise DamagedError(f"{directory} is missing the shard {listed(missing)}, of {len(names)} that {entry} lists")
    shards = dict(zip(names, parallel_map(open_shard, names, directory.threads), strict=True))
    if absent := [name for name, shard in weight_map.items() if name not in shards[shard]]:
        raise DamagedError(f"The shards of {directory} do not hold {listed(absent)}, which {entry} lists")
    weights = {name: shards[shard][name] for name, shard in weight_map.items()}
    tree = Tree(model=weights | {name: value for shard in shards.values() for name, value in shard.items()} | weights)
    if files := {name: file(name).text() for name in _DESCRIPTIONS if sizes.get(name) is not None}:
        tree["files"] = files
    if provenance is None:
        return Source(str(directory), "Hugging Face directory", tree)
    if METADATA in recorded:
        if sizes.get(METADATA) is None:
            raise DamagedError(f"{directory} is missing {METADATA}, which {PROVENANCE} lists")
        checker(file(METADATA), recorded[METADATA])()
        tree["metadata"] = from_json(file(METADATA).json(dict[str, Any]))
    return Source(str(directory), "release", tree, released_summary(provenance))


def from_json(metadata: dict[str, Any]) -> dict[str, Any]:
    """JSON has turned the class indices into text."""
    return {**metadata, **read_metadata(metadata)} if "schema_version" in metadata else metadata


def released_summary(provenance: Provenance) -> RunSummary:
    return RunSummary(step=provenance.step, metrics=provenance.metric, monitor=next(iter(provenance.metric), None))


def provenance_in(directory: Store, sizes: Sizes) -> Provenance | None:
    """None if there is none, or another tool's file has its name."""
    if not (size := sizes.get(PROVENANCE)):
        return None
    file = ForeignFile(directory, PROVENANCE, size)
    return file.json(Provenance) if b"ckptmgr_release" in file.contents() else None


def checker(file: ForeignFile, expected: Fingerprint | None) -> Callable[[], None]:
    """safetensors has no checksums, so a release's own are checked, once, before the first of its bytes is used."""

    @functools.cache
    def check() -> None:
        with reporting(f"read {file}"):
            if expected and fingerprint(file.directory, file.name, file.size) != expected:
                raise DamagedError(f"{file} does not match its SHA-256 in {PROVENANCE}")

    return check
