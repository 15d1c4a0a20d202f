"""Takes the Bazel modules that we depend on from Debian's archive, without touching the system."""

import platform
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from torch_provision import cache
from torch_provision.host import ProvisionError, run, say

_SUITE = "forky"
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
# Each module's package in Debian, and the upstream version that we test with.
_PACKAGES = {
    "bazel_features": ("bazel-features", "1.11.0"),
    "bazel_skylib": ("bazel-skylib", "1.9.1"),
    "platforms": ("bazel-platforms", "0.0.10"),
    "rules_cc": ("bazel-rules-cc", "0.0.11"),
    "rules_java": ("bazel-rules-java", "7.6.5"),
    "rules_license": ("bazel-rules-license", "0.0.7"),
    "rules_proto": ("bazel-rules-proto", "6.0.0"),
    "rules_python": ("bazel-rules-python", "0.22.1"),
}
# Bazel's built-in module depends on these, but nothing that we use loads them.
_UNUSED = ("apple_support", "buildozer", "protobuf", "zlib")
_NEEDED = ("bazel_skylib", "platforms", "rules_cc", "rules_java", "rules_python")
_ADVICE = "Set TORCH_EXPORT_MODULES=registry to use the Bazel Central Registry instead."


def host_is_debian() -> bool:
    try:
        return platform.freedesktop_os_release()["ID"] == "debian"
    except OSError:
        return False


def bazel_options(has_modules: bool) -> list[str]:
    """Returns the options that make Bazel use Debian's modules, and installs them if need be."""
    folder = cache.ensure(cache.location("debian-modules", Path(__file__)), _install)
    places = {each.name: each.resolve() for each in sorted((folder / "modules").iterdir())}
    if not has_modules:
        overrides = (f"--override_repository={name}={place}" for name, place in places.items())
        return ["--noenable_bzlmod", *overrides]
    return [
        f"--registry={(folder / 'empty-registry').as_uri()}",
        "--lockfile_mode=off",
        # Bazel's WORKSPACE preamble would download its own copies.
        "--noenable_workspace",
        *(f"--override_module={name}={place}" for name, place in places.items()),
    ]


def _install(folder: Path) -> None:
    say(f"Installing Bazel modules from Debian {_SUITE}")
    work = folder / "apt"
    (work / "lists" / "partial").mkdir(parents=True)
    (work / "sources.list").write_text(f"deb [signed-by={_KEYRING}] {_mirror()} {_SUITE} main\n")
    # The host's hooks would refresh its own package databases.
    (work / "apt.conf").write_text("#clear APT::Update;\n")
    settings = {
        "Dir::Etc::SourceList": work / "sources.list",
        "Dir::Etc::SourceParts": "/dev/null",
        "Dir::Etc::Preferences": "/dev/null",
        "Dir::Etc::PreferencesParts": "/dev/null",
        "Dir::State::Lists": work / "lists",
        "Dir::State::Status": "/dev/null",
        "Dir::Cache": work,
        "APT::Default-Release": _SUITE,
        "APT::Update::Error-Mode": "any",
    }
    apt = ["apt-get", "-c", str(work / "apt.conf")]
    apt += [f"-o{key}={value}" for key, value in settings.items()]
    failure = f"Could not fetch the Bazel modules from Debian {_SUITE}. {_ADVICE}"
    run([*apt, "update"], failure=failure)
    listed = run(["apt-cache", *apt[1:], "pkgnames", "bazel"], failure=failure).split()
    packages = [package for package, _ in _PACKAGES.values() if package in listed]
    if packages:
        run([*apt, "download", *packages], cwd=work, failure=failure)
    lay_out(sorted(work.glob("*.deb")), folder)
    shutil.rmtree(work)


def lay_out(archives: Sequence[Path], folder: Path) -> None:
    """Unpacks the packages, and links each module from `modules/<name>`, wherever it lies.

    The suite moves, so a module may be of another version, need new ones, or be gone.
    """
    for archive in archives:
        run(["dpkg-deb", "--extract", archive, folder], failure=f"{archive.name} is damaged.")
        package, version, _ = archive.name.split("_")
        tested = dict(_PACKAGES.values())[package]
        if version.rpartition("-")[0] != tested:
            say(f"warning: Debian now has {package} {version}; {tested} is tested. {_ADVICE}")
    (modules := folder / "modules").mkdir()
    wanted = {*_PACKAGES, *_UNUSED}
    for file in sorted(folder.glob("usr/**/MODULE.bazel"), key=lambda each: len(each.parts)):
        text = re.sub(r"#.*", "", file.read_text())
        name = next(iter(_names("module", text)), "")
        if name in _PACKAGES and not (modules / name).exists():
            (modules / name).symlink_to(".." / file.parent.relative_to(folder))
            wanted.update(_names("bazel_dep", text))
    # An empty module stands in for each that is missing. Only loading a file from it then fails.
    for name in sorted(wanted - {each.name for each in modules.iterdir()}):
        if name in _NEEDED:
            raise ProvisionError(f"Debian {_SUITE} no longer has {name}. {_ADVICE}")
        (modules / name).mkdir()
        (modules / name / "MODULE.bazel").write_text(f'module(name = "{name}")\n')
    (folder / "empty-registry").mkdir()


def _names(function: str, text: str) -> list[str]:
    """Returns the `name` in each call of a function of MODULE.bazel, but for development's."""
    calls = re.findall(rf"(?m)^{function}\(([^)]*)\)", text)
    kept = (x for x in calls if not re.search(r"dev_dependency\s*=\s*True", x))
    return [name for call in kept for name in re.findall(r'\bname\s*=\s*"([\w.-]+)"', call)]


def _mirror() -> str:
    """Returns the host's Debian mirror. This works before the first `apt-get update` too."""
    columns = "$(REPO_URI) $(RELEASE) $(COMPONENT)"
    listing = run(
        ["apt-get", "indextargets", "--no-release-info", "--format", columns],
        failure=f"apt-get does not run here. {_ADVICE}",
    )
    codename = platform.freedesktop_os_release().get("VERSION_CODENAME")
    suites = {codename, "oldstable", "stable", "testing", "unstable", "sid"}
    sources = [line.split() for line in listing.splitlines()]
    mirrors = [each[0] for each in sources if each[2:] == ["main"] and each[1] in suites]
    if not mirrors:
        raise ProvisionError(f"apt's sources name no Debian mirror. {_ADVICE}")
    # Other vendors' repositories use Debian's suite names too.
    return min(mirrors, key=lambda mirror: not mirror.rstrip("/").endswith("/debian"))
