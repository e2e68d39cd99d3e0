"""`ckptmgr publish`, `average` and `convert`: the commands that write weights in another form."""

import sys
from typing import Annotated, Any

from ckptmgr.cli.arguments import AllowPickle, RunArgument, SourceArgument, Storage, Which, option, positional
from ckptmgr.cli.sources import parse_storage, parse_which, read_run, require, store_at
from ckptmgr.cli.terminal import progress_bar, say
from ckptmgr.errors import OptionError
lazy from ckptmgr.config import read_metadata
lazy from ckptmgr.release import averaging, publishing
lazy from ckptmgr.release.convert import convert as convert_source

_FILE = "A file, or a directory of them, to go beside the weights. Repeatable."
_METADATA = "Laid over the source's own. FILE is YAML or JSON. Repeatable."

Destination = Annotated[str | None, positional("[DEST]")]
DType = Annotated[str | None, option("--dtype DTYPE", "float16, bfloat16 or float32.")]
ShardSize = Annotated[str | None, option("--max-shard-size SIZE", "Of each file in a directory, such as 2GB.")]
Files = Annotated[list[str] | None, option("--file PATH", _FILE)]
Metadata = Annotated[list[str] | None, option("--metadata -m KEY=VALUE|FILE", _METADATA)]


def publish(
    source: SourceArgument,
    destination: Destination = None,
    which: Which = "release",
    dtype: DType = None,
    max_shard_size: ShardSize = None,
    metadata: Metadata = None,
    files: Files = None,
    allow_pickle: AllowPickle = False,
    storage: Storage = None,
) -> None:
    """Release the best weights, without training state.

    A DEST that ends in .pt or .safetensors is one file, and any other is a directory of safetensors. With none, they
    go to release/ in the run. A run that was never scored gives its last weights.

    \b
    Example:
      ckptmgr publish runs/exp model.pt --dtype float16
      ckptmgr publish runs/llm hub/ --max-shard-size 2GB --file tokenizer/
    """
    origin, chosen = require(store_at(source, storage)), parse_which(which)
    options = _options(metadata, storage, files, dtype=dtype, max_shard_size=max_shard_size, which=chosen)
    with progress_bar("Publishing") as progress:
        place = publishing.publish(origin, destination, progress=progress, allow_pickle=allow_pickle, **options)
    _tell_scripts(place)


def average(
    run: RunArgument,
    destination: Destination = None,
    best: Annotated[int | None, option("--best K", "Average the K best checkpoints.", min=1)] = None,
    last: Annotated[int | None, option("--last K", "Average the K newest checkpoints.", min=1)] = None,
    dtype: DType = None,
    max_shard_size: ShardSize = None,
    metadata: Metadata = None,
    files: Files = None,
    storage: Storage = None,
) -> None:
    """Release the mean weights of several checkpoints.

    DEST is as in publish. The run must have kept that many: see the options keep_best and keep_last.

    \b
    Example:
      ckptmgr average runs/exp soup.pt --best 3
    """
    if (best is None) == (last is None):
        raise OptionError("Give either --best K or --last K.")
    origin = read_run(store_at(run, storage)).store
    options = _options(metadata, storage, files, dtype=dtype, max_shard_size=max_shard_size)
    with progress_bar("Averaging") as progress:
        place = averaging.average(origin, destination, best=best, last=last, progress=progress, **options)
    _tell_scripts(place)


def convert(
    source: SourceArgument,
    destination: Annotated[str, positional("DEST")],
    which: Which = "last",
    metadata: Metadata = None,
    allow_pickle: AllowPickle = False,
    storage: Storage = None,
) -> None:
    """Turn a training state into another format.

    A DEST that ends in .pt becomes a LibreYOLO training file, one in .ckpt a Lightning checkpoint, and any other a
    new run. The source stays as it is.

    \b
    Example:
      ckptmgr convert old_run/weights/last.pt runs/exp
      ckptmgr convert runs/exp best.ckpt --which best
    """
    origin, target = require(store_at(source, storage)), store_at(destination, storage)
    chosen, options = parse_which(which), _options(metadata, storage)
    with progress_bar("Converting", counting=False):
        place = convert_source(origin, target.url, which=chosen, allow_pickle=allow_pickle, **options)
    _tell_scripts(place)


def _tell_scripts(place: str) -> None:
    """For `$(ckptmgr publish ...)`. A person has just read it in the log."""
    if not sys.stdout.isatty():
        say(place)


def _options(metadata: Metadata, storage: Storage, files: Files = None, **others: Any) -> dict[str, Any]:
    beside = {"files": [store_at(file, storage).url for file in files]} if files else {}
    given = read_metadata(metadata) if metadata else None
    return {"metadata": given, "storage_options": parse_storage(storage), **beside, **others}
