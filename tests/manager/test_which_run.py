import pytest
import torch
from support.exactness import assert_same
from support.tiny import Tiny, steps

from ckptmgr import EMA, CheckpointError, CheckpointManager, Run, load
from ckptmgr.errors import InUseError, MismatchError, OptionError, StorageError


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep_lats": 2}, "Did you mean 'keep_last'"),
        ({"every_steps": 0}, "every_steps must be 1 or more"),
        ({"keep_last": "2"}, "keep_last must be a whole number"),
        ({"monitor": "score"}, "Give mode='max' or mode='min'"),
        ({"mode": "up"}, "'min' or 'max'"),
        ({"resume": 3, "init_from": "x"}, "only one"),
        ({"metadata": {"model_family": "yolox"}}, "nc"),
        ({"extra": {"count": 3}}, r"ckpt\.state"),
        ({"optimizer": "adam"}, "torch optimizer"),
        ({"scheduler": print}, "state_dict"),
        ({"model": {}}, r"nn\.Module"),
        ({"ema": EMA(torch.nn.Linear(1, 1))}, "of this model"),
    ],
)
def test_a_bad_argument_fails_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(CheckpointError, match=message):
        Tiny().manager(tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_an_unwritable_directory_fails_at_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match=r"Cannot write to .*file/run.*Choose a directory"):
        Tiny().manager(tmp_path / "file" / "run")


def test_a_used_directory_is_refused_without_a_restore(tmp_path):
    Tiny().train(tmp_path, [1])
    with pytest.raises(InUseError, match="resume='never'"):
        Tiny().manager(tmp_path, resume="never")
    with pytest.raises(InUseError, match=r"restore\(\)"), Tiny().manager(tmp_path) as ckpt:
        ckpt.save()
    assert steps(tmp_path) == [1]


def test_restore_returns_a_checkpoint_only_once_init_from_has_been_used(tmp_path):
    history = Tiny().train(tmp_path / "old", [1])
    tiny = Tiny(1)
    with tiny.manager(tmp_path / "new", init_from=tmp_path / "old") as ckpt:
        assert (ckpt.restore(), ckpt.step, len(tiny.optimizer.state)) == (None, 0, 0)
        assert_same(tiny.weights(), history[1])
        tiny.step()
        ckpt.save()
    with Tiny(2).manager(tmp_path / "new", init_from=tmp_path / "old") as ckpt:
        assert ckpt.restore().step == 1


def test_an_optimizer_that_is_left_out_is_refused(tmp_path):
    Tiny().train(tmp_path, [1])
    changed = Tiny(1)
    before = changed.weights()
    with pytest.raises(MismatchError, match=r"optimizer\.class: Adam -> nothing"):
        changed.train(tmp_path, [1, 2], optimizer=None)
    assert_same(changed.weights(), before)


def test_a_closed_manager_says_so(tmp_path):
    with Tiny().manager(tmp_path) as ckpt:
        ckpt.save()
    ckpt.close()
    with pytest.raises(CheckpointError, match="closed"):
        ckpt.save()


def test_from_config(tmp_path):
    (tmp_path / "run.yaml").write_text(f"directory: {tmp_path}/run\nkeep_last: 1\n")
    with CheckpointManager.from_config(tmp_path / "run.yaml", "keep_last=2", model=Tiny().model) as ckpt:
        for step in range(4):
            ckpt.save(step)
    assert steps(tmp_path / "run") == [2, 3]
    with pytest.raises(OptionError, match="no directory"):
        CheckpointManager.from_config({"keep_last": 1}, model=Tiny().model)


def test_a_best_from_another_tool_does_not_silently_hide_training_that_is_scored_otherwise(tmp_path, caplog):
    tiny = Tiny()
    legacy = {"model": tiny.weights(), "optimizer": tiny.optimizer.state_dict(), "epoch": 0, "best_epoch": 1}
    torch.save(legacy | {"best_mAP50_95": 0.9}, tmp_path / "best.pt")
    Tiny().train(tmp_path / "usual", [None, None], resume=tmp_path / "best.pt")
    assert load(tmp_path / "usual")["best_metric_value"] == 0.9
    history = Tiny().train(tmp_path / "usual", [None, None, 5, 4], resume=tmp_path / "best.pt")
    assert_same(load(tmp_path / "usual", "best")["model"], history[max(history)])
    Tiny().train(tmp_path / "unknown", [None, 5, 4], "score", resume=tmp_path / "best.pt")
    assert caplog.text.count("followed metrics/mAP50-95, which this script does not report") == 1


def test_gradients_that_a_step_has_used_are_not_stored(tmp_path):
    sizes = []
    for set_to_none in (False, True):
        tiny = Tiny(width=5000)
        tiny.step()
        if set_to_none:
            tiny.optimizer.zero_grad()
        with tiny.manager(tmp_path / str(set_to_none)) as ckpt:
            ckpt.save()
        sizes.append(Run(ckpt.directory).last.manifest.size)
    assert sizes[0] == sizes[1]


def test_a_layer_that_the_script_now_freezes_stays_frozen(tmp_path):
    Tiny().train(tmp_path, [None])
    tiny = Tiny()
    tiny.model[0].requires_grad_(False)
    tiny.train(tmp_path, [None, None])
    assert not tiny.model[0].weight.requires_grad
