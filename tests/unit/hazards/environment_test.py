"""Builds //models:linear again where all is unusual at once. The files must be Bazel's."""

import ctypes
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from torch_artifacts.manifest import Manifest

UNKNOWN_USER, CLONE_NEWUSER = 54321, 0x10000000
TOOLS = Path("rules/private").absolute()
ARTIFACTS = {"aoti": "aoti", "executorch": "et", "package": "package", "tvm": "tvm"}


def become_a_stranger_on_one_core():
    user = os.getuid()
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWUSER):
        raise OSError(ctypes.get_errno(), "no user namespaces")
    Path("/proc/self/uid_map").write_text(f"{UNKNOWN_USER} {user} 1")
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])


def export(folder, tool, *arguments):
    tool = tool if tool == "model" else f"backends/{tool}"
    env = {"LANG": "tr_TR.ISO-8859-9", "LC_ALL": "de_DE.ISO-8859-1", "PYTHONHASHSEED": "7"}
    env |= {"RUNFILES_DIR": str(Path.cwd().parent), "TMPDIR": str(folder)}
    result = subprocess.run(
        [TOOLS / f"{tool}_exporter.sh", *arguments],
        cwd=folder,
        env=env,
        preexec_fn=become_a_stranger_on_one_core,
        capture_output=True,
    )
    assert (result.returncode, result.stdout + result.stderr) == (0, b"")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment") / "my wörk"
    root, imports = folder / "source tree", [f"{'library' * 30} {n}" for n in range(700)]
    for name in "models", "tools", *imports:
        (root / name).mkdir(parents=True)
    (root / "tools/__init__.py").write_text("OWN = True")
    (root / imports[-1] / "last.py").write_text("")
    source = (
        f"{Path('models/linear.py').read_text()}\nimport last  # Größe\nfrom tools import OWN\n"
    )
    (root / "models/linear.py").write_text(source, encoding="utf-8-sig", newline="\r\n")
    shutil.copyfile("models/linear.safetensors", root / "linear.safetensors")
    paths = [root, *root.rglob("*")]
    for path in paths:
        path.chmod(0o555)
    spec = {"main": "models/linear.py", "module": "models.linear", "imports": [".", *imports]}
    spec |= {"factory": "make_model", "factory_args": "{'width': 6}"}
    spec |= {"dims": {"batch": [1, 32, 1024]}, "weights": ["linear.safetensors"]}
    (folder / "model").write_text(json.dumps(spec))
    model = "--model=model", f"--root={root}", "--signature=signature"
    export(folder, "model", "capture", *model, "--graph=graph", "--weights=weights")
    export(folder, "model", "examples", *model, "--output=examples")
    yield folder
    for path in paths:
        path.chmod(0o755)


@pytest.mark.parametrize("backend", ARTIFACTS)
def test_the_same_bytes(folder, backend):
    manifest = Path(f"models/linear_{ARTIFACTS[backend]}.manifest.json")
    names = [file.name for file in Manifest.read(manifest).files]
    both = f"--backend=torch_exporter.backends.{backend}", "--weights=weights"
    inputs = "--graph=graph", "--signature=signature", "--examples=examples"
    outputs = [f"--code={backend}", f"--manifest={manifest.name}", "--outputs", *names]
    if backend in ("aoti", "tvm"):
        v3, v4 = "x86-64-v3", "x86-64-v4"
        for code, cpu, other in (backend, v3, v4), (f"{backend}_v4", v4, v3):
            levels = f"--cpu={cpu}", f"--other-cpus={other}"
            export(folder, backend, "compile", *both, *inputs, f"--code={code}", *levels)
        for library in (name for name in names if v4 in name):
            outputs.remove(library)
            outputs += ["--variant-output", v4, library]
        outputs += ["--variant", v4, f"{backend}_v4"]
    else:
        export(folder, backend, "compile", *both, *inputs, f"--code={backend}")
    export(folder, backend, "link", *both, *outputs)
    for name in *names, manifest.name:
        content = (folder / name).read_bytes()
        assert content == (manifest.parent / name).read_bytes(), name
        for path in Path.cwd().parent, Path("/proc/self/exe").resolve().parent, folder:
            assert os.fsencode(path) not in content
