"""Arguments and options that several commands share."""

import re
from typing import Annotated, Any

import msgspec
import typer

from ckptmgr.errors import OptionError

RunArgument = Annotated[str, typer.Argument(metavar="RUN", hidden=True)]
SourceArgument = Annotated[str, typer.Argument(metavar="SOURCE", hidden=True)]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]
AllowPickle = Annotated[
    bool, typer.Option("--allow-pickle", help="Let a foreign file run the code in it. Only for files that you trust.")
]
OnlyWhich = Annotated[
    str | None, typer.Option("--which", metavar="WHICH", help="Of a run, only this: last, best or a step.")
]
Which = Annotated[
    str, typer.Option("--which", metavar="WHICH", show_default=False, help="Of a run: last, best or a step.")
]
Storage = Annotated[
    str | None,
    typer.Option(
        "--storage-options",
        metavar="JSON",
        envvar="CKPTMGR_STORAGE_OPTIONS",
        help="Options for fsspec, such as '{\"anon\": true}'.",
    ),
]


def parse_storage(text: str | None) -> dict[str, Any] | None:
    try:
        return msgspec.json.decode(text, type=dict[str, Any]) if text else None
    except ValueError as error:  # the text itself may hold a secret
        raise OptionError(f"Storage options must be a JSON object, such as '{{\"anon\": true}}': {error}.") from None


def parse_step(text: str) -> int | None:
    """Also with the commas that the commands print."""
    return int(text.replace(",", "")) if re.fullmatch(r"[0-9]{1,18}|[0-9]{1,3}(,[0-9]{3}){1,5}", text) else None


def parse_which(text: str) -> str | int:
    step = parse_step(text)
    if step is None and text not in ("last", "best", "release"):
        raise OptionError(f"Choose last, best or a step, not {text!r}.")
    return text if step is None else step
