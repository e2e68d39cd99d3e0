"""LibreYOLO's checkpoint schema v1.0. Nothing here imports torch. docs/reference/schema.md lists the rules."""

from ckptmgr.schema.export import export_metadata, validate_export_metadata
from ckptmgr.schema.fields import RELEASE_KEYS, REQUIRED_KEYS, SCHEMA_VERSION, TRAINING_KEYS, CheckpointMetadataError
from ckptmgr.schema.metadata import (
    checked_metadata,
    file_metadata,
    unwrap_libreyolo_checkpoint,
    wrap_libreyolo_checkpoint,
)
from ckptmgr.schema.tasks import TASKS, canonical_task
from ckptmgr.schema.validation import validate_checkpoint_metadata

__all__ = [
    "RELEASE_KEYS",
    "REQUIRED_KEYS",
    "SCHEMA_VERSION",
    "TASKS",
    "TRAINING_KEYS",
    "CheckpointMetadataError",
    "canonical_task",
    "checked_metadata",
    "export_metadata",
    "file_metadata",
    "unwrap_libreyolo_checkpoint",
    "validate_checkpoint_metadata",
    "validate_export_metadata",
    "wrap_libreyolo_checkpoint",
]
