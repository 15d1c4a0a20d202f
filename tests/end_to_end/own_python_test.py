"""The rules in a workspace that has its own Python toolchain, and its own packages."""

import json
import re
import tempfile
from pathlib import Path

import pytest
from workspaces import CHECKOUT, Workspace, copy_of, install_python

CPU_BACKENDS = ["aoti", "executorch", "package", "tvm"]
LOCKS = CHECKOUT / "tools/locks"
SDK_CC = "@rules_torch_export//rules/toolchains:sdk_cc"  # A py_binary needs a C++ toolchain.
TOOLCHAIN = """
load("@rules_python//python:py_runtime.bzl", "py_runtime")
load("@rules_python//python:py_runtime_pair.bzl", "py_runtime_pair")

py_runtime(name = "runtime", interpreter_path = "{}", python_version = "PY3")
py_runtime_pair(name = "pair", py3_runtime = ":runtime")
toolchain(name = "python", toolchain = ":pair",
          toolchain_type = "@rules_python//python:toolchain_type")
"""


class OwnPython(Workspace):
    def __init__(self, scratch):
        super().__init__(copy_of("own_python", scratch / "workspace"), scratch / "out")
        self.scratch = scratch
        self.append(".bazelrc", f"common --extra_toolchains={SDK_CC}\n")

    def append(self, name, text):
        with (self.root / name).open("a") as file:
            file.write(text)

    def install_python(self, version, folder=None):
        return install_python(version, self.scratch / (folder or f"python{version}") / "root")

    def use_python(self, version, folder=None):
        """Makes that Python the workspace's default. In `folder`, nothing tells its version."""
        (self.root / "python").mkdir()
        interpreter = self.install_python(version, folder)
        (self.root / "python/BUILD.bazel").write_text(TOOLCHAIN.format(interpreter))
        self.append(".bazelrc", "common --extra_toolchains=//python\n")
        if not folder and self.has_current_rules_python():
            flag = "@rules_python//python/config_settings:python_version"
            self.append(".bazelrc", f"common --{flag}={version}\n")

    def has_current_rules_python(self):
        return "features.bzl" in self.bazel("query", "@rules_python//python:*")

    def serve(self, backend):
        report = json.loads(self.bazel("run", f"//:{backend}_service").splitlines()[-1])
        assert report["result"] == [[2, 4]]
        return report

    def fetched(self):
        """Returns the SDK's groups of wheels that Bazel has fetched."""
        names = (each.name for each in (self.scratch / "out/external").glob("*_wheels_*/"))
        return {name.partition("_wheels_")[2] for name in names}


@pytest.fixture
def workspace():
    with tempfile.TemporaryDirectory() as scratch:
        workspace = OwnPython(Path(scratch))
        try:
            yield workspace
        finally:
            workspace.bazel("clean", "--expunge")


def test_a_service_on_another_python_fetches_only_its_runtime(workspace):
    workspace.use_python("3.13")
    report = workspace.serve("tvm")
    assert (report["python"], report["torches"]) == ("3.13", [])
    assert workspace.fetched() == {"numpy", "numpy_py313", "pytest", "torch", "tvm", "tvm_py313"}


@pytest.mark.slow
@pytest.mark.parametrize(("sdk", "own"), [("3.11", "3.12"), ("3.12", "3.13"), ("3.13", "3.11")])
def test_each_sdk_python_builds_for_a_service_on_another(workspace, sdk, own):
    workspace.append("MODULE.bazel", f'torch_export.sdk(python_version = "{sdk}")\n')
    workspace.use_python(own)
    workspace.bazel("test", "--test_output=errors", *(f"//:{x}_test" for x in CPU_BACKENDS))
    assert not any("_py3" in group or "cuda" in group for group in workspace.fetched())
    for backend in CPU_BACKENDS:
        report = workspace.serve(backend)
        assert report["python"] == own
        assert len(report["torches"]) == (backend in ("aoti", "package"))
    log = workspace.bazel("test", "--test_output=errors", "//:triton_test", succeeds=sdk != "3.13")
    assert sdk != "3.13" or "needs NumPy 1" in log


@pytest.mark.slow
def test_a_toolchain_that_hides_its_version_is_told_the_setting(workspace):
    workspace.use_python("3.12", folder="anonymous")
    log = workspace.bazel("run", "//:tvm_service", succeeds=False)
    workspace.append("MODULE.bazel", re.search(r"torch_export\.sdk\(.*?\)", log)[0])
    assert workspace.serve("tvm")["python"] == "3.12"


@pytest.mark.slow
def test_an_unknown_python_version_is_named(workspace):
    workspace.append("MODULE.bazel", 'torch_export.sdk(python_version = "3.9")\n')
    assert 'must be one of ["3.11", "3.12", "3.13"]' in workspace.bazel(
        "build", ":tvm", succeeds=False
    )


@pytest.mark.slow
def test_a_model_and_a_service_take_torch_from_pip_parse(workspace):
    entries = "".join((LOCKS / f"wheels/{x}.lock").read_text() for x in ("numpy", "torch"))
    # The SDK offers no mypy-extensions. The CUDA packages repeat torch.
    for lock, name in ("mypy", "mypy-extensions=="), ("cuda", "(?!torch)\\w"):
        text = (LOCKS / f"wheels/{lock}.lock").read_text()
        entries += "".join(re.findall(rf"(?m)^{name}.*\n(?: .*\n)*", text))
    # Only through these extras does pip.parse give torch its CUDA libraries.
    extras = "cublas,cudart,cufft,cufile,cupti,curand,cusolver,cusparse,nvjitlink,nvrtc,nvtx"
    workspace.append("requirements.lock", entries.replace("toolkit==", f"toolkit[{extras}]=="))
    hubs = {
        version: f'hub_name = "pypi", python_version = "{version}"' for version in ("3.11", "3.12")
    }
    if not workspace.has_current_rules_python():
        # Debian's release has hubs for one Python only, and none for 3.12.
        hubs = {"3.11": 'name = "pypi", incompatible_generate_aliases = True'}
    workspace.use_python(max(hubs))
    lines = ['pip = use_extension("@rules_python//python/extensions:pip.bzl", "pip")']
    for version, hub in hubs.items():
        interpreter = f'python_interpreter = "{workspace.install_python(version)}"'
        lines.append(f'pip.parse({hub}, {interpreter}, requirements_lock = "//:requirements.lock")')
    sdk = 'torch_export.sdk(lock = "//:requirements.lock", pip_hub = "@pypi")'
    lines += ['use_repo(pip, "pypi")', sdk, ""]
    workspace.append("MODULE.bazel", "\n".join(lines))
    build = workspace.root / "BUILD.bazel"
    packages = 'PACKAGES = ["@pypi//markupsafe", "@torch_sdk//:mypy_extensions", "@pypi//torch"]'
    build.write_text(build.read_text().replace("PACKAGES = []", packages))
    for name in "double.py", "service.py":
        workspace.append(name, "import markupsafe, mypy_extensions\n")
    workspace.bazel("test", "--test_output=errors", "//:aoti_test")
    for backend in "aoti", "tvm":
        report = workspace.serve(backend)
        (torch,) = report["torches"]
        assert "pypi" in torch and "pypi" in report["numpy"]
    assert not {"cuda", "torch_py312"} & workspace.fetched()
