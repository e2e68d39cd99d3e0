import json
import re
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf

import ckptmgr
from ckptmgr.config import CallbackConfig, ManagerConfig, read_config, read_metadata
from ckptmgr.errors import NotFoundError, OptionError

ROOT = Path(__file__).parents[1]
CONFIGS = ROOT / "configs"


def read(text, *overrides, callback=False):
    Path("ckpt.yaml").write_bytes(text.encode() if isinstance(text, str) else text)
    return read_config("ckpt.yaml", overrides, callback=callback)


def test_the_default_file_gives_every_option_its_default():
    assert read_config(CONFIGS / "default.yaml") == asdict(ManagerConfig())
    uncommented = re.sub(r"(?m)^# (?=(ema|network|publish):)", "", (CONFIGS / "default.yaml").read_text())
    assert read(uncommented, callback=True) == asdict(CallbackConfig())


def test_the_other_files(monkeypatch):
    for name, value in {"BUCKET": "b", "JOB": "j", "MIRROR": "/shared", "SCRATCH": "/fast"}.items():
        monkeypatch.setenv(name, value)
    detector = read_config(CONFIGS / "libreyolo_detector.yaml", ["metadata.size=m"], callback=True)
    assert (detector["directory"], detector["ema"]) == ("runs/yolox-m", {"decay": 0.9998, "tau": 2000})
    llm = read_config(CONFIGS / "llm_s3.yaml")
    assert (llm["directory"], llm["max_staging_bytes"]) == ("s3://b/finetunes/baseline", 32 * 10**9)
    job = read_config(CONFIGS / "preemptible.yaml")
    assert (job["directory"], job["mirror"]) == ("/fast/j", "/shared/j")


def test_a_path_a_dict_and_a_dictconfig_agree():
    options = {"directory": "runs/a", "keep_last": 3, "metadata": {"licence": "MIT"}}
    assert read(OmegaConf.to_yaml(options)) == read_config(options) == read_config(OmegaConf.create(options)) == options
    assert read("") == read("# nothing\n") == {}


def test_overrides_reach_into_mappings_and_lists_and_leave_the_original_alone():
    original = {"keep_last": 3, "metadata": {"names": ["a", "b"], "extra": {0: "x"}}}
    overrides = ["keep_last=5", "metadata.names.1=no", "metadata.extra.0=y", "config.lr=1e-3", "monitor=val/acc"]
    options = read_config(original, overrides)
    assert options["metadata"] == {"names": ["a", "no"], "extra": {0: "y"}}
    assert (options["keep_last"], options["config"], options["monitor"]) == (5, {"lr": 0.001}, "val/acc")
    assert original == {"keep_last": 3, "metadata": {"names": ["a", "b"], "extra": {0: "x"}}}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(encoding):
    text = "directory: C:\\runs\\new\r\nmetadata:\r\n  names:\r\n    - vélo\r\n    - 車\r\n"
    assert read(text.encode(encoding)) == {"directory": "C:\\runs\\new", "metadata": {"names": ["vélo", "車"]}}


def test_json_as_other_programs_write_it():
    options = {"keep_last": 3, "metadata": {"names": ["🚲", "no"]}}
    Path("ckpt.json").write_text(json.dumps(options, indent="\t"), encoding="utf-8-sig")
    assert read_config("ckpt.json") == options
    Path("ckpt.json").write_text('{"keep_last": 1, "keep_last": 2}')
    with pytest.raises(OptionError, match="twice"):
        read_config("ckpt.json")


def test_class_names_stay_as_typed():
    names = ["no", "007", "1.10", "null", "ON", "1e3", "12:30", "0x1F", "2024-01-02", "1_000"]
    flow = f"[{', '.join(names)}]"
    assert read(f"metadata: {{names: {flow}}}")["metadata"]["names"] == names
    assert read("", f"metadata.names={flow}")["metadata"]["names"] == names
    assert read("metadata: {names: {0: no, 1: 007}}")["metadata"]["names"] == {0: "no", 1: "007"}
    Path("m.yaml").write_text(f"names: {flow}\nnc: 10")
    assert read_metadata(["m.yaml", "names.0=off", "size=n"]) == {"names": ["off", *names[1:]], "nc": 10, "size": "n"}


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("every_steps: 0100", 100),
        ("every_steps: 1e4", 10_000),
        ("every_steps: 10_000", 10_000),
        ("every_epochs: off", None),
        ("every_minutes: 0.5", 0.5),
        ("resume: 0100", 100),
        ("resume: best", "best"),
        ("directory: 007", "007"),
        ("directory: 1.10", "1.10"),
        ("overlap: no", False),
        ("allow_changes: [lr]", ["lr"]),
        ("ema: off", None),
        ("ema: 0.999", 0.999),
    ],
)
def test_values_as_people_type_them(line, value):
    (found,) = read(line, callback=True).values()
    assert found == value and type(found) is type(value)


def test_text_from_the_environment_takes_the_options_type(monkeypatch):
    for name, value in {"KEEP": "4", "FLAG": "false", "DECAY": "0.99"}.items():
        monkeypatch.setenv(name, value)
    text = "keep_last: ${oc.env:KEEP}\npublish: ${oc.env:FLAG}\nema: ${oc.env:DECAY}"
    assert read(text, callback=True) == {"keep_last": 4, "publish": False, "ema": 0.99}


def test_the_training_config_is_never_resolved(monkeypatch):
    monkeypatch.setenv("KEY", "hunter2")
    options = read("config: {key: '${oc.env:KEY}', absent: '${oc.env:UNSET}'}\nstorage_options: {key: '${oc.env:KEY}'}")
    assert OmegaConf.to_container(options["config"]) == {"key": "${oc.env:KEY}", "absent": "${oc.env:UNSET}"}
    assert options["storage_options"] == {"key": "hunter2"}


def test_a_part_of_a_larger_config_refers_to_the_rest():
    whole = OmegaConf.create(
        {"name": "a", "train": {"lr": 1}, "ckpt": {"directory": "runs/${name}", "config": "${train}"}}
    )
    whole.ckpt._target_ = "ckptmgr.LibreCheckpoint"
    OmegaConf.set_struct(whole, True)
    OmegaConf.set_readonly(whole, True)
    assert read_config(whole.ckpt, ["keep_best=2"]) == {"directory": "runs/a", "config": {"lr": 1}, "keep_best": 2}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("keep_lats: 3", "no option 'keep_lats'. Did you mean 'keep_last'"),
        ("Directroy: a", "Did you mean 'directory'"),
        ("ema: 0.99", "ema is an option of LibreCheckpoint"),
        ("keep_last: many", "keep_last"),
        ("keep_last: -1", "keep_last must be"),
        ("keep_last: 2.5", "keep_last must be"),
        ("every_minutes: 1:30", "every_minutes"),
        ("keep_last: 1\nkeep_last: 2", "line 2: keep_last is given twice"),
        ("metadata: {names: {0: a, 0: b}}", "0 is given twice"),
        ("metadata:\n\tnc: 1", "line 2"),
        ("keep_last:3", "found a str"),
        ("- keep_last: 3", "found a list"),
        ("directory: ${oc.env:UNSET_VARIABLE}", "UNSET_VARIABLE"),
        ("directory: ???", "directory"),
        ("config: !!python/object/apply:os.getcwd []", "python/object"),
        ("directory: vélo".encode("cp1252"), "Save it as UTF-8"),
        ("config: " + "[" * 5000, "nested over"),
        ("config: &a [*a]", "nested over"),
        ("config:\n" + "".join(f"  a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9 if i else 1}]\n" for i in range(12)), "values"),
        ("#" * (5 << 20), "larger than"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_file_names_the_cause(text, message):
    with pytest.raises(OptionError, match=re.escape(message)) as caught:
        read(text)
    assert "ckpt.yaml" in str(caught.value)


def test_bad_overrides_and_absent_files():
    with pytest.raises(OptionError, match="key=value"):
        read("", "keep_last")
    with pytest.raises(OptionError, match="Did you mean 'keep_best'"):
        read("", "keep_bset=1")
    with pytest.raises(NotFoundError, match=r"absent\.yaml"):
        read_config("absent.yaml")


def test_an_error_quotes_no_secret():
    with pytest.raises(OptionError) as caught:
        read("storage_options:\n  secret: hunter2: [\n")
    assert "hunter2" not in str(caught.value) and caught.value.__suppress_context__


def test_from_config_stores_no_value_from_the_environment(monkeypatch):
    monkeypatch.setenv("PRIVATE", "hunter2")
    whole = OmegaConf.create(
        {"lr": 0.1, "ckpt": {"directory": "run", "config": {"lr": "${lr}", "a": "${oc.env:PRIVATE}"}}}
    )
    with ckptmgr.CheckpointManager.from_config(whole.ckpt, "keep_last=1", model=torch.nn.Linear(1, 1)) as ckpt:
        ckpt.save(step=1)
        ckpt.save(step=2)
    assert [item.step for item in ckptmgr.Run("run").checkpoints] == [2]
    assert OmegaConf.to_container(ckptmgr.load("run")["config"]) == {"lr": 0.1, "a": "${oc.env:PRIVATE}"}
    assert not any(b"hunter2" in path.read_bytes() for path in Path("run").rglob("*.*") if path.is_file())


def test_the_dataclasses_serve_as_structured_configs():
    assert read_config(OmegaConf.structured(CallbackConfig(keep_last=5)), callback=True)["keep_last"] == 5


def test_the_manual_has_every_option():
    manual = (ROOT / "docs/reference/options.md").read_text()
    assert sorted(re.findall(r"(?m)^\| `(\w+)` \|", manual)) == sorted(asdict(CallbackConfig()))
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], {})
