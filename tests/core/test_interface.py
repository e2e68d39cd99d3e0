"""The interface between the core and its adapters."""

import ast
import inspect
import re
from dataclasses import fields
from pathlib import Path

import pytest
from torch import nn

import ckptmgr
from ckptmgr import core
from ckptmgr.core import Adapter, Checkpointer, Counters, Optimizers, Options, State
from ckptmgr.errors import StateError
from ckptmgr.options import OptionKeywords

ROOT = Path(__file__).parents[2]


class Still(Adapter):
    def counters(self):
        return Counters()

    def save_state(self, tree):
        return tree

    def load_state(self, loop, at):
        pass


def test_the_states_and_what_they_refuse(tmp_path):
    def refuses(call):
        with pytest.raises(StateError, match=rf"{call}\(\) is not allowed in the state {checkpointer.state.name} "):
            getattr(checkpointer, call)()

    for is_resumed in (False, True):
        checkpointer = Checkpointer(tmp_path, Still(), nn.Linear(1, 1), Options())
        checkpointer.bind(Optimizers())
        assert checkpointer.state is State.OPEN
        refuses("step_end")
        assert bool(checkpointer.load()) == is_resumed and checkpointer.state is State.LOADED
        refuses("save")
        checkpointer.start()
        if is_resumed:
            assert checkpointer.state is State.RESUMING
            refuses("epoch_end")
            checkpointer.arrive()
        assert checkpointer.state is State.TRAINING
        refuses("start")
        checkpointer.save()
        checkpointer.close()
        assert checkpointer.state is State.CLOSED
        refuses("load")


def test_adapters_assign_nothing_on_the_core_and_use_nothing_private(tmp_path):
    def is_core(node):
        return getattr(node, "id", None) == "core" or getattr(node, "attr", None) in ("core", "_core")

    uses = [
        node
        for path in (ROOT / "ckptmgr/adapters").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Attribute) and is_core(node.value)
    ]
    assert len(uses) > 50
    assert [ast.unparse(node) for node in uses if node.attr[0] == "_" or isinstance(node.ctx, ast.Store)] == []
    checkpointer = Checkpointer(tmp_path, Still(), nn.Linear(1, 1), Options())
    checkpointer.close()
    assert all(name.startswith("_") for name in vars(checkpointer))


def test_the_manual_describes_the_whole_interface():
    page = (ROOT / "docs/reference/adapter-interface.md").read_text(encoding="utf-8")
    members = [name for kind in (Checkpointer, Adapter, core.LoadHooks) for name in vars(kind) if name[0] != "_"]
    names = [*core.__all__, *members, *core.Status._fields, *State.__members__]
    assert [name for name in names if not re.search(rf"`[^`\n]*\b{name}\b[^`\n]*`", page)] == []


def test_every_public_name_has_a_docstring():
    found = {name: getattr(module, name) for module in (ckptmgr, core) for name in module.__all__}
    for kind in (ckptmgr.CheckpointManager, ckptmgr.Run, ckptmgr.Checkpoint, ckptmgr.EMA, Checkpointer, Adapter):
        members = vars(kind).items()
        found |= {
            f"{kind.__name__}.{key}": item for key, item in members if key[0] != "_" and not isinstance(item, int)
        }
    documented = (item for item in found.items() if inspect.isroutine(item[1]) or isinstance(item[1], type | property))
    assert [name for name, item in documented if not item.__doc__] == []


def test_the_typed_keywords_are_the_options():
    assert list(OptionKeywords.__annotations__) == [field.name for field in fields(Options)]
