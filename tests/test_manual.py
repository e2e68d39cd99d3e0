"""The README's and the manual's code, and the examples, as a reader would run them."""

import re
import subprocess
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
from support.data import Points, network, shuffled
from torch.utils.data import DataLoader

from ckptmgr import Run

ROOT = Path(__file__).parents[1]


def loss_of(model, batch):
    return (model(batch[1]) - batch[2]).square().mean()


class LitModel(L.LightningModule):
    def __init__(self, lr=0.01):
        super().__init__()
        self.save_hyperparameters()
        self.net = network()

    def training_step(self, batch):
        return loss_of(self.net, batch)

    def validation_step(self, batch):
        self.log("val_loss", loss_of(self.net, batch))

    def train_dataloader(self):
        return DataLoader(Points(), batch_size=4)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.lr)

    test_step, val_dataloader, test_dataloader = validation_step, train_dataloader, train_dataloader


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", ["README.md", "docs/lightning.md", "docs/loops.md"])
def test_the_code_of_a_page(page):
    model, loader = network(), shuffled()
    optimizer = torch.optim.Adam(model.parameters())

    def train_step(batch):
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()

    names = {"model": model, "optimizer": optimizer, "loader": loader, "train_step": train_step}
    names |= {"next_batch": lambda: next(iter(loader)), "evaluate": lambda: loss_of(model, next(iter(loader))).item()}
    names |= {"module": LitModel(), "LitModel": LitModel, "Trainer": L.Trainer}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL):
        exec(block, names)
    assert Run("runs/exp").ended == "finished"
    assert Path("runs/exp/release/model.safetensors").exists()


def test_every_link_leads_somewhere_and_every_page_is_listed():
    pages = [ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").glob("*.md")]
    for page in pages:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
                assert anchor in anchors, f"{page.name}: {path}#{anchor}"
    assert all(f"docs/{page.name}" in pages[0].read_text(encoding="utf-8") for page in pages[2:])


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], check=True, capture_output=True, text=True).stdout


def test_the_demo_releases_the_weights_that_earned_the_best_score(tmp_path):
    output = python(ROOT / "examples/demo.py", tmp_path)
    accuracy = float(re.search(r"validation digits: (\S+)", output)[1])
    assert "Killed with SIGKILL" in output and Run(tmp_path).last.order[0] == 2
    assert 0.85 < accuracy == pytest.approx(Run(tmp_path).best.metrics["val/acc"], abs=0.006)


def test_the_plain_loop_example(tmp_path):
    python(ROOT / "examples/digits_loop.py", tmp_path)
    accuracy = float(python(ROOT / "examples/digits_score.py", tmp_path / "release").split()[-1])
    assert 0.85 < accuracy == pytest.approx(Run(tmp_path).best.metrics["val/acc"], abs=0.0001)


def test_importing_the_package_and_reading_a_run_load_no_torch(tmp_path):
    code = f"import sys, ckptmgr; ckptmgr.Run({str(tmp_path)!r}).last; ckptmgr.schema; print(*sys.modules)"
    assert not {"torch", "lightning", "numpy"} & set(python("-c", code).split())
