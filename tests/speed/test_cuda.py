"""The CUDA path. These skip without a GPU."""

import shutil
from functools import partial

import pytest
import torch
from support.exactness import EVERYTHING, assert_same
from support.habits import QUIET, Script, weights
from support.training import Training, assert_holds, small_network
from torch import nn
from torch.utils._pytree import tree_map

from ckptmgr import CheckpointManager, Run, load
from ckptmgr.engine.devices import SideStream
from ckptmgr.engine.tensors import as_tensor
from ckptmgr.errors import DivergedError

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
AVERAGES_AND_MOMENTS = {"ema", "ema-buffers", "optimizer"}


def on_device(**options):
    return Training(lambda parameters: torch.optim.AdamW(parameters, **options), small_network(2048).cuda())


def host_state(training):
    return tree_map(torch.Tensor.cpu, training.state())


def keep_the_stream_busy():
    torch.cuda._sleep(200_000_000)


@pytest.mark.parametrize("options", [{}, {"overlap": True}, {"max_staging_bytes": 8 << 20}], ids=str)
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("own_stream", [False, True])
def test_a_save_holds_the_queued_work_and_nothing_later(tmp_path, options, fused, own_stream):
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        training, states = on_device(fused=fused), {}
        with training.manager(tmp_path, keep_last=3, **options) as manager:
            for _ in range(3):
                training.backward()
                keep_the_stream_busy()
                training.optimizer.step()
                training.ema.update()
                states[manager.step] = training.state()  # copied on the device, so the host does not wait
                manager.save()
                training.step()
        for step, state in states.items():
            assert_holds(tmp_path, step, tree_map(torch.Tensor.cpu, state))


def test_by_default_all_is_copied_at_once_into_pinned_memory(tmp_path, held):
    training = on_device()
    with training.manager(tmp_path) as manager:
        training.step()
        manager.save()
        assert not held.pending()
        assert all(as_tensor(item.shard.data).is_pinned() for item in held.snapshots[-1].shards[:1])


@pytest.mark.parametrize("room", [True, False])
def test_with_overlap_the_weights_go_by_a_copy_on_the_device_if_there_is_room(tmp_path, held, monkeypatch, room):
    if not room:
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1 << 20, 80 << 30))
    training = on_device()
    with training.manager(tmp_path, overlap=True) as manager:
        training.step()
        expected, before = host_state(training), torch.cuda.memory_allocated()
        manager.save()
        assert held.pending() >= AVERAGES_AND_MOMENTS
        assert ("model" in held.pending()) == room
        for parameter in training.model.parameters():
            parameter.data.zero_()
        held.release()
        manager.wait()
        assert torch.cuda.memory_allocated() <= before
    assert_holds(tmp_path, 1, expected)


def test_a_copy_on_the_device_that_does_not_fit_is_given_up():
    tensor = torch.ones(64 << 20, device="cuda")
    torch.cuda.empty_cache()
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + (32 << 20)) / total)
    try:
        assert SideStream(tensor.device).clone_if_room({"tensor": tensor}) is None
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_a_capturable_optimizer_is_not_left_to_the_guard(tmp_path, held, monkeypatch):
    monkeypatch.setattr(SideStream, "clone_if_room", lambda *_: None)
    training = on_device(capturable=True)
    with training.manager(tmp_path, overlap=True) as manager:
        training.step()
        manager.save()
        assert "optimizer" not in held.pending()
        held.release()


def test_a_restore_lands_on_the_device_with_its_random_state(tmp_path):
    training = on_device()
    with training.manager(tmp_path) as manager:
        training.step()
        manager.save()
        expected, drawn = host_state(training), torch.rand(4, device="cuda")
    resumed = on_device()
    address = resumed.model[2].weight.data_ptr()
    with resumed.manager(tmp_path):
        assert_same(torch.rand(4, device="cuda"), drawn)
    assert resumed.model[2].weight.data_ptr() == address
    assert all(entry["exp_avg"].is_cuda for entry in resumed.optimizer.state.values())
    assert_same(host_state(resumed), expected)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_model_on_several_devices_and_in_channels_last(tmp_path, overlap):
    devices = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    layers = [nn.Conv2d(256, 256, 3, device=device) for device in ("cpu", *devices)]
    model = nn.ModuleList(layers).to(memory_format=torch.channels_last)
    expected = {name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items()}
    with CheckpointManager(tmp_path, model=model, overlap=overlap) as manager:
        manager.save()
        for parameter in model.parameters():
            parameter.data.zero_()
    assert_same(dict(load(tmp_path)["model"]), expected)


def test_a_restore_follows_the_work_queued_on_the_callers_stream(tmp_path):
    model = nn.Embedding(100_000, 512, device="cuda")
    expected = model.weight.detach().cpu()
    with CheckpointManager(tmp_path, model=model) as manager:
        manager.save()
    with torch.cuda.stream(torch.cuda.Stream()), CheckpointManager(tmp_path, model=model) as manager:
        keep_the_stream_busy()
        model.weight.data.zero_()
        manager.restore()
    torch.cuda.synchronize()
    assert_same(model.weight.detach().cpu(), expected)


class OnDevice(Script):
    def __init__(self, seed, **options):
        super().__init__(seed, **options)
        self.net.insert(2, nn.Dropout(0.3))
        self.cuda()

    def forward(self, batch):
        return super().forward(batch.cuda())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("api", ["manager", "callback"])
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("options", [{}, {"fused": True}, {"capturable": True}], ids=str)
def test_a_resume_from_every_step_is_exact(tmp_path, monkeypatch, api, overlap, options):
    monkeypatch.setitem(QUIET, "accelerator", "cuda")

    def train(run, seed):
        script = OnDevice(seed, kind=partial(torch.optim.AdamW, **options))
        return script.run(api, run, 2, overlap=overlap, **EVERYTHING)

    whole = train(tmp_path / "whole", 0)
    for checkpoint in Run(tmp_path / "whole").checkpoints[:-1]:
        run = tmp_path / checkpoint.manifest.name
        shutil.copytree(checkpoint.path, run / checkpoint.manifest.name)
        assert_same(weights(train(run, 1)), weights(whole))


@pytest.mark.parametrize("room", [True, False])
def test_scored_weights_are_held_on_the_device_if_there_is_room(tmp_path, monkeypatch, room):
    if not room:
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1 << 20, 80 << 30))
    training = on_device()
    with training.manager(tmp_path) as manager:
        for _ in manager.epochs(1):
            training.step()
            scored, before = host_state(training)[0], torch.cuda.memory_allocated()
            manager.report({"val_loss": 1.0})
            assert (torch.cuda.memory_allocated() > before) == room
            training.model[2].weight.data.zero_()
    assert_same(dict(load(tmp_path)["model"]), scored)


def test_a_mask_on_the_device_is_sound_and_a_nan_is_not(tmp_path):
    training = on_device()
    training.model.register_buffer("mask", torch.full((2,), -torch.inf, device="cuda"))
    with pytest.raises(DivergedError), training.manager(tmp_path) as manager:
        for epoch in manager.epochs(9):
            training.step()
            training.model[1].running_var *= torch.nan if epoch else 1
    assert Run(tmp_path).last.step == 1


def test_moments_of_a_fused_optimizer_keep_their_own_dtype(tmp_path):
    training = on_device(fused=True)
    with training.manager(tmp_path) as manager:
        training.step()
        for entry in training.optimizer.state.values():
            entry |= {key: entry[key].bfloat16() for key in ("exp_avg", "exp_avg_sq")}
        manager.save()
    resumed = on_device(fused=True)
    resumed.manager(tmp_path).close()
    assert_same(host_state(resumed), host_state(training))
