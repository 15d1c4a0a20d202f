"""Isolating candidates in processes: peak memory, failures, crashes and interruptions."""

import json
import os
import signal
import time
from pathlib import Path

import pytest
from report_runs import BRIEFLY, Run, start


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    (folder / "matplotlibrc").write_text("text.usetex: True")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MATPLOTLIBRC", str(folder))
        return Run("wide", folder, status=1)


@pytest.mark.slow
def test_a_size_that_eager_cannot_run_costs_only_itself(wide):
    assert "eager PyTorch cannot run forward(batch=5): MemoryError: not five" in wide.err
    assert [each["name"] for each in wide.read()["comparisons"]] == ["forward(batch=8192)"]
    assert "MemoryError: not five" in wide.read()["not_measured"]["forward(batch=5)"]
    assert "This leaves out forward(batch=5)" in (wide.folder / "report.html").read_text()


@pytest.mark.slow
def test_peak_memory_has_none_of_the_reports_copies(wide):
    output_bytes = 8192 * 4096 * 4
    for name, each in wide.read()["comparisons"][0]["measured"].items():
        assert 1 <= each["peak_memory_bytes"] / output_bytes < 1.9, name


@pytest.mark.slow
def test_the_users_plot_settings_do_not_apply(wide):
    assert ">wide_package</text>" in (wide.folder / "report.html").read_text()


def workers_of(process, count):
    """Waits until `count` workers are running, and returns their process IDs."""
    while process.poll() is None:
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        found = [int(x) for x in children if b"forking_report" in command_of(x)]
        if len(found) >= count:
            return found
        time.sleep(0.05)
    raise AssertionError(process.communicate())


def command_of(process):
    try:
        return Path(f"/proc/{process}/cmdline").read_bytes()
    except OSError:
        return b""


def test_a_crash_costs_only_that_artifact(tmp_path):
    process = start("wrong", tmp_path, "--size=batch=1", "--rounds=4")
    os.kill(max(workers_of(process, 2)), signal.SIGSEGV)
    out, _ = process.communicate()
    assert not process.returncode
    assert "accumulator_aoti did not run: its process ended with signal 11" in out


def test_an_interruption_keeps_what_is_done_and_leaves_no_process(tmp_path):
    process = start("wrong", tmp_path, "--size=batch=1", "--size=batch=2", "--rounds=4")
    assert process.stdout.readline() == "forward(batch=1)\n"
    workers = workers_of(process, 2)
    process.send_signal(signal.SIGINT)
    process.communicate()
    assert process.returncode == 130 and not any(map(command_of, workers))
    report = json.loads((tmp_path / "wrong_results/report.json").read_text())
    assert len(report["comparisons"]) == 1 and list(report["not_measured"]) == ["forward(batch=2)"]


def test_a_closed_pipe_keeps_what_is_done(tmp_path):
    with start("wrong", tmp_path, "--size=batch=1", *BRIEFLY) as process:
        process.stdout.close()
        assert "Broken pipe" in process.stderr.read()
    report = json.loads((tmp_path / "wrong_results/report.json").read_text())
    assert len(report["comparisons"]) == 1 and not report["not_measured"]
    assert (tmp_path / "wrong_results/report.html").exists()
