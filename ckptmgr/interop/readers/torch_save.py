"""A file of `torch.save`, whose contents go to every reader, and a state dict that was saved alone."""

from ckptmgr.interop.files.foreign import ForeignFile
from ckptmgr.interop.files.torch_save import is_torch_file, read_torch_file
from ckptmgr.interop.readers.base import Opener, Saved, SourceReader
from ckptmgr.interop.source import Source, Tree
from ckptmgr.interop.states import is_state_dict, plain_weights, weights_in


class TorchSaveReader(SourceReader):
    suffixes = (".pt", ".pth")

    def file(self, file: ForeignFile, opener: Opener) -> Source | None:
        if not is_torch_file(file.head()):
            return None
        return opener.contents(Saved(*read_torch_file(file, opener.allow_pickle), file.directory, file.name))

    def contents(self, saved: Saved, opener: Opener) -> Source | None:
        weights = weights_in(saved.value)
        if weights is None or (weights is saved.value and not is_state_dict(weights)):
            return None
        return Source(saved.location, "state dict", Tree(model=plain_weights(weights, saved.location, parallel=True)))
