"""`restore` at any time and any number of times."""

import pytest
import torch
import torch.distributed as dist
from support.data import LOADERS, WORKER_LOADERS, Points, network, seed_all, shuffled
from support.exactness import EVERYTHING, assert_same, outcome
from support.ranks import needs_fork, on_ranks
from torch import nn
from torch.optim import lr_scheduler
from torchmetrics import MeanMetric

from ckptmgr import EMA, CheckpointManager, Run
from ckptmgr.errors import DamagedError, DivergedError, InUseError, NotFoundError, OptionError, StateError


def weights(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


def kept(run):
    return [item.step for item in Run(run).checkpoints if not item.set_aside]


class Script:
    def __init__(self, run, **options):
        seed_all(0)
        self.model = nn.Linear(4, 2)
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.1)
        self.ckpt = CheckpointManager(run, model=self.model, optimizer=self.optimizer, **{"keep_last": 9, **options})
        self.weights = {}

    def step(self):
        self.optimizer.zero_grad()
        self.model(torch.randn(3, 4)).square().sum().backward()
        self.optimizer.step()

    def train(self, *scores):
        for score in scores:
            self.step()
            self.ckpt.save(metrics={"val_loss": score})
            self.weights[self.ckpt.step] = weights(self.model)


@pytest.mark.parametrize(("which", "step"), [(None, 3), ("last", 3), ("best", 2), (1, 1)])
def test_it_goes_back_every_time(tmp_path, which, step):
    script = Script(tmp_path)
    with script.ckpt as ckpt:
        assert ckpt.restore() is None
        script.train(3, 1, 2)
        for _ in range(3):
            script.step()
            assert ckpt.restore(which).step == ckpt.step == step
            assert_same(weights(script.model), script.weights[step])
        assert kept(tmp_path) == [1, 2, 3][:step] and len(Run(tmp_path).checkpoints) == 3
        script.train(5)
    assert kept(tmp_path) == [*[1, 2, 3][:step], step + 1]
    assert Run(tmp_path).last.manifest.parent == Run(tmp_path).checkpoints[step - 1].digest
    assert Run(tmp_path).best.step == min(step, 2)


def test_it_can_go_forward_to_what_it_set_aside(tmp_path):
    script = Script(tmp_path)
    with script.ckpt as ckpt:
        script.train(3, 2, 1)
        ckpt.restore(1)
        ckpt.restore(3)
        assert_same(weights(script.model), script.weights[3])
    assert kept(tmp_path) == [1, 2, 3]


def test_a_choice_before_any_training_acts_once_for_the_run(tmp_path):
    script = Script(tmp_path)
    with script.ckpt:
        script.train(3, 2, 1)
    for expected in (1, 2):
        script = Script(tmp_path)
        with script.ckpt as ckpt:
            assert ckpt.restore(1).step == expected
            script.train(9)
    with Script(tmp_path).ckpt as ckpt:
        assert (ckpt.restore(1).step, ckpt.restore(1).step) == (3, 1)


def test_it_replaces_and_does_not_merge(tmp_path):
    script = Script(tmp_path)
    with script.ckpt as ckpt:
        history = ckpt.state["history"] = [1]
        script.step()
        script.optimizer.zero_grad()
        ckpt.save()
    script = Script(tmp_path)
    with script.ckpt as ckpt:
        ckpt.state.update(history=history, default=[0])
        ckpt.restore()
        history.append(2)
        ckpt.state["default"].append(5)
        ckpt.state["later"] = 1
        script.optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]})
        script.step()
        ckpt.restore()
        assert ckpt.state == {"history": [1], "default": [0]} and ckpt.state["history"] is history
        assert script.model.weight.grad is None and len(script.optimizer.param_groups) == 1


def test_what_cannot_be_restored_changes_nothing(tmp_path):
    script = Script(tmp_path)
    with script.ckpt as ckpt:
        assert ckpt.restore() is ckpt.restore() is None
        script.step()
        with pytest.raises(NotFoundError, match="no readable checkpoint"):
            ckpt.restore()
        script.train(1)
        with pytest.raises(NotFoundError, match="no checkpoint at step 7"):
            ckpt.restore(7)
        with pytest.raises(OptionError, match="'last', 'best' or a step"):
            ckpt.restore("newest")
        assert_same(weights(script.model), script.weights[2])
        script.train(0)
    assert kept(tmp_path) == [2, 3]


def test_after_a_restore_that_failed_part_way_nothing_is_saved_until_one_succeeds(tmp_path):
    script = Script(tmp_path)
    with script.ckpt as ckpt:
        script.train(3, 2, 1)
        ckpt.wait()
        for path in (tmp_path / Run(tmp_path).checkpoints[1].manifest.name).glob("*.safetensors"):
            path.write_bytes(path.read_bytes()[:-4] + b"\x01\x02\x03\x04")
        with pytest.raises(DamagedError):
            ckpt.restore(2)
        for call in (ckpt.save, ckpt.maybe_save, ckpt.finish):
            with pytest.raises(StateError, match=rf"{call.__name__}\(\) is not allowed in the state BROKEN"):
                call()
        assert kept(tmp_path) == [1, 2, 3]
        ckpt.restore(1)
        script.train(0)
    assert kept(tmp_path) == [1, 2]


def test_closing_after_a_failed_restore_saves_nothing(tmp_path):
    class Refusing:
        state_dict = dict

        def load_state_dict(self, state):
            raise RuntimeError("no")

    script = Script(tmp_path, extra={"refusing": Refusing()})
    with script.ckpt as ckpt:
        script.train(1)
        script.step()
        ckpt.maybe_save()
        with pytest.raises(RuntimeError, match="no"):
            ckpt.restore()
    assert (kept(tmp_path), Run(tmp_path).ended) == ([1], "error")


def test_a_closed_manager_names_the_call_and_its_state(tmp_path):
    with Script(tmp_path).ckpt as ckpt:
        pass
    for name, arguments in {"restore": (), "save": (), "report": ({},), "epochs": (1,), "batches": ([],)}.items():
        with pytest.raises(StateError, match=rf"{name}\(\) is not allowed in the state CLOSED"):
            getattr(ckpt, name)(*arguments)


def test_within_an_applied_average_and_after_gradients_were_unscaled(tmp_path):
    model, scaler = nn.Linear(4, 2), torch.amp.GradScaler("cpu")
    optimizer, ema = torch.optim.SGD(model.parameters(), 0.1), EMA(model, 0.5, tau=0)

    def step(*, finish=True):
        scaler.scale(model(torch.ones(4)).sum()).backward()
        scaler.unscale_(optimizer)
        if finish:
            scaler.step(optimizer)
            scaler.update()
            ema.update()

    with CheckpointManager(tmp_path, model=model, optimizer=optimizer, scaler=scaler, ema=ema) as ckpt:
        step()
        ckpt.save()
        saved = weights(model)
        step()
        step(finish=False)
        with ema.applied():
            ckpt.restore()
        assert_same(weights(model), saved)
        step()
        assert ckpt.step == 2


def test_it_recovers_from_a_divergence(tmp_path):
    script = Script(tmp_path, every_steps=1)
    with script.ckpt as ckpt:
        script.train(1)
        script.model.weight.data.fill_(float("nan"))
        with pytest.raises(DivergedError):
            for _ in range(5):
                script.step()
                ckpt.maybe_save()
        assert ckpt.restore().step == 1
        script.train(0)
        ckpt.finish()
    assert (kept(tmp_path), Run(tmp_path).ended) == ([1, 2, 2], "finished")


def test_the_mirror_follows_and_the_lock_stays(tmp_path):
    script = Script(tmp_path / "run", mirror=tmp_path / "mirror")
    with script.ckpt as ckpt:
        script.train(3, 2, 1)
        ckpt.restore(1)
        with pytest.raises(InUseError, match="another trainer"):
            Script(tmp_path / "run")
        script.train(0)
    assert Run(tmp_path / "mirror").last.digest == Run(tmp_path / "run").last.digest
    with Script(tmp_path / "run").ckpt as ckpt:
        assert ckpt.restore().metrics == {"val_loss": 0}


def train(run, rollbacks, *, make_loader=shuffled, accumulate=1, leave="continue", answer=None, wrap=None):
    """`rollbacks` maps a place in the loop to the step to go back to, once. Returns what counted in the end."""
    seed_all(0)
    model, rollbacks, happened = network(), dict(rollbacks), {}
    model[0].requires_grad_(bool(wrap))  # DDP takes no parameter that is unfrozen later
    forward = wrap(model) if wrap else model
    optimizer = torch.optim.AdamW(model[1:].parameters(), 0.01)
    scheduler, ema, mean = lr_scheduler.ExponentialLR(optimizer, 0.7), EMA(model, 0.9, tau=3), MeanMetric()
    loader = make_loader()
    # The lasting workers of a StatefulDataLoader that is only validated on are out of the manager's sight.
    is_unseen = hasattr(loader, "state_dict") and loader.persistent_workers
    val_loader = shuffled() if is_unseen else make_loader()
    objects = {"model": forward, "optimizer": optimizer, "scheduler": scheduler, "ema": ema, "extra": {"mean": mean}}

    def roll_back(*place):
        if is_due := place in rollbacks:
            ckpt.restore(rollbacks.pop(place))
            if answer:
                answer(ckpt, optimizer)
        return is_due

    with CheckpointManager(run, **objects, **EVERYTHING) as ckpt:
        for epoch in ckpt.epochs(3):
            if roll_back("top", epoch) and leave == "continue" and ckpt.step != 4 * epoch:
                continue
            model.train()
            mean.reset()
            ckpt.state["scale"] = 1 + torch.rand(()).item()
            if epoch == 1:
                model[0].requires_grad_(True)
                optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.003})
            for i, (indices, x, y) in ckpt.batches(loader):
                loss = (forward(ckpt.state["scale"] * x) - y).square().mean()
                loss.backward()
                if roll_back(epoch, i):
                    if leave == "break":
                        break
                    continue
                mean.update(loss.detach())
                happened[epoch, i] = indices.tolist(), loss.item(), optimizer.param_groups[0]["lr"]
                if (i + 1) % accumulate == 0:
                    optimizer.step()
                    model.zero_grad()
                    ema.update()
            model.eval()
            with ema.applied(), torch.no_grad():
                ckpt.report({"val_loss": sum((model(x) - y).square().mean().item() for _, x, y in val_loader)})
            scheduler.step()
            ckpt.state.setdefault("epochs", []).append(epoch)
            roll_back("end", epoch)
    assert not rollbacks
    return happened


def check_rollbacks(directory, rollbacks, **setup):
    expected = train(directory / "whole", {}, **setup)
    for number, each in enumerate(rollbacks):
        assert train(directory / str(number), each, **setup) == expected, each
        assert_same(outcome(directory / str(number)), outcome(directory / "whole"), str(each))
        assert kept(directory / str(number)) == kept(directory / "whole")


@pytest.mark.parametrize("leave", ["continue", "break"])
def test_a_loop_that_rolls_back_and_changes_nothing_ends_with_the_same_bits(tmp_path, leave):
    places = [(2, 2), ("end", 2)]
    rollbacks = [{place: step} for place in places for step in (2, 4, 6, 9, "last")]
    rollbacks += [{("top", 2): 8}, {(1, 3): 5, (2, 1): 1, ("end", 2): 8}]
    check_rollbacks(tmp_path, rollbacks, leave=leave)


def test_a_rollback_between_accumulated_batches(tmp_path):
    check_rollbacks(tmp_path, [{(2, 1): 1}, {(2, 1): 2}, {(1, 3): 3}], accumulate=2)


_QUICK = ("generator", "own generator", "counter", "stream", "stateful", "persistent")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in _QUICK else pytest.mark.sweep) for name in LOADERS | WORKER_LOADERS]
)
def test_a_rollback_with_each_kind_of_loader(tmp_path, name, caplog):
    make_loader = (LOADERS | WORKER_LOADERS)[name]
    steps = sum(1 for _ in make_loader())
    check_rollbacks(tmp_path, [{(2, 1): 2, (2, 2): steps + 1, (2, 3): steps}], make_loader=make_loader)
    assert "Not bit for bit" not in caplog.text


@pytest.mark.parametrize("step", [2, 4])
def test_the_answer_to_a_spike_stands(tmp_path, step):
    def answer(ckpt, optimizer):
        optimizer.param_groups[0]["lr"] = 0.0005
        ckpt.state["spikes"] = 1

    happened = train(tmp_path, {(2, 1): step}, answer=answer)
    rates = [rate for _, _, rate in happened.values()]
    assert rates[:step] == [0.01] * step and rates[step] == 0.0005
    state = outcome(tmp_path)["state"]
    assert (state["spikes"], state["epochs"]) == (1, [0, 1, 2])


def test_a_rollback_to_the_best_that_was_just_reported_keeps_it(tmp_path):
    script, scores, seen = Script(tmp_path), iter([3, 2, 5, 1]), []
    with script.ckpt as ckpt:
        for epoch in ckpt.epochs(3):
            for _ in ckpt.batches([0]):
                script.step()
            seen.append(epoch)
            ckpt.report({"val_loss": next(scores)})
            ckpt.restore("best")
    assert seen == [0, 1, 2, 2] and Run(tmp_path).best.metrics == {"val_loss": 1}


def test_a_loop_over_batches_alone_rolls_back(tmp_path):
    def run(name, rollback):
        script, loader, seen = Script(tmp_path / name, every_steps=1, keep_last=99), shuffled(Points(12)), {}
        with script.ckpt as ckpt:
            while ckpt.step < 9:
                for _, (indices, _, _) in ckpt.batches(loader):
                    script.step()
                    seen[ckpt.step] = indices.tolist()
                    if ckpt.step == rollback:
                        ckpt.restore(2)
                        rollback = None
        return seen, weights(script.model)

    assert_same(run("back", 7), run("whole", None))


def test_a_loop_that_is_left_after_a_rollback_goes_on_from_there(tmp_path):
    script = Script(tmp_path)
    with script.ckpt as ckpt:
        for epoch in ckpt.epochs(9):
            for _ in ckpt.batches([0, 1]):
                script.step()
            ckpt.report({"val_loss": abs(epoch - 1)})
            if epoch == 3:
                ckpt.restore("best")
                break
        ckpt.finish()
    assert (Run(tmp_path).last.step, Run(tmp_path).best.step, Run(tmp_path).ended) == (4, 4, "finished")


def _on_a_rank(directory):
    def make_loader():
        return shuffled(Points(16), generator=torch.Generator().manual_seed(dist.get_rank()))

    wrap = nn.parallel.DistributedDataParallel
    expected = train(directory / "whole", {}, make_loader=make_loader, wrap=wrap)
    assert (
        train(directory / "back", {(1, 2): 2, ("end", 1): "last", (2, 1): 4}, make_loader=make_loader, wrap=wrap)
        == expected
    )


@needs_fork
def test_on_two_ranks(tmp_path):
    on_ranks(2, _on_a_rank, tmp_path)
    assert_same(outcome(tmp_path / "back"), outcome(tmp_path / "whole"))
