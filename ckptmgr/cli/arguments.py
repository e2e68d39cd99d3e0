"""Arguments and options that several commands share."""

from typing import Annotated, Any

import typer


def positional(metavar: str) -> Any:
    """The help does not list it, since each command's own text explains it."""
    return typer.Argument(metavar=metavar, hidden=True)


def option(usage: str, text: str, **settings: Any) -> Any:
    """Written as it is typed: its names, and then a word for its value if it takes one, as in `--output -o FILE`."""
    words = usage.split()
    metavar = None if words[-1].startswith("-") else words.pop()
    return typer.Option(*words, metavar=metavar, help=text, **settings)


_STORAGE = "Options for fsspec, such as '{\"anon\": true}'."
_PICKLE = "Let a foreign file run the code in it. Only for files that you trust."

RunArgument = Annotated[str, positional("RUN")]
SourceArgument = Annotated[str, positional("SOURCE")]
Json = Annotated[bool, option("--json", "Print JSON, for programs.")]
AllowPickle = Annotated[bool, option("--allow-pickle", _PICKLE)]
OnlyWhich = Annotated[str | None, option("--which WHICH", "Of a run, only this: last, best or a step.")]
Which = Annotated[str, option("--which WHICH", "Of a run: last, best or a step.", show_default=False)]
Storage = Annotated[str | None, option("--storage-options JSON", _STORAGE, envvar="CKPTMGR_STORAGE_OPTIONS")]
