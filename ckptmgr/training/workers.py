"""Loader workers send their random state along with each batch, so that new workers can take up where they were."""

import functools
import pickle
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import get_worker_info

from ckptmgr.engine.tensors import content_hash
from ckptmgr.training import rng
from ckptmgr.training.data_state import DataState
from ckptmgr.training.worker_signals import outlast_stop_signals

WorkerStates = list[dict[str, Any]]
"""For each worker, the state of each of its generators. Empty until its first batch."""
_SAMPLED, _MAX_SENT = 512, 256
_worker_info: Callable[[], Any] = get_worker_info  # never None in a worker


@dataclass
class _Note:
    worker: int
    changed: dict[str, Any]
    fingerprint: int


class InWorker:
    """A loader's `worker_init_fn` and `collate_fn`, as its workers run them."""

    def __init__(
        self, init: Callable[[int], None] | None, collate: Callable[[Any], Any], states: WorkerStates, *, lasting: bool
    ) -> None:
        self._init, self._collate, self._states, self._lasting = init, collate, states, lasting
        self._counters: DataState | None = None
        self._generators: dict[str, Any] = {}
        self._sent: dict[str, Any] = {}

    def init(self, worker: int) -> None:
        outlast_stop_signals()
        if self._init:
            self._init(worker)
        if not self._states:
            return
        roots, state = {".dataset": _worker_info().dataset, ".collate": self._collate}, self._states[worker]
        generators = rng.generators_in(**roots)
        # Workers that start anew with each pass can also be brought back by loading it again.
        self._generators = generators if self._lasting or len(generators) <= _MAX_SENT else {}
        rng.unpack(state)
        rng.set_states(self._generators, state)
        if self._lasting:
            self._counters = DataState()
            self._counters.follow("", roots)
            self._counters.load(state.get("counters", {}))

    def collate(self, samples: Any) -> tuple[Any, _Note]:
        batch = self._collate(samples)
        state = rng.packed() | rng.get_states(self._generators)
        changed: dict[str, Any] = {name: value for name, value in state.items() if self._sent.get(name) != value}
        if self._counters:
            counters = self._counters.state()
            state["counters"] = pickle.dumps(counters)  # to compare, as it holds arrays
            changed |= {"counters": counters} if state["counters"] != self._sent.get("counters") else {}
        self._sent = state
        return batch, _Note(_worker_info().id, changed, _fingerprint(batch))


def _fingerprint(batch: Any) -> int:
    """Enough of a batch to tell whether it was made again alike."""
    samples = []
    for leaf in tree_leaves(dict(batch) if hasattr(batch, "keys") and hasattr(batch, "data") else batch):
        with suppress(TypeError, ValueError, RuntimeError):  # strings, and sparse or nested tensors
            if isinstance(leaf, torch.Tensor | np.ndarray):
                flat = leaf.reshape(-1)
                sample = flat[:: len(flat) // _SAMPLED | 1]
                samples.append(content_hash([sample if isinstance(sample, torch.Tensor) else torch.tensor(sample)]))
    return hash(tuple(samples))


class Workers:
    """What the main process knows of one set of workers."""

    def __init__(self, states: WorkerStates) -> None:
        self.states = list(states)
        self.rounds: deque[tuple[int, WorkerStates]] = deque(maxlen=2)
        self.fingerprints: deque[int] = deque(maxlen=len(states))
        self._batches = 0

    def begin_pass(self, first_batch: int) -> None:
        self._batches = first_batch
        self.fingerprints.clear()
        self.rounds.clear()
        self.rounds.append((first_batch, list(self.states)))

    def attach(self, iterator: Any) -> None:
        """Make an iterator take the notes off its batches, whoever iterates it from now on."""
        iterator.__class__ = _taking_notes(iterator.__class__)
        iterator.ckptmgr_workers = self

    def take(self, note: _Note) -> None:
        if note.changed:
            self.states[note.worker] = self.states[note.worker] | note.changed
        self.fingerprints.append(note.fingerprint)
        self._batches += 1
        if self._batches % len(self.states) == 0:  # the next batch is worker 0's again
            self.rounds.append((self._batches, list(self.states)))


@functools.cache
def _taking_notes(kind: Any) -> Any:
    def take_note(iterator: Any) -> Any:
        batch, note = kind.__next__(iterator)
        iterator.ckptmgr_workers.take(note)
        return batch

    return type(kind.__name__, (kind,), {"__next__": take_note})


def drain(iterator: Any) -> None:
    """Take the batches that persistent workers have made ahead. The next pass would throw them away unseen."""
    if iterator._rcvd_idx < iterator._send_idx and not iterator._shutdown:
        iterator._sampler_iter = iter(())
        with suppress(Exception):  # nobody asked for these batches, so nobody hears of their errors
            deque(iterator, maxlen=0)
