"""`ckptmgr diff`."""

import math
from collections import Counter
from typing import Annotated, Any

from ckptmgr.cli.arguments import AllowPickle, Json, Storage, option, positional
from ckptmgr.cli.formatting import counted, describe_source, format_percent, format_value, short_path
from ckptmgr.cli.sources import parse_which, store_at, use
from ckptmgr.cli.terminal import Styled, print_json, progress_bar, say, section, table
lazy from ckptmgr.interop.comparing import Difference, TensorChange, compare
lazy from ckptmgr.interop.source import Source


def diff(
    a: Annotated[str, positional("A")],
    b: Annotated[str | None, positional("[B]")] = None,
    which_a: Annotated[str | None, option("--which-a -a WHICH", "If A is a run: last, best or a step.")] = None,
    which_b: Annotated[str, option("--which-b -b WHICH", "The same for B.")] = "last",
    live: Annotated[bool, option("--live", "Compare the live weights, not the released ones.")] = False,
    top: Annotated[int, option("--top N", "Lines to show of each list of tensors.", min=0)] = 10,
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
    chosen = parse_which(which_a or ("best" if b is None else "last")), parse_which(which_b)
    first = use(stores[0], lambda source: source, allow_pickle, chosen[0])
    second = use(stores[1], lambda source: source, allow_pickle, chosen[1])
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
    def side(source: Source) -> dict[str, Any]:
        return {"path": source.location, "step": source.summary.step, "metrics": source.summary.metrics}

    fields = ("name", "relative", "distance", "largest")
    moved = [{field: getattr(item, field) for field in fields} for item in difference.moved]
    print_json({"a": side(a), "b": side(b), **vars(difference), "compared": len(difference.compared), "moved": moved})


def _print_settings(changes: dict[str, dict[str, Any]]) -> None:
    def row(key: str, pair: dict[str, Any]) -> list[Styled]:
        sign = ("~", "yellow") if len(pair) == 2 else ("-", "red") if "a" in pair else ("+", "green")
        return [sign, key, " -> ".join(format_value(value) for value in pair.values())]

    # A release has no config, and listing all of the other side's would bury the rest.
    sides: dict[str, set[str]] = {}
    for key, pair in changes.items():
        sides.setdefault(key.partition(".")[0], set()).update(pair)
    counts = Counter(key.partition(".")[0] for key in changes)
    folded = {group: found for group, found in sides.items() if len(found) == 1 and counts[group] > 12}
    rows = [row(key, pair) for key, pair in changes.items() if key.partition(".")[0] not in folded]
    for group, (side,) in folded.items():
        rows.append([*row(group, {side: None})[:2], f"{counts[group]:,} keys only in {side.upper()}"])
    section("Settings", rows)


def _print_structure(difference: Difference, top: int) -> None:
    section("Tensors only in A", [[("-", "red"), n, str(shape)] for n, shape in difference.removed.items()], top)
    section("Tensors only in B", [[("+", "green"), n, str(shape)] for n, shape in difference.added.items()], top)
    section("Reshaped", [[("~", "yellow"), n, f"{a} -> {b}"] for n, (a, b) in difference.reshaped.items()], top)
    casts = Counter(difference.retyped.values())
    section("Cast", [[("~", "yellow"), counted(n, "tensor"), f"{a} -> {b}"] for (a, b), n in casts.items()])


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
