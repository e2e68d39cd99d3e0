"""The layouts that other tools save in, each in a file of its own. docs/how-to/add-a-format.md adds one."""

from ckptmgr.interop.readers import dcp, huggingface, lightning, release, safetensors, torch_save, training_dict
from ckptmgr.interop.readers.base import SourceReader

READERS: list[SourceReader] = [
    dcp.DcpReader(),
    huggingface.HuggingFaceReader(),
    release.ReleaseReader(),
    safetensors.SafetensorsReader(),
    lightning.LightningReader(),
    training_dict.TrainingDictReader(),
    torch_save.TorchSaveReader(),
]
"""They are asked in this order, and the first that knows a layout reads it."""
