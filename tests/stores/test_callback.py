"""Lightning's callback on each store, and with a mirror."""

import os
import shutil

import lightning
import pytest
import torch
from support.store_runs import Script, steps
from torch import nn

from ckptmgr import LibreCheckpoint, Run, load, load_module

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def validation_step(self, batch):
        self.log("val_loss", Script.LOSSES[self.current_epoch])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def fit(directory, epochs, **options):
    torch.manual_seed(0)
    module, data = Module(), torch.randn(8, 4)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    trainer = lightning.Trainer(max_epochs=epochs, callbacks=[LibreCheckpoint(directory, **options)], **quiet)
    trainer.fit(module, torch.utils.data.DataLoader(data, 4, shuffle=True), torch.utils.data.DataLoader(data, 8))
    return trainer, [parameter.tolist() for parameter in module.parameters()]


def test_a_fit_resumes_exactly_and_publishes_its_best(url, tmp_path):
    url = f"{url}/größe r[1] *?"
    expected = fit(tmp_path / "uninterrupted", 4)[1]
    fit(url, 3)
    trainer, weights = fit(url, 4)
    assert weights == expected
    assert steps(url) == [4, 6, 8]
    assert trainer.checkpoint_callback.best_model_path == Run(url).best.path
    best = load_module(Module, trainer.checkpoint_callback.best_model_path).state_dict()
    torch.testing.assert_close(load(f"{url}/release")["model"], best, rtol=0, atol=0)
    assert os.listdir() == []


def test_a_fit_on_an_empty_disk_resumes_from_the_mirror(s3_url, tmp_path):
    expected = fit(tmp_path / "uninterrupted", 4)[1]
    fit(tmp_path / "local", 3, mirror=s3_url)
    shutil.rmtree(tmp_path / "local")
    assert fit(tmp_path / "local", 4, mirror=s3_url)[1] == expected
    assert (steps(s3_url), Run(s3_url).ended) == ([4, 6, 8], "finished")
