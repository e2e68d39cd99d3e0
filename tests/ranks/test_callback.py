"""LibreCheckpoint under Lightning's strategies. The forked ranks stand for those that a launcher has started."""

import os
import shutil
import signal
from functools import partial

import lightning as L
import pytest
import torch
import torch.distributed as dist
from conformance.drivers import callback as driver
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.strategies import FSDPStrategy
from support.data import Points, seed_all
from support.exactness import EVERYTHING, assert_same
from support.parallel import Net, shard, split, whole
from support.ranks import Exited, check_every_resume, first, needs_fork, on_ranks, run_ranks, swept
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader

from ckptmgr import LibreCheckpoint, Run, load, load_module
from ckptmgr.errors import OptionError

pytestmark = [needs_fork, pytest.mark.filterwarnings("ignore")]


class Module(L.LightningModule):
    def __init__(self, layout="plain", *, scoring_rank=None, signal_at=None):
        super().__init__()
        self.net, self.layout, self.happened = Net(), layout, []
        self.scoring_rank, self.signal_at, self.sharded = scoring_rank, signal_at, False

    def configure_model(self):
        if "fsdp" in self.layout and not self.sharded:
            self.sharded = True
            if "tp" in self.layout:
                split(self.net, self.device_mesh["tensor_parallel"])
            shard(self.net, self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        if self.layout == "zero":
            return ZeroRedundancyOptimizer(self.parameters(), torch.optim.AdamW, lr=0.01)
        return torch.optim.AdamW(self.parameters(), 0.01)

    def loss(self, batch):
        return (self.net(batch[1]) - batch[2]).square().mean()

    def training_step(self, batch, index):
        loss = self.loss(batch)
        self.log("train_loss", loss, on_step=False, on_epoch=True, sync_dist=True, batch_size=2)
        self.happened.append((self.global_step, batch[0].tolist(), loss.item()))
        if (self.global_rank, self.global_step) == self.signal_at:
            os.kill(os.getpid(), signal.SIGTERM)
        return loss

    def validation_step(self, batch, index):
        if self.scoring_rank is None:
            self.log("val_loss", self.loss(batch), sync_dist=True, batch_size=2)
        elif self.global_rank == self.scoring_rank:
            self.log("val_loss", 1 / (1 + self.global_step), rank_zero_only=True, batch_size=2)

    def test_step(self, batch, index):
        self.log("test_sum", sum(whole(parameter).sum() for parameter in self.parameters()), batch_size=2)

    def on_train_epoch_end(self):
        self.happened.append({name: value.item() for name, value in self.trainer.callback_metrics.items()})

    def train_dataloader(self):
        return DataLoader(Points(6 * self.trainer.world_size // (1 + ("tp" in self.layout))), 2, shuffle=True)

    def val_dataloader(self):
        return DataLoader(Points(8, augment=False), 2)

    test_dataloader = val_dataloader


def trainer_for(layout, callbacks, **options):
    return driver.trainer_for(None if layout == "plain" else layout, callbacks, **{"max_epochs": 2, **options})


def train(run, seed, layout, *, ema=None, module=(), others=list, **options):
    seed_all(seed)
    os.environ["PL_GLOBAL_SEED"] = str(seed)
    model = Module(layout, **dict(module))
    seed_all(1000 * seed + dist.get_rank() // (1 + ("tp" in layout)))
    callbacks = [*others(), *[LibreCheckpoint(run, ema=ema, **EVERYTHING)] * bool(run)]
    trainer_for(layout, callbacks, enable_checkpointing=bool(run), **options).fit(model)
    return [*model.happened, {name: whole(tensor).tolist() for name, tensor in model.state_dict().items()}]


SETUPS = {
    "ddp, accumulating and validating within epochs": (
        3,
        "ddp",
        {"accumulate_grad_batches": 2, "val_check_interval": 1},
    ),
    "ddp, one rank scores": (2, "ddp", {"module": {"scoring_rank": 0}, "val_check_interval": 2}),
    "ddp, stopping early": (2, "ddp", {"others": lambda: [EarlyStopping("val_loss", 100, 1)], "max_epochs": 9}),
    "fsdp+tp, until max_steps": (4, "fsdp+tp", {"max_steps": 5}),
}


@pytest.mark.parametrize(("name", "every"), swept(SETUPS, "ddp, one rank scores"))
def test_setups(tmp_path, name, every):
    size, layout, setup = SETUPS[name]
    on_ranks(size, check_every_resume, partial(train, layout=layout, **setup), tmp_path, every=every)


@pytest.mark.parametrize("layout", [pytest.param("ddp", marks=pytest.mark.sweep), "fsdp"])
def test_ema(tmp_path, layout):
    def with_ema(run, seed):
        return train(run or tmp_path / "again", seed, layout, ema={"decay": 0.9, "tau": 3})

    on_ranks(2, check_every_resume, with_ema, tmp_path, every=2)
    assert_same(dict(load_module(Module, tmp_path / "whole").state_dict()), load(tmp_path / "whole", "best")["ema"])


def test_a_signal_to_one_rank(tmp_path):
    assert run_ranks(2, train, tmp_path, 0, "ddp", module={"signal_at": (1, 3)}) == [Exited(128 + signal.SIGTERM)] * 2
    assert Run(tmp_path).last.step in (4, 5)
    for resumed, uninterrupted in on_ranks(2, lambda: (train(tmp_path, 1, "ddp"), train(None, 0, "ddp"))):
        assert 1 < len(resumed) < len(uninterrupted) and resumed == uninterrupted[-len(resumed) :]


def test_jobs_that_run_out_of_time_add_up_to_the_whole_run(tmp_path):
    def jobs():
        for seed in range(6):
            happened = train(tmp_path, seed, "ddp", max_time={"microseconds": 1})
            assert Run(tmp_path).last.step == seed + 1
        assert happened[-1] == train(None, 0, "ddp")[-1]

    on_ranks(2, jobs)


class Watched(L.Callback):
    def on_train_start(self, trainer, module):
        moments = getattr(trainer.optimizers[0], "optim", trainer.optimizers[0]).state
        self.weights = [whole(parameter) for parameter in module.parameters()]
        self.moments = {i: whole(moments[p]["exp_avg"]) for i, p in enumerate(module.parameters()) if p in moments}
        self.average = {name: whole(item) for name, item in trainer.checkpoint_callback.ema.state_dict()["ema"].items()}


@pytest.mark.parametrize(("layout", "size"), [("zero", 2), pytest.param("fsdp", 3, marks=pytest.mark.sweep)])
def test_other_strategies_go_on_from_a_checkpoint(tmp_path, layout, size):
    on_ranks(size, train, tmp_path / "run", 0, layout, ema=0.9)
    source = Run(tmp_path / "run").checkpoints[1]
    expected = load(source.path)

    def go_on(layouts):
        for other in layouts:
            first(partial(shutil.copytree, source.path, tmp_path / other / source.manifest.name))
            trainer = trainer_for(other, [watched := Watched(), LibreCheckpoint(tmp_path / other, ema=0.9)])
            trainer.fit(Module(other))
            assert_same(watched.weights, [expected["train_model"][name] for name, _ in Module().named_parameters()])
            assert_same(watched.average["net.up.weight"], expected["ema"]["net.up.weight"])
            moments = {i: entry["exp_avg"] for i, entry in expected["optimizer"]["state"].items()}
            assert watched.moments and (other == "zero" or len(watched.moments) == len(moments))
            assert_same(watched.moments, {i: moments[i] for i in watched.moments})
            assert trainer.current_epoch == 2
            (result,) = trainer.test(Module(other), ckpt_path="best", verbose=False)
            assert result["test_sum"] == pytest.approx(parameter_sum(tmp_path / other))

    on_ranks(1, go_on, ["plain"])
    on_ranks(2, go_on, ["ddp", "zero", "fsdp"])


def parameter_sum(run):
    return sum(parameter.sum().item() for parameter in load_module(Module, run).parameters())


def test_fsdp1_is_refused_by_name():
    trainer = trainer_for("plain", [callback := LibreCheckpoint("run")])
    trainer._accelerator_connector.strategy = FSDPStrategy()  # the Trainer takes it only with a GPU
    with pytest.raises(OptionError, match=r"cannot save under FSDPStrategy.*ModelParallelStrategy"):
        callback.setup(trainer, Module(), "fit")
