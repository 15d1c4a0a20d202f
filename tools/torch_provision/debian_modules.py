"""Takes the Bazel modules that we depend on from Debian's archive, without touching the system."""

import platform
import shutil
from pathlib import Path

from torch_provision import cache
from torch_provision.host import ProvisionError, run, say

_SUITE = "forky"
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
# Module: Debian's package, the upstream version that we test with, its folder in usr/share/bazel.
_MODULES = {
    "bazel_features": ("bazel-features", "1.11.0", "tools/features"),
    "bazel_skylib": ("bazel-skylib", "1.9.1", "tools/skylib"),
    "platforms": ("bazel-platforms", "0.0.10", "tools/platforms"),
    "rules_cc": ("bazel-rules-cc", "0.0.11", "rules/cc"),
    "rules_java": ("bazel-rules-java", "7.6.5", "rules/java"),
    "rules_license": ("bazel-rules-license", "0.0.7", "rules/license"),
    "rules_proto": ("bazel-rules-proto", "6.0.0", "rules/proto"),
    "rules_python": ("bazel-rules-python", "0.22.1", "rules/python"),
}
# Bazel's built-in module depends on these, but nothing that we use loads them.
_PLACEHOLDERS = ("apple_support", "buildozer", "protobuf", "zlib")
_ADVICE = "Set TORCH_EXPORT_MODULES=registry to use the Bazel Central Registry instead."


def host_is_debian() -> bool:
    try:
        return platform.freedesktop_os_release()["ID"] == "debian"
    except OSError:
        return False


def bazel_options() -> list[str]:
    """Returns the options that make Bazel use Debian's modules, and installs them if need be."""
    folder = cache.ensure(cache.location("debian-modules", Path(__file__)), _install)
    places = {name: folder / "usr/share/bazel" / place for name, (*_, place) in _MODULES.items()}
    places |= {name: folder / "placeholders" / name for name in _PLACEHOLDERS}
    if not _uses_modules(Path.cwd()):
        overrides = (f"--override_repository={name}={place}" for name, place in places.items())
        return ["--noenable_bzlmod", *overrides]
    return [
        f"--registry={(folder / 'empty-registry').as_uri()}",
        "--lockfile_mode=off",
        # Bazel's WORKSPACE preamble would download its own copies.
        "--noenable_workspace",
        *(f"--override_module={name}={place}" for name, place in places.items()),
    ]


def _uses_modules(start: Path) -> bool:
    """Returns False in a workspace that has only a WORKSPACE file."""
    for folder in (start, *start.parents):
        if (folder / "MODULE.bazel").exists():
            return True
        if (folder / "WORKSPACE").is_file() or (folder / "WORKSPACE.bazel").is_file():
            return False
    return True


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
    run([*apt, "download", *(entry[0] for entry in _MODULES.values())], cwd=work, failure=failure)

    for package, tested, place in _MODULES.values():
        (archive,) = work.glob(f"{package}_*.deb")
        run(["dpkg-deb", "--extract", archive, folder], failure=failure)
        version = archive.name.split("_")[1]
        if not (folder / "usr/share/bazel" / place / "MODULE.bazel").is_file():
            raise ProvisionError(f"Debian's {package} {version} has a new layout. {_ADVICE}")
        if version.rpartition("-")[0] != tested:
            say(f"warning: Debian now has {package} {version}; {tested} is tested. {_ADVICE}")
    for name in _PLACEHOLDERS:
        (folder / "placeholders" / name).mkdir(parents=True)
        (folder / "placeholders" / name / "MODULE.bazel").write_text(f'module(name = "{name}")\n')
    (folder / "empty-registry").mkdir()
    shutil.rmtree(work)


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
