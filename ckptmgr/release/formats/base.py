"""What a release format answers."""

from torch import nn

from ckptmgr.release.draft import Draft
from ckptmgr.release.streaming import Producer
from ckptmgr.storage import Store


class ReleaseFormat:
    """One way to store a release. It overrides what applies to it, and at least `files` or `file`."""

    suffixes: tuple[str, ...] = ()
    """A destination with one of these is one file, which `file` writes."""
    entries: tuple[str, ...] = ()
    """The names by which a loader finds the weights in a directory."""
    stands_alone = False
    """Whether the entry of a directory is a whole release by itself. `publish` then returns its path."""

    def describe(self, module: nn.Module) -> dict[str, str]:
        """Text files that only the live model can give. This runs at each save, and the checkpoint keeps them."""
        return {}

    def revise(self, texts: dict[str, str], draft: Draft) -> dict[str, str]:
        """The described files as they go beside the weights. Every format is asked, whichever writes those."""
        return texts

    def accepts(self, draft: Draft) -> bool:
        """Whether this format is the one to write the release."""
        return draft.request.suffix in self.suffixes

    def prepare(self, draft: Draft) -> None:
        """Settle the tensors to store. Here a format can refuse, rename, drop or replace some."""
        draft.prepare(draft.weights)

    def file(self, draft: Draft) -> Producer:
        """The release as one file."""
        raise NotImplementedError

    def files(self, draft: Draft) -> dict[str, Producer]:
        """The release as the files of a directory. The last is the entry."""
        return {self.entries[0]: self.file(draft)}

    def holds_weights(self, name: str) -> bool:
        """Whether a file of this name in a directory is the format's own."""
        return name in self.entries

    def is_marked(self, directory: Store, name: str, size: int) -> bool:
        """Whether a lone file shows that `publish` wrote it. No other is ever replaced."""
        return False
