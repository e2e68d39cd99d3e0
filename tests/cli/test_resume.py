"""What `resume` decides, with stand-in commands. test_resume_scripts.py has real training scripts."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.cli import at, contents, flip, shard, train

from ckptmgr.run import Listing, launch
from ckptmgr.run.records import Launch
from ckptmgr.run.writer import RunWriter
from ckptmgr.storage import open_store

RESUME = [sys.executable, "-m", "ckptmgr", "resume"]
ECHO = "import json, os, sys; print(json.dumps([os.getcwd(), sys.argv[1:], json.loads(os.environ['CKPTMGR_RESUME'])]))"


def record(*command, directory=None, remembered=True):
    """Add a start with this command to the run."""
    started = Launch(command, directory or os.getcwd(), 1, "named")
    writer = RunWriter(open_store("run"))
    listing = Listing.read(writer.store)
    writer.begin(writer.next_start(listing, listing.last, launch=started))
    writer.unlock()
    if remembered:
        launch.remember(started)


def launched(*arguments):
    done = subprocess.run([*RESUME, *map(str, arguments)], capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr
    return done.stdout, *json.loads(done.stdout.splitlines()[-1])


def test_the_command_runs_in_its_directory_without_a_shell(tmp_path):
    run = train([0.1, 0.2])
    awkward = ["a b", "$(touch pwned)", "; touch pwned", "*", "", "é"]
    record(sys.executable, "-c", ECHO, *awkward, directory=str(tmp_path))
    said, directory, arguments, redirect = launched("run")
    assert said.startswith("Resuming run from step 20 (val/acc 0.2000)")
    assert (directory, arguments, os.listdir(tmp_path)) == (str(tmp_path), awkward, [])
    assert redirect == {"run": run.path, "ordinal": 1, "named": "named", "resume": "auto", "nonce": ""}
    assert launched("run", "--", sys.executable, "-c", ECHO, "--yes")[1:] == (os.getcwd(), ["--yes"], redirect)


def test_each_rollback_is_a_new_request():
    train([0.3, 0.2])
    record(sys.executable, "-c", ECHO)
    outcomes = [launched("run", "--from", start) for start in ("10", "best", at("run", 10).name)]
    assert [redirect["resume"] for *_, redirect in outcomes] == [10, "best", str(at("run", 10))]
    assert len({redirect["nonce"] for *_, redirect in outcomes}) == 3
    assert all("from step 10" in said and "sets aside 1 later checkpoint" in said for said, *_ in outcomes)


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
def test_signals_and_the_exit_code_pass_through():
    train([0.1])
    record("sh", "-c", "trap 'exit 42' TERM; echo ready; while :; do sleep 0.05; done")
    with subprocess.Popen([*RESUME, "run"], stdout=subprocess.PIPE, text=True) as process:
        assert "ready\n" in process.stdout
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 42
    assert subprocess.run([*RESUME, "run", "--", "sh", "-c", "kill -PIPE $$"]).returncode == -signal.SIGPIPE


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_somebody_elses_command_is_shown_and_asked_about():
    import pty

    train([0.1])
    record("touch", "ran", remembered=False)
    refused = subprocess.run([*RESUME, "run"], input="y\n", capture_output=True, text=True)
    assert refused.returncode == 1 and "touch ran" in refused.stdout and "--yes" in refused.stderr
    for answer, runs in ((b"\n", False), (b"y\n", True)):
        ours, theirs = pty.openpty()
        os.write(ours, answer)
        assert subprocess.run([*RESUME, "run"], stdin=theirs).returncode == (0 if runs else 1)
        assert Path("ran").exists() == runs
        os.close(ours)
        os.close(theirs)
    Path("ran").unlink()
    subprocess.run([*RESUME, "run", "--yes"], check=True)
    assert Path("ran").exists()


def test_a_dry_run_only_prints(cli):
    train([0.1, 0.2])
    record("touch", "ran", remembered=False)
    before = contents(".")
    assert "touch ran" in cli("resume", "run", "--from", "10", "--dry-run").out
    shown = cli("resume", "run", "--dry-run", "--", "train", "--hf-token", "hunter2", "--max-tokens", "5").out
    assert "hunter2" not in shown and "--max-tokens 5" in shown and contents(".") == before


@pytest.mark.parametrize(
    ("command", "directory", "cause"),
    [
        ((), None, "No command"),
        (("train", "--hf-token", "<omitted: secret>"), None, "secret"),
        (("train", "token=text-that-would-not-be-shown"), None, "secret"),
        (("train",), "/no/such/place", "/no/such/place"),
    ],
)
def test_a_command_that_cannot_be_repeated_is_asked_for(cli, command, directory, cause):
    train([0.1])
    record(*command, directory=directory)
    refusal = cli("resume", "run", "--yes", "--dry-run", code=1).err
    assert cause in refusal and "ckptmgr resume run -- COMMAND" in refusal


def test_a_program_that_is_gone():
    train([0.1])
    record("./no-such-python")
    done = subprocess.run([*RESUME, "run"], capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.startswith("ckptmgr: Cannot run ./no-such-python")


def test_it_tells_where_a_damaged_run_will_continue(cli):
    train([0.1, 0.2, 0.3])
    record("train")
    shard(at("run", 20)).unlink()
    flip(at("run", 30) / "manifest.json")
    outcome = cli("resume", "run", "--dry-run")
    assert "from step 10" in outcome.out and outcome.err.count("Passing over") == 2
    assert "missing" in cli("resume", "run", "--from", "20", "--dry-run", code=1).err
    assert "It has steps 20, 10" in cli("resume", "run", "--from", "15", "--dry-run", code=1).err
    shard(at("run", 10)).unlink()
    assert "no whole checkpoint" in cli("resume", "run", "--dry-run", code=1).err


def test_a_run_killed_before_its_first_save(cli):
    record("train")
    assert "no checkpoint yet" in cli("resume", "run", "--dry-run").out


def test_naming_a_checkpoint_never_rolls_back_by_itself(cli):
    train([0.1, 0.2])
    record("train")
    assert "Resuming run from step 20" in cli("resume", at("run", 20), "--dry-run").out
    assert f"resume run --from {at('run', 10).name}" in cli("resume", at("run", 10), "--dry-run", code=2).err


def test_a_source_that_is_not_a_run(cli):
    train([0.1])
    shutil.copytree(at("run", 10), "alone")
    assert "-- COMMAND" in cli("resume", "alone", "--dry-run", code=1).err
    *_, redirect = launched("alone", "--", sys.executable, "-c", ECHO)
    assert (redirect["run"], redirect["resume"], redirect["nonce"]) == (None, os.path.abspath("alone"), "")
    torch.save({"weight": torch.ones(1)}, "lean.pt")
    assert "init_from" in cli("resume", "lean.pt", "--dry-run", "--", "train", code=1).err
