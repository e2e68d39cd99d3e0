"""One safetensors file: anybody's weights, or a release of ours with its metadata in the header."""

from typing import Any

from ckptmgr.interop.files.foreign import ForeignFile
from ckptmgr.interop.files.safetensors import is_safetensors, read_safetensors
from ckptmgr.interop.readers.base import Opener, SourceReader
from ckptmgr.interop.readers.release import from_json
from ckptmgr.interop.source import Source, Tree
from ckptmgr.interop.states import plain_weights
from ckptmgr.run.provenance import METADATA
from ckptmgr.run.records import parse


class SafetensorsReader(SourceReader):
    suffixes = (".safetensors",)

    def file(self, file: ForeignFile, opener: Opener) -> Source | None:
        if not is_safetensors(file.head()):
            return None
        weights, notes = read_safetensors(file)
        tree = Tree(model=weights if "ckptmgr" in notes else plain_weights(weights, str(file), parallel=False))
        if "ckptmgr" in notes and METADATA in notes:
            tree["metadata"] = from_json(parse(notes[METADATA].encode(), dict[str, Any], str(file)))
        return Source(str(file), "safetensors file", tree)
