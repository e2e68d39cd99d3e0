"""What this start would train, set beside what the run has trained."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import nn

from ckptmgr.core import changes, settings
from ckptmgr.core.spec import Target
from ckptmgr.core.state import TrainingState
from ckptmgr.core.trial import Trial
from ckptmgr.engine.ranks import Channel
from ckptmgr.errors import MismatchError, listed
from ckptmgr.interop.source import Source, Tree
from ckptmgr.options import Options
from ckptmgr.run.records import Reason


class ResumeCheck:
    def __init__(self, target: Target, model: nn.Module, options: Options, channel: Channel) -> None:
        self._options, self._channel = options, channel
        self._is_comparable = True
        self.trial = Trial(target, model, options)
        self._now: dict[str, str] = {}
        self._stored: dict[str, str] = {}
        self._source: Source | None = None
        self._scoring: tuple[dict[str, str], dict[str, str]] = {}, {}

    def describe(self, state: TrainingState, **configs: Any) -> None:
        """Call while the optimizers and schedulers are as the script made them."""
        ema = state.ema and state.ema.settings
        described = settings.describe(state.optimizers, ema=ema, config=self._options.config, **configs)
        self.update(described | settings.as_text(state.schedules.settings()))

    def update(self, new: Mapping[str, str]) -> None:
        self._now |= new
        self._stored = self._stored | settings.concealed(new)

    def note_classes(self, new: Mapping[str, str]) -> None:
        self.update({key: name for key, name in new.items() if key.endswith(".class")})

    def set_limits(self, epochs: int | None, steps: int | None) -> None:
        self.update({f"{changes.LENGTH}.epochs": str(epochs), f"{changes.LENGTH}.steps": str(steps)})

    def complete(self, tree: Tree) -> None:
        tree["settings"], tree["loop"]["trial"] = self._stored, self.trial.stored

    def check(self, source: Source, scoring: tuple[dict[str, str], dict[str, str]], is_comparable: bool) -> set[str]:
        """The settings whose new values win. `scoring` is the monitor as it was, and as it is."""
        self._source, self._scoring, self._is_comparable = source, scoring, is_comparable
        unsaved = source.tree.get("loop", {}).get("untracked_optimizers")
        if unsaved and not changes.is_allowed("optimizer.class", self._options.allowed):
            raise MismatchError(
                f"{source.location} was being trained by an optimizer that the manager was not given "
                f"({listed(unsaved)}), so its state was not saved. Make every optimizer before the manager, and give "
                "them as a list. To go on without that state, give allow_changes=['optimizer']."
            )
        return self.check_again()

    def check_again(self) -> set[str]:
        """For when the limits have become known."""
        if (source := self._source) is None:
            return set()
        was, now = self._sides(source)
        changed = set[str]()
        if "scheduler.class" not in was:
            changed = changes.lengthened_schedules(source.tree.get("scheduler", []), now)
            now = {key: text for key, text in now.items() if not key.startswith("scheduler.")}
        if not was:
            return changed
        reached = None if getattr(source.summary, "reason", None) == Reason.REQUEST else source.summary.step
        return changed | changes.check(was, now, self._options, source.location, reached=reached)

    def _sides(self, source: Source) -> tuple[dict[str, str], dict[str, str]]:
        """A foreign source has no settings to compare, and neither has a run of another kind of loop."""
        tree, (scored_by, scores_by) = source.tree, self._scoring
        comparable = "settings" in tree and self._is_comparable
        return tree["settings"] | scored_by if comparable else {}, self._now | scores_by

    def announce(self, changed: set[str]) -> None:
        if self._source and not self._channel.rank:
            changes.announce(changed, *self._sides(self._source))

    @property
    def lengths_changed(self) -> bool:
        return changes.LENGTH in self.check_again()

    @property
    def stored_limits(self) -> tuple[int | None, int | None]:
        was = self._source.tree.get("settings", {}) if self._source else {}
        epochs, steps = (was.get(f"{changes.LENGTH}.{name}", "") for name in ("epochs", "steps"))
        return int(epochs) if epochs.isdigit() else None, int(steps) if steps.isdigit() else None

    def require_same_trial(self, *, is_finished: bool = True) -> None:
        """Call on every rank when this start will train nothing."""
        source = self._source
        if source and (checkpoint := source.checkpoint) and checkpoint.manifest.reason != Reason.IMPORT:
            was = source.tree.get("loop", {}).get("trial", {})
            check = partial(self.trial.require_same, was, self._now, checkpoint, is_finished=is_finished)
            self._channel.lead(check if was else lambda: None)
