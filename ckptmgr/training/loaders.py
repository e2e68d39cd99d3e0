"""What DataLoaders carry from one pass to the next: their generators, their seeds and their persistent workers.

A validation loader changes the training too, through the seed that it draws when its workers start. The script does
not hand it to us, so `DataLoader.__iter__` is wrapped for as long as a run is open.
"""

import gc
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from ckptmgr.log import log
from ckptmgr.training import rank_rng, rng
from ckptmgr.training.datasets import length as length
from ckptmgr.training.rng_log import Indices, RngLog
from ckptmgr.training.script_state import ScriptState
from ckptmgr.training.worker_signals import starting_workers
from ckptmgr.training.workers import InWorker, Workers, WorkerStates, drain

Loader = DataLoader[Any]
_MAX_REMEMBERED = 64  # a loop may make a loader for each step
_stock_iter = DataLoader.__iter__
_watching: list[weakref.ref[Loaders]] = []


def _watched_iter(loader: Loader) -> Any:
    loaders = next(filter(None, (reference() for reference in reversed(_watching))), None)
    if not (loaders and is_ordinary(loader)):
        return _stock_iter(loader)
    if may_train := torch.is_grad_enabled():
        loaders.script.enter_loop()
    loader_state = loaders.of(loader)
    loader_state.passes += 1
    if loader_state.passes.bit_count() == 1:  # ever more rarely, as a script may start a pass for each step
        loaders.script.splits.note(loader, "training" if may_train else "validation")
    iterator = loader_state.iterate(loader)
    if may_train:
        loader_state.unfollowed.add(iterator)
    return iterator


def is_ordinary(loader: object) -> bool:
    """Whether it is a DataLoader that iterates as torch's or torchdata's does."""
    return isinstance(loader, DataLoader) and all(
        method.__module__.startswith(("torch.", "torchdata.", __name__))
        for method in (type(loader).__iter__, type(loader)._get_iterator)
    )


def is_map_style(loader: Loader) -> bool:
    return not isinstance(loader.dataset, IterableDataset)


def _parts(loader: Loader) -> dict[str, Any]:
    return {name: getattr(loader, name) for name in ("generator", "sampler", "batch_sampler", "dataset", "collate_fn")}


def _generators(loader: Loader) -> dict[str, Any]:
    return rng.generators_in(**_parts(loader))


def _seeded_sampler(loader: Loader) -> Any:
    samplers = (loader.sampler, getattr(loader.batch_sampler, "sampler", None))
    return next((sampler for sampler in samplers if isinstance(sampler, DistributedSampler)), None)


class LoaderState:
    """One loader's share."""

    def __init__(self, loader: Loader) -> None:
        self.loader = weakref.ref(loader)
        self.generators = _generators(loader)
        self._made = rank_rng.fingerprints(self.generators)
        self.workers: Workers | None = None
        self.unfollowed: weakref.WeakSet[Any] = weakref.WeakSet()
        """Iterators that the script made itself."""
        self.passes = 0
        self._had_workers = False
        """Whether the saved run had persistent workers by now, which this one cannot take over."""
        self._birth: dict[str, Any] | None = None
        """The random state from which persistent workers took their seed."""
        self._awaited: WorkerStates | None = None

    def state(self) -> dict[str, Any]:
        loader = self.loader()
        state: dict[str, Any] = {}
        if self.generators:
            state["generators"], state["made"] = rng.get_states(self.generators), self._made
            state["seeds"] = {path: _seed(generator) for path, generator in self.generators.items()}
        if loader is not None and (sampler := _seeded_sampler(loader)) is not None:
            state["sampler_seed"] = sampler.seed
        if loader is not None and self._birth and (self._awaited or loader._iterator is not None):
            state |= {
                "birth": self._birth,
                "workers": self._awaited or list(self.workers.states if self.workers else []),
            }
        return state

    def load(self, state: dict[str, Any]) -> None:
        """Workers that are running already are left as they are."""
        loader = self.loader()
        taken = self.generators.keys() - rank_rng.left_alone(state, self._made)
        rng.set_states({path: self.generators[path] for path in taken}, state.get("generators", {}))
        if loader is not None and "sampler_seed" in state and (sampler := _seeded_sampler(loader)) is not None:
            sampler.seed = state["sampler_seed"]
        if loader is not None and loader._iterator is None:
            fits = loader.persistent_workers and len(state.get("workers", ())) == loader.num_workers
            self._birth, self._awaited = (state["birth"], state["workers"]) if fits else (None, None)
            self._had_workers = "birth" in state and not fits

    def iterate(
        self, loader: Loader, indices: Indices | None = None, first_batch: int = 0, states: WorkerStates | None = None
    ) -> Any:
        """`iter(loader)`. With `indices` in place of its sampler, even workers that do not last are followed."""
        persistent = loader.persistent_workers and loader.num_workers > 0
        if self._had_workers and indices and self.generators:  # a new iterator draws a seed, and theirs did not
            present = rng.get_states(self.generators)
            indices.before_first = lambda: rng.set_states(self.generators, present)
        self._had_workers = False
        if not loader.num_workers or (persistent and loader._iterator is not None):
            self.settle()
            with _replaced(loader, indices):
                iterator = _own_iter(loader)
        else:
            iterator = self._start_workers(loader, indices, states)
        self.workers = getattr(iterator, "ckptmgr_workers", None)
        if self.workers:
            self.workers.begin_pass(first_batch)
        return iterator

    def _start_workers(self, loader: Loader, indices: Indices | None, states: WorkerStates | None) -> Any:
        if self._awaited and self._birth:
            # They take the seed that their forerunners took, and the sampler then draws as if they had been there.
            present = self._rng_snapshot()
            self._return_to(self._birth)
            indices = indices or Indices(loader._index_sampler, RngLog())
            indices.before_first = lambda: self._return_to(present)
        elif loader.persistent_workers:
            self._birth = self._rng_snapshot()
        followed = indices is not None or loader.persistent_workers
        states = states or self._awaited or [{} for _ in range(loader.num_workers if followed else 0)]
        hooks = InWorker(loader.worker_init_fn, loader.collate_fn, states, lasting=loader.persistent_workers)
        self._awaited = None
        collate = hooks.collate if followed else loader.collate_fn
        with (
            _replaced(loader, indices, worker_init_fn=hooks.init, collate_fn=collate),
            starting_workers(),
        ):
            iterator = _own_iter(loader)
        if followed:
            Workers(states).attach(iterator)
        return iterator

    def _rng_snapshot(self) -> dict[str, Any]:
        return {"rng": rng.packed(), "generators": rng.get_states(self.generators)}

    def _return_to(self, snapshot: dict[str, Any]) -> None:
        rng.unpack(snapshot["rng"])
        rng.set_states(self.generators, snapshot["generators"])

    def stop_workers(self) -> None:
        if (loader := self.loader()) is not None:
            if hasattr(loader._iterator, "_shutdown_workers"):
                loader._iterator._shutdown_workers()  # type: ignore[union-attr]
            loader._iterator = None

    def settle(self) -> None:
        """Call when a pass is over, though it may not have reached its end."""
        loader = self.loader()
        if loader is not None and loader.persistent_workers and hasattr(loader._iterator, "ckptmgr_workers"):
            drain(loader._iterator)


def _own_iter(loader: Loader) -> Any:
    return _stock_iter(loader) if type(loader).__iter__ is _watched_iter else iter(loader)


def _seed(generator: Any) -> int | None:
    return generator.initial_seed() if isinstance(generator, torch.Generator) else None


@contextmanager
def _replaced(loader: Any, indices: Indices | None, **attributes: Any) -> Iterator[None]:
    """An iterator keeps what it finds on the loader when it is made, so the loader itself can be left as it was."""
    if indices is not None:
        attributes["batch_sampler" if loader._auto_collation else "sampler"] = indices
    originals = {name: vars(loader)[name] for name in attributes}
    vars(loader).update(attributes)
    if loader._iterator is not None:
        loader._iterator._index_sampler = loader._index_sampler
    try:
        yield
    finally:
        vars(loader).update(originals)
        if loader._iterator is not None:
            loader._iterator._index_sampler = loader._index_sampler


class Loaders:
    """Every DataLoader that is iterated during a run, and what the script holds around them."""

    def __init__(self, **roots: object) -> None:
        """`roots` are searched for generators and data, before the script's variables are."""
        self.script = ScriptState(roots)
        self.script.generators.search()
        self._states: dict[str, LoaderState] = {}
        self._pending: dict[str, dict[str, Any]] = {}
        self._existing: weakref.WeakKeyDictionary[Loader, dict[str, Any]] | None = None

    def watch(self) -> None:
        _watching.append(weakref.ref(self))
        DataLoader.__iter__ = _watched_iter  # type: ignore[method-assign]

    def unwatch(self) -> None:
        self.script = ScriptState({})  # its objects may hold the manager
        _watching[:] = [reference for reference in _watching if reference() not in (self, None)]
        if not _watching and DataLoader.__iter__ is _watched_iter:
            DataLoader.__iter__ = _stock_iter  # type: ignore[method-assign]

    def of(self, loader: Loader) -> LoaderState:
        for loader_state in self._states.values():
            if loader_state.loader() is loader:
                return loader_state
        if len(self._states) > _MAX_REMEMBERED:
            self._states = {key: item for key, item in self._states.items() if item.loader() is not None}
        kinds = (type(loader.dataset).__name__, length(loader.dataset), type(loader.sampler).__name__)
        kind = " ".join(map(str, (*kinds, loader.batch_size, loader.drop_last)))
        keys = (f"{kind} {number}" for number in range(len(self._states) + 1))
        key = next(key for key in keys if key not in self._states or self._states[key].loader() is None)
        # One that a loader in use shares has been restored with that loader, and may have moved on since.
        shared = {
            id(item)
            for other in self._states.values()
            if other.loader() is not None
            for item in other.generators.values()
        }
        shared.update(map(id, self.script.generators.restored.values()))
        loader_state = self._states[key] = LoaderState(loader)
        self.script.data_state.follow(key, _parts(loader))
        if state := self._pending.pop(key, None):
            own = {path: item for path, item in loader_state.generators.items() if id(item) not in shared}
            loader_state.load(self._still_valid(state, loader, own))
        return loader_state

    def _still_valid(self, state: dict[str, Any], loader: Loader, generators: dict[str, Any]) -> dict[str, Any]:
        """Leave alone what the loop has made or seeded anew since the resume, as it would have without one."""
        if self._existing is None:
            untouched = list(generators)
        elif loader in self._existing:
            untouched = [
                path for path in generators if rng.get_state(generators[path]) == self._existing[loader].get(path)
            ]
        else:
            seeds = state.get("seeds", {})
            untouched = [path for path, item in generators.items() if seeds.get(path) == _seed(item) is not None]
            state = {"generators": state.get("generators", {})}
        return state | {
            "generators": {path: item for path, item in state.get("generators", {}).items() if path in untouched}
        }

    def state(self) -> dict[str, Any]:
        return self._state() | self.script.state()

    def _state(self) -> dict[str, Any]:
        return self._pending | {
            key: state for key, loader_state in self._states.items() if (state := loader_state.state())
        }

    def load(self, states: dict[str, Any]) -> None:
        self.script.load(states)
        self._pending = {key: state for key, state in states.items() if key not in (*self._states, *ScriptState.KEYS)}
        for key, loader_state in self._states.items():
            loader_state.load(states.get(key, {}))

    def note_existing(self) -> None:
        """Call at the top of the resumed loop, to tell the loaders that last from those that each epoch makes."""
        self.script.enter_loop()
        if self._pending:
            alive = [
                item for item in gc.get_objects() if issubclass(type(item), DataLoader) and "collate_fn" in vars(item)
            ]
            self._existing = weakref.WeakKeyDictionary({item: rng.get_states(_generators(item)) for item in alive})

    def rewind(self) -> None:
        """Before an earlier state is loaded, remove what training has left in workers and datasets."""
        self.script.data_state.start_over()
        for loader_state in self._states.values():
            loader_state.stop_workers()

    def start_over(self, states: dict[str, Any]) -> None:
        """For a framework whose loop is still to come, even if a loader has been iterated."""
        self.script.start_over(states)

    def setting_up(self) -> AbstractContextManager[None]:
        """What the script changes in its datasets within this block is a setting, and is not saved."""
        return self.script.data_state.setting_up()

    def forget(self, loader: Loader) -> None:
        self._states = {key: item for key, item in self._states.items() if item.loader() is not loader}
        self.script.forget_loaders()

    def open_iterators(self) -> list[int]:
        """How far the script is into each pass that it has begun without a cursor, and has not finished."""
        iterators = (iterator for loader_state in self._states.values() for iterator in loader_state.unfollowed)
        return sorted(item._num_yielded for item in iterators if 0 < item._num_yielded != length(item))

    def check_iterators(self, saved: list[int]) -> None:
        """Call when the loop is back at the checkpoint's position. A replay has brought those inside it along."""
        if saved and saved != self.open_iterators():
            log.warning(
                "Not bit for bit: a DataLoader that the script iterates by itself starts its pass again. "
                "A StatefulDataLoader that is saved with the run would go on."
            )

    def rng_snapshot(self) -> dict[str, Any]:
        """All that decides what the data will be from here on."""
        return {"rng": rng.capture(), "loaders": self._state() | self.script.rng_snapshot()}

    def return_to(self, snapshot: dict[str, Any]) -> None:
        self.load(snapshot["loaders"])
        rng.restore(snapshot["rng"])

    def before_making(self, stored: dict[str, Any] | None) -> dict[str, Any]:
        """The random state in which a framework makes its loaders. A `stored` one is returned to first."""
        if stored:
            rng.restore(stored["rng"])
            self.script.generators.load(stored.get("held", {}))
        return stored or {"rng": rng.capture(), "held": self.script.generators.state()}
