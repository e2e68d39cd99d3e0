"""`load_module`."""

import inspect
from enum import Enum
from types import BuiltinFunctionType, FunctionType
from typing import Any

from lightning.pytorch import LightningModule
from omegaconf import DictConfig, OmegaConf

from ckptmgr.adapters.lightning import private
from ckptmgr.core import weights_for
from ckptmgr.engine.lazy import materialize
from ckptmgr.engine.sanitize import is_omitted, sanitize
from ckptmgr.errors import OptionError, listed
from ckptmgr.interop.lightning_layout import to_lightning
from ckptmgr.interop.resolve import SourceLike, use_source
from ckptmgr.interop.source import Source
from ckptmgr.storage import StorageOptions


def load_module[Module: LightningModule](
    kind: type[Module],
    source: SourceLike,
    which: str | int = "release",
    *,
    map_location: Any = "cpu",
    strict: bool | None = None,
    storage_options: StorageOptions = None,
    allow_pickle: bool = False,
    **hyperparameters: Any,
) -> Module:
    """Make the module from its stored hyperparameters, or those given, with the weights to be released."""

    def read(opened: Source) -> Module:
        checkpoint = materialize(to_lightning(opened, for_inference=True))
        _prepare_hyperparameters(kind, checkpoint, hyperparameters, opened.location)

        def under_its_names(original: Any, module: LightningModule, checkpoint: dict[str, Any]) -> None:
            read = Source(
                opened.location,
                opened.kind,
                {"model": checkpoint["state_dict"], "network": opened.tree.get("network", "")},
            )
            must_fit = strict is not False and module.strict_loading and not adapts
            checkpoint["state_dict"] = weights_for(module, read, check=must_fit)
            original(module, checkpoint)

        adapts = kind.on_load_checkpoint is not LightningModule.on_load_checkpoint
        with private.wrapped(kind, "on_load_checkpoint", under_its_names):
            module: Module = private.instantiate(kind, checkpoint, strict, **hyperparameters)
        return module if map_location in (None, "cpu") else module.to(map_location)

    return use_source(source, read, which, storage_options=storage_options, allow_pickle=allow_pickle)


def _prepare_hyperparameters(kind: type, checkpoint: dict[str, Any], given: dict[str, Any], where: str) -> None:
    stored = checkpoint.get(LightningModule.CHECKPOINT_HYPER_PARAMS_KEY, {})
    if isinstance(stored, DictConfig):  # Lightning would copy it item by item, and so run its resolvers
        stored = OmegaConf.to_container(stored, resolve=False)
        checkpoint[LightningModule.CHECKPOINT_HYPER_PARAMS_TYPE] = DictConfig
    parameters = inspect.signature(kind).parameters
    whole = checkpoint.get(LightningModule.CHECKPOINT_HYPER_PARAMS_NAME)
    omitted = [name for name, value in stored.items() if is_omitted(value) and name not in given and whole not in given]
    # Only for these does the stored name tell that the default is what was trained with.
    named = (type, Enum, FunctionType, BuiltinFunctionType)
    defaults = {name: item.default for name, item in parameters.items() if isinstance(item.default, named)}
    if needed := [
        name for name in omitted if name not in defaults or sanitize({name: defaults[name]})[name] != stored[name]
    ]:
        raise OptionError(
            f"{where} does not hold {listed(needed)}, since secrets and objects are not stored. "
            f"Give load_module {whole if whole in parameters else needed[0]}=..."
        )
    kept = {name: value for name, value in stored.items() if name not in omitted}
    checkpoint[LightningModule.CHECKPOINT_HYPER_PARAMS_KEY] = kept | ({} if whole in given else given)
