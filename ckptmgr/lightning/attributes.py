"""Plain attributes that `on_train_epoch_start` sets, such as a temperature or a dataset's image size.

A resume within an epoch does not fire that hook again, as it may have effects that must happen once. So the
rest of that epoch gets the values that the hook had set. They are then taken back, since one of them may be a flag that
would keep the hook from setting up, in this process, something that we cannot restore.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Callback, LightningModule

from ckptmgr.engine.weights import plain_name

_PLAIN = (bool, int, float, type(None))


class EpochAttributes:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._names: dict[str, set[str]] = {}
        self._lent: list[tuple[dict[str, Any], str, Any, Any]] = []

    def _owners(self, loaders: Iterable[Any]) -> dict[str, Any]:
        trainer, module = self._trainer, self._trainer.lightning_module
        owners = {f"module {plain_name(module, name)}": child for name, child in module.named_modules()}
        owners |= {f"callback {item.state_key}": item for item in trainer.callbacks if not _is_lightnings(item)}
        owners |= {f"dataset {i}": getattr(loader, "dataset", loader) for i, loader in enumerate(loaders)}
        owners |= {"datamodule": trainer.datamodule, "trainer": trainer}
        return {key: owner for key, owner in owners.items() if hasattr(owner, "__dict__")}

    @contextmanager
    def watching(self, loaders: Iterable[Any]) -> Iterator[None]:
        trainer, hook = self._trainer, "on_train_epoch_start"
        hooked = getattr(type(trainer.lightning_module), hook) is not getattr(LightningModule, hook) or any(
            getattr(type(item), hook) is not getattr(Callback, hook) and "progress" not in type(item).__module__
            for item in trainer.callbacks
        )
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
                    self._lent.append((attributes, name, value, attributes[name]))
                attributes[name] = value
            self._names[key] = set(saved[key])

    def take_back(self) -> None:
        while self._lent:
            attributes, name, lent, own = self._lent.pop()
            if attributes.get(name) is lent:
                attributes[name] = own


def _is_lightnings(callback: object) -> bool:
    return type(callback).__module__.startswith(("lightning.", "ckptmgr."))
