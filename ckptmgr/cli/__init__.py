"""The `ckptmgr` command. A command that needs torch imports it when it runs, so that the others start at once."""

import io
import sys
from collections.abc import Sequence
from typing import Annotated

import typer
from typer.core import TyperArgument, TyperCommand

from ckptmgr.cli import copy, diff, ls, plot, prune, releasing, resume, show, verify
from ckptmgr.cli.terminal import complain
from ckptmgr.errors import CheckpointError, OptionError
from ckptmgr.version import __version__


class _Command(TyperCommand):
    def collect_usage_pieces(self, ctx: object) -> list[str]:
        """The arguments as they are typed. Each command's own text explains them."""
        return ["[OPTIONS]", *(str(item.metavar) for item in self.params if isinstance(item, TyperArgument))]


app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # they would print local variables, credentials among them
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
_INSPECTING = (ls.ls, show.show, verify.verify, diff.diff)
_RELEASING = (releasing.publish, releasing.convert, releasing.average)
for _command in (resume.resume, *_INSPECTING, *_RELEASING, prune.prune, copy.copy, plot.plot):
    app.command(cls=_Command)(_command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"ckptmgr {__version__}")
        raise typer.Exit


@app.callback()
def _overview(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Look after training checkpoints, on disk or at any fsspec URL.

    A SOURCE is a run, one checkpoint, a release, or another tool's file. The exit code is 0 if all is well, 1 after a
    failure or if damage was found, and 2 for a mistake in the command.

    \b
    Example:
      ckptmgr ls runs/exp
      ckptmgr resume runs/exp
      ckptmgr publish runs/exp release/
    """


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a pipe on Windows has no room for a sparkline
    try:
        app(arguments, prog_name="ckptmgr")
    except (CheckpointError, OSError) as error:
        complain(str(error))
        sys.exit(2 if isinstance(error, OptionError) else 1)
