"""Any sequence of saves, crashes, damage, rollbacks, prunes and resumes, against a model of what must survive."""

import itertools
import math
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from support.faults import HARMS, intercepted

from ckptmgr import CheckpointError, CheckpointManager, Run, load
from ckptmgr.run.keep import Keep
from ckptmgr.run.pruning import Pruning
from ckptmgr.storage import open_store

SCORES = st.sampled_from([None, 3.0, 2.0, 1.0, 0.5, math.nan])


@dataclass(eq=False)
class Saved:
    path: Path
    step: int
    weight: float
    best: tuple[float, Saved] | None = None
    damaged: bool = False

    @property
    def usable(self):
        return not self.damaged and math.isfinite(self.weight) and (self.path / "manifest.json").exists()


class Life(RuleBasedStateMachine):
    """`line` is every commit that led to the present state, and `aside` those that a resume has left behind."""

    def __init__(self):
        super().__init__()
        self.run = Path(tempfile.mkdtemp(dir="."), "run").absolute()
        self.line, self.aside, self.weights = [], [], itertools.count(1)
        self.ckpt, self.request, self.requested = None, "auto", set()

    def teardown(self):
        self.stop()
        shutil.rmtree(self.run.parent)

    @initialize(keep=st.integers(0, 3))
    def begin(self, keep):
        self.keep = keep
        self.resume()

    def stop(self):
        if self.ckpt:
            self.ckpt.close()
        self.ckpt = None

    def open(self, expected):
        self.stop()
        self.model = torch.nn.Linear(1, 1)
        self.ckpt = CheckpointManager(
            self.run, model=self.model, keep_last=self.keep, resume=self.request, on_divergence="warn"
        )
        restored = self.ckpt.restore()
        if expected is None:
            assert restored is None
            return
        assert (Path(restored.path), self.ckpt.step, self.model.weight.item()) == (
            expected.path,
            expected.step,
            expected.weight,
        )
        position = self.line.index(expected) + 1
        self.aside += [item for item in self.line[position:] if not item.damaged and item.path.exists()]
        del self.line[position:]

    @rule()
    def resume(self):
        expected = next((item for item in reversed(self.line) if item.usable), None)
        if expected or not self.line:
            self.open(expected)
        else:
            with pytest.raises(CheckpointError):
                self.open(None)
            self.stop()

    @rule(data=st.data())
    def roll_back(self, data):
        newest = {item.step: item for item in self.line}
        if targets := [item for item in newest.values() if item.usable and item.step not in self.requested]:
            target = targets[data.draw(st.integers(0, len(targets) - 1))]
            self.request = target.step
            self.requested.add(target.step)
            self.open(target)

    def start_a_save(self, score, weight):
        self.model.weight.data.fill_(weight)
        self.ckpt.save(self.ckpt.step + 1, None if score is None else {"val_loss": score})
        self.ckpt.wait()

    def note(self, score, weight):
        checkpoint = Run(self.run).checkpoints[-1]
        saved = Saved(Path(checkpoint.path), checkpoint.step, weight, self.line[-1].best if self.line else None)
        if score is not None and math.isfinite(weight) and score < (saved.best[0] if saved.best else math.inf):
            saved.best = score, saved
        self.line.append(saved)

    @precondition(lambda self: self.ckpt)
    @rule(scores=st.lists(SCORES, min_size=1, max_size=3), diverge=st.sampled_from([False, False, False, True]))
    def save(self, scores, diverge):
        for score in scores:
            weight = math.nan if diverge else next(self.weights)
            kept = self.must_survive()
            self.start_a_save(score, weight)
            self.note(score, weight)
            assert all(item.usable for item in self.must_survive() if item in (*kept, self.line[-1]) and not diverge)
            assert all(item.usable for item in kept if diverge)
        current = [item for item in Run(self.run).checkpoints if not item.set_aside]
        assert len(current) <= max(self.keep, 1) + 4  # and the best, the top score, and two that have diverged

    def must_survive(self):
        finite = [item for item in self.line if math.isfinite(item.weight)]
        best = [self.line[-1].best[1]] if self.line and self.line[-1].best else []
        return [item for item in finite[-1:] + best if not item.damaged and (item is self.line[-1] or item.usable)]

    @precondition(lambda self: self.ckpt)
    @rule(score=SCORES, operations=st.integers(0, 30))
    def crash(self, score, operations):
        """The directory as it is after so many operations of a save is what a kill there would have left."""
        left, count, weight = self.run.with_name("left"), itertools.count(), next(self.weights)

        def around(perform, *_):
            if next(count) == operations:
                shutil.copytree(self.run, left)
            return perform()

        with intercepted(self.run, around):
            self.start_a_save(score, weight)
        newest = Run(self.run).checkpoints[-1].manifest.name
        self.stop()
        if left.exists():
            shutil.rmtree(self.run)
            left.rename(self.run)
        if (self.run / newest / "manifest.json").exists():
            self.note(score, weight)
        self.resume()

    @precondition(lambda self: self.line and self.line[-1].usable)
    @rule(harm=st.sampled_from(list(HARMS)), name=st.sampled_from(["manifest", "files", "tensors", "state", "model"]))
    def damage(self, harm, name):
        self.stop()
        if (harm, name) != ("remove", "manifest") or any(item.usable for item in self.line[:-1]):
            HARMS[harm](next(self.line[-1].path.glob(f"{name}*")))
            self.line[-1].damaged = True
        self.resume()

    @precondition(lambda self: any(item.usable for item in self.line))
    @rule(set_aside=st.booleans())
    def prune(self, set_aside):
        kept = self.must_survive()
        Pruning.plan(open_store(self.run), Keep(1, 1), set_aside=set_aside).apply()
        assert all(item.usable for item in kept if math.isfinite(item.weight))
        self.aside = [] if set_aside else self.aside

    @invariant()
    def what_was_set_aside_stays(self):
        found = {Path(item.path): item.set_aside for item in Run(self.run).checkpoints}
        assert all(found[item.path] for item in self.aside if item.usable or math.isnan(item.weight))
        assert all(item.path.exists() for item in self.aside)

    @invariant()
    def readers_agree_with_the_writer(self):
        if self.ckpt and (usable := [item for item in self.line if item.usable]):
            state, best = load(self.run), self.line[-1].best
            assert state["model"]["weight"].item() == usable[-1].weight
            assert state["best_metric_value"] == (best[0] if best else None)
            if best and best[1].usable:
                assert load(self.run, "best")["model"]["weight"].item() == best[1].weight


@pytest.mark.parametrize("examples", [10, pytest.param(100, marks=pytest.mark.sweep)])
def test_the_life_of_a_run(examples):
    seeded = {"derandomize": True, "deadline": None, "database": None, "suppress_health_check": HealthCheck}
    run_state_machine_as_test(Life, settings=settings(max_examples=examples, stateful_step_count=15, **seeded))
