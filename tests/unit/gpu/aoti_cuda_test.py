"""Tests AOTInductor for CUDA without a GPU, by running the same steps for the CPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from scratch_artifacts import Built, compiler, run_cases
from scratch_models import captured, compile_request, with_forward, with_large_weight
from torch._inductor.codecache import CudaKernelParamCache

from torch_artifacts import InputError, gpu
from torch_artifacts.testing.cases import Call, Case, CaseFile, Expected
from torch_exporter.backends.aoti_cuda import compiling
from torch_exporter.errors import ExportError

DRIVER = str(Path("tests/unit/gpu/libcuda.so.1").absolute())
OUTPUTS = ["model.pt2", "model.state.safetensors"]


def python(folder, *arguments):
    """Runs Python in an environment like an action's, with the simulated GPU driver."""
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    env = {"LD_PRELOAD": DRIVER, "PATH": "/nonexistent", "PYTHONPATH": path, "HOME": folder}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, env=env, stderr=subprocess.PIPE, text=True)


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    CudaKernelParamCache.cache["triton_poi_fused_0"] = {}  # Inductor fills it only on a GPU.
    options = {"aot_inductor.compile_wrapper_opt_level": "O0"}  # This compiles faster.
    return Built(
        tmp_path_factory.mktemp("decoder"),
        "\n" + Path("models/decoder.py").read_text(),
        "aoti_cuda",
        OUTPUTS,
        request={"cpu": "x86-64-v3", "compiler": compiler(), "options": options},
        factory="Decoder",
        dims={"prompt": (1, 4, 16)},
        methods=["prefill", "decode"],
        inputs={"prefill": "prefill_inputs", "decode": "decode_inputs"},
        cases="get_cases",
        seed=0,
    )


@pytest.mark.slow
def test_both_runtimes_share_state_between_methods(decoder):
    assert not decoder.failures()
    assert not decoder.failures_from_cc("aoti_cuda")


@pytest.mark.slow
def test_a_bad_index_is_an_input_error_that_leaves_the_state_as_it_was(decoder):
    artifact, eager = decoder.artifact.new_instance(), decoder.model.with_submodules({})
    for model in (artifact, eager):
        model.prefill(torch.tensor([3, 1, 4]))
    with pytest.raises(InputError, match="decode: an index is out of range"):
        artifact.decode(torch.tensor(50))
    torch.testing.assert_close(artifact.decode(torch.tensor(5)), eager.decode(torch.tensor(5)))
    assert "has_bad_index = " in decoder.manifest.stock_loader["decode"]


@pytest.mark.slow
def test_a_bad_index_is_an_input_error_in_cc(decoder):
    call = Call("decode", {"token": torch.tensor(50)}, [Expected.of("output", torch.zeros(50))])
    CaseFile([Case("bad", [call])]).write(decoder.folder / "bad")
    files = decoder.path.with_suffix(".manifest.json"), decoder.folder / "bad", decoder.folder
    assert "InputError: decode: an index is out of range" in run_cases("aoti_cuda", *files)


@pytest.mark.slow
def test_kernels_of_an_earlier_method_are_forgotten(decoder):
    assert not CudaKernelParamCache.cache


def build_in_precision(folder, result, precision):
    request = {"cpu": "x86-64-v3", "compiler": compiler(), "settings": {"precision": precision}}
    return Built(folder, with_large_weight(result), "aoti_cuda", OUTPUTS, request=request)


def test_inductor_gets_a_graph_in_the_requested_precision(tmp_path, monkeypatch):
    """Skips the C++ compiler. tests/unit/aoti compiles such graphs."""
    graphs = []
    monkeypatch.setattr(torch._inductor, "aot_compile", lambda x, *_, **__: graphs.append(x) or [])
    monkeypatch.setattr(torch._inductor.package, "package_aoti", lambda x, _: Path(x).touch())
    built, x = build_in_precision(tmp_path, "x @ self.w", "bfloat16"), torch.randn(4, 4)
    (graph,) = graphs
    assert built.manifest.precision == "bfloat16"
    assert [each.dtype for each in graph.parameters()] == [torch.bfloat16]
    torch.testing.assert_close(graph(x), built.model.module(x), rtol=0.02, atol=0)


@pytest.mark.parametrize(
    ("result", "message"), [("x @ self.w.t()", "too large"), ("x + self.w", "would change nothing")]
)
def test_a_precision_that_does_not_suit_the_model_is_refused(tmp_path, result, message):
    with pytest.raises(ExportError, match=message):
        build_in_precision(tmp_path, result, "float16")


def test_inductor_builds_its_cuda_wrapper_with_the_sdk_alone(tmp_path):
    program = """if True:
        import os, pathlib, sys
        from torch._inductor import config, cpp_builder
        from torch_exporter.backends.aoti_cuda import compiling
        os.environ |= compiling.toolkit_environment(sys.argv[1], pathlib.Path.cwd())
        config.cpp.cxx, config.cpp.vec_isa_ok = (sys.argv[1],), False
        options = cpp_builder.CppTorchDeviceOptions(device_type="cuda", aot_mode=True)
        source = os.path.abspath("wrapper.cpp")
        cpp_builder.CppBuilder("wrapper", source, options, os.getcwd()).build()
    """
    (tmp_path / "wrapper.cpp").write_text(
        "#include <torch/csrc/inductor/aoti_include/cuda.h>\nint start() { return cuInit(0); }"
    )
    result = python(tmp_path, "-c", program, compiler())
    assert not result.returncode, result.stderr
    assert b"libcuda.so.1" in (tmp_path / "wrapper.so").read_bytes()


def test_a_moved_graph_accepts_other_strides():
    class Model(torch.nn.Module):
        def forward(self, x):
            return x.reshape(-1).half(), x.contiguous().view(6)

    program = compiling.move_to_device(torch.export.export(Model(), (torch.ones(2, 3),)), "cpu")
    x = torch.randn(3, 2).T
    torch.testing.assert_close(program.module(check_guards=False)(x), Model()(x))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--cuda-archs 86", "needs a GPU to build. Pass --on-gpu"),
        ("--cuda-archs --on-gpu", "needs --weights and --cpu"),  # So the local GPU was accepted.
    ],
)
def test_the_command_sees_the_gpu_only_on_request(tmp_path, arguments, message):
    captured(tmp_path, with_forward("return -x")).write(*(tmp_path / name for name in "gws"))
    command = "-m torch_exporter compile --backend torch_exporter.backends.aoti_cuda --code c"
    command += f" --graph g --weights w --signature s {arguments}"
    result = python(tmp_path, *command.split())
    assert result.returncode and message in result.stderr


@pytest.mark.parametrize("archs", [[90], [86, 89]])
def test_the_local_gpu_must_be_the_one_in_cuda_archs(tmp_path, monkeypatch, archs):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(gpu, "architectures", lambda: [86])
    model = captured(tmp_path, with_forward("return -x"))
    message = f"whose architecture is 86, but `cuda_archs` is {archs}. Set `cuda_archs = [86]`"
    with pytest.raises(ExportError, match=re.escape(message)):
        compiling.compile(compile_request(tmp_path, model, cuda_archs=archs))
