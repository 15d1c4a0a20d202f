"""What AOTInductor for CUDA does besides Triton's kernels: the same steps, aimed at the CPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from scratch_artifacts import Built, compiler
from scratch_models import captured, with_forward

from torch_exporter.backends.aoti_cuda import compiling

DRIVER = str(Path("tests/gpu/libcuda.so.1").absolute())


def test_both_runtimes_share_state_between_methods(tmp_path):
    built = Built(
        tmp_path,
        "\n" + Path("models/decoder.py").read_text(),
        "aoti_cuda",
        ["model.pt2", "model.state.safetensors"],
        request={"cpu": "x86-64-v3", "compiler": compiler()},
        factory="Decoder",
        dims={"prompt": (1, 4, 16)},
        methods=["prefill", "decode"],
        inputs={"prefill": "prefill_inputs", "decode": "decode_inputs"},
        cases="get_cases",
        seed=0,
    )
    assert not built.failures()
    assert not built.failures_from_cc("aoti_cuda")


def test_the_sdk_serves_as_a_cuda_toolkit(tmp_path):
    home = Path(compiling.toolkit(compiler(), tmp_path)["CUDA_HOME"])
    source = "#include <cuda.h>\n#include <cuda_runtime.h>\nint main() { return cudaFree(0); }"
    flags = [f"-I{home}/include", f"-L{home}/lib64", "-lcudart", "-o", tmp_path / "program"]
    subprocess.run([compiler(), "-xc++", "-", *flags], input=source.encode(), check=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--cuda-archs 86", "needs a GPU to build. Pass --on-gpu"),
        ("--cuda-archs 90 --on-gpu", "whose architecture is 86, but `cuda_archs` is [90]"),
        ("--cuda-archs 86 89 --on-gpu", "Set `cuda_archs = [86]`"),
    ],
)
def test_the_gpu_must_be_the_one_that_was_asked_for(tmp_path, arguments, message):
    captured(tmp_path, with_forward("return -x")).write(*(tmp_path / name for name in "gws"))
    command = "-m torch_exporter compile --backend torch_exporter.backends.aoti_cuda --code c"
    command += f" --graph g --weights w --signature s {arguments}"
    env = {"LD_PRELOAD": DRIVER, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    result = subprocess.run(
        [sys.executable, *command.split()], cwd=tmp_path, env=env, stderr=subprocess.PIPE, text=True
    )
    assert result.returncode and message in result.stderr
