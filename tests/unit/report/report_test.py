"""What a report measures and writes. No test here depends on how long anything takes."""

import html.parser
from pathlib import Path

import pytest
from report_runs import Run

PINNED = "pinned<b>$x$"
RUNNING = ["eager", "linear_aoti", "linear_et", "linear_package", "linear_tvm"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return Run("every_backend", tmp_path_factory.mktemp("all"), "--profile", "--threads=1")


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
    assert "timing" not in run.err and "\r" not in run.err  # A pipe gets no progress bar.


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


def test_noisy_timings_are_withheld_but_the_metric_is_still_shown(tmp_path):
    run = Run("with_metric", tmp_path, "--max-noise=1e-12")
    report = run.read()
    (comparison,) = report["comparisons"]
    assert (
        not comparison["measured"] and comparison["withheld"].keys() == report["candidates"].keys()
    )
    assert report["fastest"] is None and "No artifact is recommended" in run.out
    assert "timings are withheld" in (run.folder / "report.html").read_text()

    eager, coarse, kept = report["candidates"].values()
    assert report["metric"] == "top1_agreement" and "top1_agreement" in run.out
    assert eager["score"] == 1 >= kept["score"] > 0.95 > coarse["score"]
    assert "`max_drop` is 0.05" in coarse["accuracy"]["failures"][0]
    assert not kept["accuracy"]["failures"]
