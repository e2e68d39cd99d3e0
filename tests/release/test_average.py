import os
import shutil

import pytest
import torch
from support.releases import METADATA, make_run, provenance, released, same, weights

from ckptmgr import CheckpointError, Run
from ckptmgr.errors import MismatchError, NotFoundError, OptionError
from ckptmgr.release import average, casting


def mean(*sets):
    return {name: sum(item[name].float() for item in sets) / len(sets) for name in sets[0]}


def test_best_and_last_choose_their_checkpoints():
    run = make_run("run", *map(weights, range(5)), losses=[3.0, 1.0, None, 2.0, 4.0])
    assert same(released(average(run, "best", best=3)), mean(weights(1), weights(3), weights(0)))
    assert same(released(average(Run(run), "last.pt", last=2)), mean(weights(4), weights(3)))
    assert same(released(average(run, "one", best=1)), weights(1))
    record = provenance("best")
    assert record["metric"] == {}  # the mean was never scored
    assert [(item["step"], item["metric"]["val_loss"]) for item in record["averaged"]] == [(2, 1), (4, 2), (1, 3)]


def test_it_takes_the_released_set_and_passes_over_the_diverged():
    def tree(seed):
        live, ema = ({f"net.{k}": v for k, v in weights(s).items()} | {"x": torch.ones(1)} for s in (seed, seed + 10))
        return {"model": live, "ema": ema, "network": "net.", "metadata": METADATA}

    place = average(make_run("run", *map(tree, range(3)), diverged=[3]), last=2)
    assert place == os.path.abspath("run/release/model.pt")
    assert same(released(place), mean(weights(11), weights(10)))


def test_half_precision_is_summed_in_float32():
    sets = [{"w": torch.tensor([60000.0 + 32 * i, value]).half()} for i, value in enumerate((2048, 1, 1))]
    run = make_run("run", *sets)
    assert same(released(average(run, "half", last=3)), {"w": torch.tensor([60032, 2050 / 3]).half()})
    assert same(released(average(run, "full", last=3, dtype="float32")), mean(*sets))


def test_counters_come_from_the_best_and_constants_and_ties_survive():
    constant = {"frozen": torch.randn(100), "mask": torch.tensor([torch.finfo(torch.float32).min, -torch.inf])}

    def state(i):
        tied = torch.full((4,), float(i))
        return {**constant, "count": torch.tensor(i), "_q_w_scale": torch.tensor([i + 0.5]), "a": tied, "b": tied}

    found = released(average(make_run("run", *map(state, range(3)), losses=[2.0, 1.0, 3.0]), "out", best=3))
    assert same(found, {name: value for name, value in state(1).items() if name != "b"})


def test_it_streams_in_pieces(monkeypatch):
    monkeypatch.setattr(casting, "BATCH_BYTES", 4096)
    sets = [weights(seed, count=2, width=70) for seed in range(3)]
    found = released(average(make_run("run", *sets), "out", last=3, max_shard_size="20kB", dtype="bfloat16"))
    assert same(found, {name: value.bfloat16() for name, value in mean(*reversed(sets)).items()})


@pytest.mark.parametrize(
    ("second", "options", "error", "words"),
    [
        (weights(1), {}, OptionError, "either best or last"),
        (weights(1), {"best": 1, "last": 1}, OptionError, "either best or last"),
        (weights(1), {"last": 0}, OptionError, "1 or more"),
        (weights(1), {"last": 3}, NotFoundError, r"steps 1, 2.*keep_last=3"),
        (weights(1), {"best": 2}, NotFoundError, "0 scored"),
        (weights(1, width=8), {"last": 2}, MismatchError, "reshaped: layer0.weight"),
        (
            weights(1) | {"layer2.weight": torch.full((16, 16), torch.nan)},
            {"last": 2},
            CheckpointError,
            "NaN in layer2",
        ),
    ],
)
def test_what_cannot_be_averaged_is_refused(second, options, error, words):
    with pytest.raises(error, match=words):
        average(make_run("run", weights(0), second), "out", **options)
    assert os.listdir() == ["run"]


def test_packed_weights_are_refused():
    run = make_run("run", *[{"conv.weight_packed": torch.ones(2, dtype=torch.int8)}] * 2)
    with pytest.raises(OptionError, match="packed"):
        average(run, last=2)


def test_a_best_that_is_gone_is_an_error():
    run = make_run("run", *map(weights, range(3)), losses=[1.0, 2.0, 3.0])
    shutil.rmtree(Run(run).best.path)
    with pytest.raises(NotFoundError, match="gone or damaged"):
        average(run, best=2)


def test_another_trainers_run():
    os.makedirs("old/weights")
    for epoch, name in [(0, "epoch_1"), (1, "epoch_2"), (2, "epoch_3"), (2, "last")]:
        optimizer = {"state": {0: {"step": torch.tensor(10.0 * (epoch + 1))}}, "param_groups": [{"params": [0]}]}
        torch.save({"model": weights(epoch), "epoch": epoch, "optimizer": optimizer}, f"old/weights/{name}.pt")
    assert same(released(average("old", "out", last=2)), mean(weights(2), weights(1)))
    with pytest.raises(OptionError, match="does not score each"):
        average("old", "out", best=2)
