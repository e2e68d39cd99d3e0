"""`CheckpointManager`, for training loops of your own."""

from collections.abc import Iterable, Iterator, Mapping
from types import TracebackType
from typing import Any, Literal, Unpack

from torch import nn
from torch.optim import Optimizer

from ckptmgr.adapters.loop.early_exit import settle_earlier_managers
from ckptmgr.adapters.loop.epochs import Epochs
from ckptmgr.adapters.loop.variables import script_variables
from ckptmgr.config import read_config
from ckptmgr.core import Optimizers, Options, State
from ckptmgr.errors import OptionError
from ckptmgr.options import OptionKeywords
from ckptmgr.run import Checkpoint
from ckptmgr.storage import Location


class CheckpointManager:
    """Saves and restores the objects of a training loop of your own, in the run at `directory`.

    `optimizer` and `scheduler` are each one or a list. `ema` is an average of the model, and `extra` a dict of further
    objects with state. docs/reference/options.md explains the options.
    """

    def __init__(
        self,
        directory: Location,
        *,
        model: nn.Module,
        optimizer: Any = None,
        scheduler: Any = None,
        scaler: Any = None,
        ema: Any = None,
        extra: Mapping[str, Any] | None = None,
        **options: Unpack[OptionKeywords],
    ) -> None:
        parsed, optimizers = Options.of(options), Optimizers(_with_bases(optimizer), scheduler, scaler)
        settle_earlier_managers()
        self._loop = Epochs(directory, model, parsed, optimizers, ema, {} if extra is None else extra)
        self._core = self._loop.core

    @classmethod
    def from_config(cls, config: Any, *overrides: str, **arguments: Any) -> CheckpointManager:
        """From a YAML file, a dict or a DictConfig, with overrides such as `"keep_last=5"`."""
        arguments = {**read_config(config, overrides), **arguments}
        if not arguments.get("directory"):
            raise OptionError("The config names no directory. Add one to it, or give directory=.")
        return cls(**arguments)

    def __enter__(self) -> CheckpointManager:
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
        """The run's path or URL."""
        return self._core.status.store.url

    @property
    def step(self) -> int:
        """Optimizer steps so far."""
        return self._loop.step

    @property
    def state(self) -> dict[str, Any]:
        """Yours to fill with plain values and tensors. It is saved and restored."""
        return self._core.user_state

    @state.setter
    def state(self, state: dict[str, Any]) -> None:
        self._core.set_user_state(state)

    def restore(self, which: Literal["last", "best"] | int | None = None) -> Checkpoint | None:
        """Put everything back as a checkpoint has it, at any time. Returns that checkpoint, or None on a fresh run.

        `which` is "last", "best" or a step. Later checkpoints are set aside, and a running loop goes back too.
        """
        self._core.require("restore", *(state for state in State if state is not State.CLOSED))
        return self._loop.restore(which)

    def _restore_once(self, call: str, data: Mapping[str, Any] | None = None) -> None:
        if self._core.state in (State.OPEN, State.LOADED):
            self._loop.restore(None, data)
        elif self._start(call) and data is not None:
            self._core.check_trial(data)

    def _start(self, call: str) -> bool:
        """False while the loop goes over what the checkpoint has already counted."""
        if self._core.state is State.OPEN:
            self._core.start()
        self._core.require(call, State.TRAINING, State.RESUMING)
        return self._core.state is State.TRAINING

    def epochs(self, n: int | None, max_steps: int | None = None) -> Iterator[int]:
        """Restore, and then give the epochs from where the run stopped, until there are `n` or `max_steps` are made."""
        if n is not None or max_steps is None:
            _require_whole("The number of epochs", n, 0)
        if max_steps is not None:
            _require_whole("max_steps", max_steps, 0)
        self._core.set_length(n, max_steps)
        self._loop.variables = script_variables()
        self._restore_once("epochs", self._loop.variables)
        return self._loop.epochs(n, max_steps)

    def batches[Batch](self, loader: Iterable[Batch]) -> Iterator[tuple[int, Batch]]:
        """`enumerate(loader)`, from where the run stopped. There is a boundary after each batch that made a step."""
        self._restore_once("batches")
        return self._loop.batches(loader)

    def report(self, metrics: Mapping[str, Any]) -> None:
        """Score the weights that the model holds now: the average inside `ema.applied()`, otherwise its own."""
        if self._start("report"):
            self._loop.report(metrics)

    def save(
        self, step: int | None = None, metrics: Mapping[str, Any] | None = None, *, epoch: int | None = None
    ) -> None:
        """Save now, and return once training may go on. `step` and `epoch` (the last finished one) set the counts."""
        step = step if step is None else _require_whole("step", step, 0)
        epoch = epoch if epoch is None else _require_whole("epoch", epoch, -1)
        if self._start("save"):
            self._loop.save(step, epoch, metrics)

    def maybe_save(self) -> None:
        """Call after an optimizer step: saves if a save is due, and acts on a stop signal."""
        if self._start("maybe_save"):
            self._loop.mark_step()

    def wait(self) -> None:
        """Return once everything saved is durable, or raise."""
        self._core.wait()

    def finish(self) -> None:
        """Mark the run as finished, as after early stopping. A loop ends at its next boundary."""
        self._start("finish")
        self._core.declare_finished()
        self._loop.has_boundaries = True
        if not self._loop.is_training:
            self._conclude()

    def _conclude(self, *, closing: bool = False) -> None:
        self._loop.flush()
        self._core.require_result(closing=closing)
        if self._core.declared_finished and self._core.state in (State.TRAINING, State.RESUMING):
            self._core.finish()

    def publish(self, destination: Location | None = None, **options: Any) -> str:
        """Save what is unsaved, and release the best weights as `ckptmgr.publish` does. Returns where they went."""
        if self._core.state is not State.CLOSED:
            self._conclude()
        return self._core.publish(destination, **options)

    def close(self) -> None:
        """Save what is unsaved, wait until it is durable, and let go of the run."""
        if self._core.state is not State.CLOSED:
            try:
                self._conclude(closing=True)
            except BaseException:
                self._core.close(failed=True)
                raise
            self._core.close()


def _require_whole(name: str, value: Any, least: int) -> int:
    if not hasattr(value, "__index__") or value < least:
        raise OptionError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return int(value)


def _with_bases(optimizer: Any) -> list[Any]:
    """SAM and its kind step through an optimizer of their own, whose state they leave out of theirs."""
    given = list(optimizer) if isinstance(optimizer, list | tuple) else [] if optimizer is None else [optimizer]
    bases = [getattr(item, "base_optimizer", None) for item in given]
    return given + [base for base in bases if isinstance(base, Optimizer) and base not in given]
