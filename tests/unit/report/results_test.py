"""The report's statistics, verdicts and tables, on made-up measurements."""

import pytest
import torch

from torch_artifacts.testing.cases import Expected
from torch_artifacts.testing.compare import distance
from torch_report import backends, noise, spans, tables
from torch_report.results import (
    Accuracy,
    CandidateResult,
    Comparison,
    Description,
    Latency,
    Measurement,
    Report,
)
from torch_report.spans import Span


def report_of(speeds, *, int8=(), wrong=()):
    """Returns a report from each candidate's speed at two sizes, or None where it did not run."""
    speeds = {"eager": [1, 1]} | speeds
    entries = {
        name: CandidateResult(
            name not in ("eager", "peer"),
            Description("any", "float32", "int8" if name in int8 else None),
            Accuracy(1, failures=("differs",) * (name in wrong)),
        )
        for name in speeds
    }
    comparisons = [Comparison(str(size), "forward", {}, "call") for size in range(2)]
    for name, figures in speeds.items():
        for comparison, speed in zip(comparisons, figures, strict=True):
            if speed:
                comparison.measured[name] = Measurement(Latency.of([1]), speed, 1, 1, 1, None)
    return Report("model", "command", {}, 1, 1, entries, comparisons)


def test_the_fastest_is_a_correct_artifact_that_ran_everywhere():
    speeds = {
        "even": [3, 3],
        "uneven": [8, 1],
        "pinned": [9, None],
        "peer": [9, 9],
        "bad": [20, 20],
    }
    report = report_of(speeds | {"bytes": [2, 8]}, int8=["bytes"], wrong=["bad"])
    assert [each["fastest"] for each in report.to_json()["comparisons"]] == ["pinned", "bytes"]
    assert tables.verdict(report) == [
        "Fastest within tolerance: bytes (int8), at 4.00 times eager PyTorch's speed.",
        "Fastest in the model's precision: even (float32), at 3.00 times eager PyTorch's speed.",
    ]


def test_no_artifact_covers_all_sizes():
    (line,) = tables.verdict(report_of({"small": [2, None], "large": [None, 2]}))
    assert line.startswith("No one artifact runs every call")


def test_an_output_that_cannot_be_compared_shows_no_error_figures():
    wanted = Expected.of("y", torch.tensor([3, torch.nan, torch.inf]))
    assert distance(torch.tensor([4, torch.nan, torch.inf]), wanted) == (1, 1)
    for got in [[torch.nan] * 3, [3, 0, torch.inf], [3, torch.nan, -torch.inf], [3]]:
        assert distance(torch.tensor(got), wanted) is None
    report = report_of({"bad": [2, 2]}, wrong=["bad"])
    report.candidates["bad"].accuracy += Accuracy(1, None, None) + Accuracy(1)
    assert tables.properties(report).rows[1][-3:] == ["-", "-", "NO"]


def test_noise_is_rounds_that_disagree_or_threads_that_wait():
    def reason(medians, waiting=0):
        return noise.why_unreliable([noise.Turn([x, x, 9], waiting) for x in medians], 0.25)

    assert reason([1, 1.1, 1, 1.05, 40]) is None
    assert "rounds took from" in reason([1, 1, 2, 2, 3])
    assert "waited for a CPU for 50%" in reason([1] * 5, waiting=0.5)


def test_nothing_is_recommended_if_any_timing_is_withheld():
    report = report_of({"steady": [2, 2], "noisy": [9, None]})
    report.comparisons[1].withheld["noisy"] = "its rounds disagree"
    assert [each["fastest"] for each in report.to_json()["comparisons"]] == ["noisy", None]
    assert tables.verdict(report)[0].startswith("No artifact is recommended")


def test_percentiles():
    assert Latency.of(range(101)) == Latency(101, 50, 95, 99, 50)


def test_an_operator_is_charged_only_its_own_time():
    recorded = [
        Span("matmul", 1000, 5000),
        Span("linear", 0, 6000),
        Span("matmul", 6000, 7000),
        Span("too short to time", 7000, 7000),
        Span("kernel", 2000, 9000, "cuda"),
    ]
    times = {x.name: (x.device, x.uses, x.seconds) for x in spans.by_operator(recorded, calls=2)}
    assert times == {
        "kernel": ("cuda", 0.5, pytest.approx(3.5e-6)),
        "matmul": ("cpu", 1, pytest.approx(2.5e-6)),
        "linear": ("cpu", 0.5, pytest.approx(1e-6)),
        "too short to time": ("cpu", 0.5, 0),
    }


def test_a_backend_needs_no_module_and_a_module_needs_no_profiler():
    assert backends.find_hook("from.elsewhere", "graph_share") is None
    assert backends.find_hook("aoti", "profile") is None


@pytest.mark.parametrize(
    ("backend", "details"),
    [
        ("aoti_cuda", {"operators": {"forward": {"compiled": 3, "dispatched": 1}}}),
        (
            "tensorrt",
            {"methods": {"forward": {"engines": [{"operators": {"mm": 3}}], "torch": {"erf": 1}}}},
        ),
    ],
)
def test_graph_share_of_the_gpu_backends(backend, details):
    assert backends.find_hook(backend, "graph_share")(details) == 0.75
