"""A save's tree as JSON, and its tensors sorted by how they are copied and checked."""

from collections.abc import Mapping
from typing import Any

from ckptmgr.engine.staging import Group
from ckptmgr.engine.tables import Tables
from ckptmgr.engine.tree import Encoder

AVERAGES = ("ema", "ema-frozen", "ema-buffers")
_TRAINED = ("model", "frozen", "ema", "ema-frozen", "optimizer")
_GROUPS = (*_TRAINED, "buffers", "ema-buffers", "scored", "other")
_AVERAGE_OF = dict(zip(("model", "frozen", "buffers"), AVERAGES, strict=True))


class Grouping:
    def __init__(self) -> None:
        self._tables = Tables()
        self._sorted: Mapping[str, int] | None = None
        self._trainable: Mapping[str, bool] = {}
        self._members: dict[str, dict[str, int]] = {}

    def encode(
        self,
        tree: Mapping[str, Any],
        trainable: Mapping[str, bool],
        pledges: Mapping[str, object],
        *,
        synchronized: bool,
    ) -> tuple[dict[str, Any], dict[str, Group]]:
        """`trainable` has each parameter of the model. `synchronized` says that the ranks train the same ones."""
        # The first key to hold a tensor names it, so the large ones go first and keep their plans.
        large = [key for key in ("model", "ema", "optimizer") if key in tree]
        tables = {key: tree[key] for key in large if key != "optimizer"}
        tables |= {f"optimizer/{i}/state": state.get("state") for i, state in enumerate(tree.get("optimizer", ()))}
        known = self._tables.encode(tables, pledges)
        if self._sorted is not known.positions or self._trainable != trainable:
            self._sorted, self._trainable, self._members = known.positions, trainable, {key: {} for key in _GROUPS}
            for name, position in known.positions.items():
                self._members[self._group_of(name)][name] = position
        groups = {
            key: Group(
                dict(zip(members, map(known.tensors.__getitem__, members.values()), strict=True)),
                watched=True,
                synchronized=synchronized and key in _TRAINED,
                form=members,
            )
            for key, members in self._members.items()
        }
        encoder = Encoder(known)
        encoded = {key: encoder.encode(tree[key], key) for key in dict.fromkeys([*large, *tree])}
        for name, tensor in encoder.tensors.items():
            group = groups[self._group_of(name)]
            group.tensors[name], group.form = tensor, None
        return encoded, groups

    def _group_of(self, name: str) -> str:
        key, _, weight = name.partition("/")
        if key == "optimizer":  # a scheduler changes a rate that is a tensor without a word to the state
            return "other" if "/param_groups/" in name else key
        if key not in ("model", "ema"):
            return key if key == "scored" else "other"
        group = "buffers" if weight not in self._trainable else "model" if self._trainable[weight] else "frozen"
        return group if key == "model" else _AVERAGE_OF[group]
