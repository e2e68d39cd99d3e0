"""`load` and `load_weights`."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from ckptmgr.engine.lazy import materialize
from ckptmgr.engine.load_hooks import announce_loading
from ckptmgr.engine.weights import Weights
from ckptmgr.errors import OptionError, listed
from ckptmgr.interop.resolve import SourceLike, use_source
from ckptmgr.interop.source import Source
from ckptmgr.interop.states import under_live_names
from ckptmgr.storage import StorageOptions


def load(
    source: SourceLike,
    which: str | int = "last",
    *,
    keys: Iterable[str] | None = None,
    storage_options: StorageOptions = None,
    allow_pickle: bool = False,
) -> dict[str, Any]:
    """Read a checkpoint as one flat dict on the CPU, with keys such as `model`, `optimizer` and `epoch`.

    Args:
        source: A run, a checkpoint, a release, or another tool's file or directory, as a path or URL.
        which: From a run: `"last"`, `"best"` or a step.
        keys: Read only these keys.
        storage_options: Options for fsspec, such as credentials.
        allow_pickle: Let the file run code as it loads. Only for files that you trust.
    """
    wanted = None if keys is None else [keys] if isinstance(keys, str) else list(keys)

    def read(opened: Source) -> dict[str, Any]:
        flat = opened.flat()
        if absent := [key for key in wanted or () if key not in flat]:
            raise OptionError(f"{opened.location} has no {listed(absent)}. It has {listed(flat, 40)}.")
        state: dict[str, Any] = materialize(flat if wanted is None else {key: flat[key] for key in wanted})
        return state

    return use_source(source, read, which, storage_options=storage_options, allow_pickle=allow_pickle)


def load_weights[Model: nn.Module](
    model: Model,
    source: SourceLike,
    which: str | int = "release",
    *,
    storage_options: StorageOptions = None,
    allow_pickle: bool = False,
) -> Model:
    """Load weights into `model`, and return it. Names and shapes must all match, or it raises `MismatchError`.

    By default they are the weights that `publish` would release: the best, or the last of a run without scores.
    The other arguments are as in `load`.
    """
    announce_loading(model)
    weights = Weights(model)

    def read(opened: Source) -> None:
        weights.load(_weights_for(weights.live(), opened), opened.location)

    use_source(source, read, which, storage_options=storage_options, allow_pickle=allow_pickle)
    return model


def _weights_for(live: Mapping[str, Any], source: Source) -> dict[str, Any]:
    whole = under_live_names(source.scored_weights(), live)  # the module around the network will do too
    return whole if whole.keys() == live.keys() else under_live_names(source.released_weights(), live)
