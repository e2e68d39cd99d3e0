"""`ckptmgr plot`."""

from importlib.util import find_spec
from typing import Annotated

from ckptmgr.cli.arguments import RunArgument, Storage, option
from ckptmgr.cli.formatting import base_name, short_path
from ckptmgr.cli.ls import Metric, chosen_metric
from ckptmgr.cli.sources import read_run, store_at
from ckptmgr.cli.terminal import say
from ckptmgr.errors import CheckpointError, NotFoundError, OptionError
from ckptmgr.run.timeline import Timeline
from ckptmgr.storage import reporting
lazy from ckptmgr.cli.chart import render

_OUTPUT = option("--output -o FILE", "A .png, .svg or .pdf. By default NAME-history.png, here.")


def plot(
    run: RunArgument, output: Annotated[str | None, _OUTPUT] = None, metric: Metric = None, storage: Storage = None
) -> None:
    """Draw the metric and the cost of saving over steps.

    It marks the best and the kept checkpoints, resumes and rollbacks. Pruned checkpoints stay in the picture.

    \b
    Example:
      ckptmgr plot runs/exp
      ckptmgr plot runs/exp --metric val/loss -o loss.svg
    """
    timeline = Timeline.read(read_run(store_at(run, storage)))
    target = store_at(output or f"{base_name(timeline.listing.store)}-history.png", storage)
    directory, name = target.split()
    image_format = name.rpartition(".")[2].lower()
    if image_format not in ("png", "svg", "pdf"):
        raise OptionError(f"The picture's name must end in .png, .svg or .pdf, and {name} does not.")
    metric = chosen_metric(timeline, metric)
    if not metric and not timeline.saves:
        raise NotFoundError(f"{timeline.listing.store} has no scores or saves to draw yet.")
    if not find_spec("matplotlib"):
        raise CheckpointError("Drawing needs matplotlib. Install ckptmgr's extra [plot], or: pip install matplotlib")

    image = render(timeline, metric, image_format)
    with reporting(f"write {target}"):
        directory.create()
        directory.put(name, image)
    say("Wrote ", (short_path(target), "bold"), ".")
