"""A stopped job with loader workers exits within a timeout, leaves no process, and resumes to the same weights."""

import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
from helpers import (
    assert_same_run,
    load_run_checkpoint,
    read_run_log,
    run_expecting_error,
    run_in_process,
    start_process,
    wait_for_exit,
    wait_for_output,
)

from support.runtime.run import Run
from support.runtime.signals import StopSignalHandler

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds the job's processes through /proc")
TIMEOUT_SECONDS = 15


def list_descendants(pid):
    children = "".join(path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")).split()
    return [descendant for child in map(int, children) for descendant in (child, *list_descendants(child))]


def is_running(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def wait_until_exited(pids):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while remaining := list(filter(is_running, pids)):
        if time.monotonic() > deadline:
            for pid in remaining:
                os.kill(pid, signal.SIGKILL)
            pytest.fail(f"processes {remaining} are still running")
        time.sleep(0.05)


def test_each_stop_method_resumes_to_same_weights(pretraining_flags, tmp_path):
    """One run is stopped by each method in sequence, since importing torch dominates this test's duration."""
    options, output_directory = pretraining_flags | {"steps": 30, "validate_every": 99}, tmp_path / "stopped"
    for stop_method in ("SIGINT while workers start", "SIGTERM", "SIGHUP", "SIGUSR1", "closed pipe", "SIGKILL"):
        process = start_process("pretrain", **options, out=output_directory, workers=2)
        if "workers start" in stop_method:
            while len(list_descendants(process.pid)) < 2:  # the resource tracker and the fork server
                assert process.poll() is None
                time.sleep(0.01)
        else:
            wait_for_output(process, "images/s")  # also shows that redirected output is flushed
        os.kill(process.pid, signal.SIGSTOP)
        pids = [process.pid, *list_descendants(process.pid)]
        assert len(pids) == 5 or "workers start" in stop_method
        if stop_method == "SIGTERM":
            assert "another run is using" in run_expecting_error("pretrain", **options, out=output_directory)
        signal_number = signal.SIGTERM if stop_method == "closed pipe" else getattr(signal, stop_method.split()[0])
        if stop_method == "closed pipe":
            process.stdout.close()
        elif stop_method == "SIGKILL":
            os.kill(process.pid, signal_number)
        else:
            os.killpg(process.pid, signal_number)  # to the whole process group, as from a terminal or a scheduler
        os.kill(process.pid, signal.SIGCONT)
        wait_until_exited(pids)
        if stop_method != "closed pipe":
            with process.stdout:
                output = process.stdout.read()
            assert stop_method == "SIGKILL" or output.endswith("the same command continues the run\n"), output
        assert process.wait() == (-signal_number if stop_method == "SIGKILL" else 128 + signal_number)
        assert (
            stop_method == "SIGKILL"
            or load_run_checkpoint(output_directory)["step"] == len(read_run_log(output_directory)) < 30
        )
    run_in_process("pretrain", **options, out=output_directory)
    run_in_process("pretrain", **options, out=tmp_path / "uninterrupted")
    assert_same_run(output_directory, tmp_path / "uninterrupted")


@pytest.mark.parametrize("script", ["pretrain", "finetune_db"])
def test_signal_interrupts_validation_and_resumed_run_repeats_it(
    pretraining_flags, pretrained_run, finetuning_flags, finetuned_runs, tmp_path, monkeypatch, script
):
    options, expected = (
        (pretraining_flags, pretrained_run) if script == "pretrain" else (finetuning_flags, finetuned_runs["db"])
    )
    poll_stop_flags = Run.poll_stop_flags

    def raise_signal_in_last_validation(self):
        if self.step == 4:
            signal.raise_signal(signal.SIGTERM)
        poll_stop_flags(self)

    with monkeypatch.context() as patch, pytest.raises(SystemExit) as exit_info:
        patch.setattr(Run, "poll_stop_flags", raise_signal_in_last_validation)
        run_in_process(script, **options, out=tmp_path)
    assert exit_info.value.code == 143
    assert load_run_checkpoint(tmp_path)["step"] == 4 and "loss" in read_run_log(tmp_path)[-1]
    for _ in range(2):
        run_in_process(script, **options, out=tmp_path)
    assert_same_run(tmp_path, expected)


def test_torchrun_exits_with_launcher_or_rank_and_single_process_resumes(pretraining_flags, tmp_path, capsys):
    options = pretraining_flags | {"steps": 16, "out": tmp_path, "validate_every": 99}
    process = start_process("pretrain", processes=2, **options, workers=1)
    wait_for_output(process, "step 2/")
    pids = list_descendants(process.pid)
    os.killpg(process.pid, signal.SIGUSR1)  # torchrun does not forward SIGUSR1, and is terminated by it
    wait_until_exited(pids)
    assert "stopped and saved" in wait_for_exit(process, -signal.SIGUSR1)
    step = load_run_checkpoint(tmp_path)["step"]
    assert 2 <= step == len(read_run_log(tmp_path))

    process = start_process("pretrain", processes=2, **options)
    wait_for_output(process, f"step {step + 1}/")
    os.kill(list_descendants(process.pid)[-1], signal.SIGKILL)
    wait_for_exit(process, 1)
    assert step <= load_run_checkpoint(tmp_path)["step"] < 16
    run_in_process("pretrain", **options)
    assert "it ran on 2 processes" in capsys.readouterr().out
    assert [line["step"] for line in read_run_log(tmp_path) if "loss" in line] == list(range(1, 17))


def test_ignored_sighup_stays_ignored_and_second_sigint_raises_immediately():
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with StopSignalHandler() as handler:
            signal.raise_signal(signal.SIGHUP)
            assert handler.get_signal() == 0
            signal.raise_signal(signal.SIGINT)
            assert handler.get_signal() == signal.SIGINT
            with pytest.raises(KeyboardInterrupt):
                signal.raise_signal(signal.SIGINT)
    finally:
        signal.signal(signal.SIGHUP, previous_handler)
