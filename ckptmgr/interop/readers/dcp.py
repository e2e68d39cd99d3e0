"""A directory of `torch.distributed.checkpoint`, also as Lightning's sharded strategies leave it."""

import re

from ckptmgr.errors import DamagedError
from ckptmgr.interop.files.dcp import METADATA, read_dcp
from ckptmgr.interop.files.foreign import ForeignDirectory, ForeignFile
from ckptmgr.interop.files.torch_save import Loaded, read_torch_file
from ckptmgr.interop.lightning_layout import VERSION
from ckptmgr.interop.readers.base import Opener, Saved, SourceReader
from ckptmgr.interop.source import Source


class DcpReader(SourceReader):
    def file(self, file: ForeignFile, opener: Opener) -> Source | None:
        return _source(file, ForeignDirectory(file.directory), opener) if file.name == METADATA else None

    def directory(self, directory: ForeignDirectory, opener: Opener) -> Source | None:
        if metadata := directory.files.get(METADATA):
            return _source(metadata, directory, opener)
        if any(name.endswith(".distcp") for name in directory.files):
            raise DamagedError(f"{directory} is missing {METADATA}, so its save or its copy did not finish")
        return None


def _source(metadata: ForeignFile, directory: ForeignDirectory, opener: Opener) -> Source:
    loaded = read_dcp(metadata, directory, opener.allow_pickle)
    if rest := directory.files.get("meta.pt"):
        loaded = _joined(loaded, read_torch_file(rest, opener.allow_pickle))
    source = opener.contents(Saved(*loaded, *directory.store.split()))
    source.kind = "DCP checkpoint"
    return source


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
