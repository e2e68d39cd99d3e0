"""`CheckpointManager`, for training loops of your own."""

import operator
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any, TypeVar

from torch import nn

from ckptmgr.config import read_config
from ckptmgr.engine.lazy import Loader
from ckptmgr.engine.weights import unwrapped
from ckptmgr.errors import CheckpointError, OptionError
from ckptmgr.interop.source import Source, Tree
from ckptmgr.log import log
from ckptmgr.manager import settings
from ckptmgr.manager.core import Checkpointer, join_ranks
from ckptmgr.manager.state import TrainingState
from ckptmgr.manager.target import Intent
from ckptmgr.options import Options
from ckptmgr.release import publish
from ckptmgr.run import Checkpoint
from ckptmgr.schema import checked_metadata
from ckptmgr.storage import Location
from ckptmgr.training import extra as extras
from ckptmgr.training import modules, rng
from ckptmgr.training.cursor import Cursor, is_stateful
from ckptmgr.training.ema import EMA
from ckptmgr.training.loaders import is_ordinary, length
from ckptmgr.training.optimizers import Tracked

Batch = TypeVar("Batch")


@dataclass
class _Epoch:
    """An epoch in progress."""

    number: int
    origin: dict[str, Any]
    group_counts: list[int]
    first_step: int
    passes: int = 0
    """How many calls of `batches` have ended."""
    cursor: Cursor | None = None
    """The pass in progress, or the one that was left by `break`."""
    step_at_fetch: int = 0
    between_batches: bool = False
    left_pass: bool = False


@dataclass
class _Resume:
    """A checkpoint that has been read, whose position the loop has not reached yet."""

    source: Source
    tree: Tree
    changed: set[str] = field(default_factory=set)
    versions: list[int] = field(default_factory=list)

    @property
    def within_epoch(self) -> dict[str, Any] | None:
        position: dict[str, Any] | None = self.tree.get("loop", {}).get("epoch")
        return position


class CheckpointManager:
    """Saves and restores the objects that it is given. docs/loops.md shows how, and docs/options.md lists `options`."""

    def __init__(
        self,
        directory: Location,
        *,
        model: nn.Module,
        optimizer: Any = None,
        scheduler: Any = None,
        scaler: Any = None,
        ema: EMA | None = None,
        extra: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        Options.check_names(options)
        parsed = Options(**options)
        metadata = checked_metadata(parsed.metadata)
        self._extra = {} if extra is None else extra
        extras.check_kinds(self._extra)
        state = _training_state(model, scheduler, scaler, ema)
        if not isinstance(directory, str | os.PathLike) or not os.fspath(directory):
            raise OptionError(f"The run's directory must be a path or a URL, not {directory!r}.")
        for item in _as_list(optimizer):
            if not hasattr(item, "param_groups"):
                raise OptionError(f"optimizer must be a torch optimizer or a list of them, not {type(item).__name__}.")
        self.state: dict[str, Any] = {}
        """Yours to fill with plain values and tensors. It is saved and restored."""
        self._epoch: _Epoch | None = None
        self._resume: _Resume | None = None
        self._passes_per_epoch = 1
        self._offset = 0
        self._begun = self._has_boundaries = self._in_epochs = False
        self._iterated: set[int] = set()
        intent = Intent(directory)
        target = intent.target(intent.directory(parsed) or "", parsed)
        self._core = core = Checkpointer(target, parsed, metadata, join_ranks(parsed), state, self._complete)
        state.optimizers = [Tracked(item, core.before_update) for item in _as_list(optimizer)]
        core.settings = settings.describe(state.optimizers, ema, config=parsed.config)

    @classmethod
    def from_config(cls, config: Any, *overrides: str, **arguments: Any) -> "CheckpointManager":
        """From a YAML file, a dict or a DictConfig, with overrides such as `"keep_last=5"`."""
        arguments = {**read_config(config, overrides), **arguments}
        if not arguments.get("directory"):
            raise OptionError("The config names no directory. Add one to it, or give directory=.")
        return cls(**arguments)

    def __enter__(self) -> "CheckpointManager":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
        else:
            self._core.close(failed=True)

    @property
    def directory(self) -> str:
        return self._core.claim.store.url

    @property
    def step(self) -> int:
        """Optimizer steps so far."""
        return self._offset + max((tracked.steps for tracked in self._core.state.optimizers), default=0)

    @property
    def _counts_steps(self) -> bool:
        return any(tracked.counts_steps for tracked in self._core.state.optimizers)

    def restore(self) -> Checkpoint | None:
        """Put everything back as the run left it. Returns the checkpoint, or None on a fresh run."""
        core = self._open()
        if not self._begun:
            self._resume = core.restore(self._check, self._read)
            if resume := self._resume:
                position = resume.within_epoch
                core.state.load_training(
                    resume.tree, resume.source.location, resume.changed, position["group_counts"] if position else ()
                )
                self._load_own(resume.tree, modes=False)
                # The moments must have no other owner, or they could not be copied in the background.
                resume.tree = Tree(loop=resume.tree.get("loop", {}), rng_state=resume.tree.get("rng_state", {}))
                resume.versions = self._versions()
            self._begin()
        return core.claim.parent

    def _begin(self) -> None:
        if not self._begun:
            self._core.begin()
            self._begun = True

    def _open(self) -> Checkpointer:
        if self._core.closed:
            raise CheckpointError(f"The manager of {self._core.claim.store} has been closed.")
        self._core.step = self.step
        if self._resume and not self._epoch and self._begun and self.step != self._resume.source.standing.step:
            self._resume = None  # the loop drives itself
        return self._core

    def _check(self, source: Source) -> tuple[Tree, set[str]]:
        core, tree = self._core, self._core.state.aligned(source)
        core.state.check(tree, source.location)
        for key in self._extra.keys() & tree.get("extra", {}).keys():
            extras.check_fit(key, self._extra[key], tree["extra"][key], source.location)
        return tree, core.check_settings(source.standing, tree, source.location)

    def _read(self, source: Source) -> _Resume:
        state, loader = self._core.state, Loader(to_devices=True)
        stored, changed = self._check(source)
        weights = state.request_weights(stored, loader, source.location)
        tree = state.request_training(stored, loader, source.location) | self._request_own(stored, loader)
        loader.read()
        state.finish_weights(stored, weights)
        if strangers := self._extra.keys() ^ {*stored.get("extra", {}), *stored.get("loop", {}).get("iterated", ())}:
            log.warning(
                "extra has other keys than %s, so these are not restored: %s.",
                source.location,
                ", ".join(sorted(strangers)),
            )
        return _Resume(source, tree, changed)

    def _request_own(self, stored: Tree, loader: Loader) -> Tree:
        saved = stored.get("extra", {})
        extra = {key: extras.request(value, saved[key], loader) for key, value in self._extra.items() if key in saved}
        return Tree(extra=extra, state=loader.tree(stored.get("state", {}), self.state))

    def _load_own(self, tree: Tree, *, modes: bool) -> None:
        core, loop = self._core, tree.get("loop")
        for key, value in tree["extra"].items():
            extras.restore(self._extra[key], value)
        self.state.update(tree["state"])
        core.loss = tree.get("loss")
        if loop:
            core.state.load_loop(loop, modes=modes)
            core.loaders.load(loop["loaders"])
            self._passes_per_epoch = loop.get("passes_per_epoch", 1)
            for key, captured in loop.get("extra_modules", {}).items():
                if isinstance(self._extra.get(key), nn.Module):
                    modules.restore_metrics(self._extra[key], captured)
        self._offset += (core.claim.parent.step if core.claim.parent else 0) - self.step
        rng.restore(core.own_random_state(tree))

    def _versions(self) -> list[int]:
        return [parameter._version for parameter in self._core.state.model.parameters()]

    def _complete(self, tree: Tree) -> Tree:
        # A loader that `batches` has iterated is restored from there.
        iterated = [key for key, value in self._extra.items() if id(value) in self._iterated]
        tree["extra"] = {key: extras.capture(value) for key, value in self._extra.items() if key not in iterated}
        tree["state"] = self.state
        tree["loop"] |= {
            "iterated": iterated,
            "passes_per_epoch": self._passes_per_epoch,
            "extra_modules": {
                key: modules.capture(value) for key, value in self._extra.items() if isinstance(value, nn.Module)
            },
        }
        if (
            (epoch := self._epoch)
            and epoch.number > self._core.epoch
            and (epoch.cursor is not None or self.step > epoch.first_step)
        ):
            position = epoch.cursor.position() if epoch.cursor is not None else None
            unused = not epoch.between_batches and self._counts_steps and self.step == epoch.step_at_fetch
            if (
                position
                and unused
                and position["batches"]
                and "own" not in position
                and not any(tree["loop"]["gradients"])
            ):
                position |= {"batches": position["batches"] - 1, "fingerprints": None}
            tree["loop"]["epoch"] = {
                "origin": epoch.origin,
                "group_counts": epoch.group_counts,
                "passes": epoch.passes - epoch.left_pass,
                "cursor": position,
            }
        elif self._resume and self._resume.within_epoch:
            tree["loop"]["epoch"] = self._resume.within_epoch
        return tree

    def epochs(self, count: int) -> Iterator[int]:
        """Restore, and then give the epochs from where the run stopped up to `count`. Each ends in a boundary."""
        count = operator.index(count)
        self.restore()
        return self._epochs(count)

    def _epochs(self, count: int) -> Iterator[int]:
        core = self._open()
        core.signals.listen()
        for number in range(core.epoch + 1, count):
            self._in_epochs = True
            self._start_epoch(number)
            yield number
            self._end_epoch(final=number == count - 1)
        self._in_epochs = False
        core.require_monitor(final=True)
        core.end("finished")
        core.signals.stop_listening()

    def _start_epoch(self, number: int) -> None:
        core, resume = self._core, self._resume
        self._has_boundaries = True
        position = resume.within_epoch if resume else None
        if resume and position and (position["cursor"] or position["passes"]):
            # What the epoch does before its batches is done again, from the random state that it had then.
            core.loaders.return_to(position["origin"])
        elif resume:
            self._resume = None
            if position and not core.ranks.rank:
                log.warning(
                    "Not bit for bit: epoch %d starts again, as its batches did not come from ckpt.batches().", number
                )
            if loop := resume.tree["loop"]:
                modules.restore_modes(core.state.model, loop["modules"])
            rng.restore(core.own_random_state(resume.tree))
        if resume:
            core.loaders.note_existing()
        groups = [len(tracked.optimizer.param_groups) for tracked in core.state.optimizers]
        self._epoch = _Epoch(number, core.loaders.moment(), groups, self.step)

    def _end_epoch(self, *, final: bool = False) -> None:
        core, epoch = self._open(), self._epoch
        assert epoch
        if self._resume:
            self._arrive(self._resume, None)
        if epoch.cursor is not None:
            epoch.cursor.finish()
        self._epoch, self._passes_per_epoch, core.epoch = None, epoch.passes, epoch.number
        core.epoch_boundary(final=final)

    def batches(self, loader: Iterable[Batch]) -> Iterator[tuple[int, Batch]]:
        """`enumerate(loader)`, from where the run stopped. There is a boundary after each batch that made a step."""
        self.restore()
        return self._batches(loader)

    def _batches(self, loader: Any) -> Iterator[tuple[int, Any]]:
        core = self._open()
        if not self._in_epochs:  # then each pass is an epoch
            if self._epoch:
                self._end_epoch()
            self._start_epoch(core.epoch + 1)
        epoch, resume = self._epoch, self._resume
        assert epoch
        position = resume.within_epoch if resume else None
        if position and epoch.passes < position["passes"]:
            epoch.passes += 1
            return
        bar = loader if type(loader).__module__.startswith("tqdm") and loader.iterable is not None else None
        source = loader if bar is None else bar.iterable
        if is_ordinary(source):
            self._iterated.add(id(source))
        epoch.cursor, epoch.left_pass = None, False
        cursor = Cursor(source, core.loaders, core.ranks.size)
        if resume:
            self._arrive(resume, cursor)
        if not (position and position["cursor"]):
            iter(cursor)
        batches: Any = _remaining(cursor)
        if bar is not None:
            bar.iterable, bar.n, bar.last_print_n, batches = batches, cursor.batches, cursor.batches, bar
        epoch.cursor, total, counts_steps = cursor, length(source), self._counts_steps
        try:
            for batch in batches:
                epoch.step_at_fetch, epoch.between_batches, core.unsaved = self.step, False, True
                yield cursor.batches - 1, batch
                epoch.between_batches = True
                if not counts_steps:
                    self._offset += 1
                if self.step != epoch.step_at_fetch:
                    self._open().step_boundary(last_of_epoch=cursor.batches == total)
        finally:
            epoch.passes, epoch.left_pass = epoch.passes + 1, True
            cursor.release()
        epoch.cursor, epoch.left_pass = None, False
        if not self._in_epochs:
            self._end_epoch()

    def _arrive(self, resume: _Resume, cursor: Cursor | None) -> None:
        """The loop is back where the checkpoint was saved. Undo what it has done a second time on the way."""
        core, state, where = self._core, self._core.state, resume.source.location
        position, self._resume = (resume.within_epoch or {}).get("cursor"), None
        if cursor is not None and position and (difference := cursor.resume(position)) and not core.ranks.rank:
            log.warning("Not bit for bit: %s.", difference)
        stored, loader = state.aligned(resume.source), Loader(to_devices=True)
        weights = state.request_weights(stored, loader, where) if self._versions() != resume.versions else None
        tree = state.request_small(stored, loader) | self._request_own(stored, loader)
        tree["optimizer"] = [
            loader.tree({"param_groups": item["param_groups"]}) for item in stored.get("optimizer", [])
        ]
        loader.read()
        if weights:
            state.finish_weights(stored, weights)
        if not settings.replaces_optimizer(resume.changed):
            state.load_small(tree, where, resume.changed)
        self._load_own(tree, modes=True)

    def report(self, metrics: Mapping[str, Any]) -> None:
        """Score the weights that the model holds now: the average inside `ema.applied()`, otherwise its own."""
        core, ema = self._open(), self._core.state.ema
        if self._resume and self._epoch:  # the loop is going over what the checkpoint has already counted
            return
        self._begin()
        core.report(metrics, "ema" if ema and ema.set_aside is not None else "live")
        if not core.scores.unjudged:
            return
        if not self._has_boundaries or (self._is_in_a_batch() and not self._counts_steps):
            core.save_best()
        elif self._epoch is None or self._epoch.passes < max(self._passes_per_epoch, 1):
            core.state.hold_buffers()

    def _is_in_a_batch(self) -> bool:
        return self._epoch is not None and self._epoch.cursor is not None and not self._epoch.left_pass

    def save(
        self, step: int | None = None, metrics: Mapping[str, Any] | None = None, *, epoch: int | None = None
    ) -> None:
        """Save now, and return once training may go on. `step` and `epoch` (the last finished one) set the counts."""
        if self._resume and self._epoch:
            return
        for name, value, least in (("step", step, 0), ("epoch", epoch, -1)):
            if value is not None and (not hasattr(value, "__index__") or value < least):
                raise OptionError(f"{name} must be a whole number, {least} or more, not {value!r}.")
        if step is not None:
            self._offset += int(step) - self.step
        core, ema = self._open(), self._core.state.ema
        self._begin()
        if epoch is not None:
            core.epoch = int(epoch)
        if metrics is not None:
            core.report(metrics, "ema" if ema and ema.set_aside is not None else "live")
        self._count_epoch_if_done()
        core.save_now("request")

    def _count_epoch_if_done(self) -> None:
        """A save after an epoch's last batches, but inside its body, stands for the whole epoch."""
        if (epoch := self._epoch) and epoch.cursor is None and epoch.passes >= max(self._passes_per_epoch, 1):
            self._core.epoch = epoch.number

    def maybe_save(self) -> None:
        """Call after an optimizer step: saves if a save is due, and acts on a stop signal."""
        if self._is_in_a_batch() or (self._resume and self._epoch):  # the end of the batch is the boundary
            return
        if not self._counts_steps:
            self._offset += 1
        core = self._open()
        self._begin()
        self._has_boundaries = True
        self._count_epoch_if_done()
        core.step_boundary()

    def wait(self) -> None:
        """Return once everything saved is durable, or raise."""
        if not self._core.closed:
            self._open().wait()

    def _flush(self) -> None:
        """Save what a loop has left unsaved, by `break` or by ending between two saves."""
        core, epoch = self._open(), self._epoch
        if self._resume and epoch:
            return
        if (
            epoch
            and epoch.cursor is None
            and (epoch.passes or self.step > epoch.first_step)
            and core.epoch < epoch.number
        ):
            core.epoch, core.unsaved = epoch.number, True
        if self._has_boundaries:
            core.unsaved |= core.saver.save is not None and core.saver.save.standing.step != self.step
            core.flush("end")
        else:
            core.wait()

    def publish(self, destination: Location | None = None, **options: Any) -> str:
        """Save what is unsaved, and release the best weights as `ckptmgr.publish` does. Returns where they went."""
        if self._core.closed:
            return publish(
                self.directory, destination, **{"storage_options": self._core.options.storage_options, **options}
            )
        self._flush()
        return self._core.publish(destination, **options)

    def close(self) -> None:
        """Save what is unsaved, wait until it is durable, and let go of the run."""
        if not self._core.closed:
            try:
                self._flush()
            except BaseException:
                self._core.close(failed=True)
                raise
            self._core.close()


def _remaining(cursor: Cursor) -> Iterator[Any]:
    """The rest of the cursor's pass, where `iter` would start another."""
    while True:
        try:
            yield next(cursor)
        except StopIteration:
            return


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _training_state(model: nn.Module, scheduler: Any, scaler: Any, ema: EMA | None) -> TrainingState:
    if not isinstance(model, nn.Module):
        raise OptionError(f"model must be a torch.nn.Module, not {type(model).__name__}. More modules go in extra.")
    if ema is not None and not (isinstance(ema, EMA) and unwrapped(ema.model) is unwrapped(model)):
        raise OptionError("ema must be a ckptmgr.EMA of this model. Any other average goes in extra.")
    for name, item in [("scaler", item) for item in _as_list(scaler)] + [
        ("scheduler", item) for item in _as_list(scheduler)
    ]:
        if not is_stateful(item):
            raise OptionError(f"{name} needs state_dict and load_state_dict, which a {type(item).__name__} lacks.")
    state = TrainingState(model, ema)
    state.schedulers, state.scaler = _as_list(scheduler), scaler
    return state
