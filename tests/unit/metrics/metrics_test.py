"""Follows a user whose int8 artifact passes the cosine check, but fails the model's metric."""

import os
import re
import subprocess


def run(target, folder):
    env = os.environ | {"BUILD_WORKING_DIRECTORY": str(folder), "XML_OUTPUT_FILE": f"{folder}/xml"}
    command = [f"tests/unit/metrics/{target}.sh"]
    return subprocess.run(command, env=env, capture_output=True, text=True)


def test_the_artifacts_test_enforces_the_metric(tmp_path):
    result = run("coarse_test", tmp_path)
    assert result.returncode == 1 and "1 failed" in result.stdout
    assert re.search(r"top1_agreement is 0\.\d+, against 1 in eager PyTorch", result.stdout)


def test_debug_ranks_the_layer_at_fault_first(tmp_path):
    result = run("coarse.debug", tmp_path)
    assert result.returncode == 0, result.stderr
    (worst, first), (least, second), *_ = re.findall(r" ([\d.]+)%  (.*)", result.stdout)
    assert (first, second) == ("head", "body.0") and float(worst) > 3 * float(least)
    assert 'keep_float = ["head"]' in result.stdout
