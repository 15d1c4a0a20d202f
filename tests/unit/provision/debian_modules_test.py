"""Debian's suite moves on, and the launcher must cope with what it then finds."""

import shutil
import subprocess

import pytest

from torch_provision import debian_modules
from torch_provision.host import ProvisionError

pytestmark = pytest.mark.skipif(not shutil.which("dpkg-deb"), reason="it needs Debian's tools")


def packages(folder, without=(), newer=None):
    """Makes a package of each module. A `newer` one lies elsewhere, and has new dependencies."""
    for name, (package, version) in debian_modules._PACKAGES.items():
        if name in without:
            continue
        version, place = ("99.0", "modules/new") if name == newer else (version, name)
        (module := folder / name / "usr/share/bazel" / place).mkdir(parents=True)
        more = 'bazel_dep(name = "shell")\nbazel_dep(name = "doc", dev_dependency = True)\n'
        text = f'module(\n  # A comment (of sorts).\n  name = "{name}",\n)\n'
        (module / "MODULE.bazel").write_text(text + more * (name == newer))
        (folder / name / "DEBIAN").mkdir(0o755)
        control = f"Package: {package}\nVersion: {version}-1\nArchitecture: all\n"
        (folder / name / "DEBIAN/control").write_text(control)
        archive = folder / f"{package}_{version}-1_all.deb"
        subprocess.run(["dpkg-deb", "--build", folder / name, archive], check=True)
    (folder / "out").mkdir()
    return sorted(folder.glob("*.deb")), folder / "out"


def test_a_newer_module_is_found_and_its_new_dependencies_get_stand_ins(tmp_path, capsys):
    debian_modules.lay_out(*packages(tmp_path, newer="rules_cc"))
    modules = tmp_path / "out/modules"
    assert (modules / "rules_cc").resolve().name == "new"
    assert (modules / "shell/MODULE.bazel").exists() and not (modules / "doc").exists()
    assert "bazel-rules-cc 99.0-1; 0.0.11 is tested" in capsys.readouterr().err


def test_a_missing_module_that_no_build_loads_gets_a_stand_in(tmp_path):
    debian_modules.lay_out(*packages(tmp_path, without=["rules_proto"]))
    assert "rules_proto" in (tmp_path / "out/modules/rules_proto/MODULE.bazel").read_text()


def test_a_missing_module_that_builds_need_is_named(tmp_path):
    with pytest.raises(ProvisionError, match=r"no longer has rules_python.*MODULES=registry"):
        debian_modules.lay_out(*packages(tmp_path, without=["rules_python"]))
