import os
import subprocess
import sys
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from support.cli import manager, train

import ckptmgr

COMMANDS = ["resume", "ls", "show", "verify", "diff", "publish", "convert", "average", "prune", "copy", "plot"]
REST = {"convert": ["out"], "copy": ["out"], "average": ["--last", "1"]}


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example_and_the_manual_has_every_option(cli, command):
    text = cli(command, "--help").out
    assert f"Example:\n    ckptmgr {command} " in text
    manual = (Path(__file__).parents[2] / "docs/reference/commands.md").read_text()
    options = {word.strip(",") for word in text.partition("Options:")[2].split() if word.startswith("--")}
    assert [option for option in options if option not in manual] == []


@pytest.mark.parametrize("command", COMMANDS)
def test_a_wrong_path_is_one_line_and_writes_nothing(cli, command):
    outcome = cli(command, "typo", *REST.get(command, ()), code=1)
    assert outcome.out == "" and outcome.err.count("\n") == 1 and "typo" in outcome.err
    assert "empty" in cli(command, "", *REST.get(command, ()), code=2).err
    assert os.listdir() == []


def test_mistakes_in_the_command_exit_with_2(cli):
    train([0.1])
    cli("list", code=2)
    cli("ls", code=2)
    cli("prune", "run", "--keep-last", "-1", code=2)
    assert "last, best or a step" in cli("show", "run", "--which", "newest", code=2).err
    refusal = cli("ls", "run", "--storage-options", "secret=hunter2", code=2).err
    assert "JSON" in refusal and "hunter2" not in refusal
    assert cli("--version").out == f"ckptmgr {ckptmgr.__version__}\n"


def test_looking_after_a_run_needs_no_torch():
    ckptmgr.publish(train([0.1, 0.2]))
    script = """
import sys
from ckptmgr.cli import main
for line in ["ls run", "verify run", "prune run --keep-last 1", "copy run a --which best", "resume run --dry-run x"]:
    try:
        main(line.split())
    except SystemExit as stop:
        assert stop.code == 0, line
assert not {"torch", "lightning", "numpy", "fsspec"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_text_from_a_checkpoint_stays_text(cli):
    nasty = "[bold]\x1b]0;x\x07\x9b$\\bad{$\u202e"
    ckpt, _ = manager(monitor=nasty, mode="max", config={nasty: nasty}, extra={nasty: torch.ones(1)})
    with ckpt:
        ckpt.restore()
        ckpt.save(step=1, metrics={nasty: 1.0})
        ckpt.save(step=2, metrics={nasty: 2.0})
    train([0.1], "other")
    for line in ("ls run", "show run --tensors", "diff run other", "prune run", "resume run --dry-run -- x"):
        text = cli(*line.split()).out
        assert "[bold]" in text and text.replace("\n", "").isprintable()
    assert cli("show", "run", "--json").json["config"] == {nasty: nasty}
    assert cli("ls", "run", "--json").out.isascii()
    cli("plot", "run")


def test_a_file_on_a_web_server(cli):
    torch.save({"weight": torch.ones(3)}, "model.pt")
    with ThreadingHTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/model.pt"
        for command in ("ls", "show", "verify"):
            assert "model.pt" in cli(command, url).out
        cli("copy", url, "here/")
        server.shutdown()
    assert Path("here/model.pt").read_bytes() == Path("model.pt").read_bytes()


def test_output_in_a_narrow_encoding():
    train([0.1, 0.2])
    environment = {**os.environ, "PYTHONIOENCODING": "cp1252"}
    done = subprocess.run([sys.executable, "-m", "ckptmgr", "ls", "run"], capture_output=True, env=environment)
    assert done.returncode == 0 and b"0.1000 to 0.2000" in done.stdout


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_colour_and_progress_only_at_a_terminal():
    import pty

    train([0.1])
    command = [sys.executable, "-m", "ckptmgr", "verify", "run"]
    environment = {"TERM": "xterm", "PATH": os.environ["PATH"]}
    piped = subprocess.run(command, capture_output=True, env=environment, check=True)
    assert piped.stderr == b"" and b"\x1b" not in piped.stdout
    ours, theirs = pty.openpty()
    subprocess.run(command, stdout=theirs, stderr=theirs, env=environment, check=True)
    shown = b""
    while b"No damage" not in shown:
        shown += os.read(ours, 65536)
    os.close(ours)
    os.close(theirs)
    assert b"Verifying" in shown and b"\x1b[32mok" in shown
