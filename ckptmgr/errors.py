"""Every error that ckptmgr raises on purpose."""

from collections.abc import Collection


class CheckpointError(Exception):
    """The base of all ckptmgr errors."""


class OptionError(CheckpointError, ValueError):
    """An argument or option is not valid. The message names it."""


class NotFoundError(CheckpointError, FileNotFoundError):
    """The location was reached, and what was asked for is not there."""


class StorageError(CheckpointError, OSError):
    """The location could not be reached, read or written."""


class DamagedError(CheckpointError):
    """A file is missing from a checkpoint, or is not what was written."""


class FormatError(CheckpointError):
    """A file is intact, but this version does not read its format, or it needs `allow_pickle=True`."""


class MismatchError(CheckpointError):
    """A checkpoint does not fit the model, or the run's settings have changed."""


class DivergedError(CheckpointError):
    """Training has left values that are not finite, and they have stayed."""


class UnstorableError(CheckpointError, TypeError):
    """A value cannot be saved without pickle."""


class InUseError(CheckpointError):
    """Another writer holds the directory, or writing would replace a run or a file that is there."""


class RankError(CheckpointError):
    """Another rank has died or does not answer."""


class StateError(CheckpointError):
    """A call that the manager's present state does not allow, such as a save after `close()`."""


def listed(names: Collection[object], limit: int = 12) -> str:
    """Join names for a message, cutting a long list short."""
    shown = ", ".join(str(name) for name, _ in zip(names, range(limit), strict=False))
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"
