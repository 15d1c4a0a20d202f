"""Runs `.debug` targets on artifacts with known faults, and checks what they report."""

import os
import runpy
import subprocess
from pathlib import Path

import pytest


def debug(name, folder, *arguments):
    env = os.environ | {"BUILD_WORKING_DIRECTORY": str(folder)}
    command = [f"tests/unit/debugging/{name}.debug.sh", *arguments]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, ""), result.stdout + result.stderr
    print(result.stdout)
    return result.stdout


def source_listing(line):
    source = Path("tests/unit/debugging/faulty.py").read_text()
    number = source[: source.index(line)].count("\n") + 1
    return f"  tests/unit/debugging/faulty.py:{number}\n    {line}\n"


@pytest.mark.slow
def test_a_fault_that_reaches_the_output_through_state(tmp_path):
    output = debug("accumulator_aoti", tmp_path)
    assert "case 'computed/sequence', call 2" in output and "In call 1 (forward)" in output
    assert "at:\naten.relu.default, in submodule 'block'\n" in output
    assert source_listing("return x.relu()") in output
    assert "Wrote the operator to" in output and "`:test` fails too" in output
    assert "inject_relu_bug" in (tmp_path / "accumulator_aoti_repro/BUILD.bazel").read_text()


def test_a_ranking_that_int8_loses_gives_a_repro_that_stands_alone(tmp_path):
    (tmp_path / "ranker_et_repro").mkdir()
    output = debug("ranker_et", tmp_path)
    assert (
        "their order is lost" in output
        and "at:\naten.linear.default, in submodule 'head'" in output
    )
    assert source_listing("scores = self.head(x / x[:, :1])") in output
    assert "`:test` fails too" in output and not any((tmp_path / "ranker_et_repro").iterdir())

    source = tmp_path / "ranker_et_repro_2/repro.py"
    assert source.read_text().count("torch.ops.aten.") == 1
    repro = runpy.run_path(str(source))
    (scores,) = repro["Model"]()(*repro["saved_inputs"]())
    assert scores.shape[1] == 8 and (scores > 1).all() and (scores < 1.01).all()


def test_changed_weights_are_not_blamed_on_the_compiler(tmp_path):
    output = debug("retrained_tvm", tmp_path)
    assert "do not fit even eager PyTorch" in output and "agrees with eager PyTorch" in output
    assert not any(tmp_path.iterdir())


def test_tolerances_and_a_case_can_be_chosen(tmp_path):
    case = "computed/forward/max_batch"
    output = debug(
        "retrained_tvm", tmp_path, "--rtol=0", "--atol=0", f"--case={case}", "--output=r"
    )
    assert f"of case '{case}'" in output and "at:\naten.linear.default, in submodule '0'" in output
    assert "atol = 0.0" in (tmp_path / "r/BUILD.bazel").read_text()
