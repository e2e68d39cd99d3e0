"""A directory in the Hugging Face layout, which our own directory releases have too."""

import re
from typing import Any

import msgspec

from ckptmgr.errors import DamagedError, listed
from ckptmgr.interop.files.foreign import ForeignDirectory, ForeignFile
from ckptmgr.interop.files.safetensors import read_safetensors
from ckptmgr.interop.files.torch_save import read_torch_file
from ckptmgr.interop.readers.base import Opener, SourceReader
from ckptmgr.interop.readers.release import checker, from_json, listed_file, provenance_in, released_summary
from ckptmgr.interop.source import Source, Tree
from ckptmgr.interop.states import is_state_dict
from ckptmgr.run.checkpoint import Scratch
from ckptmgr.run.provenance import METADATA
from ckptmgr.threads import parallel_map

INDEX = ".index.json"
ENTRIES = ("model.safetensors", f"model.safetensors{INDEX}", "pytorch_model.bin", f"pytorch_model.bin{INDEX}")
"""In the order in which transformers looks for them."""
SHARD = re.compile(r".+-\d{5}-of-\d{5}\.(safetensors|bin)")
_DESCRIPTIONS = ("config.json", "generation_config.json")


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class HuggingFaceReader(SourceReader):
    def file(self, file: ForeignFile, opener: Opener) -> Source | None:
        return _source(ForeignDirectory(file.directory), file, opener) if file.name.endswith(INDEX) else None

    def directory(self, directory: ForeignDirectory, opener: Opener) -> Source | None:
        files = directory.files
        indexes = [name for name in files if name.endswith((f".safetensors{INDEX}", f".bin{INDEX}"))]
        if entry := next((files[name] for name in (*ENTRIES, *indexes) if name in files), None):
            return _source(directory, entry, opener)
        if shards := sorted(filter(SHARD.fullmatch, files)):
            raise DamagedError(f"{directory} has the shards {listed(shards, 3)}, but is missing their index")
        return None


def _source(directory: ForeignDirectory, entry: ForeignFile, opener: Opener) -> Source:
    files, provenance, scratch = directory.files, provenance_in(directory), Scratch()
    recorded = provenance.files if provenance else {}

    def open_shard(name: str) -> dict[str, Any]:
        if not name.endswith(".safetensors"):
            if not is_state_dict(weights := read_torch_file(files[name], opener.allow_pickle).value):
                raise DamagedError(f"{files[name]} does not hold a state dict")
            return dict(weights)
        return read_safetensors(files[name], scratch, checker(files[name], recorded.get(name)))[0]

    weight_map = entry.json(_Index).weight_map if entry.name.endswith(INDEX) else {}
    names = sorted(set(weight_map.values())) if entry.name.endswith(INDEX) else [entry.name]
    if missing := [name for name in names if name not in files]:
        total = f"of {len(names)} that {entry.name} lists"
        raise DamagedError(f"{directory} is missing the shard {listed(missing)}, {total}")
    shards = dict(zip(names, parallel_map(open_shard, names, directory.store.threads), strict=True))
    if absent := [name for name, shard in weight_map.items() if name not in shards[shard]]:
        raise DamagedError(f"The shards of {directory} do not hold {listed(absent)}, which {entry.name} lists")
    weights = {name: shards[shard][name] for name, shard in weight_map.items()}
    tree = Tree(model=weights | {name: value for shard in shards.values() for name, value in shard.items()} | weights)
    if texts := {name: files[name].text() for name in _DESCRIPTIONS if name in files}:
        tree["files"] = texts
    if provenance is None:
        return Source(str(directory), "Hugging Face directory", tree)
    if METADATA in recorded:
        checker(listed_file(directory, METADATA), recorded[METADATA])()
        tree["metadata"] = from_json(files[METADATA].json(dict[str, Any]))
    return Source(str(directory), "release", tree, released_summary(provenance))
