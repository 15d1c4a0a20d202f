"""Tunes modules and replays their logs. No test depends on which schedule is fastest."""

import json
import random

import pytest
from scratch_modules import COMPILER, build_variant

from torch_exporter.backends.tvm import tuning as command
from torch_exporter.backends.tvm.compiling import cpu_target_named
from torch_exporter.backends.tvm.methods import translate_methods
from torch_exporter.capture import graph_json
from torch_exporter.capture.files import read_signature
from torch_exporter.errors import ExportError
from torch_exporter.references import samples
from torch_kernels.errors import KernelError
from torch_kernels.ir.schedules import Options, Scheduler
from torch_kernels.tuning import benchmark, search, tuner
from torch_kernels.tuning.log import Entry, TuningLog

CPU = "x86-64-v3"
NETWORK = """
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.linear = nn.Conv2d(5, 19, 3, padding=1), nn.Linear(7, 30)
        def forward(self, x):
            hidden = self.linear(self.conv(x).relu())
            attended = nn.functional.scaled_dot_product_attention(hidden, hidden, hidden)
            return attended[..., :3] @ x[0, 0, :3, :1]
    def get_inputs(batch): return torch.randn(batch, 5, 9, 7)
"""
LINEAR = """
    def Model(): return nn.Linear(8, 24)
    def get_inputs(batch): return torch.randn(batch, 8)
"""
LINEAR_TASK = "aten.linear.default(float32[2, 8], weight float32[24, 8], weight float32[24])"
# This is a log as the first release wrote it.
VERSION_1 = {
    "format_version": 1,
    "cpu": CPU,
    "options": {"winograd": 2},
    "tasks": {
        LINEAR_TASK: {
            "trials": 12,
            "schedule": {"vectors": 1, "fewer_rows": 2, "unroll": 8, "block_kb": 16, "prefetch": 0},
            "speedup": 1.1,
        }
    },
}


def module(folder, source=LINEAR, log=None, batch=(2, 2, 2), **request):
    if log:
        settings = request.get("settings", {}) | {"tune_command": "RENEW"}
        request |= {"extra_inputs": {"tuning_log": log}, "settings": settings}
    return build_variant(folder, source, dims={"batch": batch}, request=request)


def tasks_of(built, options):
    graph = graph_json.loads((built.folder / "graph").read_text())
    scheduler = Scheduler(cpu_target_named(CPU), options, {})
    translate_methods(graph, read_signature(built.folder / "signature"), scheduler, {})
    return scheduler.tasks


def tune(built, log, trials, **settings):
    signature = read_signature(built.folder / "signature")
    samples.examples(built.model, signature, signature).write(built.folder / "examples")
    files = [f"--{x}={built.folder / x}" for x in ("graph", "signature", "weights", "examples")]
    target = [f"--cpu={CPU}", f"--compiler={COMPILER}", f"--settings={json.dumps(settings)}"]
    command.main([*files, *target, f"--log={log}", f"--trials={trials}"])
    return TuningLog.read(log)


@pytest.fixture
def log(tmp_path):
    path = tmp_path / "log.json"
    path.write_text(json.dumps(VERSION_1))
    return path


@pytest.fixture
def no_comparison(monkeypatch):
    """Leaves out the command's last step, which builds the whole model twice to time it."""
    monkeypatch.setattr(command, "_whole_model", lambda *_: lambda: None)


def test_any_schedule_gives_the_right_result(tmp_path):
    options, choose = Options(winograd=4), random.Random(0).choice
    tasks = tasks_of(module(tmp_path / "plain", NETWORK), options)
    assert len(tasks) == 4
    # There are enough rounds to take each knob through all of its values.
    for turn in range(max(len(x) for task in tasks.values() for x in task.choices.values())):
        log = TuningLog(CPU, options)
        for name, task in tasks.items():
            schedule = {
                knob: values[turn] if turn < len(values) else choose(values)
                for knob, values in task.choices.items()
            }
            log.tasks[name] = Entry(1, schedule)
        log.write(tmp_path / "log.json")
        built = module(
            tmp_path / str(turn), NETWORK, tmp_path / "log.json", options={"winograd": 4}
        )
        assert not built.failures()


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"quantize": "int8"}, {"precision": "float16"}])
def test_tuning_with_int8_or_half_weights(tmp_path, monkeypatch, no_comparison, settings):
    source = """
        def Model():
            layers = nn.Conv2d(32, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 8, 1)
            return nn.Sequential(*layers, nn.Flatten(), nn.Linear(512, 40))
        def get_inputs(batch): return torch.randn(batch, 32, 8, 8)
    """

    def clock(calls, **_):
        return {name: 2 if name == "default" else 1 for name in calls}

    monkeypatch.setattr(tuner, "median_seconds", clock)
    monkeypatch.setattr(search, "BATCH", 2)
    log = tmp_path / "log.json"
    result = tune(module(tmp_path / "plain", source), log, 6, **settings)
    assert len(result.schedules()) == 3
    assert not module(tmp_path / "tuned", source, log, settings=settings).failures()
    with pytest.raises(ExportError, match="made with the options"):
        module(tmp_path / "float32", source, log)


def test_a_version_1_log_is_replayed_the_same_way_each_time(tmp_path, log):
    plain, first, second = (
        module(tmp_path / x, log=y) for x, y in [("a", None), ("b", log), ("c", log)]
    )
    assert first.artifact.manifest.details["schedules"] == {"default": 0, "tuned": 1}
    assert plain.path.read_bytes() != first.path.read_bytes() == second.path.read_bytes()
    assert not first.failures()


def test_a_log_as_an_editor_saves_it(tmp_path, log):
    log.write_text(json.dumps(VERSION_1, indent=1), encoding="utf-8-sig", newline="\r\n")
    assert TuningLog.read(log).tasks[LINEAR_TASK].trials == 12


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"batch": (3, 3, 3)}, r"other shapes.*it lacks .*\[3, 8\].*the model lacks .*\[2, 8\]"),
        ({"cpu": "x86-64-v2"}, "made for the CPU x86-64-v3, and the target is x86-64-v2"),
        ({"options": {"winograd": 0}}, "made with the options"),
    ],
)
def test_a_stale_log_fails_with_the_command(tmp_path, log, fields, reason):
    with pytest.raises(
        ExportError, match=f"(?s)log.json is stale: .*{reason}.*Renew it with: RENEW"
    ):
        module(tmp_path / "model", log=log, **fields)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"vectors": 1', '"vectors": 99', "is not a schedule for aten.linear"),
        ('"vectors": 1', '"vectors": 1.0', "is damaged"),
        ('"format_version": 1', '"format_version": 2', "has format version 2"),
        ('"format_version": 1', '"format_version": "1"', "has format version '1'"),
        ('"tasks"', '<<<<<<< HEAD\n"tasks"', "is damaged"),
        ('"trials": 12', '"trials": "12"', "is damaged"),
    ],
)
def test_an_altered_log_is_refused(tmp_path, log, old, new, message):
    log.write_text(log.read_text().replace(old, new))
    with pytest.raises(ExportError, match=message):
        module(tmp_path / "model", log=log)


def test_dynamic_dims_are_tuned_at_their_typical_sizes(tmp_path, monkeypatch, no_comparison):
    def clock(calls, **_):
        return {name: 2 if name == "default" else 1 for name in calls}

    monkeypatch.setattr(tuner, "median_seconds", clock)
    monkeypatch.setattr(search, "BATCH", 2)
    log, batch = tmp_path / "log.json", (1, 3, 40)
    result = tune(module(tmp_path / "plain", NETWORK, batch=batch), log, 8)
    assert result.schedules() and all("float32[3, " in name for name in result.tasks)
    tuned = module(tmp_path / "tuned", NETWORK, log, batch)
    assert tuned.manifest.details["schedules"]["tuned"] == len(result.schedules())
    assert not tuned.failures()


def test_a_log_applies_to_its_own_cpu_level_only(tmp_path, log):
    built = module(tmp_path / "model", log=log, cpu="x86-64-v2", other_cpus=[CPU])
    assert built.manifest.details["schedules"] == {"default": 1, "tuned": 0}


def test_tuning_keeps_to_the_level_of_the_log_unless_told(tmp_path, log):
    levels, lower = ["x86-64-v2", CPU], tmp_path / "lower.json"
    assert command._level_to_tune(levels, None, lower) == CPU
    lower.write_text(log.read_text().replace(CPU, "x86-64-v2"))
    assert command._level_to_tune(levels, None, lower) == "x86-64-v2"
    assert command._level_to_tune(levels, CPU, lower) == CPU
    with pytest.raises(ExportError, match="but the module has x86-64-v2, x86-64-v3"):
        command._level_to_tune(levels, "x86-64-v4", lower)


def test_tuning_resumes_after_an_interruption(tmp_path, monkeypatch, capsys):
    built, log = module(tmp_path / "plain", NETWORK), tmp_path / "new/log.json"
    write = TuningLog.write
    # The cost model starts to predict after two batches.
    monkeypatch.setattr(search, "BATCH", 2)

    def write_and_interrupt(self, path):
        write(self, path)
        if tuner.trials_in(self) == 3:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(TuningLog, "write", write_and_interrupt)
        tune(built, log, 10)
    assert tuner.trials_in(TuningLog.read(log)) == 3

    result = tune(built, log, 10)
    assert tuner.trials_in(result) == 10
    assert all(x.speedup >= tuner.LEAST_SPEEDUP for x in result.tasks.values() if x.schedule)
    printed = capsys.readouterr()
    assert "Before: " in printed.out and "After: " in printed.out and "\r" not in printed.err
    assert not module(tmp_path / "tuned", NETWORK, log).failures()


@pytest.mark.parametrize(("speedup", "is_kept"), [(0.5, False), (1.01, False), (1.5, True)])
def test_only_a_faster_schedule_is_kept(tmp_path, monkeypatch, no_comparison, speedup, is_kept):
    def clock(calls, **_):
        return {name: 1 if name == "default" else 1 / speedup for name in calls}

    monkeypatch.setattr(tuner, "median_seconds", clock)
    result = tune(module(tmp_path / "model"), tmp_path / "log.json", 3)
    assert bool(result.schedules()) == is_kept


def test_tuning_renews_a_stale_log_and_leaves_a_damaged_one(tmp_path, log, no_comparison):
    built = module(tmp_path / "model", batch=(3, 3, 3))
    assert list(tune(built, log, 1).tasks) == [LINEAR_TASK.replace("[2, 8]", "[3, 8]")]
    log.write_text("notes")
    with pytest.raises(SystemExit, match="is damaged"):
        tune(built, log, 1)
    assert log.read_text() == "notes"


def test_a_schedule_that_changes_the_result_stops_tuning(tmp_path):
    (task,) = tasks_of(module(tmp_path / "model"), Options()).values()
    target = cpu_target_named(CPU)
    run = benchmark.Benchmark(target, Options(), COMPILER, tmp_path, 0).build(task, task.default)
    with pytest.raises(KernelError, match="changes the result"):
        benchmark.require_same_result(task, {}, lambda: run().numpy() * 1.001, run)


@pytest.mark.slow
def test_earlier_runs_do_not_use_up_a_small_space(tmp_path, no_comparison):
    built = module(tmp_path / "model", LINEAR.replace("Linear(8, 24)", "Linear(8, 2)"))
    first = tuner.trials_in(tune(built, tmp_path / "log.json", 50))
    assert 0 < first <= 6 and tuner.trials_in(tune(built, tmp_path / "log.json", 50)) > first


def test_a_log_of_the_first_release_applies_to_the_operators_as_written(tmp_path):
    source = """
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.q, self.k = nn.Linear(8, 24), nn.Linear(8, 24)
                self.register_buffer("calls", torch.tensor(0))
            def forward(self, x): self.calls += 1; return self.q(x), self.k(x)
        def get_inputs(batch): return torch.randn(batch, 8)
    """
    (log := tmp_path / "log.json").write_text(json.dumps(VERSION_1))
    built = module(tmp_path / "old", source, log)
    assert built.manifest.details["schedules"]["tuned"] == 1 and not built.failures()
    assert ["[48, 8]" in name for name in tune(built, log, 1).tasks] == [True]
    assert not module(tmp_path / "new", source, log).failures()
