"""The live objects of a training as a tree, and a stored tree back into them."""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ckptmgr.core import changes
from ckptmgr.core.averages import as_average
from ckptmgr.core.tensor_groups import AVERAGES, Grouping
from ckptmgr.engine.lazy import ReadBatch, fill
from ckptmgr.engine.staging import Group
from ckptmgr.engine.tensors import local, raw_bytes
from ckptmgr.engine.weights import Weights, unwrapped
from ckptmgr.errors import MismatchError, OptionError
from ckptmgr.interop.source import Source, Tree
from ckptmgr.interop.states import under_live_names
from ckptmgr.log import log
from ckptmgr.run.records import RunSummary, WeightSet
from ckptmgr.training import ddp, modules
from ckptmgr.training.foreign_ema import ForeignEMA
from ckptmgr.training.guard import belong_to
from ckptmgr.training.optimizers import TrackedOptimizer, request_state
from ckptmgr.training.schedules import Schedules


class TrainingState:
    def __init__(self, model: nn.Module, ema: Any = None, network: str = "") -> None:
        """`network` is the prefix of the weights that a release holds."""
        if not isinstance(model, nn.Module):
            raise OptionError(f"model must be a torch.nn.Module, not {type(model).__name__}. More modules go in extra.")
        self.model, self.weights, self.ema, self.network = model, Weights(model), as_average(ema, model), network
        self.loss: Any = None
        self.updates = 0
        self.has_replaced_optimizers = False
        self.optimizers: list[TrackedOptimizer] = []
        self.schedulers: list[Any] = []
        self.scaler: Any = None
        self.data_parallel: Any = model
        """The DistributedDataParallel around the model, if there is one."""
        self.elsewhere: set[str] = set()
        """The weights that only other ranks hold, as pipeline stages do."""
        self.schedules = Schedules([], [])
        self.extra: Mapping[str, Any] = {}
        self._frozen_at_first = [name for name, p in self._parameters.items() if not p.requires_grad]
        self._trainable: dict[str, bool] = {}
        self._grouping, self._recast = Grouping(), False
        self._matches: list[dict[int, Tensor]] = []
        """For each optimizer, the live parameter at each stored position."""

    def watch(self, optimizers: list[TrackedOptimizer], before_update: Callable[[], None]) -> None:
        def before_step() -> None:
            if state := reference():
                state.updates += 1
                before_update()
                if isinstance(state.ema, ForeignEMA):
                    state.ema.forget_evaluations()

        for tracked in self.optimizers:
            tracked.close()
        reference, self.optimizers = weakref.ref(self), optimizers
        for tracked in optimizers:
            tracked.watch(before_step)

    @property
    def released(self) -> nn.Module:
        return unwrapped(self.model).get_submodule(self.network.rstrip("."))

    @property
    def has_average(self) -> bool:
        return self.ema.has_begun if isinstance(self.ema, ForeignEMA) else self.ema is not None

    @property
    def steps(self) -> int:
        """Of all optimizers together."""
        return sum(tracked.steps for tracked in self.optimizers)

    @property
    def _parameters(self) -> dict[str, Tensor]:
        return self.weights.survey().parameters

    def tree(self) -> Tree:
        """Its tensors are the live ones."""
        live, parameters, named_modules = self.weights.survey()
        self._trainable = {name: parameter.requires_grad for name, parameter in parameters.items()}
        names, loose_parameters = self._name_parameters(parameters)
        loop = {
            "steps": [tracked.steps for tracked in self.optimizers],
            "gradients": [tracked.pending_gradients() for tracked in self.optimizers],
            "parameters": loose_parameters,
            "zeroed_gradients": [tracked.lasting_gradients() for tracked in self.optimizers],
            "frozen": [name for name, trainable in self._trainable.items() if not trainable],
            "frozen_at_first": self._frozen_at_first,
            "modules": modules.capture(self.model, named_modules),
            "ddp": ddp.capture(self.data_parallel),
            "optimizer_shares": [tracked.share for tracked in self.optimizers],
            "replaced_optimizers": self.has_replaced_optimizers,
        }
        tree = Tree(model=live)
        if self.ema:
            tree |= Tree(ema={**live, **self.ema._for_saving()}, ema_updates=self.ema.updates)
            if self.ema.set_aside:
                tree["model"] = tree["model"] | self.ema.set_aside
        tree |= Tree(optimizer=[tracked.state_dict() for tracked in self.optimizers], parameter_names=names, loop=loop)
        tree["scheduler"] = [scheduler.state_dict() for scheduler in self.schedulers]
        if self.scaler is not None:
            tree["scaler"] = self.scaler.state_dict()
        if self.network:
            tree["network"] = self.network
        return tree

    def weights_of(self, which: WeightSet) -> dict[str, Any]:
        """The average, or else the weights that are being trained."""
        if self.ema and which == "ema":
            return dict(self.ema._for_saving())
        return self.weights.live() | ((self.ema and self.ema.set_aside) or {})

    def first_parameter(self) -> list[Tensor]:
        return list(itertools.islice(self.model.parameters(), 1))

    def watched(self, model: Mapping[str, Any], extra: Mapping[str, Any]) -> dict[str, Any]:
        """The weights of the model and of the modules in `extra`, given the state of each."""
        modules = {
            key: extra[key] for key, value in self.extra.items() if isinstance(value, nn.Module) and key in extra
        }
        return {**model, **{f"extra/{key}/{name}": item for key, its in modules.items() for name, item in its.items()}}

    def _name_parameters(self, parameters: Mapping[str, Tensor]) -> tuple[list[list[str]], dict[str, Tensor]]:
        """The names for each optimizer, and the parameters that they train outside the model's state dict."""
        name_of = dict(zip(map(id, reversed([*parameters.values()])), reversed([*parameters]), strict=True))
        loose_parameters: dict[str, Tensor] = {}
        trained = [tracked.parameters for tracked in self.optimizers]
        for parameter in itertools.chain.from_iterable(trained):
            if id(parameter) not in name_of:
                name_of[id(parameter)] = f"#{len(loose_parameters)}"
                loose_parameters[name_of[id(parameter)]] = parameter
        return [list(map(name_of.__getitem__, map(id, its_own))) for its_own in trained], loose_parameters

    @property
    def loose_parameters(self) -> dict[str, Tensor]:
        return self._name_parameters(self._parameters)[1]

    def encode(self, tree: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Group]]:
        synchronized = self._is_synchronized() and not tree["loop"]["parameters"]
        pledges = {"ema": self.ema.binding} if self.ema else {}
        return self._grouping.encode(tree, self._trainable, pledges, synchronized=synchronized)

    def defer(self, groups: Mapping[str, Group], *, averages: bool) -> None:
        """Mark the groups that nothing can change without our knowing.

        Call it once the tree is gone: whoever still holds a part of it then, such as a hook, is a way around us.
        """
        moments, holders = groups["optimizer"], [tracked.holder for tracked in self.optimizers]
        guardable = all(tracked.can_be_guarded for tracked in self.optimizers)
        moments.deferred = guardable and belong_to(moments.tensors.values(), holders)
        if averages and self.ema:
            for name in AVERAGES:
                groups[name].deferred = self.ema.owns(groups[name].tensors.values())

    def _is_synchronized(self) -> bool:
        wrapper = getattr(self.data_parallel, "_orig_mod", self.data_parallel)
        if not isinstance(wrapper, nn.parallel.DistributedDataParallel) or wrapper.parameters_to_ignore:
            return False
        # A communication hook may be local SGD's, under which the replicas drift apart.
        world = torch.distributed.group.WORLD
        return not wrapper._comm_hooks and world is not None and wrapper.process_group.size() == world.size()

    def lacks_moments(self, tree: Tree) -> bool:
        """Whether this rank needs optimizer state that another rank held when the tree was saved."""
        shares = tree.get("loop", {}).get("optimizer_shares", ())
        return any(
            saved is not None and (tracked.share is None or not {*tracked.share} <= {*saved})
            for tracked, saved in zip(self.optimizers, shares, strict=False)
        )

    def aligned(self, source: Source, *, weights_only: bool = False) -> Tree:
        """This rank's part of the source's tree, however the ranks that saved it were laid out."""
        if self.lacks_moments(source.tree) or not self.weights.live().keys() <= source.tree["model"].keys():
            source.widen()
        tree = self._under_own_names(source, weights_only=weights_only)
        if self.elsewhere:
            return tree | Tree(model={key: item for key, item in tree["model"].items() if key not in self.elsewhere})
        return tree

    def _under_own_names(self, source: Source, *, weights_only: bool) -> Tree:
        """The source's tree under this model's names, where one of the two holds the other as its network."""
        tree, live = Tree(model=source.scored_weights()) if weights_only else source.tree, self.weights.live()
        if weights_only:
            tree["model"] = under_live_names(tree["model"], live)
        if not live or not tree["model"].keys().isdisjoint(live):
            return tree
        bare = source.in_network(tree["model"]).keys()
        first = next(iter(bare), "")
        prefixes = [name.removesuffix(first) for name in live if name == first or name.endswith(f".{first}")]
        prefixes = [prefix for prefix in prefixes if all(prefix + name in live for name in bare)]
        prefix = prefixes[0] if len(prefixes) == 1 else self.network

        def renamed(weights: dict[str, Any]) -> dict[str, Any]:
            outside = {name: value for name, value in live.items() if not name.startswith(prefix)}
            inside = {prefix + name: value for name, value in source.in_network(weights).items()}
            return outside | under_live_names(inside, live)

        result = tree | Tree(model=renamed(tree["model"]), parameter_names=[])
        return result | Tree(ema=renamed(tree["ema"])) if "ema" in tree else result

    def initialise(self, source: Source) -> None:
        """Take the source's weights alone."""
        tree, reads = self.aligned(source, weights_only=True), ReadBatch()
        self.weights.check(tree["model"], source.location)
        weights = self.request_weights(tree, reads)
        reads.read()
        self.finish_weights(tree, weights)

    def check(self, tree: Tree, where: str) -> None:
        self.weights.check(tree["model"], where)
        if self.ema and "ema" in tree:
            self.ema.check(tree["ema"], where)
        self.match(tree, where, whole=True)

    def match(self, tree: Tree, where: str, *, whole: bool) -> list[dict[int, Tensor]]:
        stored = tree.get("optimizer", [])
        if stored and self.optimizers and len(stored) != len(self.optimizers):
            raise MismatchError(f"{where} holds {len(stored)} optimizers, and the script has {len(self.optimizers)}.")
        parameters = self._parameters
        known = parameters | self._name_parameters(parameters)[1]
        names: Sequence[Any] = tree.get("parameter_names") or [None] * len(stored)
        return [
            tracked.match(state, its_names, known, where, whole=whole and not self.elsewhere)
            for tracked, state, its_names in zip(self.optimizers, stored, names, strict=False)
        ]

    def request_weights(self, tree: Tree, reads: ReadBatch) -> Tree:
        """Point `reads` at the model and the EMA themselves, which `check` has found to fit."""
        result = Tree(model=self.weights.request(tree["model"], reads))
        if self.ema and "ema" in tree:
            self.ema.request(tree["ema"], reads)
        return result

    def finish_weights(self, tree: Tree, loaded: Tree) -> None:
        self.weights.finish(loaded["model"])
        if self.ema and "ema" in tree:
            self.ema.updates = tree.get("ema_updates", 0)
        elif self.ema:
            self.ema.reset()

    def request_training(self, tree: Tree, reads: ReadBatch, where: str, *, in_place: bool = True) -> Tree:
        """Everything of the optimizers, which need not exist yet. `in_place`, their present state is overwritten."""
        parameters, weights = self._parameters, tree["model"]
        self._recast = any(getattr(weights.get(name), "dtype", None) != p.dtype for name, p in parameters.items())
        likes: list[Any] = [
            tracked.likes(matched, in_place=in_place)
            for tracked, matched in zip(self.optimizers, self.match(tree, where, whole=False), strict=False)
        ] or [
            {i: (parameters.get(name), {}) for i, name in enumerate(names) if name in parameters or name[:1] == "#"}
            for names in tree.get("parameter_names", [])
        ]
        stored = tree.get("optimizer", [])
        result = Tree(
            optimizer=[
                request_state(state, like, reads)
                for state, like in zip(stored, likes or [None] * len(stored), strict=True)
            ]
        )
        return result | self.request_small(tree, reads)

    def request_small(self, tree: Tree, reads: ReadBatch) -> Tree:
        keys = ("parameter_names", "scheduler", "scaler", "rng_state", "loop", "loss", "settings")
        small: Any = {key: value for key, value in tree.items() if key in keys}
        parameters = self._parameters
        gradients = [
            {i: parameters.get(name) for i, name in enumerate(names)} for names in tree.get("parameter_names", [])
        ]
        result: Tree = reads.tree(small, {"loop": {"gradients": gradients}})
        return result

    def load_training(self, tree: Tree, source: Source, changed: set[str], group_counts: Sequence[int] = ()) -> None:
        """Put a tree from `request_training` into the optimizers. Groups beyond `group_counts` are not added yet."""
        where = source.location
        if changes.replaces_optimizer(changed):
            log.warning("The optimizer is of another kind than that of %s, so it starts without state.", where)
        else:
            matches = self.match(tree, where, whole=False)
            for tracked, stored, matched in zip(self.optimizers, tree.get("optimizer", []), matches, strict=False):
                tracked.load(stored, matched, recast=self._recast)
                if not tracked.is_plain:
                    self.weights.look_again()
            self._matches = matches
        self._load_settings(tree, source.summary, changed, group_counts)
        for kind, objects, stored_states in (
            ("optimizer", self.optimizers, tree.get("optimizer")),
            ("scheduler", self.schedulers, tree.get("scheduler")),
        ):
            if len(objects) > len(stored_states or ()):
                log.warning("%s holds no state for the %s, which starts as the script made it.", where, kind)

    def load_small(self, tree: Tree, source: Source, changed: set[str]) -> None:
        """All but the tensors of the model, the EMA and the moments."""
        if not changes.replaces_optimizer(changed):
            self._matches = self.match(tree, source.location, whole=False)
        self._load_settings(tree, source.summary, changed)

    def _load_settings(self, tree: Tree, at: RunSummary, changed: set[str], group_counts: Sequence[int] = ()) -> None:
        counts: Sequence[Any] = group_counts or [None] * len(self.optimizers)
        for tracked, stored, matched, count in zip(
            self.optimizers, tree.get("optimizer", []), self._matches, counts, strict=False
        ):
            tracked.load_groups(stored, matched, count)
        for number, (scheduler, state) in enumerate(zip(self.schedulers, tree.get("scheduler", []), strict=False)):
            if self.schedules.fits(number, changed):
                scheduler.load_state_dict(state)
                self.weights.look_again()
        if changed:
            self.schedules.take_over(tree.get("scheduler", []), changed, at.epoch + 1, at.step)
        if self.scaler is not None and tree.get("scaler"):
            self.scaler.load_state_dict(tree["scaler"])

    def load_loop(self, loop: Mapping[str, Any]) -> None:
        """What the script may set up anew after the restore: gradients, frozen layers and metrics."""
        loose_parameters = self.loose_parameters if loop["parameters"] else {}
        with torch.no_grad():
            for name, value in loop["parameters"].items():
                if name in loose_parameters and loose_parameters[name].shape == value.shape:
                    fill([(value, loose_parameters[name])])
        self.load_frozen(loop)
        for tracked, steps in zip(self.optimizers, loop["steps"], strict=False):
            tracked.steps = steps
        ddp.restore(self.data_parallel, loop.get("ddp", ()))
        for matched, gradients in zip(self._matches, loop["gradients"], strict=False):
            for position, gradient in gradients.items():
                if position in matched:
                    matched[position].grad = gradient.to(matched[position].device, matched[position].dtype)
        for matched, positions in zip(self._matches, loop["zeroed_gradients"], strict=False):
            for parameter in (matched[position] for position in positions if position in matched):
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
        modules.restore_metrics(self.model, loop["modules"])

    def load_frozen(self, loop: Mapping[str, Any]) -> None:
        """A layer that the script now starts otherwise than it did has been changed on purpose, and is left so."""
        frozen, edited = set(loop["frozen"]), set(loop["frozen_at_first"]).symmetric_difference(self._frozen_at_first)
        for name, parameter in self._parameters.items():
            if name not in edited and parameter.requires_grad == (name in frozen):
                parameter.requires_grad_(name not in frozen)

    def fingerprint(self) -> list[Any]:
        """It changes when any of the large tensors does, also through `.data`, which moves no version."""
        tensors = [*self.weights.live().values(), *(self.ema._for_saving().values() if self.ema else ())]
        tensors += [
            item
            for tracked in self.optimizers
            for entry in tracked.holder.state.values()
            if isinstance(entry, dict)
            for item in entry.values()
        ]
        versions = [(id(item), item._version) for item in tensors if isinstance(item, Tensor)]
        return [versions, self._weight_norms(), self.ema and self.ema.updates]

    def _weight_norms(self) -> dict[str, list[bytes]]:
        """By kind of device, as each rounds in its own way."""
        shares: dict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
        for parameter in self._parameters.values():
            if parameter.is_floating_point() and parameter.dtype.itemsize > 1 and not nn.parameter.is_lazy(parameter):
                shares[parameter.device, parameter.dtype].append(local(parameter))
        norms: dict[str, list[bytes]] = defaultdict(list)
        with torch.no_grad():
            for (device, _), alike in shares.items():
                norms[device.type].append(bytes(raw_bytes(torch.stack(torch._foreach_norm(alike)))))
        return norms

    def close(self) -> None:
        for tracked in self.optimizers:
            tracked.close()
        if self.ema:
            self.ema.close()
