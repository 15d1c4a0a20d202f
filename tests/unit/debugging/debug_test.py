import os
import runpy
import subprocess
from pathlib import Path


def debug(name, folder, *arguments):
    env = os.environ | {"BUILD_WORKING_DIRECTORY": str(folder)}
    command = [f"tests/unit/debugging/{name}.debug.sh", *arguments]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, ""), result.stdout + result.stderr
    print(result.stdout)
    return result.stdout


def shown(line):
    source = Path("tests/unit/debugging/faulty.py").read_text()
    number = source[: source.index(line)].count("\n") + 1
    return f"  tests/unit/debugging/faulty.py:{number}\n    {line}\n"


def test_a_fault_that_reaches_the_output_through_state(tmp_path):
    said = debug("accumulator_aoti", tmp_path)
    assert "case 'computed/sequence', call 2" in said and "In call 1 (forward)" in said
    assert "at:\naten.relu.default, in submodule 'block'\n" in said
    assert shown("return x.relu()") in said
    assert "Wrote the operator to" in said and "`:test` fails too" in said
    assert "inject_relu_bug" in (tmp_path / "accumulator_aoti_repro/BUILD.bazel").read_text()


def test_a_ranking_that_int8_loses_gives_a_repro_that_stands_alone(tmp_path):
    (tmp_path / "ranker_et_repro").mkdir()
    said = debug("ranker_et", tmp_path)
    assert "their order is lost" in said and "at:\naten.linear.default, in submodule 'head'" in said
    assert shown("scores = self.head(x / x[:, :1])") in said
    assert "`:test` fails too" in said and not any((tmp_path / "ranker_et_repro").iterdir())

    source = tmp_path / "ranker_et_repro_2/repro.py"
    assert source.read_text().count("torch.ops.aten.") == 1
    repro = runpy.run_path(str(source))
    (scores,) = repro["Model"]()(*repro["saved_inputs"]())
    assert scores.shape[1] == 8 and (scores > 1).all() and (scores < 1.01).all()


def test_a_model_that_moved_is_no_fault_of_the_compiler(tmp_path):
    said = debug("retrained_tvm", tmp_path)
    assert "do not fit even eager PyTorch" in said and "agrees with eager PyTorch" in said
    assert not any(tmp_path.iterdir())


def test_tolerances_and_a_case_can_be_chosen(tmp_path):
    case = "computed/forward/max_batch"
    said = debug("retrained_tvm", tmp_path, "--rtol=0", "--atol=0", f"--case={case}", "--output=r")
    assert f"of case '{case}'" in said and "at:\naten.linear.default, in submodule '0'" in said
    assert "atol = 0.0" in (tmp_path / "r/BUILD.bazel").read_text()
