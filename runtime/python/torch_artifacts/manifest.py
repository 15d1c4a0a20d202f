"""Reads and writes an artifact's `<name>.manifest.json`. See docs/reference/formats.md."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from torch_artifacts import limits, migration
from torch_artifacts.errors import LoadError
from torch_artifacts.signature import Signature

FORMAT_VERSION = 2
SUFFIX = ".manifest.json"
ANY = "any"  # The architecture and CPU of an artifact that holds no machine code.
_TOO_LARGE = f"is larger than the limit of {limits.MANIFEST_BYTES >> 20} MiB"


def digest(content: Mapping[str, Any]) -> str:
    """Returns the SHA-256 of the manifest's content, by which loading detects edits.

    Compiled code trusts the manifest: with a wider dim, it would run past its buffers.
    """

    def refuse(number: str) -> None:
        raise ValueError(f"it holds the float {number}, which C++ may format differently")

    plain = json.loads(json.dumps(content), parse_float=refuse, parse_constant=refuse)
    canonical = json.dumps(plain, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()


def sha256_of(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


@dataclasses.dataclass(frozen=True)
class File:
    name: str  # Its path from the manifest's folder.
    size: int
    sha256: str
    role: str  # "code", "weights", "state" or "asset".
    cpu: str | None = None  # For a variant of the code, its level in `Target.variants`.

    @classmethod
    def of(cls, folder: Path, name: str, role: str, cpu: str | None = None) -> Self:
        return cls(name, (folder / name).stat().st_size, sha256_of(folder / name), role, cpu)


@dataclasses.dataclass(frozen=True)
class Target:
    """The hardware that the artifact needs. Features are spelt as in /proc/cpuinfo."""

    device: str
    architecture: str
    cpu: str
    cpu_features: list[str]
    cuda_archs: list[int] = dataclasses.field(default_factory=list)  # 86 for SM 8.6.
    later_gpus: bool = False  # Whether it also runs on any GPU newer than the oldest of those.
    # Further CPU levels that it has code for, with the features that each needs.
    variants: dict[str, list[str]] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Manifest:
    backend: str
    versions: Mapping[str, str]  # The versions of the libraries that built the artifact.
    target: Target
    precision: str  # The least precise float type that it computes in.
    quantize: str | None
    weights: Mapping[str, Any]  # Where the weights came from.
    files: tuple[File, ...]
    signature: Signature
    stock_loader: Mapping[str, str]  # For each method, how to call it without this package.
    details: Mapping[str, Any]  # Whatever else the back end's loader needs.

    def file(self, role: str, cpu: str | None = None) -> File | None:
        """Returns the code, weights or state file, preferring the variant for that CPU level."""
        by_cpu = {file.cpu: file for file in self.files if file.role == role}
        return by_cpu.get(cpu) or by_cpu.get(None)

    def code(self) -> File:
        """Returns the artifact's main file, which holds the code for its lowest CPU level."""
        return next(file for file in self.files if (file.role, file.cpu) == ("code", None))

    def write(self, path: Path) -> None:
        content = {"format_version": FORMAT_VERSION, **vars(self)}
        content["target"] = dataclasses.asdict(self.target)
        content["files"] = [dataclasses.asdict(file) for file in self.files]
        content["signature"] = self.signature.to_json()
        text = json.dumps(content | {"sha256": digest(content)}, indent=2) + "\n"
        if len(text) > limits.MANIFEST_BYTES:
            raise ValueError(f"the manifest {_TOO_LARGE}. Stack some inputs, outputs or buffers.")
        path.write_text(text)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            if path.stat().st_size > limits.MANIFEST_BYTES:
                raise ValueError(f"it {_TOO_LARGE}")
            content = limits.parse_json(path.read_bytes())
            if content["format_version"] not in (1, FORMAT_VERSION):
                raise LoadError(
                    f"{path} has format version {content['format_version']!r}, but this runtime "
                    f"reads versions 1 to {FORMAT_VERSION}. Upgrade the runtime."
                )
            if content.pop("sha256") != digest(content):
                raise ValueError("it was edited or damaged, as its SHA-256 shows")
            if content["format_version"] == 1:
                migration.from_version_1(content)
            fields = {each.name: content[each.name] for each in dataclasses.fields(cls)}
            fields["target"] = Target(**content["target"])
            fields["signature"] = Signature.from_json(content["signature"])
            fields["files"] = tuple(File(**file) for file in content["files"])
            _check_files(fields["files"], fields["target"])
            return cls(**fields)
        except OSError as error:
            raise LoadError(
                f"Cannot read {path}: {error.strerror}. Keep the manifest beside its artifact."
            ) from error
        except (ValueError, KeyError, TypeError, AttributeError, IndexError) as error:
            raise LoadError(
                f"{path} is not a valid manifest ({error!r}). Copy it from the build again."
            ) from error


def _check_files(files: Sequence[File], target: Target) -> None:
    for file in files:
        if not {"", ".", ".."}.isdisjoint(file.name.split("/")):
            raise ValueError("its files must be in its folder, or below that")
    # A CPU level may have a file of code to itself, and all levels share the other files.
    unique = [(file.role, file.cpu) for file in files if (file.role, file.cpu) != ("asset", None)]
    optional = {("weights", None), ("state", None), *(("code", cpu) for cpu in target.variants)}
    if set(unique) - optional != {("code", None)} or len(set(unique)) != len(unique):
        raise ValueError("a file's role is missing, repeated or unknown")
