"""Telling foreign files and directories apart, by their contents."""

import re
from dataclasses import dataclass
from typing import Any

from ckptmgr.engine.lazy import Stored
from ckptmgr.errors import DamagedError, FormatError, listed
from ckptmgr.interop import dcp, hub
from ckptmgr.interop.files import ForeignFile
from ckptmgr.interop.flat_file import FlatFile, with_our_names
from ckptmgr.interop.lightning_file import is_lightning, lightning_source
from ckptmgr.interop.lightning_layout import VERSION
from ckptmgr.interop.safetensors_file import is_safetensors, read_safetensors
from ckptmgr.interop.source import Source, Tree
from ckptmgr.interop.states import is_state_dict, plain_weights, weights_in
from ckptmgr.interop.torch_file import Loaded, is_torch_file, read_torch_file
from ckptmgr.run.provenance import METADATA, PROVENANCE
from ckptmgr.run.records import parse
from ckptmgr.storage import Store, reporting

_RELEASED = "model.pt"
_LIGHTNING_REST = "meta.pt"
_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".bin")


@dataclass(frozen=True)
class Opener:
    allow_pickle: bool = False
    monitor: str | None = None

    def file(self, file: ForeignFile) -> Source:
        if file.name.endswith(hub.INDEX):
            return hub.hub_source(file.directory, listing(file.directory), file.name, self.allow_pickle)
        if file.name == dcp.METADATA:
            return self._dcp(file, listing(file.directory))
        head = file.head()
        if is_safetensors(head):
            return _safetensors_source(file)
        if is_torch_file(head):
            return self._interpret(read_torch_file(file, self.allow_pickle), file.directory, file.name)
        if file.name.endswith(_SUFFIXES) and (len(head) <= 8 or not head.strip(b"\0")):
            raise file.truncated() if len(head) <= 8 else DamagedError(f"{file} starts with zeros: it was never filled")
        if re.match(rb"\x80[\x02-\x05]", head):
            raise FormatError(f"{file} is a pickle, but not one that torch.save wrote. Save its weights with that.")
        is_text = re.fullmatch(rb"[\t\n\r -~]+", head[:200])
        start = f" It is text, which starts: {head[:80].decode()!r}." if is_text else ""
        raise FormatError(f"{file} is neither a torch.save nor a safetensors file.{start}")

    def at(self, place: Store) -> Source | None:
        """The one checkpoint that a file or a directory is. None if it is a directory of several, or of none."""
        if file := ForeignFile.at(place):
            return self.file(file)
        return self.directory(place, listing(place))

    def directory(self, directory: Store, sizes: hub.Sizes) -> Source | None:
        def file(name: str) -> ForeignFile:
            return ForeignFile(directory, name, sizes[name] or 0)

        names = [name for name, size in sizes.items() if size is not None]
        if dcp.METADATA in names:
            return self._dcp(file(dcp.METADATA), sizes)
        if any(name.endswith(".distcp") for name in names):
            raise DamagedError(f"{directory} is missing {dcp.METADATA}, so its save or its copy did not finish")
        indexes = [name for name in names if name.endswith((f".safetensors{hub.INDEX}", f".bin{hub.INDEX}"))]
        if entry := next((name for name in (*hub.ENTRIES, *indexes) if name in names), None):
            return hub.hub_source(directory, sizes, entry, self.allow_pickle)
        if shards := [name for name in names if hub.SHARD.fullmatch(name)]:
            raise DamagedError(f"{directory} has the shards {listed(sorted(shards), 3)}, but is missing their index")
        if provenance := hub.provenance_in(directory, sizes):
            if _RELEASED not in names:
                raise DamagedError(f"{directory} is missing the weights that its {PROVENANCE} lists")
            source = self.file(file(_RELEASED))
            source.summary = hub.released_summary(provenance)
            return source
        return None

    def _dcp(self, metadata: ForeignFile, sizes: hub.Sizes) -> Source:
        loaded = dcp.read_dcp(metadata, sizes, self.allow_pickle)
        if _LIGHTNING_REST in sizes and (rest := metadata.beside(_LIGHTNING_REST)):
            loaded = _joined(loaded, read_torch_file(rest, self.allow_pickle))
        source = self._interpret(loaded, *metadata.directory.split())
        source.kind = "DCP checkpoint"
        return source

    def _interpret(self, loaded: Loaded, directory: Store, name: str) -> Source:
        def beside(other: str) -> Source | None:
            return self.at(directory / other) if other != name else None

        location, values = str(directory / name), loaded.value
        if isinstance(values, dict) and is_lightning(values):
            return lightning_source(values, location, name, beside, self.monitor, unpickled=loaded.unpickled)
        if (flat := values if loaded.is_release else _flat(values)) is not None:
            return FlatFile(flat, location, name, beside, self.monitor, ours=loaded.is_release).source
        weights = weights_in(values)
        if weights is None or (weights is values and not is_state_dict(values)):
            held = f"the keys {listed(values)}" if isinstance(values, dict) and values else f"a {_kind(values)}"
            raise FormatError(f"{location} holds {held}. Weights are expected under 'model' or 'state_dict', or alone.")
        return Source(location, "state dict", Tree(model=plain_weights(weights, location, parallel=True)))


def listing(directory: Store) -> dict[str, int | None]:
    with reporting(f"list {directory}"):
        return directory.list()


def _kind(value: object) -> str:
    return "lone tensor" if isinstance(value, Stored) else type(value).__name__


def _flat(values: Any) -> dict[Any, Any] | None:
    if not isinstance(values, dict):
        return None
    renamed = values if "schema_version" in values else with_our_names(values)
    if weights_in(renamed.get("model")) is not None or ("schema_version" in values and renamed.get("model") == {}):
        return renamed
    # DCP's recipes put everything in one stateful object.
    return _flat(next(iter(values.values()))) if len(values) == 1 else None


def _joined(sharded: Loaded, rest: Loaded) -> Loaded:
    """Lightning's sharded strategies leave weights and optimizers to DCP, and save the rest beside them."""
    if not isinstance(rest.value, dict):
        return sharded
    values = {**rest.value, **sharded.value}
    if VERSION in values:
        values["state_dict"] = values.pop("model" if "model" in sharded.value else "state_dict", None)
        if count := sum(bool(re.fullmatch(r"optimizer_\d+", key)) for key in sharded.value):
            values["optimizer_states"] = [values.pop(f"optimizer_{position}", None) for position in range(count)]
    return Loaded(values, sharded.unpickled or rest.unpickled)


def _safetensors_source(file: ForeignFile) -> Source:
    contents = read_safetensors(file)
    tree = Tree(model=contents.tensors | contents.tied())
    if "ckptmgr" not in contents.notes:
        tree["model"] = plain_weights(tree["model"], str(file), parallel=False)
    elif METADATA in contents.notes:
        tree["metadata"] = hub.from_json(parse(contents.notes[METADATA].encode(), dict[str, Any], str(file)))
    return Source(str(file), "safetensors file", tree)
