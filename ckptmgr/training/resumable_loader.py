"""The position in a pass over the data, and the quickest exact way back to it."""

import itertools
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import torch.distributed as dist
from torch.utils.data import DataLoader

from ckptmgr.log import log
from ckptmgr.training.loaders import Loaders, LoaderState, is_map_style, is_ordinary, length
from ckptmgr.training.rng_log import MAX_MARKS, Indices, RngLog
from ckptmgr.training.workers import Workers, WorkerStates

LoaderPosition = dict[str, Any]
_PROGRESS_SECONDS = 5.0


def is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


class ResumableLoader:
    """Iterates any iterable of batches. Each `iter` starts a pass."""

    def __init__(self, iterable: Any, loaders: Loaders, world_size: int = 1) -> None:
        self.iterable, self._loaders = iterable, loaders
        self.batches = 0
        self.last: Any = None
        """The batch before the position that was resumed, if it had to be made again."""
        loaders.script.meet(iterable)
        self._loader_state: LoaderState | None = loaders.of(iterable) if is_ordinary(iterable) else None
        if not self._loader_state:
            loaders.script.data_state.follow(type(iterable).__name__, {"iterable": iterable})
        dataset = iterable.dataset if self._loader_state else iterable
        self._keeps_own_place = is_stateful(iterable) and is_stateful(dataset)
        self._seekable = bool(self._loader_state) and is_map_style(iterable) and not self._keeps_own_place
        self._shape: dict[str, Any] = {
            "batch size": iterable.batch_size if isinstance(iterable, DataLoader) else None,
            "world size": world_size,
            "number of workers": iterable.num_workers if isinstance(iterable, DataLoader) else 0,
            "dataset length": length(iterable.dataset) if self._seekable else None,
        }
        self._origin: dict[str, Any] = {}
        self._rng_log = RngLog()
        self._workers: Workers | None = None
        self._surplus = 0
        """Samples seen beyond `batches` whole batches, after the batch size changed within the pass."""
        self._iterator: Iterator[Any] = iter(())

    @property
    def replays(self) -> bool:
        """Whether a resume loads every batch up to the position."""
        return not (self._seekable or self._keeps_own_place)

    @property
    def total(self) -> int | None:
        """The number of batches in a pass, if that is known."""
        return length(self.iterable)

    def __len__(self) -> int:
        return len(self.iterable)

    def __iter__(self) -> ResumableLoader:
        self.finish()
        self._origin, self._surplus = self._loaders.rng_snapshot(), 0
        self._rng_log = RngLog(own=self._loaders.script.generators.live())
        self._loaders.script.splits.note(self.iterable, "training")
        self._open()
        return self

    def __next__(self) -> Any:
        batch = next(self._iterator)
        self.batches += 1
        return batch

    def remaining(self) -> Iterator[Any]:
        """The rest of this pass, where `iter` would start another."""
        for batch in self._iterator:
            self.batches += 1
            yield batch

    def release(self) -> None:
        """Let the workers go, unless they are persistent. The position stays."""
        self._iterator, self.last = iter(()), None

    def finish(self) -> None:
        self.release()
        if self._loader_state:
            self._loader_state.settle()

    def _open(self, first_batch: int = 0, skip_samples: int = 0, states: WorkerStates | None = None) -> None:
        self.batches, loader = first_batch, self.iterable
        if self._loader_state and self._seekable:
            skips = {"skip_samples": skip_samples} if skip_samples else {"skip_batches": first_batch}
            indices = Indices(loader._index_sampler, self._rng_log, **skips)
            self._iterator = self._loader_state.iterate(loader, indices, first_batch, states)
            self._workers = self._loader_state.workers
            if first_batch or skip_samples:
                indices.catch_up()
            return
        iterator = self._loader_state.iterate(loader) if self._loader_state else iter(loader)
        self._workers = self._loader_state.workers if self._loader_state else None
        elsewhere = self._keeps_own_place or isinstance(loader, Sequence) or (self._loader_state and loader.num_workers)
        self._iterator = iterator if elsewhere else self._rng_log.follow(iterator)

    def between_passes(self) -> Any:
        """A loader that keeps its own place may carry it into the next pass, as an endless stream does."""
        return self.iterable.state_dict() if self._keeps_own_place and not self._loader_state else None

    def continue_from(self, between_passes: Any) -> None:
        if between_passes is not None and self._keeps_own_place and not self._loader_state:
            self.iterable.load_state_dict(between_passes)

    def position(self, *, without_last: bool = False) -> LoaderPosition:
        position = {
            "batches": self.batches,
            "surplus": self._surplus,
            "shape": self._shape,
            "origin": self._origin,
            "draws": self._rng_log.stored(),
        }
        if self._keeps_own_place:
            position["own"] = self.iterable.state_dict()
        elif workers := self._workers:
            position |= {"round": workers.rounds[0], "fingerprints": list(workers.fingerprints)}
        if without_last and self.batches and "own" not in position:
            position |= {"batches": self.batches - 1, "fingerprints": None}
        return position

    def resume(self, position: LoaderPosition, *, replay: bool = False) -> None:
        """Go to a position, which disturbs the random state. Logs what will differ from an uninterrupted run."""
        if (difference := self._resume(position, replay=replay)) and not (dist.is_initialized() and dist.get_rank()):
            log.warning("Not bit for bit: %s.", difference)

    def _resume(self, position: LoaderPosition, *, replay: bool) -> str | None:
        changes = [
            f"the {key} went from {was} to {self._shape[key]}"
            for key, was in position["shape"].items()
            if was != self._shape[key]
        ]
        self._origin = position["origin"]
        self._rewind()
        self._loaders.script.enter_loop()
        self._loaders.script.splits.note(self.iterable, "training")
        self._rng_log = RngLog(position["draws"], self._loaders.script.generators.live())
        try:
            if "own" in position and self._keeps_own_place and not replay and not changes:
                self.iterable.load_state_dict(position["own"])
                self._open()
                self.batches = position["batches"]
                return None
            with self._loaders.script.data_state.catching_up() if self._seekable or changes else nullcontext():
                if changes or position["surplus"]:
                    return self._resume_by_samples(position, changes)
                return self._resume_exactly(position, replay=replay)
        finally:
            self._rng_log.replaying = False

    def _rewind(self) -> None:
        self._iterator = iter(())
        loader = self.iterable
        if self._loader_state:
            self._loader_state.stop_workers()
            if hasattr(loader, "next_iter_state"):  # torchdata would go to a place of its own first
                loader.next_iter_state, loader._initial_iter_for_state_dict = None, False
        self._loaders.return_to(self._origin)

    def _resume_exactly(self, position: LoaderPosition, *, replay: bool) -> str | None:
        target = position["batches"]
        if not self._seekable or replay:
            self._open()
        elif "round" in position:
            # Each worker makes its last batch again. If that comes out otherwise, it holds state that we cannot see.
            self._open(position["round"][0], states=position["round"][1])
            self._replay(target)
            if not self._same_batches(position) and position["round"][0]:
                self._loaders.script.data_state.start_over()
                self._rewind()
                self._open()
        else:
            self._open(target)
        self._replay(target)
        if self.batches < target:
            return f"the data ended after {self.batches} of the {target} batches that had been seen"
        if not self._same_batches(position):
            return "the loader's workers hold state of their own, so the rest of the epoch may be augmented otherwise"
        if self._rng_log.overflowed:
            return f"the data drew on the training's random state over {MAX_MARKS} times, so its order may differ"
        if self._shape["number of workers"] and not self.iterable.in_order:
            return "the loader has in_order=False, so a few batches may be repeated or left out"
        if self._shape["number of workers"] and self.iterable.persistent_workers and "round" not in position:
            return "the loader's persistent workers were not followed, so their augmentation may differ"
        return None

    def _same_batches(self, position: LoaderPosition) -> bool:
        workers = self._workers
        return (
            not workers
            or position.get("fingerprints") is None
            or list(workers.fingerprints) == position["fingerprints"]
        )

    def _resume_by_samples(self, position: LoaderPosition, changes: list[str]) -> str | None:
        was, now = position["shape"], self._shape
        old_size, size = was["batch size"] or 1, now["batch size"] or was["batch size"] or 1
        seen = (position["batches"] * old_size + position["surplus"]) * was["world size"]
        samples, repeated = divmod(seen, now["world size"])
        if self._seekable and now["batch size"] and (total := length(self.iterable.sampler)) is not None:
            rest = max(0, total - samples) / size
            first = len(self.iterable) - (math.floor(rest) if self.iterable.drop_last else math.ceil(rest))
            self._surplus = samples - first * size
            self._open(first, skip_samples=samples if self._surplus else 0)
        else:
            repeated += samples % size * now["world size"]
            self._open(samples // size if self._seekable else 0)
            self._replay(samples // size)
        if not changes:
            return (
                "the batch size changed within this epoch, so its augmentation differs" if "round" in position else None
            )
        divided_alike = was["world size"] == now["world size"] or (was["world size"] > 1 and now["world size"] > 1)
        if self._seekable and divided_alike and was["dataset length"] == now["dataset length"]:
            outcome = (
                f"{repeated} samples are repeated and none is left out"
                if repeated
                else "no sample is repeated or left out"
            )
        else:
            outcome = "samples are repeated or left out if the order of the data depends on that"
        return f"{' and '.join(changes)}, so the epoch goes on at batch {self.batches}, where {outcome}"

    def _replay(self, target: int) -> None:
        shown = time.monotonic()
        with suppress(StopIteration):
            for _ in itertools.repeat(None, target - self.batches):
                self.last = next(self)
                if time.monotonic() - shown > _PROGRESS_SECONDS:
                    shown = time.monotonic()
                    log.info("Going back through the data: batch %d of %d.", self.batches, target)
