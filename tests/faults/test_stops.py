"""Signals, exceptions and scripts that simply end, in real processes."""

import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
from support.data import Points, shuffled
from support.faults import assert_alike, at, debris, die, intercepted, steps, train, until
from support.training import Training
from torch.utils.data import DataLoader

from ckptmgr import Run

STOPS = [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1]


def send(*numbers):
    """To the whole process group, as a terminal and a scheduler do."""

    def action(_=None):
        for number in numbers:
            os.killpg(0, number)

    return action


def slowly(perform, operation, *paths):
    time.sleep(0.01)
    return perform()


def with_slow_disk(run, action):
    def main():
        main.slow_until_exit = intercepted(run, slowly)
        main.slow_until_exit.__enter__()
        action()

    return main


@pytest.mark.parametrize(
    ("number", "point", "step"),
    [
        (signal.SIGTERM, "backward", 5),
        (signal.SIGINT, "forward", 1),
        (signal.SIGUSR1, "stepped", 6),
        (signal.SIGTERM, "validating", 6),
        (signal.SIGTERM, "backward", 9),
    ],
)
def test_a_signal_saves_at_the_next_boundary(api, run, start, uninterrupted, number, point, step):
    child = start(lambda: train(api, run, on={point: at(step, send(number))}))
    assert child.wait() == 128 + number, child.log
    assert (Run(run).last.step, Run(run).ended) == (step, "signal")
    assert train(api, run, seed=1) == list(range(step + 1, 10))
    assert_alike(run, uninterrupted(api))


def test_a_signal_waits_for_the_save_in_flight_and_for_its_own(api, run, start):
    child = start(with_slow_disk(run, lambda: train(api, run, on={"backward": at(4, send(signal.SIGTERM))})))
    assert child.wait() == 143, child.log
    assert (steps(run), debris(run)) == ([3, 4], [])


def test_an_interrupted_fit_publishes_nothing(run, start):
    child = start(lambda: train("callback", run, publish=True, on={"backward": at(5, send(signal.SIGTERM))}))
    assert child.wait() == 143, child.log
    assert not (run / "release").exists()


def test_repeated_signals_do_not_cut_the_save_short(api, run, start):
    def nagging(perform, operation, *paths):
        if "step-00000005" in str(paths[-1]):
            send(signal.SIGTERM, signal.SIGUSR1)()
        return perform()

    def main():
        with intercepted(run, nagging):
            train(api, run, on={"backward": at(5, send(signal.SIGTERM, signal.SIGINT))})

    child = start(main)
    assert child.wait() == 143, child.log
    assert Run(run).last.step == 5


@pytest.mark.parametrize("first", [[], [signal.SIGTERM]])
def test_a_second_ctrl_c_stops_at_once_and_saves_nothing_new(api, run, start, first):
    child = start(lambda: train(api, run, on={"forward": at(5, send(*first, signal.SIGINT, signal.SIGINT))}))
    assert child.wait() == 1, child.log
    assert (steps(run), debris(run)) == ([3], [])


def test_ctrl_c_may_have_ended_the_reader_of_standard_error(api, run, start):
    """As in `python train.py 2>&1 | tee log`."""

    def interrupt(_):
        reader, writer = os.pipe()
        os.dup2(writer, 2)
        os.close(reader)
        send(signal.SIGINT)()

    assert start(lambda: train(api, run, on={"forward": at(5, interrupt)})).wait() == 130
    assert Run(run).last.step == 5


def test_ten_preemptions_leave_two_checkpoints_and_the_best(api, run, start, uninterrupted):
    for step in range(2, 12):
        child = start(lambda: train(api, run, 4, seed=step - 2, on={"backward": at(step, send(signal.SIGTERM))}))  # noqa: B023
        assert child.wait() == 143, child.log
    assert ([item.step for item in Run(run).checkpoints], debris(run)) == ([6, 10, 11], [])
    assert train(api, run, 4) == [12]
    assert_alike(run, uninterrupted(api, 4))


class Slow(Points):
    """The trainer has to wait for each batch, so that a worker that died would be missed."""

    def __getitem__(self, index):
        time.sleep(0.003)
        return super().__getitem__(index)


def workers():
    return shuffled(Slow(12), num_workers=1, prefetch_factor=1)


def persistent_workers():
    return shuffled(Slow(12), num_workers=2, prefetch_factor=1, persistent_workers=True)


@pytest.mark.parametrize(
    ("number", "loader"), [(signal.SIGTERM, workers), (signal.SIGINT, persistent_workers), (signal.SIGUSR1, workers)]
)
def test_loader_workers_outlast_a_signal_to_the_group(api, run, start, uninterrupted, number, loader):
    def stop(_):
        send(number)()
        time.sleep(0.05)

    child = start(lambda: train(api, run, loader=loader, on={"forward": at(4, stop)}))
    assert child.wait() == 128 + number, child.log
    assert "Traceback" not in child.log
    assert train(api, run, loader=loader, seed=1) == [5, 6, 7, 8, 9]
    assert_alike(run, uninterrupted(api, loader=loader))


@pytest.mark.parametrize("number", STOPS)
def test_a_signal_while_the_workers_start(api, run, start, number):
    def main():
        train(
            api, run, loader=workers, on={"stepped": at(3, lambda _: os.register_at_fork(after_in_child=send(number)))}
        )

    child = start(main)
    assert child.wait() == 128 + number, child.log
    assert Run(run).last.step == 4


def test_workers_that_we_did_not_start_may_die_of_the_signal(api, run, start):
    def main():
        other = iter(DataLoader(Points(), num_workers=1))
        next(other)

        def stop(_):
            killer = threading.Thread(target=os.system, args=[f"kill -TERM -{os.getpgrp()}"])
            killer.start()
            until(lambda: not other._workers[0].is_alive())
            time.sleep(0.05)

        train(api, run, on={"forward": at(5, stop)})

    child = start(main)
    assert child.wait() == 143, child.log
    assert Run(run).last.step == 5


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    """A job, and an `scontrol` that notes its arguments and the manifests that it sees, and then ends the job."""
    script, calls = tmp_path / "bin" / "scontrol", tmp_path / "calls"
    script.parent.mkdir()
    script.write_text(f'#!/bin/sh\necho "$@" $(find "{tmp_path}" -name manifest.json) >> "{calls}"\nkill $PPID\n')
    script.chmod(0o755)
    monkeypatch.setenv("PATH", f"{script.parent}{os.pathsep}{os.environ['PATH']}")
    job = {"JOB_ID": "77", "STEP_ID": "0", "NTASKS": "1", "JOB_NAME": "train", "PROCID": "0", "LOCALID": "0"}
    for name, value in job.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.chdir(tmp_path)
    return calls


@pytest.mark.parametrize("named", [True, False])
def test_slurms_warning_requeues_after_the_commit_and_the_job_goes_on(api, run, start, slurm, uninterrupted, named):
    directory = run if named or api == "manager" else None
    child = start(lambda: train(api, directory, on={"backward": at(5, send(signal.SIGUSR1))}))
    assert child.wait() == 128 + signal.SIGUSR1, child.log
    (call,) = slurm.read_text().splitlines()
    assert call.startswith("requeue 77 ") and "step-00000005" in call
    child = start(lambda: sys.exit(train(api, directory, seed=1) != [6, 7, 8, 9]))
    assert child.wait() == 0, child.log
    assert "from step 5" in child.log
    assert not list(slurm.parent.rglob("hpc_ckpt*"))
    assert_alike(directory or next(slurm.parent.glob("checkpoints/*")), uninterrupted(api))


@pytest.mark.parametrize("step", [6, 9])
def test_a_signal_on_the_last_batch_is_durable_and_requeued_before_the_validation(
    api, run, start, slurm, uninterrupted, step
):
    child = start(lambda: train(api, run, on={"backward": at(step, send(signal.SIGUSR1)), "validating": at(step, die)}))
    assert child.wait() == {"manager": -signal.SIGKILL, "callback": 128 + signal.SIGUSR1}[api], child.log
    (call,) = slurm.read_text().splitlines()
    assert f"step-0000000{step}" in call
    validated = []
    assert train(api, run, seed=1, on={"validating": lambda now, _: validated.append(now)}) == list(range(step + 1, 10))
    assert validated[0] == step
    assert_alike(run, uninterrupted(api))


TORCHRUN = {"TORCHELASTIC_RUN_ID": "none"}
HANDLED = {"TORCHELASTIC_SIGNALS_TO_HANDLE": "SIGTERM,SIGUSR1"}
PATIENT = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "120"}


@pytest.mark.parametrize(
    ("variables", "advice"),
    [
        ({}, []),
        ({"SLURM_STEP_ID": None}, ["srun"]),
        ({"SLURM_STEP_ID": None, "SLURM_JOB_NAME": "interactive"}, []),
        (TORCHRUN | HANDLED | PATIENT, []),
        (TORCHRUN | PATIENT, ["--signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1"]),
        (TORCHRUN | HANDLED, ["--shutdown-timeout"]),
        (TORCHRUN | HANDLED | {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "0"}, ["A stop may take"]),
    ],
)
def test_settings_that_would_defeat_a_stop_are_named(run, slurm, monkeypatch, caplog, variables, advice):
    for name, value in variables.items():
        monkeypatch.setenv(name, value) if value else monkeypatch.delenv(name)
    train("manager", run)
    warnings = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert len(warnings) == len(advice) and all(map(str.__contains__, warnings, advice, strict=True)), warnings


def test_a_task_of_a_job_array_requeues_itself_alone(run, start, slurm, monkeypatch):
    monkeypatch.setenv("SLURM_ARRAY_JOB_ID", "70")
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "7")
    start(lambda: train("manager", run, on={"backward": at(5, send(signal.SIGUSR1))})).wait()
    assert slurm.read_text().startswith("requeue 70_7 ")


def test_a_job_that_is_cancelled_is_not_requeued(api, run, start, slurm):
    assert start(lambda: train(api, run, on={"backward": at(5, send(signal.SIGTERM))})).wait() == 143
    assert Run(run).last.step == 5 and not slurm.exists()


def test_a_requeue_that_fails_is_reported(api, run, start, slurm):
    (slurm.parent / "bin" / "scontrol").write_text("#!/bin/sh\nexit 1\n")
    child = start(lambda: train(api, run, on={"backward": at(5, send(signal.SIGUSR1))}))
    assert child.wait() == 128 + signal.SIGUSR1
    assert "could not be requeued" in child.log and Run(run).last.step == 5


def test_the_scripts_own_handlers_run_and_are_put_back(api, run, start):
    def main():
        heard = []

        def handler(number, frame):
            heard.append(number)

        signal.signal(signal.SIGTERM, handler)
        with pytest.raises(SystemExit, match="143"):
            train(api, run, on={"forward": at(5, send(signal.SIGTERM))})
        assert heard == [signal.SIGTERM]
        assert [signal.getsignal(number) for number in STOPS] == [handler, signal.default_int_handler, signal.SIG_DFL]

    child = start(main)
    assert child.wait() == 0, child.log


def test_runs_may_be_closed_in_any_order(api, run, tmp_path, start):
    def main():
        earlier = Training().manager(tmp_path / "earlier")
        with pytest.raises(SystemExit, match="143"):
            train(api, run, on={"forward": at(2, lambda _: earlier.close()), "backward": at(5, send(signal.SIGTERM))})
        assert [signal.getsignal(number) for number in STOPS[:2]] == [signal.SIG_DFL, signal.default_int_handler]

    child = start(main)
    assert child.wait() == 0, child.log
    assert Run(run).last.step == 5


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, -signal.SIGTERM), (signal.SIGINT, 1)])
def test_a_manager_that_was_dropped_swallows_no_signal(run, start, number, code):
    def main():
        Training().manager(run)
        gc.collect()
        signal.raise_signal(number)

    assert start(main).wait() == code


def test_a_forked_child_can_be_terminated(run, start):
    def main():
        with Training().manager(run), multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply(abs, [1])
            pool.apply_async(time.sleep, [1000])

    assert start(main).wait() == 0


def crash(_):
    raise RuntimeError("out of memory")


@pytest.mark.parametrize("close", [True, False])
def test_an_exception_finishes_the_save_in_flight_and_saves_nothing_new(api, run, start, uninterrupted, close):
    child = start(with_slow_disk(run, lambda: train(api, run, close=close, on={"backward": at(5, crash)})))
    assert child.wait() == 1
    assert "out of memory" in child.log
    assert (steps(run), debris(run)) == ([3], [])
    assert train(api, run, seed=1) == [4, 5, 6, 7, 8, 9]
    assert_alike(run, uninterrupted(api))


@pytest.mark.parametrize(("hooks", "last"), [({}, 9), ({"forward": at(4, lambda _: sys.exit())}, 3)])
def test_a_script_that_ends_without_close_finishes_its_save(run, start, hooks, last):
    child = start(with_slow_disk(run, lambda: train("manager", run, close=False, on=hooks)))
    assert child.wait() == 0, child.log
    assert (Run(run).last.step, Run(run).last.damage(), debris(run)) == (last, [], [])


SCRIPT = """
import sys, time, torch
from ckptmgr import CheckpointManager
from ckptmgr.storage import LocalStore

write = LocalStore.write
LocalStore.write = lambda *arguments: (time.sleep(0.05), write(*arguments))
CheckpointManager(sys.argv[1], model=torch.nn.Linear(2, 2)).save(step=7)
"""


def test_an_interpreter_that_shuts_down_finishes_the_save_of_a_dropped_manager(run):
    subprocess.run([sys.executable, "-c", SCRIPT, run], check=True)
    assert (steps(run), Run(run).last.damage()) == ([7], [])
