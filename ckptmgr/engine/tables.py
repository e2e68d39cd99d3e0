"""The few dicts that hold most of a state's tensors. Looking them over takes a fraction of encoding them anew."""

from collections.abc import Mapping
from itertools import chain, compress, count
from operator import attrgetter, ne, not_
from typing import Any, NamedTuple

import msgspec
from torch import Tensor

from ckptmgr.engine.tensors import ORDINARY
from ckptmgr.engine.tree import Encoder, view_of

_TRAITS = (attrgetter("shape"), attrgetter("dtype"), attrgetter("is_cpu"), Tensor.is_contiguous)


class _Look(NamedTuple):
    """What was seen of a table's tensors."""

    pledge: object
    traits: list[list[Any]]
    addresses: list[int]


class Tables:
    """Keeps their JSON for as long as it stays true. It holds on to no tensor."""

    def __init__(self) -> None:
        self.names: list[str] = []
        """Of the tensors that are stored for the tables. It is another list whenever one of them has changed form."""
        self._form: object = None
        self._looks: dict[str, _Look] = {}
        self._json: list[msgspec.Raw] = []
        self._is_stored: list[bool] = []

    def encoder(self, candidates: Mapping[str, Any], pledges: Mapping[str, object]) -> Encoder:
        """An encoder that has been through each of these, by path, that holds only tensors or dicts of them.

        While a table's pledge is the same, its owner vouches that the same tensors have the same form and memory.
        """
        contents = {path: found for path, table in candidates.items() if (found := _contents(table))}
        try:
            self._looks = {path: self._look(path, values, pledges.get(path)) for path, (_, values) in contents.items()}
        except RuntimeError:  # such as a sparse tensor, which the encoder will refuse by name
            self._form, self.names = None, []
            return Encoder()
        tensors = list(chain.from_iterable(values for _, values in contents.values()))
        addresses = list(chain.from_iterable(look.addresses for look in self._looks.values()))
        ties = _ties(tensors, addresses)
        form = [(path, keys, self._looks[path].traits) for path, (keys, _) in contents.items()], ties
        if form != self._form:
            first = Encoder()
            self._json = [msgspec.Raw(msgspec.json.encode(first.encode(candidates[path], path))) for path in contents]
            tied = dict(ties)
            self._is_stored = [position not in tied for position in range(len(tensors))]
            self._form, self.names = form, list(first.tensors)
        encoder = Encoder()
        encoder.tensors = dict(zip(self.names, compress(tensors, self._is_stored), strict=True))
        encoder.by_address = dict(zip(compress(addresses, self._is_stored), self.names, strict=True))
        encoder.finished = {id(candidates[path]): json for path, json in zip(contents, self._json, strict=True)}
        return encoder

    def _look(self, path: str, tensors: list[Tensor], token: object) -> _Look:
        pledge = (token, list(map(id, tensors))) if token else None
        if pledge and path in self._looks and self._looks[path].pledge == pledge:
            return self._looks[path]
        traits = [list(map(trait, tensors)) for trait in _TRAITS]
        strides = list(map(Tensor.stride, compress(tensors, map(not_, traits[-1]))))
        return _Look(pledge, [*traits, strides], list(map(Tensor.data_ptr, tensors)))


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


def _ties(tensors: list[Tensor], addresses: list[int]) -> list[tuple[int, int]]:
    """The position of each tensor that is stored as an earlier one, and of that one."""
    if len(set(addresses)) == len(addresses):
        return []
    first_at: dict[int, int] = {}
    firsts = list(map(first_at.setdefault, addresses, count()))
    sharing = sorted({i for later in compress(count(), map(ne, firsts, count())) for i in (later, firsts[later])})
    first_of: dict[object, int] = {}
    return [(i, first) for i in sharing if (first := first_of.setdefault(view_of(tensors[i]), i)) != i]
