"""The states of a checkpointer."""

from enum import Enum


class State(Enum):
    """Each value says what the state means."""

    OPEN = "nothing has been restored or started"
    LOADED = "the checkpoint has been read, but the start has not been recorded"
    RESUMING = "the loop is on its way back to the checkpoint's position"
    TRAINING = "training is under way"
    BROKEN = "a restore failed after it had begun to overwrite the model, so nothing is saved until one succeeds"
    CLOSED = "the manager has been closed"
