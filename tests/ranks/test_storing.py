"""What several ranks hold is stored once, for as long as it is the same."""

import contextlib
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import s3
from support.exactness import assert_same
from support.parallel import Net, Training, mesh, split, train, whole
from support.ranks import needs_fork, on_ranks

from ckptmgr import CheckpointManager, Run, load
from ckptmgr.engine.tensors import local
from ckptmgr.engine.weights import unwrapped
from ckptmgr.errors import DivergedError, OptionError

pytestmark = needs_fork


def test_replicas_that_drift_apart_return_to_their_ranks(tmp_path):
    def work():
        training = Training.of("plain")
        with training.manager(tmp_path) as ckpt:
            ckpt.save()
            training.step()
            ckpt.state["rank"] = dist.get_rank()
            ckpt.save()
        resumed = Training.of("plain", seed=1)
        with resumed.manager(tmp_path) as ckpt:
            ckpt.restore()
        assert ckpt.state["rank"] == dist.get_rank()
        assert_same(resumed.state(), training.state())
        return training.state()["model up.weight"]

    assert not torch.equal(*on_ranks(2, work))


def test_replicas_that_ddp_does_not_keep_alike_are_noticed(tmp_path):
    def work():
        training = Training.of("ddp")
        with training.manager(tmp_path) as ckpt:
            ckpt.save()
            training.loss(next(iter(training.loader))).backward()
            training.optimizer.step()
            if not dist.get_rank():
                training.ema.update()
            ckpt.save()
        return training.state()

    expected, average = on_ranks(2, work)[0], load(tmp_path)["ema"]
    assert_same(average, {name: expected[f"ema {name}"] for name in average})


def test_copies_on_different_meshes_are_stored_once_while_they_are_alike(tmp_path):
    def work():
        torch.manual_seed(0)
        model = split(Net(20_000), mesh(dp=2, tp=2)["tp"])
        with CheckpointManager(tmp_path, model=model) as ckpt:
            ckpt.save()
            own = model.up.weight.to_local().detach()
            expected = own.add_(dist.get_rank() == 3).clone()
            ckpt.save(step=1)
        own.zero_()
        with CheckpointManager(tmp_path, model=model) as ckpt:
            ckpt.restore()
        assert_same(own, expected)

    on_ranks(4, work)
    once, with_a_variant = (checkpoint.manifest.size for checkpoint in Run(tmp_path).checkpoints)
    assert 1 < once / (11 * 20_000 * 4) < 1.1 and 1 < with_a_variant / (16 * 20_000 * 4) < 1.1


def test_ranks_share_an_object_store_and_a_mirror(tmp_path, monkeypatch):
    def work(url):
        expected = train(tmp_path / "first", 0, "fsdp", options={"mirror": url, "every_steps": None})[-1]
        for run, options in ((url, {}), (tmp_path / "second", {"mirror": url})):
            training = Training.of("tp", seed=1)
            with training.manager(run, **options) as ckpt:
                assert ckpt.restore().step == 6
                assert {name: tensor.tolist() for name, tensor in training.state().items()} == expected
                ckpt.save()

    with s3.serve(tmp_path) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
        on_ranks(2, work, url := server.new_url())
        assert not Run(url).last.damage()


def test_replicas_are_written_once_in_equal_shares(tmp_path):
    def work():
        for layout in ("ddp", "hsdp"):
            training = Training.of(layout, width=20_000)
            with training.manager(tmp_path / layout) as ckpt:
                training.step()
                ckpt.save()
        return sum(tensor.nbytes for tensor in training.state().values())

    state_bytes = on_ranks(4, work)[0]
    for layout in ("ddp", "hsdp"):
        written = Counter()
        for path in Path(Run(tmp_path / layout).last.path).glob("*.safetensors"):
            written[path.name.split("-")[-2]] += path.stat().st_size
        for replicas in [(0, 1, 2, 3)] if layout == "ddp" else [(0, 2), (1, 3)]:
            shares = [written[f"{rank:05d}"] for rank in replicas]
            assert max(shares) < 1.1 * min(shares)
        assert state_bytes < sum(written.values()) < 1.05 * state_bytes


@pytest.mark.parametrize(
    ("layout", "reporting"), [("ddp", (0,)), ("fsdp", (0, 1)), ("pipeline", (0, 1)), ("fsdp", (0,))]
)
def test_weights_that_one_rank_changes_after_their_score(tmp_path, layout, reporting):
    def work():
        training = Training.of(layout)
        with contextlib.suppress(OptionError), training.manager(tmp_path) as ckpt:
            for _ in ckpt.epochs(1):
                training.step()
                scored = {name: whole(value) for name, value in unwrapped(training.model).state_dict().items()}
                if dist.get_rank() in reporting:
                    ckpt.report({"val_loss": 1.0})
                if dist.get_rank() == reporting[-1]:
                    local(next(training.model.parameters())).data.zero_()
            return scored

    results = on_ranks(2, work)
    if layout == "fsdp" and reporting == (0,):  # nobody has kept the other half
        assert results == [None, None] and not Run(tmp_path).checkpoints
    else:
        assert_same(dict(load(tmp_path, "best")["model"]), results[1] | results[0])


def test_all_ranks_stop_when_one_has_diverged(tmp_path):
    def work():
        training = Training.of("plain")
        with pytest.raises(DivergedError), training.manager(tmp_path, every_steps=2) as ckpt:
            for step in range(1000):
                training.step()
                if step == 2 and dist.get_rank():
                    next(training.model.parameters()).data.fill_(torch.nan)
                ckpt.maybe_save()
        return step

    first, second = on_ranks(2, work)
    assert first == second < 10 and (Run(tmp_path).last.step, Run(tmp_path).ended) == (2, "diverged")
