"""The formats of a release, each in a file of its own. docs/how-to/add-a-format.md adds one."""

import os

from torch import nn

from ckptmgr.errors import OptionError
from ckptmgr.release.draft import Draft
from ckptmgr.release.formats import pt, safetensors, transformers
from ckptmgr.release.formats.base import ReleaseFormat

FORMATS: list[ReleaseFormat] = [
    pt.PtFormat(),
    transformers.TransformersFormat(),
    safetensors.SafetensorsFormat(),
]
"""They are asked in this order, and the first that accepts a release writes it."""


def describe(module: nn.Module) -> dict[str, str]:
    """The text files that a checkpoint keeps, so that it can be released without the model's code."""
    return {name: text for each in FORMATS for name, text in each.describe(module).items()}


def format_for(draft: Draft) -> ReleaseFormat:
    for each in FORMATS:
        if draft.request.suffix in ("", *each.suffixes) and each.accepts(draft):
            return each
    raise OptionError(f"{draft.source.location} cannot be released as {draft.request.destination}.")


def file_suffix(path: str) -> str:
    """Empty unless a release of this name is one file."""
    suffix = os.path.splitext(path)[1].lower()
    return suffix if any(suffix in each.suffixes for each in FORMATS) else ""


def entries() -> set[str]:
    return {name for each in FORMATS for name in each.entries}


def holds_weights(name: str) -> bool:
    return any(each.holds_weights(name) for each in FORMATS)
