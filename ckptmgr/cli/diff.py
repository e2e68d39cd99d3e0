"""`ckptmgr diff`."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from ckptmgr.cli.arguments import AllowPickle, Json, Storage, parse_which
from ckptmgr.cli.formatting import counted, describe_source, format_percent, format_value, short_path
from ckptmgr.cli.sources import store_at, use
from ckptmgr.cli.terminal import Styled, print_json, progress_bar, say, table
lazy from ckptmgr.interop.comparing import Difference, TensorChange, compare
lazy from ckptmgr.interop.source import Source


def diff(
    a: Annotated[str, typer.Argument(metavar="A", hidden=True)],
    b: Annotated[str | None, typer.Argument(metavar="[B]", hidden=True)] = None,
    which_a: Annotated[
        str | None, typer.Option("--which-a", "-a", metavar="WHICH", help="If A is a run: last, best or a step.")
    ] = None,
    which_b: Annotated[str, typer.Option("--which-b", "-b", metavar="WHICH", help="The same for B.")] = "last",
    live: Annotated[bool, typer.Option("--live", help="Compare the live weights, not the released ones.")] = False,
    top: Annotated[int, typer.Option(min=0, metavar="N", help="Lines to show of each list of tensors.")] = 10,
    as_json: Json = False,
    allow_pickle: AllowPickle = False,
    storage: Storage = None,
) -> None:
    """Compare the settings and weights of two sources.

    A run stands for its last checkpoint. Given one run alone, this compares its best with its last. A tensor's change
    is the length of the difference over the length of the tensor in A.

    \b
    Example:
      ckptmgr diff runs/exp runs/other
      ckptmgr diff runs/exp -a 1000 -b 2000
      ckptmgr diff pretrained.pt release/
    """
    stores = store_at(a, storage), store_at(a if b is None else b, storage)
    whiches = parse_which(which_a or ("best" if b is None else "last")), parse_which(which_b)
    first, second = (
        use(store, lambda source: source, allow_pickle, which) for store, which in zip(stores, whiches, strict=True)
    )

    with progress_bar("Comparing") as progress:
        difference = compare(first, second, live=live, progress=progress)
    if as_json:
        _print_json(first, second, difference)
        return
    sides = (("A", first), ("B", second))
    table([(side, "bold"), short_path(item.location), describe_source(item, live)] for side, item in sides)
    _print_settings(difference.settings)
    _print_structure(difference, top)
    _print_movement(difference, top)


def _print_json(a: Source, b: Source, difference: Difference) -> None:
    sides = {
        side: {"path": item.location, "step": item.summary.step, "metrics": item.summary.metrics}
        for side, item in (("a", a), ("b", b))
    }
    moved = [
        {"name": item.name, "relative": item.relative, "distance": item.distance, "largest": item.largest}
        for item in difference.moved
    ]
    print_json({**sides, **vars(difference), "compared": len(difference.compared), "moved": moved})


def _section(title: str, rows: Sequence[Sequence[Styled]], limit: int | None = None) -> None:
    if rows:
        say()
        say((title, "bold"))
        table(rows[:limit], indent=2)
        if limit is not None and len(rows) > limit:
            say((f"  and {len(rows) - limit:,} more", "dim"))


def _print_settings(changes: dict[str, dict[str, Any]]) -> None:
    def row(key: str, pair: dict[str, Any]) -> list[Styled]:
        sign = ("~", "yellow") if len(pair) == 2 else ("-", "red") if "a" in pair else ("+", "green")
        return [sign, key, " -> ".join(format_value(value) for value in pair.values())]

    # A release has no config, and listing all of the other side's would bury the rest.
    by_section: dict[str, set[str]] = {}
    for key, pair in changes.items():
        by_section.setdefault(key.partition(".")[0], set()).update(pair)
    counts = Counter(key.partition(".")[0] for key in changes)
    folded = {section: sides for section, sides in by_section.items() if len(sides) == 1 and counts[section] > 12}
    rows = [row(key, pair) for key, pair in changes.items() if key.partition(".")[0] not in folded]
    for section, (side,) in folded.items():
        rows.append([*row(section, {side: None})[:2], f"{counts[section]:,} keys only in {side.upper()}"])
    _section("Settings", rows)


def _print_structure(difference: Difference, top: int) -> None:
    _section("Tensors only in A", [[("-", "red"), n, str(shape)] for n, shape in difference.removed.items()], top)
    _section("Tensors only in B", [[("+", "green"), n, str(shape)] for n, shape in difference.added.items()], top)
    _section("Reshaped", [[("~", "yellow"), n, f"{a} -> {b}"] for n, (a, b) in difference.reshaped.items()], top)
    casts = Counter(difference.retyped.values())
    _section("Cast", [[("~", "yellow"), counted(n, "tensor"), f"{a} -> {b}"] for (a, b), n in casts.items()])


def _print_movement(difference: Difference, top: int) -> None:
    moved, compared = difference.moved, counted(len(difference.compared), "tensor")
    say()
    if not moved:
        say(f"The values of {compared} in common are equal." if difference.compared else "No tensors are in common.")
        return
    say((f"{len(moved):,} of {compared} moved", "bold"))
    furthest = max((item.relative for item in moved if math.isfinite(item.relative) and not item.is_integer), default=0)

    def row(item: TensorChange) -> list[Styled]:
        if math.isfinite(item.relative):
            bar = "█" * math.ceil(20 * item.relative / furthest) if furthest and not item.is_integer else ""
            return [item.name, format_percent(item.relative), f"{item.largest:.3g}", (bar, "cyan")]
        return [item.name, "from zero" if math.isfinite(item.distance) else "not finite", f"{item.largest:.3g}", ""]

    if top:
        table(map(row, moved[:top]), ["TENSOR", "CHANGE", "LARGEST STEP", ""], right=(1, 2), indent=2)
