"""The few dicts that hold most of a state's tensors. Looking them over takes a fraction of encoding them anew."""

from collections.abc import Mapping
from itertools import chain, compress, count
from operator import attrgetter, ne, not_
from typing import Any, NamedTuple

import msgspec
from torch import Tensor

from ckptmgr.engine.tensors import ORDINARY
from ckptmgr.engine.tree import Encoded, Encoder, view_of

_SHAPE, _DTYPE, _IS_CPU = map(attrgetter, ("shape", "dtype", "is_cpu"))


class _Look(NamedTuple):
    """What was seen of a table's tensors."""

    pledge: object
    addresses: list[int]
    on_cpu: list[bool]
    traits: list[list[Any]]


class Tables:
    """Keeps their JSON for as long as it stays true. It holds on to no tensor."""

    def __init__(self) -> None:
        self._positions: dict[str, int] = {}
        self._form: object = None
        self._looks: dict[str, _Look] = {}
        self._json: list[msgspec.Raw] = []
        self._is_stored: list[bool] = []
        self._addresses: list[int] = []
        self._sharing: list[int] = []
        self._by_address: dict[int, str] | None = None
        """None once the addresses or the form have changed."""

    def encode(self, candidates: Mapping[str, Any], pledges: Mapping[str, object]) -> Encoded:
        """Each of these, by path, that holds only tensors or dicts of them.

        The result's `positions` are another object whenever a tensor has changed form.
        While a table's pledge is the same, its owner vouches that the same tensors have the same form and memory.
        """
        contents = {path: found for path, table in candidates.items() if (found := _contents(table))}
        try:
            self._looks = {path: self._look(path, values, pledges.get(path)) for path, (_, values) in contents.items()}
        except RuntimeError:  # such as a sparse tensor, which the encoder will refuse by name
            return Encoded()
        tensors = list(chain.from_iterable(values for _, values in contents.values()))
        addresses = list(chain.from_iterable(look.addresses for look in self._looks.values()))
        if addresses != self._addresses:
            self._addresses, self._sharing, self._by_address = addresses, _sharing(addresses), None
        first_of: dict[object, int] = {}
        ties = {i: first for i in self._sharing if (first := first_of.setdefault(view_of(tensors[i]), i)) != i}
        form = [(path, keys, self._looks[path].traits) for path, (keys, _) in contents.items()], ties
        if form != self._form:
            encoder = Encoder()
            self._json = [msgspec.Raw(msgspec.json.encode(encoder.encode(candidates[path], path))) for path in contents]
            self._is_stored = [position not in ties for position in range(len(tensors))]
            self._form, self._positions, self._by_address = form, dict(zip(encoder.tensors, count())), None
        if self._by_address is None:
            self._by_address = dict(zip(compress(addresses, self._is_stored), self._positions, strict=True))
        json = {id(candidates[path]): json for path, json in zip(contents, self._json, strict=True)}
        stored = list(compress(tensors, self._is_stored)) if ties else tensors
        return Encoded(json, stored, self._positions, self._by_address)

    def _look(self, path: str, tensors: list[Tensor], token: object) -> _Look:
        pledge = (token, list(map(id, tensors))) if token else None
        last = self._looks.get(path)
        if pledge and last and last.pledge == pledge:
            return last
        addresses = list(map(Tensor.data_ptr, tensors))
        # Memory does not change its device, but an empty or a meta tensor has none.
        unmoved = last and last.addresses == addresses and all(addresses)
        on_cpu = last.on_cpu if last and unmoved else list(map(_IS_CPU, tensors))
        contiguous = list(map(Tensor.is_contiguous, tensors))
        strides = [] if all(contiguous) else list(map(Tensor.stride, compress(tensors, map(not_, contiguous))))
        traits: list[list[Any]] = [list(map(_SHAPE, tensors)), list(map(_DTYPE, tensors)), on_cpu, contiguous, strides]
        return _Look(pledge, addresses, on_cpu, traits)


def _contents(table: Any) -> tuple[object, list[Tensor]] | None:
    """Its keys and its tensors, if it holds nothing else."""
    if type(table) is not dict:
        return None
    keys: list[Any] = list(table)
    values = list(table.values())
    kinds = set(map(type, values))
    if kinds == {dict}:
        keys = [keys, list(map(len, values)), list(chain.from_iterable(values))]
        values = list(chain.from_iterable(map(dict.values, values)))
        kinds = set(map(type, values))
    return (keys, values) if kinds <= {*ORDINARY} else None


def _sharing(addresses: list[int]) -> list[int]:
    """The positions whose address comes more than once."""
    first_at: dict[int, int] = {}
    firsts = list(map(first_at.setdefault, addresses, count()))
    return sorted({i for later in compress(count(), map(ne, firsts, count())) for i in (later, firsts[later])})
