"""The rule's program, as `bazel run` starts it. No test here depends on how long anything takes."""

import html.parser
import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

BRIEFLY = ["--rounds=2", "--seconds=0.01"]
PINNED = "pinned<b>$x$"
RUNNING = ["eager", "linear_aoti", "linear_et", "linear_package", "linear_tvm"]


def start(target, folder, *arguments):
    env = os.environ | {"BUILD_WORKING_DIRECTORY": str(folder), "CUDA_VISIBLE_DEVICES": ""}
    env["MPLBACKEND"] = "module://matplotlib_inline.backend_inline"  # As under Jupyter.
    command = [f"tests/unit/report/{target}.sh", *arguments]
    pipes = dict.fromkeys(["stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen(command, env=env, text=True, **pipes)


class Run:
    def __init__(self, target, folder, *arguments, status=0):
        process = start(target, folder, *BRIEFLY, *arguments)
        self.out, self.err = process.communicate()
        assert process.returncode == status, self.err
        self.folder = folder / f"{target}_results"

    def read(self, name="report.json"):
        return json.loads((self.folder / name).read_text())


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return Run("every_back_end", tmp_path_factory.mktemp("all"), "--profile", "--threads=1")


def test_each_artifact_is_measured_beside_eager(run):
    report = run.read()
    small, large = report["comparisons"]
    assert (report["format_version"], report["threads"]) == (1, 1)
    assert (small["sizes"], large["sizes"]) == ({"batch": 3}, {"batch": 1024})
    assert sorted(large["measured"]) == RUNNING and set(small["measured"]) == {*RUNNING, PINNED}
    eager = large["measured"]["eager"]["latency"]["median_seconds"]
    for each in large["measured"].values():
        latency = each["latency"]
        assert 0 < latency["median_seconds"] <= latency["p95_seconds"] <= latency["p99_seconds"]
        assert latency["calls"] >= 6 and each["load_seconds"] > 0 < each["peak_memory_bytes"]
        assert each["speed"] == pytest.approx(eager / latency["median_seconds"])
        assert each["items_per_second"] == pytest.approx(1024 / latency["mean_seconds"])
    fastest = max(RUNNING[1:], key=lambda name: large["measured"][name]["speed"])
    assert large["fastest"] == fastest and report["fastest"] in RUNNING[1:]
    assert f"Fastest within tolerance: {report['fastest']} (float32)" in run.out
    assert "timing" in run.err


def test_size_error_and_share_of_the_graph(run):
    candidates = run.read()["candidates"]
    shares = {x: candidates[x]["description"]["graph_share"] for x in [*RUNNING, PINNED]}
    assert shares == dict(zip([*RUNNING, PINNED], [None, 1, 1, 0, 1, 0], strict=True))
    size = Path("models/linear_aoti.pt2").stat().st_size
    assert candidates["linear_aoti"]["description"]["file_bytes"] == size
    for name in RUNNING[1:]:
        accuracy = candidates[name]["accuracy"]
        # Two stored calls, three computed ones, and the two that were timed.
        assert accuracy["calls"] == 7 and not accuracy["failures"]
        assert accuracy["largest_error"] < 1e-5 and accuracy["least_cosine"] > 0.999999


def test_what_cannot_run_is_listed_with_its_reason(run):
    not_run = run.read()["comparisons"][1]["not_run"]
    assert not_run.keys() == {PINNED, "linear_trt", "eager on the GPU"}
    assert not_run[PINNED] == "it was built for batch 3"
    assert not_run["eager on the GPU"] == "torch finds no GPU."
    assert "GPU" in not_run["linear_trt"] or "driver" in not_run["linear_trt"]
    assert f"linear_trt did not run: {not_run['linear_trt']}" in run.out


def test_each_profiler_names_its_operators(run):
    measured = run.read()["comparisons"][0]["measured"]
    wanted = [
        "aten::addmm",
        "cpp_fused_relu",
        "Fully Connected",
        "aten::addmm",
        "linear",
        "addmm.out",
    ]
    for name, operator in zip([*RUNNING, PINNED], wanted, strict=True):
        operators = measured[name]["operators"]
        (found,) = (each for each in operators if operator in each["name"])
        assert found["uses"] == 1 and all(each["seconds"] >= 0 for each in operators), name


def test_the_trace_has_ten_calls_of_each(run):
    events = run.read("trace.json")["traceEvents"]
    titles = {x["pid"]: x["args"]["name"] for x in events if x["name"] == "process_name"}
    assert len(titles) == 11 and "linear_tvm, forward(batch=3)" in titles.values()
    for process in titles:
        calls = [x for x in events if (x["pid"], x["name"]) == (process, "call")]
        assert len(calls) == 10 and all(x["ph"] == "X" and x["dur"] > 0 for x in calls)


def test_the_page_stands_alone_and_keeps_names_as_text(run):
    tags, links, texts = [], [], []

    class Reader(html.parser.HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append(tag)
            links.extend(value for key, value in attributes if key.endswith(("href", "src")))

        def handle_data(self, data):
            texts.append((tags[-1:], data))

    Reader().feed((run.folder / "report.html").read_text())
    assert tags.count("svg") == 2 and not {"b", "script", "link"} & set(tags)
    assert all(each.startswith("#") for each in links)
    assert (["text"], PINNED) in texts and (["th"], PINNED) in texts


def test_state_starts_afresh_for_each_call(tmp_path):
    """Thousands of calls in a row would overrun the decoder's cache."""
    report = Run("with_state", tmp_path, "--method=decode", "--seconds=0.2").read()
    (comparison,) = report["comparisons"]
    assert (comparison["name"], comparison["item"]) == ("decode()", "call")
    assert report["fastest"] == "decoder_tvm"


def test_a_wrong_artifact_is_never_the_fastest(tmp_path):
    run = Run("wrong", tmp_path)
    report = run.read()
    assert [each["sizes"]["batch"] for each in report["comparisons"]] == [1, 2, 4]
    assert report["fastest"] is None and "No artifact runs here within tolerance" in run.out
    assert report["candidates"]["accumulator_aoti"]["accuracy"]["largest_error"] > 0.1
    assert "accumulator_aoti is out of tolerance: case '" in run.out


@pytest.mark.parametrize(
    ("argument", "status", "message"),
    [
        ("--size=batch=5", 1, "'batch' must be from 1 to 4, got 5"),
        ("--size=tokens=2", 1, "the model has no dim 'tokens' that varies; it has batch"),
        ("--size=batch=1,batch=2", 2, "give each dim once"),
        ("--method=encode", 1, "the model has no 'encode'"),
        ("--rounds=0", 2, "invalid positive_number"),
    ],
)
def test_bad_arguments(tmp_path, argument, status, message):
    run = Run("wrong", tmp_path, argument, status=status)
    assert message in run.err and "Traceback" not in run.err and not run.folder.exists()


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("misspelt", "a tolerance names the output 'outptu', but the outputs are output"),
        (
            "unwritten",
            "does not exist yet\nTo write the references: bazel run //tests/unit/report:unw",
        ),
    ],
)
def test_what_would_give_a_wrong_verdict_is_refused(tmp_path, target, message):
    assert message in Run(target, tmp_path, status=1).err


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    (folder / "matplotlibrc").write_text("text.usetex: True")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MATPLOTLIBRC", str(folder))
        return Run("wide", folder, "--size=batch=5", "--size=batch=8192", status=1)


def test_a_size_that_eager_cannot_run_costs_only_itself(wide):
    assert "eager PyTorch cannot run forward(batch=5): MemoryError: not five" in wide.err
    assert [each["name"] for each in wide.read()["comparisons"]] == ["forward(batch=8192)"]
    assert "MemoryError: not five" in wide.read()["not_measured"]["forward(batch=5)"]
    assert "This leaves out forward(batch=5)" in (wide.folder / "report.html").read_text()


def test_peak_memory_has_none_of_the_reports_copies(wide):
    output_bytes = 8192 * 4096 * 4
    for name, each in wide.read()["comparisons"][0]["measured"].items():
        assert 1 <= each["peak_memory_bytes"] / output_bytes < 1.9, name


def test_the_users_plot_settings_do_not_apply(wide):
    assert ">wide_package</text>" in (wide.folder / "report.html").read_text()


def candidates_of(process, count):
    """Waits until so many have started."""
    while process.poll() is None:
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        found = [int(x) for x in children if b"spawn_main" in command_of(x)]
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
    os.kill(max(candidates_of(process, 2)), signal.SIGSEGV)
    out, _ = process.communicate()
    assert not process.returncode
    assert "accumulator_aoti did not run: its process ended with signal 11" in out


def test_an_interruption_keeps_what_is_done_and_leaves_no_process(tmp_path):
    process = start("wrong", tmp_path, "--size=batch=1", "--size=batch=2", "--rounds=4")
    assert process.stdout.readline() == "forward(batch=1)\n"
    candidates = candidates_of(process, 2)
    process.send_signal(signal.SIGINT)
    process.communicate()
    assert process.returncode == 130 and not any(map(command_of, candidates))
    report = json.loads((tmp_path / "wrong_results/report.json").read_text())
    assert len(report["comparisons"]) == 1 and list(report["not_measured"]) == ["forward(batch=2)"]


def test_a_closed_pipe_keeps_what_is_done(tmp_path):
    with start("wrong", tmp_path, "--size=batch=1", *BRIEFLY) as process:
        process.stdout.close()
        assert "Broken pipe" in process.stderr.read()
    report = json.loads((tmp_path / "wrong_results/report.json").read_text())
    assert len(report["comparisons"]) == 1 and not report["not_measured"]
    assert (tmp_path / "wrong_results/report.html").exists()
