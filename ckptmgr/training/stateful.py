"""A StatefulDataLoader's state is that of its workers, and torchdata refuses it for any other number of them."""

import itertools
from collections import deque
from typing import Any

from ckptmgr.log import log
from ckptmgr.training.loaders import is_map_style

_OF_THE_SAMPLER = (
    "_index_sampler_state",
    "_sampler_iter_state",
    "_sampler_iter_yielded",
    "_IterableDataset_len_called",
    "_shared_seed",
)


def load(target: Any, state: Any) -> None:
    """`target.load_state_dict(state)`, also for a loader that now has another number of workers."""
    is_torchdatas = hasattr(target, "next_iter_state") and isinstance(state, dict) and "_iterator_finished" in state
    snapshot = state.get("_snapshot") if is_torchdatas else None
    workers = snapshot["_main_snapshot"]["_num_workers"] if snapshot else 0
    if not is_torchdatas or workers == target.num_workers:
        target.load_state_dict(state)
        return
    known = snapshot["_snapshot_step"] if snapshot else state["_num_yielded"]
    since = state["_steps_since_snapshot"] if snapshot else 0
    if is_map_style(target):
        sampler = {key: (snapshot["_main_snapshot"] if snapshot else state)[key] for key in _OF_THE_SAMPLER}
        target.load_state_dict(_layout(sampler, known, target.num_workers) | {"_iterator_finished": False})
        outcome = "no sample is repeated or left out"
    else:
        since, outcome = known + since, "samples are repeated or left out if the order of the data depends on that"
        target.load_state_dict({})
    target.state_dict()  # this makes the iterator, which the next `iter` then takes up
    deque(itertools.islice(target._iterator, since), maxlen=0)
    target._iterator._finished = state["_iterator_finished"]
    log.warning("Not bit for bit: the number of workers went from %d to %d; %s.", workers, target.num_workers, outcome)


def _layout(sampler: dict[str, Any], batches: int, workers: int) -> dict[str, Any]:
    if not workers:
        return sampler | {"_num_yielded": batches, "fetcher_state": None, "dataset_state": None}
    snapshot = {
        "_main_snapshot": sampler | {"_num_workers": workers, "_base_seed": batches},
        "_snapshot_step": batches,
        "_last_yielded_worker_id": workers - 1,
    }
    return {"_snapshot": snapshot, "_steps_since_snapshot": 0}
