"""Telling a rerun of a finished run from the next trial or fold, which would silently train nothing."""

import os
import re
import sys
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ckptmgr.core import changes, settings
from ckptmgr.core.spec import Target
from ckptmgr.engine.tensors import content_hash, local
from ckptmgr.engine.weights import unwrapped
from ckptmgr.errors import MismatchError
from ckptmgr.options import Options
from ckptmgr.redact import redact_command
from ckptmgr.run import Checkpoint
from ckptmgr.run.history import read_history
from ckptmgr.run.records import Ending
from ckptmgr.storage import reporting
from ckptmgr.training.datasets import fingerprint

_FLAG = re.compile(r"(?:--?|\+*(?=[\w./@-]+=))([A-Za-z][\w./@-]*)(?:=(.*))?", re.DOTALL)
_first_models: dict[str, tuple[weakref.ref[nn.Module], int]] = {}
"""By run, the model that this process has trained in it. Those of two processes differ whenever there is no seed."""


class Trial:
    """What sets one start apart from another. Make it before anything is restored."""

    def __init__(self, target: Target, model: nn.Module, options: Options) -> None:
        self._options, self._model, self._weights = options, unwrapped(model), _sample(model)
        seed = torch.initial_seed()
        self._traits = {"seed": str(seed) if seed < 2**32 else "None"}  # torch picks a wider one by itself
        if target.launch.command:
            self._traits |= _arguments(target.store.url)
        self.stored = settings.concealed(self._traits)

    def note_data(self, data: Mapping[str, Any]) -> None:
        traits = {f"data.{name}": fingerprint(loader) for name, loader in data.items()}
        if not traits.items() <= self._traits.items():
            self._traits |= traits
            self.stored = self.stored | settings.concealed(traits)

    def note_start(self, run: str) -> None:
        _first_models[run] = weakref.ref(self._model), self._weights

    def require_same(
        self, was: Mapping[str, str], limits: Mapping[str, str], last: Checkpoint, *, is_finished: bool
    ) -> None:
        """Unless `is_finished`, the run counts as finished only if its last writer has closed it."""
        where = last.store.split()[0]
        now = self._traits | dict(limits)
        different = {
            key
            for key in settings.differing(was, self._traits)
            if (
                key in was and key in now if key.startswith("data.") else not changes.is_exempt(key, now, self._options)
            )
        }
        model, weights = _first_models.get(last.manifest.run, (lambda: self._model, self._weights))
        if model() is not self._model and weights != self._weights and not different:
            was, now, different = {**was, "weights": "the last model's"}, now | {"weights": "new ones"}, {"weights"}
        if different and not (is_finished and different - {"seed", "weights"}) and not _was_seen_to_end(last):
            return  # a restart may draw another seed, and has the release still to make
        if refused := [key for key in different if not changes.is_allowed(key, self._options.allowed)]:
            raise MismatchError(
                f"{where} was finished by another start ({settings.shown(refused, was, now)}), so this one would train "
                "nothing. Give each trial or fold a directory of its own. If this is the same run, give "
                f"allow_changes={sorted({key.partition('.')[0] for key in refused})}."
            )


def _was_seen_to_end(last: Checkpoint) -> bool:
    """False if its writer was killed or stopped just after this save."""
    with reporting(f"read the history of {last.store}"):
        events = read_history(last.store.split()[0])
    ends = (Ending.FINISHED, Ending.STOPPED_EARLY, Ending.CLOSED)
    return any(event.kind == "end" and event.reason in ends and event.order >= last.order for event in events)


def _sample(model: nn.Module) -> int:
    parameters = [item for item in model.parameters() if not (nn.parameter.is_lazy(item) or item.is_meta)]
    chosen = parameters[:: len(parameters) // 8 + 1] + parameters[-2:]
    return content_hash([local(item).detach().flatten()[:64] for item in chosen])


def _arguments(run: str) -> dict[str, str]:
    """By flag, so that their order does not matter. Under Hydra, a job's overrides stand for the sweep's command."""
    hydra = getattr(sys.modules.get("hydra.core.hydra_config"), "HydraConfig", None)
    words = list(hydra.get().overrides.task) if hydra and hydra.initialized() else sys.argv[1:]
    values = {"script": [Path(sys.argv[0]).name]}
    for name, value in _flagged(redact_command(words)):
        if run not in (value.rstrip("/"), os.path.abspath(value)):  # a run may be moved
            values.setdefault(name, []).append(value)
    return {f"command.{name}": " ".join(items).strip() for name, items in values.items()}


def _flagged(words: list[str]) -> Iterator[tuple[str, str]]:
    name = "arguments"
    for word in words:
        if flag := _FLAG.fullmatch(word):
            name = flag[1].replace("-", "_")
            yield name, flag[2] or ""
            name = name if flag[2] is None else "arguments"
        else:
            yield name, word
