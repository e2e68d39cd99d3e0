"""All that reaches the terminal passes through here, where text from a file becomes plain text without secrets."""

import json
import sys
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text
lazy from rich import progress

from ckptmgr.log import printable
from ckptmgr.redact import redact_text
from ckptmgr.run.checkpoint import Progress

Styled = str | tuple[str, str]
"""Text, or text and its style."""


def _plain(piece: Styled) -> tuple[str, str]:
    text, style = (piece, "") if isinstance(piece, str) else piece
    text = redact_text(text) if len(text) > 8 else text
    return text if text.isprintable() else printable(text), style


def _write(lines: Iterable[Sequence[tuple[str, str]]], *, stderr: bool = False) -> None:
    console = Console(stderr=stderr, soft_wrap=True)
    for line in lines:
        if console.is_terminal:
            console.print(Text.assemble(*line))
        else:  # rich takes half a millisecond over a line
            print("".join(text for text, _ in line), file=console.file)
    console.file.flush()


def say(*pieces: Styled, stderr: bool = False) -> None:
    _write([[_plain(piece) for piece in pieces]], stderr=stderr)


def complain(message: str) -> None:
    say(("ckptmgr: ", "bold red"), " ".join(message.splitlines()), stderr=True)


def table(
    rows: Iterable[Sequence[Styled]], header: Sequence[str] = (), *, right: Container[int] = (), indent: int = 0
) -> None:
    """Aligned columns that are never cut or wrapped, so that they can be copied and searched."""
    heading = [[(name, "bold") for name in header]] if header else []
    cells = [[_plain(cell) for cell in row] for row in (*heading, *rows)]
    widths = [max(cell_len(text) for text, _ in column) for column in zip(*cells, strict=True)]

    def line(row: list[tuple[str, str]]) -> list[tuple[str, str]]:
        pieces, gap = [], indent
        for column, (text, style) in enumerate(row):
            spare = widths[column] - cell_len(text)
            before = spare if column in right else 0
            if text:
                pieces += [(" " * (gap + before), ""), (text, style)]
            gap = spare - before + 2 if text else gap + spare + 2
        return pieces

    _write(map(line, cells))


def section(title: str, rows: Sequence[Sequence[Styled]], limit: int | None = None, where_else: str = "") -> None:
    """A table under a title, cut short after `limit` rows. With no rows, nothing is printed."""
    if rows:
        say()
        say((title, "bold"))
        table(rows[:limit], indent=2)
        if limit is not None and len(rows) > limit:
            say((f"  and {len(rows) - limit:,} more{where_else}", "dim"))


def print_json(value: object) -> None:
    """Strict JSON in ASCII, which escapes every control character. NaN and the infinities become null."""
    loose = json.dumps(value, default=str)
    print(json.dumps(json.loads(loose, parse_constant=lambda _: None), indent=2).replace("\x7f", "\\u007f"))


@contextmanager
def progress_bar(action: str, total: int | None = None, *, counting: bool = True) -> Iterator[Progress]:
    """Counts bytes, only at a terminal, and leaves nothing behind."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    columns = [progress.BarColumn(), *([progress.DownloadColumn(), progress.TransferSpeedColumn()] if counting else [])]
    clock = progress.TimeRemainingColumn() if total else progress.TimeElapsedColumn()
    with progress.Progress(action, *columns, clock, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(action, total=total)
        yield lambda count: bar.advance(task, count)
