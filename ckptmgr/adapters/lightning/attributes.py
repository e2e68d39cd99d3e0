"""Plain attributes that `on_train_epoch_start` sets, such as a temperature or a dataset's image size.

A resume within an epoch does not fire that hook again, as it may have effects that must happen once. So the
rest of that epoch gets the values that the hook had set. They are then taken back, since one of them may be a flag that
would keep the hook from setting up, in this process, something that we cannot restore.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import Checkpoint, ProgressBar

from ckptmgr.engine.weights import plain_name
from ckptmgr.errors import listed
from ckptmgr.log import log

_PLAIN = (bool, int, float, type(None))


def _is_hooked(trainer: Any, hook: str) -> bool:
    """Whether the module, or any callback but a progress bar or ours, has this hook."""
    others = [item for item in trainer.callbacks if not isinstance(item, ProgressBar | Checkpoint)]
    overrides = any(getattr(type(item), hook) is not getattr(Callback, hook) or hook in vars(item) for item in others)
    return overrides or getattr(type(trainer.lightning_module), hook) is not getattr(LightningModule, hook)


class EpochAttributes:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._names: dict[str, set[str]] = {}
        self._replaced: list[tuple[dict[str, Any], str, Any, Any]] = []

    def _owners(self, loaders: Iterable[Any]) -> dict[str, Any]:
        trainer, module = self._trainer, self._trainer.lightning_module
        owners = {f"module {plain_name(module, name)}": child for name, child in module.named_modules()}
        owners |= {f"callback {item.state_key}": item for item in trainer.callbacks if not _is_lightnings(item)}
        owners |= {f"dataset {i}": dataset for i, dataset in enumerate(_datasets(loaders))}
        owners |= {"datamodule": trainer.datamodule, "trainer": trainer}
        return {key: owner for key, owner in owners.items() if hasattr(owner, "__dict__")}

    @contextmanager
    def watching(self, loaders: Iterable[Any]) -> Iterator[None]:
        hooked = _is_hooked(self._trainer, "on_train_epoch_start")
        before = [(key, owner, vars(owner).copy()) for key, owner in self._owners(loaders).items()] if hooked else []
        yield
        for key, owner, old in before:
            for name, value in vars(owner).items():
                changed = type(value) in _PLAIN and (name not in old or old[name] is not value)
                if changed and name != "training" and (key != "trainer" or name == "accumulate_grad_batches"):
                    self._names.setdefault(key, set()).add(name)

    def capture(self, loaders: Iterable[Any]) -> dict[str, dict[str, Any]]:
        owners = self._owners(loaders) if self._names else {}
        return {
            key: {name: value for name, value in vars(owners[key]).items() if name in names and type(value) in _PLAIN}
            for key, names in self._names.items()
            if key in owners
        }

    def restore(self, saved: dict[str, dict[str, Any]], loaders: Iterable[Any]) -> None:
        owners = self._owners(loaders) if saved else {}
        for key in saved.keys() & owners.keys():
            attributes = vars(owners[key])
            for name, value in saved[key].items():
                if name in attributes and (type(attributes[name]) not in _PLAIN or attributes[name] != value):
                    self._replaced.append((attributes, name, value, attributes[name]))
                attributes[name] = value
            self._names[key] = set(saved[key])

    @contextmanager
    def taken_back(self) -> Iterator[None]:
        replaced, self._replaced = [entry for entry in self._replaced if entry[0].get(entry[1]) is entry[2]], []
        for attributes, name, _, own in replaced:
            attributes[name] = own
        yield
        if unset := [name for attributes, name, _, own in replaced if attributes.get(name) is own]:
            log.warning(
                "Not bit for bit, if on_train_epoch_start sets %s only once: it is back at its first value. "
                "Set it in every epoch, or keep it in on_save_checkpoint.",
                listed(unset),
            )


def _datasets(holders: Iterable[Any], depth: int = 4) -> Iterator[Any]:
    """Those behind a Subset or a ConcatDataset too."""
    for holder in holders if depth else ():
        yield holder
        attributes = getattr(holder, "__dict__", {})
        inner = attributes.get("datasets") if isinstance(attributes.get("datasets"), list | tuple) else ()
        yield from _datasets([attributes["dataset"]] if "dataset" in attributes else inner or (), depth - 1)


def _is_lightnings(callback: object) -> bool:
    return type(callback).__module__.startswith(("lightning.", "ckptmgr."))
