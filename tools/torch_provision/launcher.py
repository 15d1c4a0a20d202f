"""`tools/bazel`: starts the pinned Bazel in the caller's folder."""

import os
import shlex
import ssl
from collections.abc import Sequence
from pathlib import Path

from torch_provision import cache, conda, debian_modules, registry
from torch_provision.host import LOCKS, ProvisionError, run


def main(arguments: Sequence[str]) -> None:
    choice = os.environ.get("TORCH_EXPORT_MODULES")
    if choice and choice not in ("debian", "registry"):
        raise ProvisionError(f"TORCH_EXPORT_MODULES must be debian or registry, not {choice!r}.")
    major = (os.environ.get("USE_BAZEL_VERSION") or "7").partition(".")[0]
    if major not in ("7", "8", "9"):
        raise ProvisionError("USE_BAZEL_VERSION must start with 7, 8 or 9. Or use Bazelisk.")
    prefix = conda.environment(LOCKS / "conda" / f"bazel_{major}.lock", f"Bazel {major}")
    # conda's bin/bazel is a script that splits arguments and moves the output root.
    command = [str(prefix / "bin" / "bazel-real")]
    if list(arguments) != ["--version"]:
        # Bazel's helper programs find their libraries only from the package's own install base.
        (install_base,) = prefix.glob("share/bazel/install/*/")
        command += [f"--install_base={install_base}", f"--server_javabase={prefix / 'lib/jvm'}"]
        command += _trust_options(prefix)
        workspace = _workspace()
        has_modules = not workspace or (workspace / "MODULE.bazel").exists()
        if not choice and debian_modules.host_is_debian():
            is_online = has_modules and registry.is_reachable(
                command, workspace or Path.cwd(), arguments
            )
            choice = "registry" if is_online else "debian"
        if choice == "debian" and major != "7":
            raise ProvisionError(
                f"Bazel {major} needs a module registry, since Debian's modules are for Bazel 7. "
                "Name one with --registry, or unset USE_BAZEL_VERSION."
            )
        options = debian_modules.bazel_options(has_modules) if choice == "debian" else []
        if cache.root().resolve().is_relative_to("/tmp"):
            # Sandboxes have a /tmp of their own, and would miss Bazel's helper scripts.
            options.append(f"--sandbox_add_mount_pair={cache.root().resolve()}")
        command.append(f"--bazelrc={_bazelrc(options)}")
    os.execv(command[0], [*command, *arguments])


def _workspace() -> Path | None:
    markers = "MODULE.bazel", "WORKSPACE", "WORKSPACE.bazel"
    folders = Path.cwd(), *Path.cwd().parents
    return next((x for x in folders if any((x / name).is_file() for name in markers)), None)


def _bazelrc(options: Sequence[str]) -> Path:
    """Returns an rc file of the options, where `common` skips commands that do not take them."""
    text = "".join(f"common {shlex.quote(option)}\n" for option in options)
    entry = cache.location("bazelrc", text)
    return cache.ensure(entry, lambda folder: (folder / "bazelrc").write_text(text)) / "bazelrc"


def _trust_options(prefix: Path) -> list[str]:
    """Returns the options that make Bazel's JDK trust the host's certificate authorities."""
    bundle = ssl.get_default_verify_paths().cafile or "/etc/ssl/certs/ca-certificates.crt"
    if not os.path.isfile(bundle):
        return []

    def convert(folder: Path) -> None:
        export = "pkcs12 -export -nokeys -jdktrust anyExtendedKeyUsage -certpbe NONE -nomac"
        files = ["-in", bundle, "-passout", "pass:", "-out", str(folder / "trust.p12")]
        run(
            [prefix / "bin" / "openssl", *export.split(), *files],
            failure=f"{bundle} is not a bundle of certificates. Set SSL_CERT_FILE to one.",
        )

    store = cache.ensure(cache.location("trust", Path(bundle)), convert) / "trust.p12"
    return [f"--host_jvm_args=-Djavax.net.ssl.trustStore={store}"]
