"""The generators that the model, the script and their functions hold: searched for rarely, and read at each save."""

import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from ckptmgr.training import rank_rng, rng
from ckptmgr.training.search import GENERATORS, Found, attributes_of, variables, walk


def _reader(found: Found) -> Callable[[], Any]:
    """It gives the generator that is in that place by then, and does not keep the place's owner alive."""
    value, holder, key = found.value, found.holder, found.key
    with suppress(TypeError):
        owner = weakref.ref(found.owner)
        if holder is attributes_of(found.owner):
            return lambda: attributes_of(owner()).get(key)
        return lambda: None if owner() is None else value if holder is None else holder.get(key)
    return lambda: value if holder is None else holder.get(key)


class Generators:
    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._roots = roots
        self._readers: dict[str, Callable[[], Any]] = {}
        self._first: dict[str, Any] | None = None
        """The states that the first search found."""
        self._made: dict[str, str] = {}
        self._used: set[str] = set()
        """Those that training has drawn from. Any other of the script's may serve a sweep, and is left alone."""
        self.restored: dict[str, Any] = {}

    def search(self) -> list[Found]:
        """Returns all that it came across."""
        everything = list(walk(self._roots, variables(), code=True))
        self._readers = {path: read for path, read in self._readers.items() if read() is not None}
        self._take(everything)
        generators = self.live()
        if self._first is None:
            self._first = rng.get_states(generators)
        self._made |= rank_rng.fingerprints({path: generators[path] for path in generators.keys() - self._made.keys()})
        return everything

    def forget(self, root: str) -> None:
        self._readers = {path: read for path, read in self._readers.items() if not path.startswith(f"{root}.")}

    def _take(self, everything: list[Found]) -> None:
        self._readers |= {item.path: _reader(item) for item in everything if rng.is_own(item.value)}

    def live(self) -> dict[str, Any]:
        # The loop may have made their owners anew, under the same variables.
        if gone := [path for path, read in self._readers.items() if path.startswith("script") and read() is None]:
            roots = {name: item for name, item in variables().items() if any(path.startswith(name) for path in gone)}
            self._take(list(walk(roots, code=True)))
        present = {path: read() for path, read in self._readers.items()} | variables(GENERATORS)
        return {path: item for path, item in present.items() if rng.is_own(item)}

    def state(self) -> dict[str, Any]:
        generators, first = self.live(), self._first or {}
        states = rng.get_states(generators)
        self._used |= {path for path, state in states.items() if state != first.get(path)}
        late = {path: rng.kind_of(item) for path, item in generators.items() if path not in first}
        return {"generators": states, "used": sorted(self._used), "late": late, "made": self._made} if states else {}

    def expect(self, state: Mapping[str, Any]) -> None:
        """Take the checkpoint's word on what is in use: at the start of its epoch, less may have been."""
        self._used.update(state.get("used", ()))

    def load(self, state: Mapping[str, Any]) -> None:
        if not state:
            return
        self.expect(state)
        everything = self.search()
        left = rank_rng.left_alone(state, self._made)
        if not state.get("borrowed"):
            self._make_late_ones(state["late"], everything)
        self.restored = {
            path: item
            for path, item in self.live().items()
            if path not in left
            and (path in self._used or not path.startswith("script"))
            and rng.fits(item, state["generators"].get(path))
        }
        rng.set_states(self.restored, state["generators"])

    def _make_late_ones(self, kinds: Mapping[str, str], everything: list[Found]) -> None:
        """A layer may make its generator on first use, when it knows its device."""
        owners = {item.path: item.value for item in everything} if kinds else {}
        for path, kind in kinds.items():
            above, _, name = path.rpartition(".")
            attributes = attributes_of(owners.get(above))
            if attributes and attributes.get(name) is None and (generator := rng.make(kind)):
                attributes[name] = generator
                self._take([Found(path, generator, owners[above], attributes, name)])
