"""The README's and the manual's code, and the examples, as a reader would run them."""

import annotationlib
import inspect
import itertools
import re
import subprocess
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.distributed as dist
from support.data import Points, network, shuffled
from torch.utils.data import DataLoader

import ckptmgr
from ckptmgr import CheckpointManager, Run, errors, load, schema
from ckptmgr.release import average
from ckptmgr.release.convert import convert

ROOT = Path(__file__).parents[1]
HOW_TO = "docs/how-to/"
TESTED_APART = {
    *("lightning", "own-loop", "ema", "resume", "roll-back", "load-weights", "several-gpus"),  # below
    *("releases", "migrate", "s3-and-mirrors"),  # in tests/release, tests/interop and tests/stores
    *("write-an-adapter", "add-a-format"),  # beside the code that they extend
}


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


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", text_of(page), re.DOTALL)


def pages_in(folder):
    return sorted(page.relative_to(ROOT).as_posix() for page in (ROOT / folder).rglob("*.md"))


def readers_names():
    """What the pages take for granted. `train_step` follows a page that makes a model or an optimizer of its own."""
    model, loader, checks = network(), shuffled(), itertools.count(1)

    def train_step(batch):
        names["optimizer"].zero_grad()
        (loss := loss_of(names["model"], batch)).backward()
        names["optimizer"].step()
        return loss.item()

    names = {"model": model, "optimizer": torch.optim.Adam(model.parameters()), "train_step": train_step}
    names |= {"dataset": Points(), "loader": loader, "next_batch": lambda: next(iter(loader))}
    names |= {"evaluate": lambda: loss_of(model, next(iter(loader))).item()}
    names |= {"has_converged": lambda: next(checks) == 2, "is_spike": lambda loss: next(checks) == 7}
    names |= {"module": LitModel(), "LitModel": LitModel, "Trainer": L.Trainer}
    return names


def run_page(page):
    names = readers_names()
    for block in blocks(page):
        exec(block, names)
    return names


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", ["README.md", *(HOW_TO + name for name in ("lightning.md", "own-loop.md", "ema.md"))])
def test_a_page_that_trains_and_publishes(page):
    run_page(page)
    assert {Run(run).ended for run in Path("runs").iterdir()} == {"finished"}
    assert Path("runs/exp/release/model.safetensors").exists()


@pytest.fixture
def trained():
    """A run of three epochs of four steps, whose first epoch is its best."""
    names = readers_names()
    with CheckpointManager("runs/exp", model=names["model"], optimizer=names["optimizer"]) as ckpt:
        for epoch in ckpt.epochs(3):
            for _, batch in ckpt.batches(names["loader"]):
                names["train_step"](batch)
            ckpt.report({"val_loss": epoch})
    return names["model"]


def test_the_page_on_resuming(trained):
    run_page(HOW_TO + "resume.md")
    state = load("runs/exp")
    assert (state["global_step"], state["optimizer"]["param_groups"][0]["lr"]) == (20, 0.0001)
    assert Run("runs/finetune").last.step == 8


def test_the_page_on_rolling_back(trained):
    run_page(HOW_TO + "roll-back.md")
    assert [item.step for item in Run("runs/exp").checkpoints if item.set_aside] == [8, 12]
    state = load("runs/spiky")
    assert (state["global_step"], state["optimizer"]["param_groups"][0]["lr"]) == (12, 0.0005)


def test_the_page_on_loading_weights(trained):
    names = run_page(HOW_TO + "load-weights.md")
    torch.testing.assert_close(names["model"].state_dict(), trained.state_dict(), rtol=0, atol=0)
    assert names["state"]["epoch"] == 0


def test_the_page_on_several_gpus_with_one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        run_page(HOW_TO + "several-gpus.md")
    finally:
        dist.destroy_process_group()
    assert Path("runs/exp/release/model.safetensors").exists()


@pytest.mark.parametrize("page", [page for page in pages_in(HOW_TO) if Path(page).stem not in TESTED_APART])
def test_the_code_of_any_other_how_to_page(page):
    run_page(page)


def test_the_tutorial():
    script, loading = blocks("docs/tutorial.md")
    shown = "".join(blocks("docs/tutorial.md", "console"))
    pause = "time.sleep(0.02)"
    ctrl_c = "if (sys.argv[1], ckpt.step) == ('runs/exp', 120): signal.raise_signal(signal.SIGINT)"
    assert pause in script
    # A test that runs in the background inherits an ignored SIGINT.
    listen = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    Path("train.py").write_text(listen + script.replace(pause, ctrl_c))
    codes, printed = [], ""
    for command, *arguments in map(str.split, re.findall(r"^\$ (.*)", shown, re.MULTILINE)):
        program = {"python": [sys.executable], "ckptmgr": [sys.executable, "-m", "ckptmgr"], "ls": ["ls"]}[command]
        done = subprocess.run([*program, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        codes.append(done.returncode)
        printed += done.stdout
    assert codes == [0, 130, 0, 0, 0, 0, 0], printed
    assert "Resuming" in printed and "The values of 4 tensors in common are equal." in printed

    def wording(text):
        """Losses and times differ between machines, and with them which checkpoint is the best."""
        return set(re.findall(r"[A-Za-z_]{2,}", text))

    assert wording(re.sub(r"(?m)^\$ .*", "", shown)) <= wording(printed)
    exec(loading, {})


def test_the_api_page_has_every_public_name_with_its_signature():
    page = text_of("docs/reference/python-api.md")
    kinds = [name for name, kind in vars(errors).items() if isinstance(kind, type) and issubclass(kind, Exception)]
    assert [name for name in (*ckptmgr.__all__, *kinds) if f"`{name}`" not in page] == []
    assert [name for name in schema.__all__ if f"`{name}" not in text_of("docs/reference/schema.md")] == []

    names = {name: getattr(ckptmgr, name) for name in ckptmgr.__all__} | {"average": average, "convert": convert}
    names["ckpt"] = CheckpointManager
    shown = dict(re.findall(r"(?ms)^([\w.]+)\((.*?)\)(?: ->|$)", "".join(blocks("docs/reference/python-api.md", "py"))))
    methods = [name for name, item in vars(CheckpointManager).items() if callable(item) and not name.startswith("_")]
    assert {f"ckpt.{name}" for name in methods} <= shown.keys()

    def form(function):
        parameters = inspect.signature(function, annotation_format=annotationlib.Format.STRING).parameters
        return [(item.name, item.kind, item.default) for item in parameters.values() if item.name != "self"]

    wrong = [
        name
        for name, text in shown.items()
        if form(eval(f"lambda {text.replace('\n', '')}: 0")) != form(eval(name, names))
    ]
    assert wrong == []


def test_every_link_leads_somewhere():
    broken = []
    for page in ["README.md", "CHANGELOG.md", *pages_in("docs")]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
            target = (ROOT / page).parent / path if path else ROOT / page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page}: {path}#{anchor}")
    assert broken == []


def prose_of(page):
    return re.sub(r"(?s)```.*?```", "", text_of(page))


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    assert [page for page in pages_in("docs") if f"({page})" not in text_of("README.md")] == []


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


def test_the_trainer_example_trains_once_and_publishes(tmp_path):
    python(ROOT / "examples/trainer.py", run := tmp_path / "run")
    before = Run(run).checkpoints
    assert (before[-1].step, (run / "release/model.safetensors").exists()) == (40, True)
    assert Run(run).best.metrics["val_loss"] < 0.001
    python(ROOT / "examples/trainer.py", run)
    assert (Run(run).checkpoints, Run(run).ended) == (before, "finished")


def test_importing_the_package_and_reading_a_run_load_no_torch(tmp_path):
    code = f"import sys, ckptmgr; ckptmgr.Run({str(tmp_path)!r}).last; ckptmgr.schema; print(*sys.modules)"
    assert not {"torch", "lightning", "numpy"} & set(python("-c", code).split())
