"""A training that any adapter can run: `Scenario` describes it, and a `Job` is one start of it."""

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from support.data import Points, network, seed_all, shuffled
from support.inside import saver_of
from support.parallel import lay_out, place, sharing, whole
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, DistributedSampler

SCHEDULES = {
    "step": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=100),
    "epoch": lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.7),
    "plateau": lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.8, patience=0, threshold=0.9),
}
FEATURES = {
    *("accumulation", "batch limit", "compile", "EMA", "publish", "unfreezing"),
    *(f"{name} schedule" for name in SCHEDULES),
    *("bf16", "bf16-true", "fp16", "fp64"),
    *("ddp", "zero", "fsdp", "hsdp", "tp", "fsdp+tp", "pipeline", "pipeline+fsdp", "pipeline+zero", "plain"),
    "EMA without ckptmgr",  # the driver can keep an average where `checkpointing` is false
    "list as loader",
    "no close",  # a script can leave the run open
    "no directory",  # the adapter chooses one if `run` is None
    "refusal before loading",  # changed settings are refused while the model still has its own weights
    "stop before validation",  # a signal on an epoch's last batch ends the process without it
}


@dataclass(frozen=True, kw_only=True)
class Scenario:
    network: Callable = network
    frozen: bool = False
    """Adds a frozen weight that is large enough for its file to be linked rather than written again."""
    unfreeze: bool = False
    """`net[0]` starts frozen, and joins the optimizer as a new group at the start of the second epoch."""
    compiled: bool = False
    precision: str | None = None
    """Autocast to "bf16", or to "fp16" under `make_scaler`; or weights in "bf16-true" or "fp64"."""
    layout: str | None = None
    """Over several ranks, by its name in `support.parallel.lay_out`."""

    optimizer: Callable = torch.optim.AdamW
    lr: float = 0.01
    schedule: str | None = None
    """The scheduler steps with each "step", after each "epoch", or after each epoch with its score: "plateau"."""
    scheduler: Callable | None = None
    """In place of the one in `SCHEDULES`."""
    accumulate: int = 1
    ema: dict | None = None
    """`decay` and `tau`."""

    loader: Callable = shuffled
    val_loader: Callable = lambda: DataLoader(Points(8), 4)
    epochs: int = 3
    batch_limit: int | None = None
    metric: str = "val_loss"
    scores: tuple | list | None = None
    """Of each epoch, in place of its validation loss."""

    checkpointing: bool = True
    options: dict = field(default_factory=dict)
    publish: bool = False
    close: bool = True
    on: dict = field(default_factory=dict)
    """Maps "forward", "backward", "stepped" and "validating" to a function of the step and the job."""
    thorough: bool = False
    """Asks the driver to add to `job.happened` whatever else its framework carries, such as running means."""

    @property
    def needs(self):
        """The `FEATURES` that it uses."""
        used = {
            "accumulation": self.accumulate > 1,
            "batch limit": self.batch_limit,
            "compile": self.compiled,
            "EMA": self.ema,
            "no close": not self.close,
            "publish": self.publish,
            "unfreezing": self.unfreeze,
            f"{self.schedule} schedule": self.schedule,
            self.precision: self.precision,
            self.layout: self.layout,
        }
        return [feature for feature, is_used in used.items() if is_used]


class Job:
    def __init__(self, scenario, seed=0):
        self.scenario, self.seed = scenario, seed
        self.adapter = self.optimizer = None
        self.steps, self.happened = [], []
        seed_all(seed)
        self.net = self.forward = scenario.network()
        if scenario.frozen:
            self.net.table = torch.nn.Parameter(torch.arange(70_000.0), requires_grad=False)
        if scenario.layout:
            seed_all(1000 * seed + place()[0] // sharing(scenario.layout))

    def lay_out(self):
        """For a framework that leaves this to the script. Returns the model to call and this rank's loader."""
        layout, loader = self.scenario.layout, self.scenario.loader()
        if layout:
            (rank, size), shared = place(), sharing(layout)
            self.forward = lay_out(self.net, layout)
            self.net = self.forward.module if isinstance(self.forward, DistributedDataParallel) else self.forward
            sampler = DistributedSampler(loader.dataset, size // shared, rank // shared)
            loader = DataLoader(loader.dataset, loader.batch_size, sampler=sampler, num_workers=loader.num_workers)
        if self.scenario.compiled:
            self.forward = torch.compile(self.forward, backend="aot_eager")
        return self.forward, loader

    def make_optimizer(self):
        scenario, trained = self.scenario, [item for item in self.net.parameters() if item.requires_grad]
        if scenario.layout and scenario.layout.endswith("zero"):
            group = getattr(self.forward, "process_group", None)
            self.optimizer = ZeroRedundancyOptimizer(trained, scenario.optimizer, group, lr=scenario.lr)
        else:
            self.optimizer = scenario.optimizer(trained, lr=scenario.lr)
        return self.optimizer

    def make_scheduler(self):
        scenario = self.scenario
        return scenario.schedule and (scenario.scheduler or SCHEDULES[scenario.schedule])(self.optimizer)

    def make_scaler(self):
        """Its scale starts too high, so that it skips steps."""
        return torch.amp.GradScaler("cpu", 2.0**17, growth_interval=2, enabled=self.scenario.precision == "fp16")

    def predict(self, batch, scale=1.0):
        """Returns the prediction and its loss."""
        prediction = self.forward(scale * batch[1].to(next(self.net.parameters()).dtype))
        return prediction, (prediction - batch[2]).square().mean()

    def loss(self, batch, *, epoch, index, step, scale=1.0):
        """`step` is the number of steps so far. Hooks and `steps` get that of the step which this batch is part of."""
        self.steps.append(step + 1)
        self._fire("forward", step + 1)
        self.prediction, loss = self.predict(batch, scale)
        loss.register_hook(lambda _: self._fire("backward", step + 1))
        self.happened.append((epoch, index, batch[0].tolist(), loss.item(), self.optimizer.param_groups[0]["lr"]))
        return loss

    def stepped(self, step):
        self._fire("stepped", step)

    def score(self, batch, *, epoch, step, scale=1.0):
        self._fire("validating", step)
        scores = self.scenario.scores
        return self.predict(batch, scale)[1].item() if scores is None else scores[epoch]

    def _fire(self, name, step):
        if hook := self.scenario.on.get(name):
            hook(step, self)

    def settle(self):
        """Wait for the writer's present attempt, so that a test does not depend on its speed."""
        saver = saver_of(self.adapter)
        while saver.busy and not saver.failing:
            time.sleep(0.002)

    def weights(self):
        return copy.deepcopy(dict(self.net.state_dict()))

    def story(self):
        """What happened on this rank, and then the weights and the moments in which it ended."""
        state, moments = dict(self.net.state_dict()), getattr(self.optimizer, "optim", self.optimizer).state
        for name, parameter in self.net.named_parameters():
            state |= {f"{key} of {name}": value for key, value in moments.get(parameter, {}).items()}
        return [*self.happened, {name: whole(tensor).tolist() for name, tensor in state.items()}]
